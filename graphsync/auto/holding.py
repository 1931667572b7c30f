"""Keeps a Session's variables within the limit on memory, by splitting those that have to be."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.auto import large_variables, shortage
from graphsync.auto.room import Limit, Reading
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.auto.transfers import TooLarge, Transfer
from graphsync.cluster import memory
from graphsync.compat import Operation, tf
from graphsync.ops import variables
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.memory import footprint


class Holding:
    """Chooses which variables of one Session are split, and makes the runs that move them."""

    def __init__(self, state: SessionState, limit: Limit, workers: int) -> None:
        self._state, self._limit, self._workers = state, limit, workers
        self._seen: set[Operation] = set()  # The large variables whose layout has been chosen.
        self._version = -1  # Of the graph, at that time.
        self.is_crowded = False  # Whether a second copy of the variables would not fit.

    def read_memory(self, trims: bool = True, unset: float = 0) -> Reading:
        """The state of the memory. `unset` are the bytes of variables that have no value yet."""
        replicas = self._state.replicas
        absent = unset + (0 if replicas is None else replicas.store.absent_bytes())
        return self._limit.read(self._state.sess, trims, absent)

    def has_new_variables(self, fetch_set: FetchSet) -> bool:
        """Whether `place_new_variables` has to come before this run."""
        is_large = fetch_set.extent().variable_bytes >= large_variables.LEAST_BYTES
        return (
            is_large
            and bool(fetch_set.reach.written)
            and self._version != self._state.sess.graph.version
        )

    def place_new_variables(self) -> None:
        """Decides which of the graph's new variables are split.

        That is before any of them is initialized, and so before any step is known.
        """
        graph, self._version = self._state.sess.graph, self._state.sess.graph.version
        new = [op for op in large_variables.among(graph.get_operations()) if op not in self._seen]
        nbytes = sum(map(variables.bytes_held_by, new))
        if not new:
            return
        reading = self.read_memory(unset=nbytes)
        room = reading.limit - reading.used
        chosen = self.to_split(new, room)
        held = nbytes - self._on_other_workers(chosen)
        if held > room and self._is_sure(reading, held):
            self._version = -1
            text = shortage.of_variables(new, graph, reading, self._workers)
            raise tf.errors.ResourceExhaustedError(None, None, text)
        self._seen.update(new)
        self.is_crowded |= reading.device is footprint.CPU and 2 * held > room
        if chosen:
            self._split(chosen)

    def to_split(self, new: Sequence[Operation], room: float) -> list[Operation]:
        graph, is_on_card = self._state.sess.graph, self._state.has_gpus
        return large_variables.to_split(new, graph, self._workers, room, is_on_card)

    def _is_sure(self, reading: Reading, held: float) -> bool:
        """Whether to refuse.

        With no --memory, the variables may never be used, or lie elsewhere.
        """
        if self._limit.given is not None:
            return True
        return reading.device is footprint.CPU and held > 2 * memory.free_bytes()

    def _split(self, chosen: Sequence[Operation]) -> None:
        store = self._state.current_replicas().store
        names = [op.name for op in chosen]
        store.add(chosen)
        if self._state.has_gpus:
            store.find_devices(names)
        layouts = large_variables.layouts_of(chosen, self._state.sess.graph)
        layouts = {name: store.layout_of(name) or layouts[name] for name in names}
        initialized = {n for n, is_set in zip(names, store.whole.are_initialized(names)) if is_set}
        store.split(layouts, initialized)
        self._limit.note_freed(
            self._on_other_workers([op for op in chosen if op.name in initialized])
        )

    def _on_other_workers(self, split: Sequence[Operation]) -> float:
        """The bytes of these variables that the chief does not hold once they are in shares."""
        return sum(map(variables.bytes_held_by, split)) * (1 - 1 / self._workers)

    def split_more(self) -> bool:
        """Splits the remaining variables, for a step that does not fit otherwise.

        Returns whether there was any variable left.
        """
        store = self._state.current_replicas().store
        settled = {*store.lasting, *store.must_stay_whole}
        whole = [op for op in self._seen if op.name not in settled]
        if self._workers == 1 or not whole:
            return False
        self._split(sorted(whole, key=lambda op: op.name))
        return True

    def make_whole(self, name: str, reason: str, line: str) -> None:
        """Makes a variable whole, with all of its shape, as its slots are among those."""
        store, graph = self._state.current_replicas().store, self._state.sess.graph
        names = [each for each, layout in store.lasting.items() if layout == store.lasting[name]]
        held = list(map(graph.get_operation_by_name, names))
        reading = self.read_memory()
        if 2 * sum(map(variables.bytes_held_by, held)) > reading.limit - reading.used:
            raise self._refusal(held, reason, line)
        store.make_whole(names)
        self._limit.note_freed(-self._on_other_workers(held))

    def _refusal(self, held: Sequence[Operation], reason: str, line: str) -> tf.errors.OpError:
        text = shortage.of_whole_variables(line, reason, held, self.read_memory())
        return tf.errors.ResourceExhaustedError(None, None, text)

    def has_split(self, fetch_set: FetchSet) -> bool:
        """Whether the run needs the value of a variable that is split for good."""
        replicas = self._state.replicas
        if replicas is None or not replicas.store.lasting:
            return False
        return not fetch_set.reach.valued.isdisjoint(replicas.store.lasting)

    def is_transfer(self, fetch_set: FetchSet) -> bool:
        """Whether the run only moves values, and could not as the script has built it."""
        if not self.has_split(fetch_set):
            return self.is_crowded and fetch_set.reach.restores
        store, reach = self._state.current_replicas().store, fetch_set.reach
        initializes = not all(map(store.has_value, reach.written.intersection(store.lasting)))
        return initializes or reach.restores or reach.saves or not reach.computes

    def transfer(self, fetch_set: FetchSet, feeds: Inputs, line: str) -> list[Any]:
        self._state.catch_up_with_borrowed(fetch_set)
        reading = self.read_memory()
        room = min(reading.limit - reading.used, reading.host_room)
        try:
            with memory.without_gaps():
                return Transfer(self._state, fetch_set, feeds, room).run()
        except TooLarge as error:
            raise self._refusal(error.held, "it cannot be made by rows", line) from None
        finally:
            self._state.alone.add(fetch_set)
