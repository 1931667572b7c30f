"""The tasks of a job, and their roles."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence


class Task(NamedTuple):
    job: str
    number: int

    def __str__(self) -> str:
        return f"{self.job} {self.number}"

    @property
    def device(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}"


class Layout:
    """Which tasks there are, which of them this process is, and where their servers listen."""

    def __init__(self, tasks: Sequence[Task], me: Task) -> None:
        self.me = me
        self.workers = sorted(task for task in tasks if task.job in ("chief", "worker"))
        self.ps = sorted(task for task in tasks if task.job == "ps")
        self.tasks = self.workers + self.ps  # Nobody waits for an evaluator.
        self.rank = self.workers.index(me) if me in self.workers else None
        self.addresses: Mapping[Task, str] = {}

    @classmethod
    def numbered(cls, position: int, count: int, num_ps: int) -> Layout:
        """The layout of `count` processes, of which the last `num_ps` are parameter servers."""
        tasks = [Task("worker", number) for number in range(count - num_ps)]
        tasks += [Task("ps", number) for number in range(num_ps)]
        return cls(tasks, tasks[position])

    @property
    def state_server(self) -> Task:
        """The task whose server holds the shared state."""
        return (self.ps or self.workers)[0]

    def jobs(self) -> dict[str, list[str]]:
        jobs: dict[str, list[str]] = {}
        for task in sorted(self.addresses):
            jobs.setdefault(task.job, []).append(self.addresses[task])
        return jobs

    def host_of(self, task: Task) -> str:
        name = split_address(self.addresses[task])[0].lower()
        return "localhost" if name.startswith("127.") or name == "::1" else name

    def describe(self, task: Task) -> str:
        return f"{task} ({self.addresses[task]})" if task in self.addresses else str(task)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
