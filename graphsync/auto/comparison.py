"""Compares a plan with the whole step, before the plan has written anything.

The whole step runs for real, and the script goes on from it. A trial then repeats it split. They
are compared where the split work ends, so before an optimizer can magnify any rounding.

A tie or a ReLU's kink can still turn rounding into a difference. So a difference counts only if
some op shows it when it is given exactly the inputs that it had in the trial.
"""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync.auto import differences
from graphsync.auto.trial import Outcome, Trial
from graphsync.compat import Operation
from graphsync.ops import variables
from graphsync.partition import cost
from graphsync.partition.definitions import is_number, is_ref
from graphsync.partition.layouts import PRIVATE, Partial, Split
from graphsync.partition.plan import Plan
from graphsync.partition.program import Relayout
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import nodes, scopes
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out
from graphsync.partition.step.step import Step

_BATCHES = 16  # The results of all ops together are about four times the peak of a step.
_LEAST_BYTES_AT_ONCE = 256 << 20


class Finding(NamedTuple):
    op: Operation
    how: str


class Postponed(Exception):
    """There is a difference that may be rounding, and no time yet to search for its op."""


class Comparison:
    def __init__(
        self, plan: Plan, given: Mapping[Symbol, int], literal: Step, precision: float
    ) -> None:
        self._plan, self._given, self._literal, self._precision = plan, given, literal, precision
        self._step = plan.program.step
        self._twins = {output.name: output for node in literal.order for output in node.outputs}
        self.boundary = self._find_boundary()  # The tensors in which the split work ends.

    def twins(self, tensors: Sequence[Out]) -> list[Out]:
        """The tensors of the literal step that have the same names as these."""
        return [self._twins[tensor.name] for tensor in tensors]

    def _can_be_fetched(self, tensor: Out) -> bool:
        if tensor.name not in self._twins or tensor.node.type == nodes.INPUT:
            return False
        is_taken = self._plan.program.facts.is_taken(tensor)
        if not is_taken or scopes.scope_of(tensor) is not TOP_LEVEL:
            return False
        is_private = self._plan.assignment[tensor.node].outputs[tensor.port] == PRIVATE
        return is_number(tensor.dtype) and not is_ref(tensor.dtype) and not is_private

    def _find_boundary(self) -> list[Out]:
        """What the workers send each other, or the first tensors after it that can be fetched."""
        stack = [
            each.tensor
            for each in self._plan.program.instructions
            if isinstance(each, Relayout) and isinstance(each.source, (Split, Partial))
        ]
        seen, found = set(stack), []
        while stack:
            tensor = stack.pop()
            if self._can_be_fetched(tensor):
                found.append(tensor)
                continue
            for reader, _ in self._step.readers.get(tensor, ()):
                fresh = [output for output in reader.outputs if output not in seen]
                seen.update(fresh)
                stack += fresh
        return found

    def find(
        self,
        trial: Trial,
        whole: Outcome,
        before: Mapping[str, np.ndarray],
        may_search: Callable[[], bool],
    ) -> Finding | None:
        """The first op that differs when it is split, if any does.

        `whole` has the values of the step's fetches, and then those of the `boundary`.
        """
        count = len(self._step.fetches)
        split = trial.split(self._plan, self._given, [*self._step.fetches, *self.boundary])
        noise = differences.noise_among(whole.fetched[count:])
        pairs = zip(split.fetched[count:], whole.fetched[count:])
        is_suspect = any(differences.difference(*pair, self._precision, noise) for pair in pairs)
        if is_suspect:
            if not may_search():
                raise Postponed
            finding = self._first_op_to_differ(trial)
            if finding is not None:
                return finding
        if self._difference_in_results(split, whole, before) is None:
            return None
        given = dict(zip(self.twins(self.boundary), split.fetched[count:]))
        fetches = self._literal.fetches
        again = trial.whole(self._literal, fetches, given)
        again = again._replace(fetched=[given.get(*pair) for pair in zip(fetches, again.fetched)])
        finding = self._difference_in_results(split, again, before)
        if finding is not None and not is_suspect:
            return self._first_op_to_differ(trial) or finding
        return finding

    def _difference_in_results(
        self, split: Outcome, whole: Outcome, before: Mapping[str, np.ndarray]
    ) -> Finding | None:
        for tensor, ours, theirs in zip(self._step.fetches, split.fetched, whole.fetched):
            how = differences.difference(ours, theirs, self._precision)
            if how is not None and not self._is_a_variable(tensor):
                return Finding(tensor.node.op, how)
        for node in self._literal.order:
            for variable in self._literal.written_by(node):
                ours, theirs = (each.variables[variable.name] for each in (split, whole))
                how = differences.difference(
                    ours, theirs, self._precision, base=before[variable.name]
                )
                if how is not None:
                    return Finding(node.op, f"in what it writes to {variable.name}, {how}")
        return None

    def _is_a_variable(self, tensor: Out) -> bool:
        """Whether it is a ref variable's memory, which TensorFlow may fetch at any moment."""
        while tensor.node.type in nodes.IDENTITIES:
            tensor = tensor.node.inputs[0]
        return is_ref(tensor.dtype)

    def _batches(self) -> list[list[Out]]:
        """The results of split ops, in order, and only so many at once as memory allows."""
        facts, sizes = self._plan.program.facts, {}
        for node, candidate in self._plan.assignment.items():
            is_partial = any(isinstance(each, Partial) for each in candidate.outputs)
            if candidate.is_split or is_partial or node.type in (*nodes.EXITS, *nodes.MERGES):
                for output in filter(self._can_be_fetched, node.outputs):
                    sizes[output] = cost.bytes_of(facts.of(output), output.dtype)
        most = max(_LEAST_BYTES_AT_ONCE, sum(sizes.values()) // _BATCHES)
        return variables.batches(list(sizes), sizes.__getitem__, most)

    def _after_split_work(self) -> set[Node]:
        """The nodes whose results may be rounded differently when the step is split."""
        found: set[Node] = set()
        for node, candidate in self._plan.assignment.items():
            follows = any(given.node in found for given in node.inputs)
            if follows or candidate.is_split or node.type in nodes.EXITS:
                found.add(node)
        return found

    def _first_op_to_differ(self, trial: Trial) -> Finding | None:
        affected = self._after_split_work()
        for batch in self._batches():
            read = [given for tensor in batch for given in tensor.node.inputs]
            tensors = list(dict.fromkeys([*batch, *filter(self._can_be_fetched, read)]))
            split = dict(zip(tensors, trial.split(self._plan, self._given, tensors).fetched))
            # Any other may be a view of a ref variable, which is fetched after its update.
            passed = [t for t in tensors if t.node in affected and not self._is_a_variable(t)]
            given = dict(zip(self.twins(passed), [split[tensor] for tensor in passed]))
            whole = trial.whole(self._literal, self.twins(batch), given)
            usual_noise = differences.noise_among(list(split.values()))
            for tensor, theirs in zip(batch, whole.fetched):
                node = tensor.node
                terms = [split[each] for each in node.inputs if each in split]
                noise, precision = differences.noise_from(terms), self._precision
                if len(terms) < len(node.inputs) and (node.type in nodes.FLOW or not node.tensors):
                    # It stands for many ops, whose rounding adds up.
                    noise, precision = usual_noise, differences.COARSE
                how = differences.difference(split[tensor], theirs, precision, noise)
                if how is not None:
                    return Finding(node.op, how)
        return None
