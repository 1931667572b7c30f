"""Tells which nodes hold or change state, and which only the chief can run."""

from __future__ import annotations

import enum
import functools
from typing import Iterable, NamedTuple, Sequence

from graphsync.analysis.ancestry import VARIABLES, is_link, is_write_type
from graphsync.compat import Operation, tf
from graphsync.partition import rules
from graphsync.partition.definitions import Definition, is_fetchable, is_number, is_ref
from graphsync.partition.step import handles as handles_module
from graphsync.partition.step.handles import CONTAINER_PREFIXES, Handles
from graphsync.partition.step.nodes import FLOW, IDENTITIES, Node, Unsplittable


class Role(enum.Enum):
    PLAIN = "computes from its inputs alone, on any worker"
    VARIABLE = "a variable, of which every worker has a copy"
    WRITE = "changes a variable, on every worker alike"
    CONTAINER = "an op of a TensorArray, a TensorList, a stack or an optional"
    DRAW = "draws random numbers"
    ON_CHIEF = "needs the script's process, and may be run again"
    EFFECT = "needs the script's process, and must run exactly once"


READ_THE_SHAPE = frozenset(("Shape", "ShapeN", "Size", "Rank"))
PYTHON_CALLS = ("PyFunc", "PyFuncStateless")
_READS = frozenset(
    "ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp "
    "IsVariableInitialized".split()
)
_RARE_WRITES = ("ResourceCountUpTo", "ResourceStridedSliceAssign")
_PASS_ON = FLOW | IDENTITIES
ONLY_TALK = ("Assert", "Print", "PrintV2")
ONLY_LOOK_UP = ("LookupTableFind", "LookupTableSize")


class _Traits(NamedTuple):
    has_state: bool
    is_random: bool
    needs_the_script: bool  # Its kernel, or a function that it calls, is only in that process.
    writes_refs: bool
    gives_numbers: bool


@functools.lru_cache(maxsize=4096)
def _traits(definition: Definition) -> _Traits:
    op_def, op_type = definition.op_def, definition.type
    gives_numbers = all(is_number(dtype) and not is_ref(dtype) for dtype in definition.dtypes)
    if op_def is None or op_type in _PASS_ON:
        return _Traits(False, False, False, False, gives_numbers)
    attrs = {attr.name: attr.type for attr in op_def.attr}
    needs_the_script = not hasattr(tf.raw_ops, op_type) or "PyFunc" in op_type
    needs_the_script |= any("func" in kind for kind in attrs.values())
    is_random = "seed" in attrs and "shared_name" not in attrs and rules.draws_numbers(definition)
    has_state = is_random or "PyFunc" in op_type
    has_state |= op_def.is_stateful and op_type not in rules.KEEP_NO_STATE
    writes_refs = any(arg.is_ref for arg in op_def.input_arg) and op_type not in _READS
    return _Traits(has_state, is_random, needs_the_script, writes_refs, gives_numbers)


def has_state(node: Node) -> bool:
    """Whether it may give another result, or have another effect, when it is run again."""
    return _traits(node.definition).has_state and not node.type.startswith(CONTAINER_PREFIXES)


def is_random(node: Node) -> bool:
    return _traits(node.definition).is_random


def is_seeded(node: Node) -> bool:
    return is_random(node) and bool(node.attr("seed") or node.attr("seed2"))


def is_handle(node: Node) -> bool:
    """Whether it stands for a queue, an iterator or a table."""
    if node.inputs or len(node.dtypes) != 1 or node.type in VARIABLES:
        return False
    dtype = node.dtypes[0]
    return (is_ref(dtype) or not is_fetchable(dtype)) and not node.type.startswith("Optional")


def may_be_repeated(node: Node) -> bool:
    """Whether running it once more changes nothing that a later op or run can see."""
    if _traits(node.definition).writes_refs:
        return node.type.startswith(ONLY_LOOK_UP)
    if not has_state(node) or is_handle(node) or node.type in (*VARIABLES, *_READS, *ONLY_TALK):
        return True
    return node.type.startswith(ONLY_LOOK_UP) or (is_random(node) and not is_seeded(node))


def shows_when_run(node: Node) -> bool:
    """Whether the script could tell if it were left out, though nothing reads its outputs."""
    return node.type in ONLY_TALK or not may_be_repeated(node)


def _role_with_variable(node: Node) -> Role | None:
    if node.type in _PASS_ON or node.type in _READS:
        return Role.PLAIN
    if any(given.dtype == tf.resource for given in node.inputs):
        if not (is_write_type(node.type) or node.type in _RARE_WRITES):
            raise Unsplittable(f"{node.type} takes a variable, and may change it", node)
    elif not _traits(node.definition).writes_refs:
        return None
    if _traits(node.definition).needs_the_script:
        raise Unsplittable(f"{node.type} is the script's own op, and changes a variable", node)
    return Role.WRITE


def _role(node: Node, handles: Handles, containers: set[object]) -> Role:
    if node.type in VARIABLES:
        return Role.VARIABLE
    if any(map(handles.variable_of, node.inputs)):
        role = _role_with_variable(node)
        if role is not None:
            return role
    if node.type == "TemporaryVariable":
        raise Unsplittable("it has a temporary variable", node)
    others = [
        each
        for each in [*node.inputs, *node.outputs]
        if not is_number(each.dtype) or (is_ref(each.dtype) and not handles.variable_of(each))
    ]
    if others and all(handles.find(each) in containers for each in others):
        return Role.PLAIN if node.type in _PASS_ON else Role.CONTAINER
    traits = _traits(node.definition)
    if traits.is_random:
        return Role.DRAW
    if not may_be_repeated(node):
        return Role.EFFECT
    return Role.ON_CHIEF if others or traits.has_state or traits.needs_the_script else Role.PLAIN


def assign(order: Sequence[Node]) -> Handles:
    """Sets each node's `role`."""
    special = {node for node in order if not _traits(node.definition).gives_numbers}
    near = [n for n in order if n in special or any(each.node in special for each in n.inputs)]
    handles = handles_module.link(near)
    containers = handles_module.containers_of_numbers(near, handles)
    for node in near:
        node.role = _role(node, handles, containers)
    by_definition: dict[Definition, Role] = {}
    for node in order:
        if node.role is None:
            if node.definition not in by_definition:
                by_definition[node.definition] = _role(node, handles, containers)
            node.role = by_definition[node.definition]
    return handles


def written_by(ops: Iterable[Operation]) -> set[str]:
    """The names of the variables that a run of these ops of the script's may change."""
    names = set()
    for op in ops:
        if op.type in _PASS_ON or op.type in _READS:
            continue
        links = [tensor for tensor in op.inputs if is_link(tensor.dtype)]
        if links and not any(arg.is_ref for arg in op.op_def.input_arg):
            links = [tensor for tensor in links if tensor.dtype == tf.resource]
        seen = {tensor.op for tensor in links}
        stack = list(seen)
        while stack:
            source = stack.pop()
            if source.type in VARIABLES:
                names.add(source.name)
            fresh = {t.op for t in source.inputs if is_link(t.dtype)} - seen
            seen |= fresh
            stack += fresh
    return names
