"""Keeps the variables of different graphs apart, and frees those of graphs that are gone.

A server knows a variable by its name alone, and keeps it for ever.
"""

from __future__ import annotations

import gc
import weakref
from typing import Iterable, Sequence, Tuple

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.compat import BaseSession, Graph, Operation, tf
from graphsync.ops.lowering import extension, runs
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.graph_state import GraphState, state_of
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.util.errors import MismatchError

_TABLES = ("MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
RESOURCES = (*VARIABLES, *_TABLES, *(table + "V2" for table in _TABLES))


Key = Tuple[bytes, bytes]  # A resource's container and name, which are the same on all workers.


class _Resources:
    """The resources that one graph has on the servers, which outlive it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = weakref.ref(graph)
        self.nodes: dict[Key, tf.NodeDef] = {}


class Containers(runs.Observer):
    """The nth graph to use a name gets the nth container for it, unless the script gives one."""

    job: Job

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.on_ps: dict[str, int] = {}
        self.chiefs: dict[str, int] = {}
        self._resources = _Resources(state.graph)

    def note(self, node: tf.NodeDef) -> None:
        """Notes a resource that is to be freed when the graph has gone."""
        if not self._resources.nodes:
            self.job.resources.append(self._resources)
        name = node.attr["shared_name"].s or node.name.encode()
        self._resources.nodes[node.attr["container"].s, name] = node

    def prepare(self, sess: BaseSession, ops: Sequence[Operation]) -> None:
        shared = {variable.op for variable in self.state.shared_variables.values()}
        if sess.sess_str:
            for op in ops:
                if op.type in RESOURCES and not op.get_attr("container") and op not in shared:
                    is_on_ps = tf.DeviceSpec.from_string(op.device).job == "ps"
                    key = f"{op.name} on a ps" if is_on_ps else op.name
                    number = self.chiefs.get(key, self.job.resource_uses[key])
                    self.job.resource_uses[key] = number + 1
                    if is_on_ps:
                        self.on_ps[key] = number
                    if number:
                        compat.set_container(op, f"graphsync{number}")
                    if not op.inputs and op.type not in _TABLES:  # Those cannot be destroyed.
                        self.note(op.node_def)


def note_resources(state: GraphState, nodes: Iterable[tf.NodeDef]) -> None:
    for node in nodes:
        state.observers[Containers].note(node)


def unused_on_ps(job: Job, graph: Graph) -> list[Key]:
    """What this worker's graphs that are gone have left on the ps. `graph` is the present one."""
    if any(each.graph() is not graph for each in job.resources):
        gc.collect()  # A graph has cycles.
    gone = [each for each in job.resources if each.graph() is None]
    return [key for each in gone for key, node in each.nodes.items() if _is_on_ps(node)]


def are_used(job: Job, keys: Sequence[Key]) -> list[bool]:
    used = {key for each in job.resources if each.graph() is not None for key in each.nodes}
    return [key in used for key in keys]


def free(job: Job, sess: BaseSession, unused_by_all: Sequence[Key]) -> None:
    """Frees the resources of graphs that are gone: this worker's own, and on the chief the ps's."""
    nodes, ends, unused = Extension(), [], set(unused_by_all)
    for each in [each for each in job.resources if each.graph() is None]:
        for key, node in list(each.nodes.items()):
            if key in unused or not _is_on_ps(node):
                del each.nodes[key]
                if job.group.is_chief or not _is_on_ps(node):
                    ends += _add_freeing(nodes, node, key[1], job.group.device)
        if not each.nodes:
            job.resources.remove(each)
    if ends:
        with tf.Session(sess.sess_str, tf.Graph(), compat.config_of(sess)) as scratch:
            compat.extend_session(scratch, nodes.graph_def)
            extension.make_callable(scratch, targets=ends)()


def _is_on_ps(node: tf.NodeDef) -> bool:
    return tf.DeviceSpec.from_string(node.device).job == "ps"


def _add_freeing(nodes: Extension, given: tf.NodeDef, name: bytes, device: str) -> list[str]:
    node = nodes.graph_def.node.add(name=f"{nodes.prefix}{len(nodes.graph_def.node)}", op=given.op)
    node.device = given.device or device
    for key in set(given.attr) - {compat.COLOCATION}:
        node.attr[key].CopyFrom(given.attr[key])
    node.attr["shared_name"].s = name
    if node.op in ("Variable", "VariableV2"):  # Nothing destroys these, but they can be emptied.
        return [nodes.assign(node, nodes.constant([], node.device, extension.dtype_of(node)))]
    return [nodes.add("DestroyResourceOp", [node.name], node.device, ignore_lookup_error=True)]


def chosen(graph: Graph) -> dict[str, int]:
    containers = state_of(graph).observers.get(Containers)
    return containers.on_ps if containers else {}


def follow_chief(graph: Graph, chiefs: dict[str, int]) -> None:
    """Takes over the chief's containers, as it may have run graphs that this worker has not."""
    for key, number in chosen(graph).items():
        if chiefs.get(key, number) != number:
            raise MismatchError(
                f"the workers have run different numbers of graphs with a variable {key}, and so "
                "mean different ones. Build each graph under a tf.container of its own."
            )
    if chiefs:
        state_of(graph).observers[Containers].chiefs = dict(chiefs)
