"""The wording of errors about collectives: what happened, who saw what, and what to do."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence, Tuple

# What the workers must agree on, as (subject, value) pairs that a person can read.
Terms = Sequence[Tuple[str, str]]
# The dtype and the shape of each array of a request. Any kind of text has the dtype `object`.
ArrayLayout = Sequence[Tuple[Any, Tuple[int, ...]]]

_MOST_SUBJECTS, _MOST_NAMES = 5, 16
_ADVICE = {
    "operation": "Every worker must call the same collectives, with the same arguments.",
    "device": "Every worker must place the tensor alike: all on the CPU, or none.",
    "name": "Immediate calls pair in the order in which each worker makes them.",
    "value": (
        "Every worker must pass the same shape and dtype. "
        "To join tensors of different lengths, use allgather."
    ),
    "failed runs": (
        "A Session.run failed or timed out on some workers after its collectives had begun. The "
        "others have had their results, so running it again would pair two different steps. Let "
        "the error end the job, or have every worker call graphsync.barrier() before going on."
    ),
    "dataset element": (
        "The workers' datasets have run ahead by different amounts. Take the collective out of "
        "the dataset, and apply it to what the iterator gives."
    ),
    "updates applied": (
        "A worker fetched a reduced gradient without applying it, as a summary of gradients on "
        "the chief alone does. Fetch it in the same run as the train op. Or several threads "
        "run the train op at once: use one. Or it has changed sharded weights by itself."
    ),
}
_VARIABLE_ADVICE = "Every worker must build the same variables, and list them in the same order."


def name_workers(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    rest = f" and {len(numbers) - _MOST_NAMES} more" if len(numbers) > _MOST_NAMES else ""
    return (
        ("worker " if len(numbers) == 1 else "workers ") + ", ".join(numbers[:_MOST_NAMES]) + rest
    )


class Members(NamedTuple):
    """The workers of a group. Messages call them by their ranks in the job."""

    ranks: Sequence[int]
    hosts: Sequence[str]

    def name(self, places: Iterable[int]) -> str:
        return name_workers(self.ranks[place] for place in places)

    def locate(self, places: Sequence[int]) -> str:
        """Names these workers, with their hosts if the group has several."""
        hosts = list(dict.fromkeys(self.hosts[place] for place in places))[:_MOST_NAMES]
        if len(set(self.hosts)) > 1:
            return f"{self.name(places)} (on {', '.join(hosts)})"
        return self.name(places)

    def sides(self, values: Sequence[str], indent: str = "  ") -> str:
        return sides(values, indent, self.ranks)


def describe(dtype_name: str, shape: Iterable[object]) -> str:
    return f"{dtype_name}[{','.join('?' if n is None else str(n) for n in shape)}]"


def describe_arrays(layout: ArrayLayout, any_rows: bool) -> Terms:
    """Describes arrays by their dtypes and shapes.

    With `any_rows`, a shape lacks its first dimension.
    """
    terms = []
    for index, (dtype, shape) in enumerate(layout):
        subject = "value" if len(layout) == 1 else f"value {index}"
        dtype_name = "string" if dtype is object else dtype.name
        terms.append((subject, describe(dtype_name, [None, *shape] if any_rows else shape)))
    return terms


def sides(values: Sequence[str], indent: str = "  ", ranks: Sequence[int] = ()) -> str:
    """One line for each distinct value, with the workers that hold it."""
    holders: dict[str, list[int]] = {}
    for rank, value in zip(ranks or range(len(values)), values):
        holders.setdefault(value, []).append(rank)
    names = {value: name_workers(ranks) + ":" for value, ranks in holders.items()}
    width = max(map(len, names.values()))
    return "\n".join(f"{indent}{name:<{width}} {value}" for value, name in names.items())


def mismatch(members: Members, labels: Sequence[str], terms: Sequence[Terms]) -> str:
    tables = [dict(pairs) for pairs in terms]
    subjects = dict.fromkeys(subject for table in tables for subject in table)
    rows = {subject: [table.get(subject, "none") for table in tables] for subject in subjects}
    differing = [subject for subject, row in rows.items() if len(set(row)) > 1]
    kind = differing[0].rstrip("0123456789 ")
    # Terms run from the general to the particular, and later ones follow from the first kind.
    shown = [subject for subject in differing if subject.rstrip("0123456789 ") == kind]
    lines = [f"workers disagree on {labels[0]}"]
    for subject in shown[:_MOST_SUBJECTS]:
        if subject == "value":
            lines.append(members.sides(rows[subject]))
        else:
            lines += [f"  {subject}", members.sides(rows[subject], "    ")]
    if len(shown) > _MOST_SUBJECTS:
        lines.append(f"  and {len(shown) - _MOST_SUBJECTS} more")
    if len(set(labels)) > 1:
        lines += ["  called as", members.sides(labels, "    ")]
    return "\n".join([*lines, _ADVICE.get(kind, _VARIABLE_ADVICE)])


def deadlock(members: Members, waits: Sequence[Sequence[str]], seconds: float | None) -> str:
    shown = [
        ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
        for labels in waits
    ]
    return (
        f"deadlock: every worker waits, and nothing has completed for {seconds or 0:g} s\n"
        f"{members.sides(shown)}\n"
        "Every worker must run the same collectives. Look for one that only some of them reach, "
        "such as under `if is_chief()`. Ops that the workers build in different orders need a name."
    )


def finished(who: str) -> str:
    return (
        f"{who} finished, so no further collective can complete. If the workers "
        'have uneven numbers of batches, agree on one: steps = graphsync.allreduce(batches, "min").'
    )


def cut_short(who: str, this_worker: str, steps: int) -> str:
    return (
        f"{who} finished at step {steps}, so {this_worker} stops there too, with "
        "work left. If that is too early, the data is uneven or a worker has none: shard it by "
        "record and not by file."
    )


def keeps_trying(error: Exception) -> str:
    return f"the script keeps catching OutOfRangeError and trying again, but {error}"


def twice_at_once(who: str, label: str) -> str:
    return (
        f"{who} runs {label} twice at once, and nothing tells which run is the partner of "
        "which. Run it from one thread. For several threads, Sessions or calls of one "
        "tf.function, build an op for each, with a name= of its own."
    )


def crossed(members: Members, labels: Sequence[str]) -> str:
    return (
        f"workers disagree on {labels[0]}: they have the same collectives in different orders\n"
        f"{members.sides(labels)}\n"
        "Without a name, or with one that repeats, an op pairs by its order. Give each a name= of "
        'its own, as in allreduce(loss, name="loss").'
    )


def wrong_arguments(members: Members, label: str, problems: Sequence[str | None]) -> str:
    lines = [f"  {members.name([place])}: {text}" for place, text in enumerate(problems) if text]
    return "\n".join([f"wrong arguments to {label}", *lines[:_MOST_NAMES]])


def cannot_serve(members: Members, label: str, active: Sequence[int], joined: Sequence[int]) -> str:
    return (
        f"{label} is run by {members.name(active)}, and cannot be served by "
        f"{members.name(joined)}, in join(). A worker that has joined serves allreduce, allgather, "
        "gradients and another's broadcast; the chief cannot serve an update of a ps. Run it "
        "before the first worker joins, or after join() has returned."
    )
