"""`init` for your own Ray actors, with no MPI. Needs the `ray` extra."""

from __future__ import annotations

import dataclasses
import time
import uuid
from typing import Any

from graphsync.cluster import keys
from graphsync.cluster.addresses import reserve_port
from graphsync.cluster.layout import Layout
from graphsync.cluster.options import Options
from graphsync.engine import reports
from graphsync.runtime import api
from graphsync.session import estimator
from graphsync.util.base_errors import SetupError
from graphsync.util.checks import check_whole
from graphsync.util.deadline import Deadline

__all__ = ["init"]

_joined_with: Any = None


def init(rank: int, size: int, *, group: str = "default", **init_options: Any) -> None:
    """Joins this actor to a job, and blocks until all `size` actors of the group have joined.

    Start all the calls before waiting for any: `ray.get([a.setup.remote() for a in actors])`.

    Args:
        rank: This actor's number in the group, from 0.
        size: How many actors the group has. With `num_ps`, the last ones are ps tasks.
        group: Tells groups apart that form at the same time. A name can be used again.
        **init_options: For `graphsync.init`.
    """
    global _joined_with
    check_whole("size", size, 1)
    check_whole("rank", rank, 0, size - 1)
    for name in ("comm", "cluster", "job_name", "task_index", "block_ps"):
        if name in init_options:
            raise TypeError(f"graphsync.ray.init sets {name} itself")
    options = Options(**init_options)
    num_ps = check_whole("num_ps", options.num_ps or 0, 0, size - 1)
    if api.is_initialized():
        if _joined_with != (rank, size, group, options):
            raise SetupError("this actor is in a job already, and a process joins only one")
        return
    estimator.install()
    with reserve_port() as holder:
        places = _meet(rank, size, group, holder.getsockname()[1], options.timeout_secs)
        one_host = len({host for host, _, _ in places}) == 1
        layout = Layout.numbered(rank, size, num_ps)
        layout.addresses = {
            task: f"{'127.0.0.1' if one_host else host}:{port}"
            for task, (host, port, _) in zip(layout.tasks, places)
        }
        job_name, task_index = layout.me
        described = dataclasses.replace(
            options, cluster=layout.jobs(), job_name=job_name, task_index=task_index, block_ps=False
        )
        api.enter(described, keys.new()._replace(secret=places[0][2]))
    _joined_with = (rank, size, group, options)


def _meet(rank: int, size: int, group: str, port: int, timeout_secs: float | None) -> list[Any]:
    """Every actor's host and port, and a secret that it offers for the job's key."""
    try:
        import ray
    except ImportError as error:
        raise SetupError("graphsync.ray needs Ray: pip install ray") from error
    if not ray.is_initialized():
        raise SetupError("call graphsync.ray.init inside a Ray actor")
    entry = (uuid.uuid4().hex, size, (ray.util.get_node_ip_address(), port, keys.new().secret))
    deadline = Deadline(timeout_secs)
    rendezvous, absent = None, list(range(size))
    while True:
        try:
            if rendezvous is None:
                actor_class: Any = ray.remote(num_cpus=0)(_rendezvous_class())
                rendezvous = actor_class.options(
                    name=f"graphsync {group}", get_if_exists=True
                ).remote()
            state, answer = ray.get(rendezvous.visit.remote(rank, *entry), timeout=10)
        except ray.exceptions.GetTimeoutError:
            state, answer = "waiting", absent
        except ray.exceptions.RayActorError:  # It ends with the actor that made it.
            rendezvous, state, answer = None, "waiting", absent
        if state == "complete":
            _rendezvous_actors.append(rendezvous)  # The others may not have had their answer yet.
            return answer
        if state == "refused":
            raise SetupError(f'in Ray group "{group}", {answer}')
        absent = answer
        deadline.check(
            f'{reports.name_workers(absent)} of Ray group "{group}" to call graphsync.ray.init '
            "(are all the calls started, and has the cluster room for all actors?)"
        )
        time.sleep(0.05)


_rendezvous_actors: list[Any] = []


def _rendezvous_class() -> type:
    """The class of the actor at which the others meet.

    It is defined in here so that Ray sends its code, and its process need not import TensorFlow.
    """

    class Rendezvous:
        def __init__(self) -> None:
            self.waiting: dict[int, dict[str, Any]] = {}
            self.answers: dict[str, list[Any]] = {}
            self.first_visit: dict[str, float] = {}

        def visit(self, rank: int, token: str, size: int, place: Any) -> tuple[str, Any]:
            if token in self.answers:
                return "complete", self.answers[token]
            now = time.monotonic()
            came = self.first_visit.setdefault(token, now)
            # Whoever has stopped asking has died or given up.
            self.waiting = {r: w for r, w in self.waiting.items() if now - w["seen"] < 3}
            for other_rank, other in self.waiting.items():
                if other["token"] != token and (other_rank == rank or other["size"] != size):
                    if other["seen"] < came:
                        return "waiting", [other_rank]
                    if other_rank == rank:
                        return "refused", f"two actors claim rank {rank}"
                    return "refused", f"the actors disagree on its size: {other['size']} or {size}"
            self.waiting[rank] = {
                "token": token,
                "size": size,
                "place": place,
                "seen": now,
                "came": came,
            }
            latest = max(w["came"] for w in self.waiting.values())
            alive = {r for r, w in self.waiting.items() if w["seen"] >= latest}
            if len(alive) < size:
                return "waiting", sorted(set(range(size)) - alive)
            places = [self.waiting[r]["place"] for r in range(size)]
            self.answers.update((w["token"], places) for w in self.waiting.values())
            self.waiting = {}
            return "complete", places

    return Rendezvous
