"""Building and editing graphs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import uuid
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import script_ops

from graphsync.compat.classes import Graph, Operation, Tensor
from graphsync.compat.control_flow import is_branch, is_eager_outside, nested_graphs
from graphsync.compat.versions import VERSION

_CPU = "/device:CPU:0"


def outermost_graph() -> Graph:
    """The graph that one `Session.run`, or one call of a `tf.function` in eager code, executes.

    A function that another calls counts by itself, as it may be called from elsewhere too.
    """
    graphs = list(nested_graphs())
    functions = [graph for graph in graphs if graph.building_function and not is_branch(graph)]
    return functions[0] if functions and is_eager_outside() else graphs[-1]


@contextlib.contextmanager
def placed_on(device: str | None) -> Iterator[None]:
    """Builds ops on exactly `device`, despite open scopes and colocations, unless it is None.

    Eager ops know no tasks, so for them only the CPU counts.
    """
    with contextlib.ExitStack() as scopes:
        if tf.executing_eagerly():
            if device and device.endswith(_CPU):
                scopes.enter_context(tf.device(_CPU))
        elif device is not None:
            graph = tf.get_default_graph()
            scopes.enter_context(graph.colocate_with(None, ignore_existing=True))
            scopes.enter_context(graph.device(None))
            scopes.enter_context(graph.device(device))
        yield


@contextlib.contextmanager
def unfinalized(graph: Graph) -> Iterator[None]:
    """Builds ops at the top level of `graph`, even if it has been finalized."""
    with graph._lock:  # Another thread may be exporting it, and would trip over a half-made node.
        finalized = graph.finalized
        graph._unsafe_unfinalize()
        try:
            with graph.as_default(), graph.control_dependencies(None):
                yield
        finally:
            if finalized:
                graph.finalize()


def copy_op(op: Operation, inputs: Sequence[Tensor]) -> Operation:
    """Copies an op into the default graph, with no device and no colocation."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    dtypes = [tensor.dtype for tensor in op.outputs]
    return tf.get_default_graph()._create_op_internal(op.type, list(inputs), dtypes, attrs=attrs)


def copy_of(tensor: Tensor) -> Tensor:
    """A copy that, unlike `tf.identity`, keeps the value that a ref variable has now."""
    return tf.raw_ops.DeepCopy(x=tensor)


def set_device(op: Operation, device: str) -> None:
    op._set_device(device)


def serial_number(op: Operation) -> int:
    """The `version` that the op's graph had just after the op was built."""
    return op._id


def record_on_tapes(
    name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[..., Any]
) -> None:
    """Shows an op's gradient to the open GradientTapes, which ignore `gradient_override_map`."""
    module = "record" if VERSION >= (2, 13) else "tape"
    tapes = importlib.import_module(f"tensorflow.python.eager.{module}")
    tapes.record_operation(name, list(outputs), list(inputs), backward)


def replace_input(op: Operation, tensor: Tensor, place: int = 0) -> None:
    op._update_input(place, tensor)


def add_control_inputs(op: Operation, before: Sequence[Operation]) -> None:
    op._add_control_inputs(before)


def register_callback(owner: Any, callback: Callable[..., Any]) -> str:
    """Returns a token for PyFunc ops that call `callback`, for as long as `owner` lives.

    `tf.py_func` numbers its tokens, so an op that is imported or misplaced calls whatever has
    that number in the other process. A unique token fails there instead, and explains itself.
    """
    token = f"graphsync op {uuid.uuid4().hex} (it runs only in the process that built it)"
    script_ops._py_funcs._funcs[token] = callback
    if not hasattr(owner, "_graphsync_callbacks"):
        owner._graphsync_callbacks = []
    owner._graphsync_callbacks.append(callback)
    return token


def python_op(
    callback: Callable[..., Any], inputs: Sequence[Tensor], dtypes: Sequence[tf.DType]
) -> Operation:
    token = register_callback(outermost_graph(), lambda *given: callback(*given))
    result = tf.raw_ops.PyFunc(input=list(inputs), token=token, Tout=list(dtypes))
    return result[0].op if dtypes else result


def edit_on_export(graph: Graph, edit: Callable[[tf.NodeDef], None]) -> None:
    """Has `edit` see the nodes of each GraphDef that is made of the graph. Sessions use none."""
    if not hasattr(graph, "_graphsync_edits"):
        graph._graphsync_edits, original = set(), graph._as_graph_def

        def as_graph_def(*args: Any, **kwargs: Any) -> tuple[tf.GraphDef, int]:
            graph_def, version = original(*args, **kwargs)
            for each, node in itertools.product(graph._graphsync_edits, graph_def.node):
                each(node)
            return graph_def, version

        graph._as_graph_def = as_graph_def
    graph._graphsync_edits.add(edit)


def graph_def_as_built(graph: Graph) -> tf.GraphDef:
    """The graph's GraphDef, with none of the changes of `edit_on_export`."""
    return type(graph)._as_graph_def(graph)[0]


def names_in_use(graph: Graph) -> Mapping[str, int]:
    """The graph's table of the names of its ops and name scopes, in lower case."""
    return graph._names_in_use


def keep_int32_on_host(op: Operation) -> None:
    """Keeps an op's int32 inputs and outputs in host memory, as stock GPU kernels do."""
    for attribute, tensors in [("_input_hostmem", op.inputs), ("_output_hostmem", op.outputs)]:
        places = [index for index, tensor in enumerate(tensors) if tensor.dtype == tf.int32]
        if places:
            op._set_attr(attribute, tf.AttrValue(list=tf.AttrValue.ListValue(i=places)))


def set_container(op: Operation, container: str) -> None:
    op._set_attr("container", tf.AttrValue(s=container.encode()))


def ops_after(graph: Graph, version: int) -> list[Operation]:
    """The ops that the graph has gained since that version, in the order of building."""
    if VERSION >= (2, 13):
        return [op for op in graph.get_operations() if op._id > version]
    with graph._lock:
        return list(
            filter(None, map(graph._nodes_by_id.get, range(version + 1, graph.version + 1)))
        )


@functools.lru_cache(maxsize=None)
def op_def(op_type: str) -> op_def_pb2.OpDef:
    """The OpDef of a registered type of op."""
    if VERSION < (2, 1):
        return op_def_registry.get_registered_ops()[op_type]
    return op_def_registry.get(op_type)


def python_function(token: str) -> Callable[..., Any]:
    """The function that a PyFunc op with this token calls."""
    return script_ops._py_funcs._funcs[token]


def attr_value(value: Any) -> tf.AttrValue:
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, np.ndarray):
        return tf.AttrValue(tensor=tf.make_tensor_proto(value))
    if isinstance(value, tf.TensorShape):
        return tf.AttrValue(shape=value.as_proto())
    if isinstance(value, (str, bytes)):
        return tf.AttrValue(s=tf.compat.as_bytes(value))
    if isinstance(value, (list, tuple)):
        result = tf.AttrValue(list={})
        for item in map(attr_value, value):
            field = item.WhichOneof("value")
            getattr(result.list, field).append(getattr(item, field))
        return result
    return tf.AttrValue(**{{bool: "b", int: "i", float: "f"}[type(value)]: value})
