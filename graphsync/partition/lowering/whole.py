"""Copies a literal step for the chief alone, with no rule applied. Plans are compared with it."""

from __future__ import annotations

from typing import Collection, Sequence

from graphsync.partition.layouts import ON_CHIEF
from graphsync.partition.lowering import calls as calls_module
from graphsync.partition.lowering.calls import Calls, Mode
from graphsync.partition.lowering.lowered import Lowered, is_shared
from graphsync.partition.lowering.waiting import Waiting
from graphsync.partition.lowering.writer import Who, Writer, tensor_of
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step import nodes
from graphsync.partition.step.nodes import Out
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step


def lower(
    step: Step, prefix: str, mode: Mode, fetches: Sequence[Out], given: Collection[Out] = ()
) -> Lowered:
    """The nodes for a copy of the step.

    The readers of the `given` tensors get what is fed under those names, in place of them.
    A replay takes the uses of each variable in a plan's order. Otherwise they race as they may.
    """
    writer = Writer(prefix)
    calls = Calls(writer, mode)
    shared = [node for node in step.order if is_shared(node)]
    names = {node: prefix + node.name for node in step.order}
    names.update((node, node.name) for node in shared)
    feeds, fed = [], {}
    for name, node in step.inputs.items():
        shape = node.tensors[0].shape
        placeholder = writer.placeholder(
            node.dtypes[0], None if shape.ndims is None else shape.as_list()
        )
        names[node] = placeholder.name
        feeds.append((name, placeholder.name, ON_CHIEF))
    for tensor in given:
        fed[tensor] = writer.placeholder(tensor.dtype, None)
        feeds.append((tensor.name, fed[tensor].name, ON_CHIEF))

    def own(tensor: Out) -> Ref:
        return Ref(tensor_of(names[tensor.node], tensor.port), tensor.dtype)

    waiting = Waiting(writer, step.order, lambda predicate: fed.get(predicate) or own(predicate))
    for node in step.order:
        if node.type == nodes.INPUT or names[node] == node.name:
            continue
        writer.frames, writer.colocation = node.scope.frames, node.colocation
        inputs = [fed.get(each) or own(each) for each in node.inputs]
        after = [names[control] for control in node.controls]
        if mode is Mode.REPLAY:
            for earlier in step.after.get(node, ()):
                after += waiting.for_node(names[earlier], earlier.scope, node.scope)
            if node.role is Role.WRITE:
                writer.in_turns.update(node.scope.frames)
        if calls_module.is_called(node):
            calls.build(node, names[node], inputs, after)
        else:
            sources = [each.name for each in inputs] + ["^" + each for each in after]
            writer.write(node.definition, names[node], sources, Who.CHIEF)
    writer.finish()
    targets = [names[node] for node in step.targets]
    fetched = [own(tensor).name for tensor in fetches]
    on_chief = {names[node] for node in step.order}
    return Lowered(prefix, writer.graphs, feeds, fetched, targets, calls.found, shared, on_chief)
