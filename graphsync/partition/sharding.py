"""Rewrites an assignment for variables of which each worker holds only a share.

An optimizer treats each element by itself, so its ops run on the shares. Any other op gets the
variable gathered, with two exceptions. A lookup in a table fetches just its rows. And a product
with few rows uses the weight where it lies, as its activations are less to move.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from graphsync.analysis import ancestry, op_types, share_rules
from graphsync.compat import tf
from graphsync.partition import sizes
from graphsync.partition.assignment import Assignment
from graphsync.partition.candidates import Candidate
from graphsync.partition.definitions import is_ref
from graphsync.partition.inference.facts import Facts
from graphsync.partition.layouts import REPLICATED, SUM, Layout, Share
from graphsync.partition.step import accesses, nodes, roles
from graphsync.partition.step.nodes import TOP_LEVEL, Node, Out
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step

READ_THE_SHAPE = roles.READ_THE_SHAPE | {"VariableShape"}
ASK_IF_INITIALIZED = ("IsVariableInitialized", "VarIsInitializedOp")
_ELEMENTWISE = share_rules.ELEMENTWISE | {"Reshape", "Switch", "Merge"}
_PASS_ON = (*nodes.SWITCHES, *nodes.IDENTITIES, "ReadVariableOp")
_DENSE_ARGUMENTS = ("grad", "delta", "value")


class NeedsWhole(Exception):
    """The step does something with that variable that its shares do not allow."""

    def __init__(self, variable: Node, user: Node) -> None:
        super().__init__(f"{user.type} needs the whole of {variable.name}")
        self.name = variable.name


class Update(NamedTuple):
    """One of an optimizer's own kernels. Its first inputs are the variable and the slots."""

    variable: Node
    slots: Sequence[Node]
    gradient: int  # Which of its inputs.

    @property
    def layout(self) -> Share:
        return Share(tuple(tf.TensorShape(self.variable.attr("shape")).as_list()))


def update_of(node: Node) -> Update:
    args = node.definition.op_def.input_arg
    held = [g.node for g, arg in zip(node.inputs, args) if arg.is_ref or g.dtype == tf.resource]
    return Update(held[0], held[1:], [arg.name for arg in args].index("grad"))


def slots_worth_sharing(step: Step, assignment: Assignment) -> dict[str, Share]:
    """The slots that update faster in shares: nothing else needs them or their gradient."""
    if any(node.role is Role.EFFECT for node in assignment):
        return {}  # It might wait for a run that needs the slots, which waits for the workers.
    found: dict[str, Share] = {}
    for node in assignment:
        if node.type in op_types.ADAPTIVE_UPDATES and node.scope is TOP_LEVEL:
            update = update_of(node)
            gradient = node.inputs[update.gradient]
            own = [*(slot.outputs[0] for slot in update.slots), gradient]
            if (
                all(each.role is Role.VARIABLE for each in [update.variable, *update.slots])
                and all(len(step.readers[each]) == 1 and each not in step.fetches for each in own)
                and assignment[gradient.node].outputs[gradient.port] == SUM
                and (tf.TensorShape(update.variable.attr("shape")).num_elements() or 0) > 1
            ):
                found.update((slot.name, update.layout) for slot in update.slots)
    return found


def sparse_places(node: Node) -> tuple[int, int] | None:
    """Which input of a write to some rows has their ids, and which has their values."""
    names = [arg.name for arg in node.definition.op_def.input_arg]
    values = [name for name in ("grad", "updates") if name in names]
    if "indices" not in names or not values or "ScatterNd" in node.type:
        return None
    return names.index("indices"), names.index(values[0])


def summed_axes(product: Node) -> tuple[int, int]:
    """The axis that a MatMul sums over, in each of its operands."""
    first = 0 if product.attr("transpose_a") else 1
    second = 1 if product.attr("transpose_b") else 0
    return first, second


def spread(step: Step, facts: Facts, given: Assignment, shares: Mapping[str, Share]) -> Assignment:
    """The assignment, changed for variables that are split. `shares` has their layouts, by name."""
    if not any(variable.name in shares for variable in step.variables):
        return given
    spreader = _Spreader(step, facts, given, shares)
    spreader.ask_backward()
    spreader.choose_forward()
    spreader.refuse_stale_gathers()
    return spreader.chosen


class _Spreader:
    def __init__(
        self, step: Step, facts: Facts, given: Assignment, shares: Mapping[str, Share]
    ) -> None:
        self.chosen = dict(given)
        self._step, self._facts, self._shares = step, facts, shares
        self._asked: dict[Node, Sequence[Layout]] = {}  # By the ops that lead only to an update.
        self._wanted: dict[Node, Share] = {}  # The layout of those ops' results.
        self._used_in_place: dict[Any, Share] = {}  # The layouts of such weights, by their shape.

    def _share_behind(self, tensor: Out) -> Share | None:
        """The layout of the split variable that the tensor is a reference to or a handle of."""
        if not ancestry.is_link(tensor.dtype):
            return None
        variable = self._step.handles.variable_of(tensor)
        return None if variable is None else self._shares.get(variable.name)

    def _refusal(self, node: Node) -> NeedsWhole:
        link = next(given for given in node.inputs if self._share_behind(given))
        variable = self._step.handles.variable_of(link)
        assert variable is not None
        return NeedsWhole(variable, node)

    # From the updates back.

    def ask_backward(self) -> None:
        for node in reversed(list(self._facts.nodes)):
            if node.role is Role.WRITE:
                if any(map(self._share_behind, node.inputs)):
                    self._asked[node] = self._inputs_of_write(node)
            elif node.role is Role.PLAIN and node.dtypes and not node.scope.frames:
                results = node.outputs if node.type == "Switch" else node.outputs[:1]
                wanted = self._wanted_of(results)
                if wanted is not None:
                    self._ask_of(node, wanted)

    def _ask_of(self, node: Node, wanted: Share) -> None:
        """Has an op give only the share that its readers want, if it can."""
        is_whole = self.chosen[node].outputs[0] is REPLICATED
        if (wanted.by_rows and self._sums_rows(node)) or (is_whole and self._is_product(node)):
            self._wanted[node] = wanted
        elif is_whole:
            inputs = self._elementwise_inputs(node, wanted)
            if inputs is not None:
                self._wanted[node], self._asked[node] = wanted, inputs

    def _wanted_of(self, tensors: Sequence[Out]) -> Share | None:
        """The share that all their readers ask for. A sum of all elements goes along with any."""
        found = set()
        for tensor in tensors:
            for reader, place in self._step.readers.get(tensor, ()):
                is_content = reader.type in READ_THE_SHAPE or self._reduces_all(reader)
                if reader in self._facts.nodes and not is_content:
                    found.add(self._asked[reader][place] if reader in self._asked else REPLICATED)
        layout = found.pop() if len(found) == 1 else None
        return layout if isinstance(layout, Share) else None

    def _inputs_of_write(self, node: Node) -> list[Layout]:
        names = [arg.name for arg in node.definition.op_def.input_arg]
        own = [self._share_behind(given) for given in node.inputs]
        layout = next(filter(None, own))
        args = zip(node.inputs, node.definition.op_def.input_arg, own)
        held = [share for given, arg, share in args if arg.is_ref or given.dtype == tf.resource]
        if not held or all(share is None for share in held):  # It only takes a value from one.
            return [REPLICATED] * len(own)
        is_dense = node.type in share_rules.DENSE_WRITES
        is_sparse = layout.by_rows and sparse_places(node) is not None
        has_whole_weights = node.type in op_types.ADAPTIVE_UPDATES and held[0] is None
        has_whole_weights &= not layout.by_rows and node.inputs[0].node.role is Role.VARIABLE
        is_alike = set(held[1:] if has_whole_weights else held) == {layout}
        if node.scope.frames or not is_alike or not (is_dense or is_sparse):
            raise self._refusal(node)
        if is_sparse:
            return [*(layout for _ in held), *[REPLICATED] * (len(own) - len(held))]
        place = next(place for place, name in enumerate(names) if name in _DENSE_ARGUMENTS)
        is_assignment = node.type in op_types.ASSIGNMENTS  # It may change the variable's shape.
        if is_assignment and self._facts.of(node.inputs[place]).dims != layout.shape:
            raise self._refusal(node)
        inputs: list[Layout] = [REPLICATED] * len(own)
        inputs[: len(held)] = [share or REPLICATED for share in held]
        inputs[place] = layout
        return inputs

    def _elementwise_inputs(self, node: Node, layout: Share) -> list[Layout] | None:
        """The layouts of the inputs with which an elementwise op works on that share, if it can."""
        own = self._facts.nodes[node]
        if node.type not in _ELEMENTWISE or node.scope.frames or node.role is not Role.PLAIN:
            return None
        if own.outputs[0].dims != layout.shape or node.dtypes[0] == tf.resource:
            return None
        data = node.inputs[:1] if node.type == "Reshape" else node.inputs
        dims = [self._facts.of(t).dims if self._facts.is_taken(t) else layout.shape for t in data]
        in_shares = share_rules.inputs_in_shares(dims, layout.shape)
        if in_shares is None:
            return None
        inputs: list[Layout] = [REPLICATED] * len(node.inputs)
        for place, (given, is_share) in enumerate(zip(data, in_shares)):
            if is_share:
                if is_ref(given.dtype) and not self._share_behind(given):
                    return None
                inputs[place] = layout
        return inputs

    def _reduces_all(self, node: Node) -> bool:
        if (
            node.type not in share_rules.REDUCTIONS
            or node.scope.frames
            or node not in self._facts.nodes
        ):
            return False
        dims = self._facts.of(Out(node)).dims
        is_whole = self.chosen[node].outputs[0] is REPLICATED
        return is_whole and share_rules.is_single(dims)

    def _sums_rows(self, node: Node) -> bool:
        """Whether it makes a sparse gradient dense."""
        return (
            node.type == "UnsortedSegmentSum"
            and len(self._facts.of(node.inputs[1]).dims or ()) == 1
        )

    # From the variables on.

    def choose_forward(self) -> None:
        for node in self._facts.nodes:
            if node.role is Role.VARIABLE:
                if node.name in self._shares:
                    self.chosen[node] = Candidate((), [self._shares[node.name]])
                continue
            present = [
                self.chosen[given.node].outputs[given.port] if self._facts.is_taken(given) else None
                for given in node.inputs
            ]
            candidate = self._candidate(node, present)
            if candidate is not None:
                self.chosen[node] = candidate
            for given, layout in zip(node.inputs, self.chosen[node].inputs):
                is_handed_on = given.dtype == tf.resource or any(map(is_ref, node.dtypes))
                if is_handed_on and node.role is not Role.WRITE:
                    if self._share_behind(given) not in (None, layout):
                        raise self._refusal(node)

    def _candidate(self, node: Node, present: Sequence[Layout | None]) -> Candidate | None:
        old, first = self.chosen[node], present[0] if present else None
        if node.role is Role.WRITE:
            inputs = self._asked.get(node)
            return None if inputs is None else Candidate(inputs, [inputs[0]] * len(node.dtypes))
        if node.scope.frames or node.role is not Role.PLAIN:
            return None
        if node in self._wanted and self._sums_rows(node):
            return Candidate([REPLICATED] * len(node.inputs), [self._wanted[node]])
        if self._is_product(node):
            return self._product_candidate(node, present)
        shares = [each for each in present if isinstance(each, Share)]
        if node.type in READ_THE_SHAPE or node.type in ASK_IF_INITIALIZED:
            kept: list[Layout] = [
                p if isinstance(p, Share) else own for p, own in zip(present, old.inputs)
            ]
            return old._replace(inputs=kept)
        if self._reduces_all(node):
            layout = first if isinstance(first, Share) else self._wanted_of(node.inputs[:1])
            return None if layout is None else old._replace(inputs=[layout, *old.inputs[1:]])
        if (
            isinstance(first, Share)
            and self._share_behind(node.inputs[0])
            and node.type in _PASS_ON
        ):
            return Candidate(
                [first, *[REPLICATED] * (len(node.inputs) - 1)], [first] * len(node.dtypes)
            )
        if isinstance(first, Share) and first.by_rows and self._looks_up_rows(node):
            if old.inputs[0] is REPLICATED:
                return old._replace(inputs=[first, *old.inputs[1:]])
        layout = self._wanted.get(node) or next(iter(shares), None)
        if layout is None or list(old.outputs[:1]) not in ([REPLICATED], [SUM]):
            return None
        inputs = self._elementwise_inputs(node, layout)
        if inputs is None:
            return None
        return Candidate(
            inputs, [layout, layout if node.type == "Switch" else REPLICATED][: len(node.dtypes)]
        )

    def _is_product(self, node: Node) -> bool:
        """Whether it is a MatMul whose operands are proven to match, which shares would hide."""
        if node.type != "MatMul" or not node.dtypes[0].is_floating:
            return False
        first, second = (fact.dims or () for fact in self._facts.nodes[node].inputs)
        axes = summed_axes(node)
        return len(first) == len(second) == 2 and first[axes[0]] == second[axes[1]]

    def _product_candidate(self, node: Node, present: Sequence[Layout | None]) -> Candidate | None:
        """A weight, or its gradient, stays in shares if the other two matrices are less to move."""
        own = self._facts.nodes[node]
        shapes = [fact.dims or () for fact in [*own.inputs, *own.outputs]]
        elements = [sizes.estimate(sizes.product(shape)) for shape in shapes]

        def outweighs_the_others(place: int) -> bool:
            return elements[place] > 2 * (sum(elements) - elements[place])  # As in an all-reduce.

        for place, layout in enumerate(present):
            if isinstance(layout, Share) and outweighs_the_others(place):
                self._used_in_place[layout.shape] = layout
                inputs: list[Layout] = [REPLICATED, REPLICATED]
                inputs[place] = layout
                return Candidate(inputs, [REPLICATED])
        gradient = self._wanted.get(node)
        if gradient is None and outweighs_the_others(2):
            gradient = self._used_in_place.get(shapes[2])
        if gradient is None or gradient.shape != shapes[2]:
            return None
        return Candidate([REPLICATED, REPLICATED], [gradient])

    def _looks_up_rows(self, node: Node) -> bool:
        if node.type not in op_types.LOOKUPS or node.attr("batch_dims", 0):
            return False
        return node.type != "GatherV2" or self._facts.of(node.inputs[2]).value == (0,)

    def refuse_stale_gathers(self) -> None:
        """Refuses to gather a variable after a write: the copy would be from before the write."""
        written = set()
        for node, variable, is_write in accesses.find(self._step.order, self._step.handles):
            if node in self._facts.nodes and variable.name in self._shares:
                has_share = any(isinstance(each, Share) for each in self.chosen[node].inputs)
                if variable in written and not has_share:
                    raise NeedsWhole(variable, node)
                if is_write:
                    written.add(variable)
