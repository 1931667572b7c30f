"""Makes the runs that only move values in or out of large variables: initializers, restores, saves.

The script believes that the chief has each variable. So the assignments and the saves are taken out
of its run, and made a few rows at a time. The rest runs in the script's own graph, which is lent
the whole of any variable that it still needs.
"""

from __future__ import annotations

import functools
from typing import Any, Collection, ContextManager, Iterable, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.auto import checkpoints, large_variables, row_values, store
from graphsync.auto.checkpoints import Entry
from graphsync.auto.row_values import NotByRows, Rows, Sources
from graphsync.auto.sessions import FetchSet, SessionState, valued_among
from graphsync.auto.streams import Start
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops import variables
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.operands import as_array
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.step import roles

_ASSIGNMENTS = ("Assign", "AssignVariableOp")
_SHARE_AT_ONCE = 0.2  # Of the room. TensorFlow copies what it is fed, and what is fetched.


class TooLarge(Exception):
    """The run needs these variables whole, and there is no room for that."""

    def __init__(self, held: Sequence[Operation]) -> None:
        super().__init__()
        self.held = held


class Transfer:
    """One run whose assignments and saves are taken out, and made a few rows at a time."""

    def __init__(
        self, state: SessionState, fetch_set: FetchSet, feeds: Inputs, room: float
    ) -> None:
        self._state, self._fetch_set, self._feeds, self._room = state, fetch_set, feeds, room
        self._store, self._graph = state.current_replicas().store, state.sess.graph
        self._most_bytes = max(store.CHUNK_BYTES, _SHARE_AT_ONCE * room)
        self._fed = ancestry.cut_by(map(self._graph.get_tensor_by_name, feeds))
        self._fetched_variables = [t for t in fetch_set.fetches if self._split_variable_in(t)]
        self._fetches = [t for t in fetch_set.fetches if not self._split_variable_in(t)]
        self._ops = self._ancestors(())
        self._saves = [op for op in self._ops if op.type == "SaveV2" and self._can_save(op)]
        self._assignments = self._find_assignments()
        self._rest = self._ancestors([*self._assignments, *self._saves])
        self._where: dict[Operation, tuple[bytes, list[Entry]]] = {}

    def _ancestors(self, taken_out: Collection[Operation]) -> set[Operation]:
        return ancestry.ancestors(
            [*self._fetches, *self._fetch_set.targets], {*self._fed, *taken_out}
        )

    def _split_variable_in(self, tensor: Tensor) -> Operation | None:
        """The variable that the tensor merely reads, if that is split and has a value."""
        op = tensor.op
        while op.type in ("Identity", "ReadVariableOp") and not op.control_inputs:
            op = op.inputs[0].op
        is_split = op.name in self._store.lasting and self._store.has_value(op.name)
        return (
            op if is_split and tensor.dtype != tf.resource and tensor.op not in self._fed else None
        )

    # What is taken out.

    def _can_save(self, save: Operation) -> bool:
        given = list(save.inputs)
        if compat.is_in_control_flow(save) or not any(map(self._split_variable_in, given[3:])):
            return False
        if any(map(ancestry.is_write, ancestry.ancestors([save], set(self._fed)))):
            return False
        try:
            for tensor in given[:3]:
                row_values.check_constant(tensor, self._feeds)
        except NotByRows:
            return False
        return True

    def _find_assignments(self) -> dict[Operation, Sources]:
        """The assignments to make by rows, in the order of their building.

        That has each after those whose values it takes.
        """
        read = {tensor.op for op in self._ops for tensor in op.inputs}
        read.update(tensor.op for tensor in self._fetches)
        found = {}
        for op in sorted(self._ops, key=compat.serial_number):
            if op.type in _ASSIGNMENTS and op not in read and not op.control_inputs:
                sources = self._sources_of(op)
                if sources is not None:
                    found[op] = sources
        while True:
            rest = self._ancestors([*found, *self._saves])
            written = roles.written_by(rest)
            has_value = set(filter(self._store.has_value, self._store.lasting)) - written
            kept = {}
            for op, sources in found.items():
                is_ready = has_value.issuperset(each.name for each in sources.variables)
                if is_ready and rest.isdisjoint(sources.draws):
                    kept[op] = sources
                    has_value.add(op.inputs[0].op.name)
            if len(kept) == len(found):
                return kept
            found = kept

    def _sources_of(self, assignment: Operation) -> Sources | None:
        variable, value = assignment.inputs[0].op, assignment.inputs[1]
        if not large_variables.among([variable]):
            return None
        shape = variables.static_shape(variable)
        own = self._feeds[value.name].shape if value.name in self._feeds else value.shape
        if not tf.TensorShape(shape).is_compatible_with(own):
            return None
        try:
            sources = row_values.sources_of(value, shape, self._feeds)
        except NotByRows:
            return None
        if not all(each.name in self._store.lasting for each in sources.variables):
            return None
        if any(self._state.has_drawn(op) for op in sources.draws):
            return None
        return sources if variable.name in self._store.lasting or sources.restored else None

    # The run.

    def run(self) -> list[Any]:
        """The values of the fetches."""
        lent = sorted(self._store.lasting.keys() & valued_among(self._rest, self._fetches))
        held = [self._graph.get_operation_by_name(name) for name in lent]
        if 2 * sum(map(variables.bytes_held_by, held)) > self._room:
            raise TooLarge(held)
        known = {t.name: self._store.read(ancestry.origin(t).name) for t in self._fetched_variables}
        given = {**self._feeds, **self._restored_for_the_rest()}
        for save in self._saves:
            self._save(save)
        self._assign()
        self._store.lend(lent)
        self._state.streams.note_drawn_whole(self._rest)
        try:
            wanted = [t.name for t in self._fetches if t.name not in given]
            known.update(zip(wanted, self._run_the_rest(given, wanted)))
        finally:
            self._store.take_back(lent, roles.written_by(self._rest).intersection(lent))
        return [
            known[t.name] if t.name in known else given[t.name][()] for t in self._fetch_set.fetches
        ]

    def _run_the_rest(self, given: Inputs, fetches: Sequence[str]) -> list[Any]:
        taken_out = {*self._assignments, *self._saves}
        key = frozenset(taken_out), tuple(given)
        if not (fetches or self._fetch_set.targets):
            return []
        if key not in self._fetch_set.transfers:
            nodes, copied = Extension(), ancestry.descendants(taken_out, self._rest)
            names = {op.name for op in copied}

            def renamed(name: str) -> str:
                return nodes.prefix + name if name.partition(":")[0] in names else name

            for op in copied:
                if op in taken_out:
                    nodes.graph_def.node.add(name=renamed(op.name), op="NoOp")
                else:
                    nodes.copy(op, renamed)
            if copied:
                compat.extend_session(self._state.sess, nodes.graph_def)
            targets = [renamed(op.name) for op in self._fetch_set.targets]
            self._fetch_set.transfers[key] = extension.make_callable(
                self._state.sess, given, map(renamed, fetches), targets
            )
        return compat.with_errors_of(
            self._state.sess, self._fetch_set.transfers[key], *given.values()
        )

    def _place_of(self, op: Operation) -> tuple[bytes, list[Entry]]:
        """The prefix and the entries of a save or a restore."""
        if op not in self._where:
            prefix, keys, specs = row_values.constants(list(op.inputs)[:3], self._feeds)
            self._where[op] = np.asarray(prefix, object).item(), list(map(Entry, keys, specs))
        return self._where[op]

    # Assignments.

    def _restored_for_the_rest(self) -> dict[str, np.ndarray]:
        """Reads the small tensors, as the script's op would read the large ones too.

        It also checks that the checkpoint has the large ones.
        """
        shapes = {
            tensor: variables.static_shape(op.inputs[0].op)
            for op, sources in self._assignments.items()
            for tensor in sources.restored
        }
        read = {tensor.name for op in self._rest for tensor in op.inputs}
        found: dict[str, np.ndarray] = {}
        for op in {tensor.op for tensor in shapes}:
            prefix, entries = self._place_of(op)
            large = [tensor for tensor in shapes if tensor.op is op]
            own = [entries[tensor.value_index] for tensor in large]
            checkpoints.check(prefix, own, [shapes[t] for t in large], [t.dtype for t in large])
            small = [tensor for tensor in op.outputs if tensor.name in read]
            own = [entries[tensor.value_index] for tensor in small]
            values = checkpoints.restore(prefix, own, [tensor.dtype for tensor in small])
            found.update(zip([tensor.name for tensor in small], map(as_array, values)))
        return found

    def _assign(self) -> None:
        targets = {op: op.inputs[0].op for op in self._assignments}
        split = [op for op in targets if targets[op].name in self._store.lasting]
        self._store.begin_writing([targets[op].name for op in split])
        draws = {draw for sources in self._assignments.values() for draw in sources.draws}
        starts = {draw.name: self._state.streams.start_of_initializer(draw) for draw in draws}
        for op in split:
            with self._evaluating(op, starts) as rows:
                for first, end in store.chunks(targets[op]):
                    self._store.write_rows(targets[op].name, first, rows(first, end))
        whole = {targets[op]: op for op in targets if targets[op].name not in self._store.lasting}
        self._store.add(whole)
        for batch in self._batches(whole):
            values = []
            for variable in batch:
                with self._evaluating(whole[variable], starts) as rows:
                    values.append(rows(0, variables.static_shape(variable)[0]))
            self._store.whole.assign([variable.name for variable in batch], values)

    def _batches(self, held: Iterable[Operation]) -> list[list[Operation]]:
        return variables.batches(list(held), variables.bytes_held_by, int(self._most_bytes))

    def _evaluating(
        self, assignment: Operation, starts: Mapping[str, Start]
    ) -> ContextManager[Rows]:
        sources = self._assignments[assignment]
        shape = variables.static_shape(assignment.inputs[0].op)
        leaves: dict[str, Rows] = {
            each.name: functools.partial(self._store.read_rows, each.name)
            for each in sources.variables
        }
        for tensor in sources.restored:
            prefix, entries = self._place_of(tensor.op)
            given = entries[tensor.value_index], shape, tensor.dtype, self._most_bytes
            leaves[tensor.name] = checkpoints.RowReader(prefix, *given).read
        return row_values.evaluating(assignment.inputs[1], shape, self._feeds, starts, leaves)

    # Saves.

    def _save(self, save: Operation) -> None:
        prefix, entries = self._place_of(save)
        writer, pairs = checkpoints.Writer(prefix), list(zip(entries, list(save.inputs)[3:]))
        try:
            in_one_piece = []
            for entry, tensor in pairs:
                variable = self._split_variable_in(tensor)
                if variable is not None and variables.bytes_held_by(variable) > self._most_bytes:
                    self._save_in_slices(writer, entry, variable)
                else:
                    in_one_piece.append((entry, tensor))
            for batch in variables.batches(in_one_piece, _bytes_in, int(self._most_bytes / 2)):
                writer.add([entry for entry, _ in batch], self._values([t for _, t in batch]))
            writer.finish()
        except tf.errors.OpError:
            writer.abandon()
            raise

    def _values(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        own = tuple(tensor.name for tensor in tensors if not self._split_variable_in(tensor))
        key = own, tuple(self._feeds)
        if own and key not in self._fetch_set.transfers:
            self._fetch_set.transfers[key] = extension.make_callable(
                self._state.sess, self._feeds, own
            )
        found = {}
        if own:
            call = self._fetch_set.transfers[key]
            found = dict(
                zip(own, compat.with_errors_of(self._state.sess, call, *self._feeds.values()))
            )
        return [
            as_array(found[t.name])
            if t.name in found
            else self._store.read(ancestry.origin(t).name)
            for t in tensors
        ]

    def _save_in_slices(
        self, writer: checkpoints.Writer, entry: Entry, variable: Operation
    ) -> None:
        shape = variables.static_shape(variable)
        runs = list(store.chunks(variable))
        count = max(1, int(self._most_bytes // store.CHUNK_BYTES))
        for start in range(0, len(runs), count):
            own = runs[start : start + count]
            slices = [entry.rows(shape, *run) for run in own]
            writer.add(slices, [self._store.read_rows(variable.name, *run) for run in own])


def _bytes_in(pair: tuple[Entry, Tensor]) -> int:
    return variables.bytes_held_by(ancestry.origin(pair[1]))
