"""Conds, loops and functions, in both of TensorFlow's forms."""

from __future__ import annotations

import importlib
import re
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import function, function_def_to_graph, ops

from graphsync.compat.classes import Function, Graph, Operation, Tensor
from graphsync.compat.patching import Method, patch
from graphsync.compat.versions import VERSION
from graphsync.util import frames

# A tf.function rewrites all code that it calls, and would then run our callbacks many times slower.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("graphsync"), *autograph.CONVERSION_RULES)


def is_eager_outside() -> bool:
    """Whether the program, outside all `tf.function`s, runs eagerly.

    If anything has used the eager context before `disable_eager_execution`, TensorFlow wrongly says
    so inside a v2 cond or loop. Those build graphs only where something else already does.
    """
    if not ops.executing_eagerly_outside_functions():
        return False
    return tf.executing_eagerly() or any(
        graph.building_function and not is_branch(graph) for graph in nested_graphs()
    )


def is_branch(graph: Graph) -> bool:
    """Whether the graph is a branch of a v2 cond, or the body or condition of a v2 loop."""
    return bool(re.search("Cond|While", type(graph).__name__))


def nested_graphs() -> Iterator[Graph]:
    """The default graph, and those around it."""
    graph = tf.get_default_graph()
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_in_control_flow(op: Operation) -> bool:
    return op._get_control_flow_context() is not None


def function_graph(graph: Graph, name: str) -> Graph:
    """The graph of a function that an op of `graph` calls."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    defined = graph._get_function(name)
    kept = getattr(defined, "graph", None)
    if isinstance(kept, Graph) and kept.building_function:
        return kept
    with graph.as_default():
        definition = getattr(defined, "cached_definition", None) or defined.definition
        return function_def_to_graph.function_def_to_graph(definition)


def _datasets_being_built() -> list[dict[str, Any]]:
    """The local variables of the constructors of datasets that are tracing a function."""
    if not tf.get_default_graph().building_function:
        return []
    return [
        local
        for local in frames.callers(["__init__"])
        if isinstance(local.get("self"), dataset_ops.DatasetV2)
        and (type(local.get("num_parallel_calls")), local.get("num_parallel_calls")) != (int, 1)
    ]


def is_in_dataset() -> bool:
    """Whether a function of a dataset is being traced."""
    return bool(_datasets_being_built())


def is_in_parallel_dataset() -> bool:
    """Whether that function runs for several elements at once."""
    names = [type(local["self"]).__name__ for local in _datasets_being_built()]
    return any("Parallel" in name or "MapAndBatch" in name for name in names)


def define(body: Callable[..., object], *dtypes: tf.DType) -> Function:
    """A function, defined now and apart, or it would keep the device scope of its first use."""
    with tf.Graph().as_default() as graph:
        defined = function.Defun(*dtypes)(body)
        defined.add_to_graph(graph)
    if is_eager_outside() and not eager.context().has_function(defined.name):
        eager.context().add_function_def(defined.definition)  # A tf.function does not pass it on.
    return defined


def functional_while(value: Tensor, condition: Function, body: Function) -> Tensor:
    """One While op on two functions from `define`.

    Unlike `tf.while_loop` it is the same under both kinds of control flow, and the Session does not
    inline it, so all uses share the kernels of the two functions.
    """
    graph, functions = tf.get_default_graph(), {"cond": condition, "body": body}
    attrs = {"output_shapes": tf.AttrValue(list={"shape": [{}]})}
    attrs["T"] = tf.AttrValue(list={"type": [value.dtype.as_datatype_enum]})
    for key, defined in functions.items():
        if not graph._is_function(defined.name):
            defined.add_to_graph(graph)
        attrs[key] = tf.AttrValue(func={"name": defined.name})
    return create_op("While", [value], [value.dtype], attrs).outputs[0]


def create_op(
    kind: str,
    inputs: Sequence[Tensor],
    dtypes: Sequence[tf.DType],
    attrs: Mapping[str, tf.AttrValue],
    name: str | None = None,
) -> Operation:
    """Builds an op without the wrappers of `tf.raw_ops`, which take longer than the op itself."""
    graph = tf.get_default_graph()
    create = graph._create_op_internal if VERSION >= (2, 4) else graph.create_op
    given = [tensor.dtype.base_dtype for tensor in inputs]
    return create(
        kind, list(inputs), dtypes=list(dtypes), input_types=given, name=name or kind, attrs=attrs
    )


def order_loop_iterations() -> list[Tensor]:
    """Keeps iterations of the enclosing `tf.while_loop`s from being taken for one another.

    Iterations overlap, so an op can run for iteration 3 before iteration 2. A v1 loop is made to
    run one iteration at a time. A v2 loop has a counter, which is returned to tell them apart.
    """
    counters = []
    for graph in nested_graphs():
        context = graph._get_control_flow_context()
        while context is not None:
            if context.IsWhileContext() and context._parallel_iterations != 1:
                context._parallel_iterations = 1
                frame = context.name.encode()
                for op in graph.get_operations():
                    if op.type in ("Enter", "RefEnter") and op.get_attr("frame_name") == frame:
                        op._set_attr("parallel_iterations", tf.AttrValue(i=1))
            context = context.outer_context
        if "While" in type(graph).__name__:
            counters.append(graph.get_operations()[0].outputs[0])
    return counters


def is_at_top_level() -> bool:
    """Whether ops are being built outside any cond, loop or function."""
    graph = tf.get_default_graph()
    return not graph.building_function and graph._get_control_flow_context() is None


def is_outside_control_flow() -> bool:
    graph = tf.get_default_graph()
    return not is_branch(graph) and graph._get_control_flow_context() is None


def is_in_loop() -> bool:
    for graph in nested_graphs():
        context = graph._get_control_flow_context()
        if "While" in type(graph).__name__ or (context is not None and context.GetWhileContext()):
            return True
    return False


def can_capture_outer_tensors() -> bool:
    """Whether new ops may take tensors from outside.

    Up to TensorFlow 2.0, the gradient of a v2 loop can use only what its forward pass has used.
    """
    return VERSION > (2, 0) or type(tf.get_default_graph()).__name__ != "_WhileBodyGradFuncGraph"


def captured_from(tensor: Tensor) -> Tensor | None:
    """The outer tensor that `tensor` stands for inside a v2 `cond` or loop body, if any."""
    for outer, inner in getattr(tensor.graph, "captures", ()):
        if inner is tensor:
            return outer
    return None


def v1_modes() -> list[str]:
    """The `tf.disable_*` calls that would put another process in this one's mode."""
    enabled = {
        "eager_execution": is_eager_outside(),
        "resource_variables": tf.resource_variables_enabled(),
        "control_flow_v2": tf.control_flow_v2_enabled(),
        "v2_tensorshape": isinstance(tf.TensorShape([1])[0], int),
    }
    return [mode for mode, is_on in enabled.items() if not is_on]


def enter_v1_modes(modes: Sequence[str]) -> None:
    for mode in set(modes) - set(v1_modes()):
        getattr(tf, "disable_" + mode)()


def after_function_calls(callback: Callable[[Graph], None]) -> None:
    """Shows the callback the graph of each `tf.function` that is called, or built into another."""
    module = "polymorphic_function.concrete_function" if VERSION >= (2, 14) else "function"
    functions = importlib.import_module(f"tensorflow.python.eager.{module}")

    def call(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(self, *args, **kwargs)
        callback(self.graph)
        return results

    patch(functions.ConcreteFunction, "_call_flat", call)


def is_exporting() -> bool:
    """Whether functions are being traced for a SavedModel."""
    if VERSION < (2, 4):
        return False
    return importlib.import_module("tensorflow.python.saved_model.save_context").in_save_context()
