"""Reads a cluster that the user describes, in TF_CONFIG or in arguments to `init`."""

from __future__ import annotations

import ast
import itertools
import json
import re
from typing import Any, Mapping, Sequence

from graphsync.cluster.layout import Layout, Task, split_address
from graphsync.compat import tf
from graphsync.util.base_errors import SetupError

_EXAMPLE = (
    '{"cluster": {"worker": ["localhost:2222", "localhost:2223"], "ps": ["localhost:2224"]}, '
    '"task": {"type": "worker", "index": 0}}'
)
_JOBS = ("chief", "worker", "ps", "evaluator")
_DEEPEST = 32  # A right one has 3 levels. Python's parsers run out of stack at about 100.
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d+)")


def from_tf_config(text: str) -> Layout | None:
    """The cluster in TF_CONFIG's text, or None if it describes none, as the common `{}` does."""
    try:
        config = _parse(text.strip().lstrip("\ufeff").strip() or "{}")
        if not isinstance(config, dict):
            raise ValueError(f"it holds a {type(config).__name__}, not an object")
        config = _with_plain_keys(config)
        if not config.get("cluster"):
            if config.get("sparsecluster"):
                raise ValueError(
                    '"sparseCluster" lists no other worker, as theirs is a changing number, but a '
                    "job of graphsync's has a fixed one. Turn the TFJob's enableDynamicWorker off"
                )
            if _holds_a_cluster(config):
                raise ValueError('the addresses must stand under the key "cluster", at the top')
            task = config.get("task")
            task = _with_plain_keys(task) if isinstance(task, dict) else {}
            is_first = str(task.get("index") or 0) == "0"
            if not is_first or str(task.get("type")).strip().lower() == "ps":
                raise ValueError(f'the task is {task}, but no "cluster" lists the others')
            return None
        task = config.get("task")
        if not isinstance(task, dict):
            raise ValueError('"task" must be an object that says which task this process is')
        task = _with_plain_keys(task)
        return from_arguments(config["cluster"], task.get("type"), task.get("index"))
    except ValueError as error:
        raise SetupError(f"TF_CONFIG is wrong: {error}.\nA right one: {_EXAMPLE}") from None


def among_ranks(texts: Sequence[str], rank: int) -> Layout | None:
    """This rank's place in the cluster, from the TF_CONFIG of every MPI rank.

    Returns None if the ranks alone say who is who.
    """
    parsed = {text: from_tf_config(text) for text in set(texts)}
    layouts = [layout for layout in map(parsed.get, texts) if layout is not None]
    if not layouts:
        return None
    first, claimed = layouts[0], sorted(layout.me for layout in layouts)
    members = [task for task in claimed if task.job != "evaluator"]
    agree = all(layout.addresses == first.addresses for layout in layouts)
    if len(layouts) == len(texts) and agree and members == sorted(first.tasks):
        return layouts[rank]
    if members == claimed and len(set(claimed)) < len(texts) and not first.ps:
        return None  # A platform's description of its machines, on which the user runs mpirun.
    raise SetupError(
        f"TF_CONFIG and the launcher disagree. The cluster has {', '.join(map(str, first.tasks))}, "
        f"and the {len(texts)} ranks claim to be {', '.join(map(str, claimed))}"
        f"{'' if agree else ', of different clusters'}. Start one rank for each task, with a "
        "TF_CONFIG of its own; or unset TF_CONFIG, and pass num_ps."
    )


def _holds_a_cluster(value: Any) -> bool:
    """Whether there is a cluster under any key, at any depth.

    Platforms put the job's arguments in TF_CONFIG too.
    """
    if isinstance(value, str):
        return '"cluster"' in value and bool(_ADDRESS.search(value))
    if isinstance(value, list):
        return any(map(_holds_a_cluster, value))
    return isinstance(value, dict) and any(
        _holds_a_cluster(inner)
        or (key in (*_JOBS, "master", "workers") and bool(_ADDRESS.search(str(inner))))
        or (isinstance(inner, dict) and "cluster" in key and bool(inner))
        for key, inner in _with_plain_keys(value).items()
    )


def _parse(text: str) -> Any:
    steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(r"[][{}()]", text))
    if max(itertools.accumulate(steps), default=0) > _DEEPEST:
        raise ValueError(f"its brackets are nested more than {_DEEPEST} deep")
    if text[0] == text[-1] == "'":  # Env files and cmd.exe keep the quotes that a shell removes.
        text = text[1:-1]
    try:
        value = json.loads(text, object_pairs_hook=_refuse_repeats)
    except json.JSONDecodeError as error:
        try:
            value = ast.literal_eval(text)  # str(dict) for json.dumps, or a trailing comma.
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            near = text[max(0, error.pos - 25) : error.pos + 25]
            raise ValueError(
                f"it is not valid JSON ({error.msg} at character {error.pos}, near {near!r})"
            ) from None
    return _parse(value) if isinstance(value, str) and value.startswith("{") else value


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} stands twice in one object")
    return result


def _with_plain_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def from_arguments(cluster: Any, job_name: Any, task_index: Any) -> Layout:
    addresses = _read_addresses(cluster)
    job = _read_job(job_name)
    count = sum(task.job == job for task in addresses)
    if task_index is None and count > 1:
        raise ValueError(f'the task has no index, and there are {count} tasks in "{job}"')
    index = str(0 if task_index is None else task_index).strip()
    if not re.fullmatch(r"-?\d+(\.0)?", index):
        raise ValueError(f"the task's index must be a whole number, not {task_index!r}")
    me = Task(job, int(float(index)))
    if job != "evaluator" and me not in addresses:
        if not count:
            raise ValueError(f'this task\'s type is "{job}", but the cluster lists no such job')
        raise ValueError(
            f'index {me.number} is out of range: "{job}" has {count} task(s), '
            f"numbered from 0 to {count - 1}"
        )
    layout = Layout(list(addresses), me)
    if not layout.workers:
        raise ValueError('the cluster has no "worker" or "chief"')
    layout.addresses = addresses
    return layout


def _read_job(name: Any) -> str:
    job = str(name).strip().lower()
    job = {"master": "chief", "workers": "worker"}.get(job, job)
    if job not in _JOBS:
        raise ValueError(f"{name!r} is no job that graphsync knows: use {', '.join(_JOBS)}")
    return job


def _read_addresses(cluster: Any) -> dict[Task, str]:
    if isinstance(cluster, tf.train.ClusterDef):
        cluster = tf.train.ClusterSpec(cluster)
    if isinstance(cluster, tf.train.ClusterSpec):
        cluster = cluster.as_dict()
    if not isinstance(cluster, Mapping):
        raise ValueError(f"the cluster must map job names to addresses, but it is {cluster!r}")
    addresses: dict[Task, str] = {}
    owners: dict[str, Task] = {}
    for name, entries in cluster.items():
        job = _read_job(name)
        for number, entry in enumerate(_read_entries(job, entries)):
            task = Task(job, number)
            if task in addresses or task == Task("chief", 1):
                raise ValueError(f'"{job}" is given more than once (a "master" is a chief)')
            addresses[task] = address = _read_address(task, entry)
            owner = owners.setdefault(address.lower().replace("localhost:", "127.0.0.1:"), task)
            if owner != task:
                raise ValueError(
                    f"{owner} and {task} both have the address {address}; "
                    "give each task a port of its own"
                )
    return addresses


def _read_entries(job: str, entries: Any) -> list[Any]:
    if isinstance(entries, Mapping):
        by_index = {str(key): value for key, value in entries.items()}
        if set(by_index) != {str(number) for number in range(len(by_index))}:
            raise ValueError(f'the tasks of "{job}" must be numbered from 0, without gaps')
        entries = [by_index[str(number)] for number in range(len(by_index))]
    if not isinstance(entries, (list, tuple)):
        entries = [] if entries is None else [entries]
    # --ps_hosts flags hold commas, and "".split(",") gives one empty address.
    return [part for entry in entries for part in str(entry).split(",") if part.strip()]


def _read_address(task: Task, entry: str) -> str:
    address = re.sub(r"\s+|^\s*grpc://", "", entry)
    if not _ADDRESS.fullmatch(address) or not 0 < split_address(address)[1] < 65536:
        placeholder = re.search(r":\W*port|[<{$]", address, re.IGNORECASE)
        raise ValueError(
            f"the address of {task}, {entry.strip()!r}, is "
            + ("still a placeholder" if placeholder else "not a host and a port from 1 to 65535")
            + '; write a real one, such as "localhost:2222"'
        )
    return address
