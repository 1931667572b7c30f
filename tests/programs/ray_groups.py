"""Forms groups of actors, on a Ray of its own."""

import ray


@ray.remote(num_cpus=0)
class Member:
    def join(self, rank, size, group):
        import graphsync.ray

        graphsync.ray.init(rank, size, group=group, timeout_secs=120)

    def total(self, value):
        import graphsync

        return graphsync.allreduce(value, "sum")

    def is_alive(self):
        return True


def error_of(call):
    try:
        ray.get(call, timeout=60)
    except ray.exceptions.RayTaskError as error:
        return f"{type(error.cause).__name__}: {error.cause}"


ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
a0, a1, b0, b1, twin, again = [Member.remote() for _ in range(6)]
first_calls = [a0.join.remote(0, 2, "a"), b0.join.remote(0, 2, "b"), twin.join.remote(0, 2, "b")]
(refused,), waiting = ray.wait(first_calls[1:], timeout=120)
print("twins:", error_of(refused))
if refused == first_calls[1]:
    b0, twin = twin, b0
ray.get([first_calls[0], *waiting, a1.join.remote(1, 2, "a"), b1.join.remote(1, 2, "b")])
print("two groups:", ray.get([m.total.remote(10**n) for n, m in enumerate([a0, a1, b0, b1])]))

pending = a1.total.remote(1)
ray.kill(a0)
print("pending:", error_of(pending))
print("later:", error_of(a1.total.remote(1)))

ray.get([twin.join.remote(0, 2, "a"), again.join.remote(1, 2, "a")])
print("name used again:", ray.get([twin.total.remote(1), again.total.remote(2)]))
print("survivor:", ray.get(a1.is_alive.remote()))
