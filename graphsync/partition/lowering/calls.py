"""Builds the chief's ops that have state, so that a run can be repeated with the same results."""

from __future__ import annotations

import enum
from typing import Sequence

from graphsync.compat import tf
from graphsync.partition.definitions import is_fetchable
from graphsync.partition.lowering.lowered import Call, Purpose
from graphsync.partition.lowering.writer import Who, Writer, tensor_of
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step import nodes, roles
from graphsync.partition.step.nodes import Node
from graphsync.partition.step.roles import Role


class Mode(enum.Enum):
    RUN = "the ops run"
    RECORD = "they run, and all their outputs are kept"
    KEEP = "a draw or a Python function runs once, and from then on gives what was kept"
    REPLAY = "none runs: they give what was kept"


def is_called(node: Node) -> bool:
    """Whether its outputs depend on more than its inputs and the variables, or it has an effect."""
    if node.role not in (Role.DRAW, Role.EFFECT, Role.ON_CHIEF) or roles.is_handle(node):
        return False
    return roles.has_state(node) and all(is_fetchable(dtype) for dtype in node.dtypes)


class Calls:
    def __init__(self, writer: Writer, mode: Mode) -> None:
        self.found: dict[str, Call] = {}  # By the name of the PyFunc.
        self._writer, self._mode = writer, mode

    def add(
        self,
        call: Call,
        inputs: Sequence[Ref] = (),
        dtypes: Sequence[tf.DType] = (),
        name: str | None = None,
        after: Sequence[str] = (),
    ) -> str:
        with self._writer.placed(self._writer.frames):
            name = self._writer.act(
                "PyFunc",
                *inputs,
                name=name,
                who=Who.CHIEF,
                after=after,
                token="",
                Tout=tuple(dtypes),
            )
        self.found[name] = call
        return name

    def build(self, node: Node, name: str, inputs: Sequence[Ref], after: Sequence[str]) -> None:
        """Builds the node on the chief, under that name."""
        writer = self._writer
        if is_called(node) and node.type not in roles.ONLY_TALK:
            writer.in_turns.update(node.scope.frames)
        if not is_called(node):
            self._copy(node, name, inputs, after)
        elif self._mode is Mode.REPLAY and node.type == "Print":
            writer.act("Identity", inputs[0], name=name, who=Who.CHIEF, after=after)
        elif self._mode is Mode.REPLAY:
            waits = [*after, *self.anchors(node, inputs, Who.CHIEF)]
            self.add(Call(Purpose.REPLAY, node), (), node.dtypes, name, waits)
        elif self._is_kept(node):
            purpose = Purpose.DRAW if node.role is Role.DRAW else Purpose.PYTHON
            self.add(Call(purpose, node), inputs, node.dtypes, name, after)
        elif self._mode is Mode.RECORD and node.dtypes and node.type != "Print":
            own = writer.name(node.type)
            self._copy(node, own, inputs, after)
            outputs = [Ref(tensor_of(own, port), dtype) for port, dtype in enumerate(node.dtypes)]
            record = self.add(Call(Purpose.RECORD, node), outputs)
            writer.act("IdentityN", *outputs, name=name, who=Who.CHIEF, after=[record])
        else:
            self._copy(node, name, inputs, after)

    def _is_kept(self, node: Node) -> bool:
        if node.role is Role.DRAW:
            return self._mode is Mode.KEEP or roles.is_seeded(node)
        return node.type in roles.PYTHON_CALLS

    def _copy(self, node: Node, name: str, inputs: Sequence[Ref], after: Sequence[str]) -> None:
        names = [each.name for each in inputs] + ["^" + each for each in after]
        self._writer.write(node.definition, name, names, Who.CHIEF)

    def anchors(self, node: Node, inputs: Sequence[Ref], who: Who) -> list[str]:
        """What to wait for, to run just when `node` would. Only its output tells a Switch's way."""
        return [
            self._writer.op("Identity", tensor, who=who).name
            if given.node.type in nodes.SWITCHES
            else tensor.name
            for given, tensor in zip(node.inputs, inputs)
        ]
