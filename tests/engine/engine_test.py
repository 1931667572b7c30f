"""The engine's agreement and diagnoses. No process is started."""

import random
import threading
import time

import in_threads
import numpy as np
import support

import graphsync as gs
from graphsync import testing
from graphsync.engine import numbers
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.join import wait_for_all


class EngineTest(support.TestCase):
    def assertAllRaise(self, outcomes, kind, pattern):
        for outcome in outcomes:
            self.assertIsInstance(outcome, kind)
            self.assertRegex(str(outcome), pattern)

    def test_requests_pair_by_key_in_any_order(self):
        def work(group):
            order, results = random.Random(group.rank()), []
            for _ in range(4):  # From the second time on, they go by number.
                requests = {}
                for key in order.sample(range(20), 20):
                    values = [np.full(1 + 900 * key, key + group.rank(), np.float32)]
                    requests[key] = request = Allreduce(group, "sum").request(values)
                    request.key = (0, key)
                    group.engine.post(request)
                    group.engine.attend(request)
                for key in range(20):
                    group.engine.wait(requests[key])
                    results.append(set(requests[key].result[0]))
            return results

        self.assertEqual(in_threads.run(3, work), [[{3 * k + 3} for k in range(20)] * 4] * 3)

    def test_numbers_are_given_anew_when_all_are_taken(self):
        def work(group):
            lengths = [*range(numbers.COUNT + 5), 1, 2, 1]
            return all((gs.allreduce(np.ones(n), "sum", group=group) == 2).all() for n in lengths)

        self.assertEqual(in_threads.run(2, work), [True, True])

    def test_a_mismatch_shows_each_side_and_the_job_goes_on(self):
        def work(group):
            with self.assertRaisesRegex(
                gs.MismatchError, r"0, 2: float64\[1\]\n.*1: +float64\[2\]"
            ):
                gs.allreduce(np.zeros(1 + group.rank() % 2), group=group)
            return gs.allreduce(1, "sum", group=group)

        self.assertEqual(in_threads.run(3, work), [3, 3, 3])

    def test_a_deadlock_names_each_wait(self):
        def work(group):
            request = Allreduce(group, "sum").request([np.zeros(1)])
            request.key, request.label = (0, group.rank()), f"op {group.rank()}"
            group.engine.complete(request)
            return request.error

        outcomes = in_threads.run(2, work, deadlock_secs=0.2)
        self.assertAllRaise(outcomes, gs.DeadlockError, "worker 0: op 0\n  worker 1: op 1")

    def test_a_worker_that_has_finished_or_is_late_is_named(self):
        (outcome, _) = in_threads.run(2, lambda group: group.rank() or gs.barrier(group=group))
        self.assertAllRaise([outcome], gs.PeerFinishedError, "worker 1 finished")
        timed_out = threading.Event()

        def work(group):
            try:
                return (
                    timed_out.wait(20)
                    if group.rank()
                    else gs.barrier(timeout_secs=0.1, group=group)
                )
            finally:
                timed_out.set()

        self.assertAllRaise(in_threads.run(2, work)[:1], gs.WaitTimeoutError, "worker 1 to join")

    def test_means_leave_out_the_workers_that_have_joined(self):
        def work(group):
            means = [
                gs.allreduce(float(group.rank()), group=group) for _ in range(group.rank() + 1)
            ]
            return means, wait_for_all(group)

        self.assertEqual(in_threads.run(3, work), [([1], 2), ([1, 1.5], 2), ([1, 1.5, 2], 2)])

    def test_racing_threads_get_no_wrong_sum(self):
        def work(group):
            wrong = []

            def call(value):
                time.sleep(0.02 * (value == 10 ** group.rank()))
                try:
                    for _ in range(20):
                        total = gs.allreduce(value, "sum", group=group)
                        wrong.extend([total] * (total != 2 * value))
                except (gs.MismatchError, gs.PeerFinishedError):
                    pass

            threads = [threading.Thread(target=call, args=[v], name=str(v)) for v in (1, 10)]
            for action in ("start", "join"):
                for thread in threads:
                    getattr(thread, action)()
            return wrong

        self.assertEqual(in_threads.run(2, work), [[], []])

    def test_any_object_that_cloudpickle_takes(self):
        def work(group):
            own = lambda: group_rank  # noqa: E731
            group_rank = group.rank()
            everyone = gs.allgather_object(own, group=group)
            return gs.broadcast_object(own, 1, group=group)(), [each() for each in everyone]

        self.assertEqual(in_threads.run(2, work), [(1, [0, 1])] * 2)


if __name__ == "__main__":
    testing.main()
