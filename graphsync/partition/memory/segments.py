"""Cuts stages into segments, and chooses which values are kept between them.

It goes through the segments in order. Whenever one would not fit, it drops the kept values that
save the most memory for the least time, as in dynamic tensor rematerialization (Kirisame et al.,
2021). The time includes that of the dropped neighbours, which spaces the kept values evenly.
"""

from __future__ import annotations

import heapq
import itertools
import math
from typing import Collection, Iterable, NamedTuple, Sequence

from graphsync.partition.memory.footprint import Footprint
from graphsync.partition.memory.stages import depth_first, is_pass
from graphsync.partition.memory.tasks import Storage, Task, Value
from graphsync.partition.program import Relayout
from graphsync.partition.step import roles
from graphsync.partition.step.roles import Role

_SECS_PER_RUN = 2e-4
_SMALL_BYTES = 1024  # Dropping less would save nothing.
# Tasks to run again for one value. With no bound, each gradient would be traced back to the input.
_MOST_REPEATED = 256


class Room(NamedTuple):
    """The bytes that a step may use, besides the variables and its input."""

    device: float
    host: float = math.inf  # For the kept values, if the device is not the host.


class Segment(NamedTuple):
    stage: int
    tasks: Sequence[Task]  # Its own, and the earlier ones that it runs again.
    reads: Sequence[Value] = ()
    keeps: Sequence[Value] = ()
    frees: Sequence[Value] = ()  # Those of the `reads` that it is the last to read.

    @property
    def is_per_part(self) -> bool:
        return is_pass(self.stage)


def cut(stages: Sequence[Sequence[Task]], footprint: Footprint, most: float) -> list[Segment]:
    """Cuts the stages into runs of tasks that each allocate about `most` bytes in all."""
    found = []
    for stage, tasks in enumerate(stages):
        start, made = 0, 0.0
        for place, task in enumerate(tasks):
            nbytes = sum(map(footprint.allocated_for, task.outputs))
            if made + nbytes > most and made and nbytes > _SMALL_BYTES and not task.runs_once:
                found.append(Segment(stage, tasks[start:place]))
                start, made = place, 0
            made += nbytes
        if tasks:
            found.append(Segment(stage, tasks[start:]))
    return found


def choose(homes: Sequence[Segment], footprint: Footprint, room: Room) -> list[Segment] | None:
    """Completes what `cut` has given. None if some segment cannot be made to fit."""
    chooser = _Chooser(homes, footprint, room)
    available: list[set[Value]] = [set()]
    for place in range(len(homes)):
        kept = chooser.keep_after(place, available[-1])
        if kept is None:
            return None
        available.append(kept)
    return chooser.completed(available)


class _Component:
    """Dropped tasks that hang together, and so would be computed again together."""

    def __init__(self, secs: float, needed_until: int, valid_until: float) -> None:
        self.secs, self.needed_until, self.valid_until = secs, needed_until, valid_until
        self.merged_into: _Component | None = None

    def root(self) -> _Component:
        found = self
        while found.merged_into is not None:
            found = found.merged_into
        if found is not self:
            self.merged_into = found
        return found

    def take_in(self, other: _Component) -> None:
        self.secs += other.secs
        self.needed_until = max(self.needed_until, other.needed_until)
        self.valid_until = min(self.valid_until, other.valid_until)
        other.merged_into = self


class _Chooser:
    """Decides, for one segment after another, what is kept when it has run."""

    def __init__(self, homes: Sequence[Segment], footprint: Footprint, room: Room) -> None:
        self.homes, self.footprint, self.room = homes, footprint, room
        self.home_of = {task: place for place, home in enumerate(homes) for task in home.tasks}
        tasks = footprint.amounts.graph.tasks
        # The segments that need each value for a task of their own.
        self.needed_in: dict[Value, set[int]] = {}
        for task in reversed(tasks):
            runs_in = {self.home_of[task]}
            if not task.is_free:
                for value in task.outputs:
                    if value.storage is Storage.NONE:
                        runs_in |= self.needed_in.get(value, set())
                for value in task.inputs:
                    self.needed_in.setdefault(value, set()).update(runs_in)
        self.last_need = {value: max(places) for value, places in self.needed_in.items()}
        # The last segment in which a task that reads a variable still sees the right value.
        self.valid_until: dict[Task, int] = {}
        for task in reversed(tasks):
            if _writes(task):
                for read in task.after:
                    if not read.is_alias and _reads_a_variable(read):
                        self.valid_until[read] = self.home_of[task]
        passes = [place for place, home in enumerate(homes) if home.is_per_part]
        self._last_to_repeat = max(passes, default=len(homes) - 1)
        self._demanded: set[Value] = set()
        # From the second part on, a pass has all its totals from its first segment to its last.
        self._totals_of_pass: dict[int, set[Value]] = {home.stage: set() for home in homes}
        if footprint.parts > 1:
            for task, place in self.home_of.items():
                totals = [value for value in task.outputs if value.storage is Storage.TOTAL]
                self._totals_of_pass[homes[place].stage].update(totals)

    def closure(
        self, roots: Iterable[Task], place: int, kept: Collection[Value]
    ) -> list[Task] | None:
        """What a segment runs for these. None if that includes a task that may not run there."""
        found = set(roots)
        stack = list(found)
        while stack:
            task = stack.pop()
            if self.home_of[task] != place:
                if task.runs_once or self.valid_until.get(task, place) < place:
                    return None
            sources = [value.producer for value in task.inputs if value not in kept]
            sources += [each for each in task.after if self.home_of[each] == place]
            for source in sources:
                if source not in found:
                    found.add(source)
                    stack.append(source)
        own = [task for task in self.homes[place].tasks if task in found]
        return depth_first([*own, *sorted(found, key=lambda task: task.number)], found)

    def keep_after(self, place: int, before: set[Value]) -> set[Value] | None:
        """What is kept when that segment has run, given what was kept `before` it."""
        home = self.homes[place]
        made = [value for task in home.tasks for value in task.outputs]
        self._demanded.update(value for value in made if value.storage is not Storage.NONE)
        self._demanded = {v for v in self._demanded if self.last_need.get(v, -1) > place}
        roots = [task for task in home.tasks if task.is_required]
        roots += [value.producer for value in made if value in self._demanded]
        tasks = self.closure(roots, place, before)
        if tasks is None:
            return None
        members = set(tasks)
        reads = {v for task in tasks for v in task.inputs if v.producer not in members}
        fresh = {
            value
            for task in tasks
            for value in task.outputs
            if value.storage is not Storage.NONE and task.is_per_part == home.is_per_part
        }
        dropping = _Dropping(self, place, before | fresh, self._demanded)
        dropping.drop_what_costs_nothing()
        while True:
            excess = self._excess(place, tasks, before, reads, dropping)
            if excess <= 0:
                break
            if not dropping.drop(excess, reads):
                return None
        kept = set(dropping.kept)
        if place < self._last_to_repeat:  # Whatever is dropped later may have to start from these.
            kept.update(value for value in before | fresh if _is_a_start(value))
        return kept

    def _excess(
        self,
        place: int,
        tasks: Sequence[Task],
        before: Collection[Value],
        reads: set[Value],
        dropping: _Dropping,
    ) -> float:
        """By how much the segment would exceed its room."""
        footprint, stage = self.footprint, self.homes[place].stage
        keeps = [value for value in dropping.kept if value not in before]
        running = max(footprint.profile(tasks, keeps), default=0)
        totals = waiting = leaving = coming = 0.0
        for value in reads.union(dropping.kept, self._totals_of_pass[stage]):
            nbytes = footprint.of_all_parts(value)
            if value.storage is Storage.TOTAL:
                totals += 0 if value in reads else nbytes
            elif value not in before:
                coming += dropping.bytes_of(value) - footprint.of_one_part(value)
            elif self.homes[self.home_of[value.producer]].stage == stage:
                waiting += dropping.bytes_of(value)
            elif value.producer.is_per_part and is_pass(stage) and value not in dropping.kept:
                leaving += nbytes
            else:
                waiting += nbytes
        waiting += max(leaving, coming) + min(leaving, coming) / footprint.parts
        waiting += footprint.amounts.drawn_bytes
        if footprint.device.host_bytes_per_sec is None:
            return running + totals + waiting - self.room.device
        if running + totals > self.room.device:
            return math.inf
        return waiting - self.room.host

    def completed(self, available: Sequence[set[Value]]) -> list[Segment] | None:
        """The segments, given what is `available` to each.

        A value is kept only while it is read.
        """
        found = []
        needed: set[Value] = set()
        for place in reversed(range(len(self.homes))):
            home, before = self.homes[place], available[place]
            keeps = [value for value in needed if value not in before]
            roots = [task for task in home.tasks if task.is_required]
            tasks = self.closure([*roots, *(value.producer for value in keeps)], place, before)
            if tasks is None:
                return None
            members = set(tasks)
            reads = {v for task in tasks for v in task.inputs if v.producer not in members}
            lists = [_sorted(values) for values in (reads, keeps, reads - needed)]
            needed = needed.difference(keeps) | reads
            if tasks:
                found.append(Segment(home.stage, tasks, *lists))
        return found[::-1]


def _sorted(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.number)


def _writes(task: Task) -> bool:
    return task.runs_once and (task.is_loop or task.node is None or task.node.role is Role.WRITE)


def _reads_a_variable(task: Task) -> bool:
    for value in task.inputs:
        while value.producer.is_alias or isinstance(value.producer.work[0], Relayout):
            value = value.producer.inputs[0]
        if value.tensor.node.role in (Role.VARIABLE, Role.WRITE):
            return task.op_type not in roles.READ_THE_SHAPE
    return False


def _is_a_start(value: Value) -> bool:
    """Whether it cannot be computed again, and other values can be from it."""
    return value.producer.runs_once and not value.producer.is_per_part


class _Dropping:
    """What is kept at the end of one segment, while more and more of it is dropped."""

    def __init__(
        self, chooser: _Chooser, place: int, available: set[Value], demanded: Collection[Value]
    ) -> None:
        self._chooser, self._place, self._available = chooser, place, available
        self._footprint = chooser.footprint
        self.kept: dict[Value, set[int]] = {}  # With the later segments that need each.
        self._components: dict[Task, _Component] = {}
        self._queue: list[tuple[float, int, Value]] | None = None
        self._find_kept(demanded)

    def _find_kept(self, demanded: Collection[Value]) -> None:
        """Finds what must be kept: what is demanded, or if that has been dropped, its inputs."""
        chooser = self._chooser
        needs = {v: {p for p in chooser.needed_in[v] if p > self._place} for v in demanded}
        missing = {value.producer for value in demanded if value not in self._available}
        queue = [(-task.number, task) for task in missing]
        heapq.heapify(queue)
        while queue:
            _, task = heapq.heappop(queue)
            gone = [value for value in task.outputs if value not in self._available]
            places = {place for value in gone for place in needs.get(value, ())}
            for value in task.inputs:
                if not value.producer.is_free:
                    needs.setdefault(value, set()).update(places)
                    if value not in self._available and value.producer not in missing:
                        missing.add(value.producer)
                        heapq.heappush(queue, (-value.producer.number, value.producer))
            self._note_dropped([task], max(places))
        self.kept = {value: places for value, places in needs.items() if value in self._available}

    def _component_for(self, tasks: Sequence[Task], needed_until: int) -> _Component:
        is_per_part = self._chooser.homes[needed_until].is_per_part
        secs = sum(self._footprint.secs(task, is_per_part) for task in tasks)
        valid = [self._chooser.valid_until.get(task, math.inf) for task in tasks]
        return _Component(secs, needed_until, min(valid))

    def _neighbours(self, tasks: Sequence[Task]) -> tuple[set[_Component], set[_Component]]:
        """The components that these tasks need, and those that need them."""
        inputs = [value for task in tasks for value in task.inputs if value not in self.kept]
        readers = [reader for task in tasks for value in task.outputs for reader in value.readers]
        before, after = (
            {self._components[each].root() for each in near if each in self._components}
            for near in ([value.producer for value in inputs], readers)
        )
        return before, after

    def _note_dropped(self, tasks: Sequence[Task], needed_until: int) -> None:
        # A weight is read in every layer that shares it, and must not join those.
        tasks = [task for task in tasks if not _is_only_a_read(task)]
        if tasks:
            component = self._component_for(tasks, needed_until)
            before, after = self._neighbours(tasks)
            for other in before | after:
                component.take_in(other)
            self._components.update(dict.fromkeys(tasks, component))

    def _recomputation(self, value: Value) -> tuple[list[Task], list[Value]] | None:
        """The further tasks that dropping it would repeat, and the values that they start from."""
        tasks, starts = [value.producer], []
        seen = set(tasks)
        for task in tasks:
            if task.runs_once or len(tasks) > _MOST_REPEATED:
                return None
            for given in task.inputs:
                source = given.producer
                if given in self.kept or (given in self._available and _is_a_start(given)):
                    starts.append(given)
                elif not (source in seen or source in self._components or source.is_free):
                    seen.add(source)
                    tasks.append(source)
        return tasks, starts

    def _cost(self, value: Value) -> float:
        """The time that is lost by dropping it. It is infinite if that is not allowed."""
        found = self._recomputation(value)
        if found is None:
            return math.inf
        own = self._component_for(found[0], max(self.kept[value]))
        before, after = self._neighbours(found[0])
        needed_until = max(each.needed_until for each in [own, *after])
        if any(each.valid_until < needed_until for each in [own, *before]):
            return math.inf
        return sum(each.secs for each in {own, *before, *after})

    def bytes_of(self, value: Value) -> float:
        """The bytes that keeping a value takes.

        Only what a later pass needs is kept for all the parts.
        """
        homes, places = self._chooser.homes, self.kept.get(value)
        stage = homes[self._place].stage
        is_for_this_pass = not places or homes[max(places)].stage == stage
        if value.producer.is_per_part and is_pass(stage) and is_for_this_pass:
            return self._footprint.of_one_part(value)
        return self._footprint.of_all_parts(value)

    def _score(self, value: Value) -> float:
        distance = min(self.kept[value]) - self._place
        return self._cost(value) / (self.bytes_of(value) * distance)

    def _drop(self, value: Value) -> None:
        found = self._recomputation(value)
        assert found is not None
        places = self.kept.pop(value)
        for start in found[1]:
            self.kept.setdefault(start, set()).update(places)
        self._note_dropped(found[0], max(places))

    def drop_what_costs_nothing(self) -> None:
        """Drops the reads of variables, which can be repeated until the variable is written."""
        for value in _sorted(self.kept):
            if _is_only_a_read(value.producer) and self._cost(value) < math.inf:
                self._drop(value)

    def drop(self, nbytes: float, reads: Collection[Value]) -> bool:
        """Drops at least so many bytes, but none of the `reads`.

        Returns whether it has dropped any.
        """
        if nbytes == math.inf:
            return False
        if self._queue is None:
            large = [v for v in self.kept if v not in reads and self.bytes_of(v) > _SMALL_BYTES]
            self._queue = [(self._score(value), value.number, value) for value in large]
            heapq.heapify(self._queue)
        dropped = 0.0
        while self._queue and dropped < nbytes:
            old, number, value = heapq.heappop(self._queue)
            score = self._score(value)
            if score > old * 1.01:  # Its neighbours have been dropped since.
                heapq.heappush(self._queue, (score, number, value))
            elif score < math.inf:
                dropped += self.bytes_of(value)
                self._drop(value)
        return dropped > 0


def _is_only_a_read(task: Task) -> bool:
    while task.is_alias:
        task = task.inputs[0].producer
    return task.op_type == "ReadVariableOp"


class Usage(NamedTuple):
    """The most that segments hold at once, and how long they take."""

    device: float
    host: float  # If that is another memory.
    secs: float

    def is_within(self, room: Room) -> bool:
        return self.device <= room.device and self.host <= room.host


def usage_of(segments: Sequence[Segment], footprint: Footprint) -> Usage:
    device = host = secs = 0.0
    kept: set[Value] = set()
    for _, group in itertools.groupby(segments, key=lambda segment: segment.stage):
        stage = list(group)
        parts = footprint.parts if stage[0].is_per_part else 1
        before, after = set(kept), set(kept)
        for segment in stage:
            after = after.difference(segment.frees).union(segment.keeps)
        for segment in stage:
            running = max(footprint.profile(segment.tasks, segment.keeps))
            totals, waiting = _waiting(footprint, segment, parts, before, kept, after)
            waiting += footprint.amounts.drawn_bytes
            if footprint.device.host_bytes_per_sec is None:
                device = max(device, running + totals + waiting)
            else:
                device, host = max(device, running + totals), max(host, waiting)
            secs += _secs(footprint, segment, parts)
            kept = kept.difference(segment.frees).union(segment.keeps)
    return Usage(device, host, secs)


def _waiting(
    footprint: Footprint,
    segment: Segment,
    parts: int,
    before: set[Value],
    now: set[Value],
    after: set[Value],
) -> tuple[float, float]:
    """The bytes of the totals, and those of the other kept values, while a segment runs.

    The sets have what is kept before its stage, before the segment itself, and after its stage.
    """
    everything = before | now | after if parts > 1 else now.union(segment.keeps)
    totals = present = leaving = coming = 0.0
    for value in everything:
        nbytes = footprint.of_all_parts(value)
        if value.storage is Storage.TOTAL:
            totals += 0 if value in segment.reads else nbytes
        elif parts == 1 or not value.producer.is_per_part:
            present += nbytes if value in now or (value in before and parts > 1) else 0
        else:
            own = footprint.of_one_part(value)
            present += own if value in now else 0
            leaving += nbytes - own if value in before else 0
            coming += nbytes - own if value in after else 0
    return totals, present + max(leaving, coming)


def _secs(footprint: Footprint, segment: Segment, parts: int) -> float:
    secs = parts * _SECS_PER_RUN
    secs += sum(footprint.secs(task, segment.is_per_part) for task in segment.tasks)
    wire_bytes = parts * sum(map(footprint.wire_bytes, segment.tasks))
    secs += wire_bytes / footprint.device.wire_bytes_per_sec
    speed = footprint.device.host_bytes_per_sec
    if speed is not None:
        moved = [v for v in [*segment.reads, *segment.keeps] if v.storage is Storage.KEPT]
        secs += parts * sum(map(footprint.of_one_part, moved)) / speed
    return secs
