"""Every difference between TensorFlow versions, and every private TensorFlow name we use."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import gc
import importlib
import itertools
import os
import re
import threading
import uuid
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.client import device_lib, session
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.distribute import values as distribute_values
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import function, function_def_to_graph, kernels, ops
from tensorflow.python.ops import resource_variable_ops, script_ops, variables
from tensorflow.python.training import monitored_session

from graphsync.util import frames

__all__ = ["BaseSession", "tf"]

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
ALLOCATING_SETS_THE_OUTPUT = VERSION >= (2, 1)  # Of TF_AllocateOutput, in the C API.
SERVER_CAN_SHARE_ITS_PORT = VERSION >= (2, 15)  # By TF_GRPC_REUSE_PORT.
XLA_OPENS_EVERY_GPU = VERSION < (2, 4)  # Its XLA_GPU devices ignore `device_count`.
TESTED_VERSIONS = [(1, 15), (2, 15), (2, 22)]
ESTIMATOR_MODULE = "tensorflow_estimator.python.estimator.estimator"
_MAIN_LIBRARY = "_pywrap_tensorflow_internal.so"
_EIGEN_GPU_DEVICE = "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen9GpuDeviceEEERKT_v"

# TensorFlow ships no type information; these say what is meant.
Tensor = Any
Variable = Any
Operation = Any
Graph = Any

EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.ResourceVariable

# A tf.function rewrites all code that it calls, and would then run our callbacks many times slower.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("graphsync"), *autograph.CONVERSION_RULES)


def is_tested() -> bool:
    return VERSION in TESTED_VERSIONS


def is_eager_outside() -> bool:
    """Whether the program, outside all `tf.function`s, runs eagerly.

    If anything has used the eager context before `disable_eager_execution`, TensorFlow wrongly says
    so inside a v2 cond or loop. Those build graphs only where something else already does.
    """
    if not ops.executing_eagerly_outside_functions():
        return False
    return tf.executing_eagerly() or any(
        graph.building_function and not re.search("Cond|While", type(graph).__name__)
        for graph in _nested_graphs()
    )


def _nested_graphs() -> Iterator[Graph]:
    """The default graph, and those around it."""
    graph = tf.get_default_graph()
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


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


def is_variable(value: Any) -> bool:
    """`tf.Variable` of the v1 API is not the base of resource variables."""
    return isinstance(value, variables.Variable)


def is_graph_value(value: Any) -> bool:
    """Whether `value` is a tensor or variable whose value is only known in a Session."""
    if isinstance(value, variables.Variable):
        return not isinstance(getattr(components(value)[0], "handle", None), EagerTensor)
    return tf.is_tensor(value) and not isinstance(value, EagerTensor)


def components(value: Any) -> Sequence[Any]:
    """The copies behind a strategy's per-replica or mirrored value; else just the value."""
    return value._values if isinstance(value, distribute_values.DistributedValues) else (value,)


def is_per_replica(value: Any) -> bool:
    return isinstance(value, distribute_values.PerReplica)


def replica_number() -> int:
    context = tf.distribute.get_replica_context()
    return int(
        tf.get_static_value(getattr(context, "_replica_id", context.replica_id_in_sync_group))
    )


def loss_was_divided_by_replicas() -> bool:
    """Under an Estimator, `compute_gradients` already divides a mean loss by the replicas."""
    return bool(getattr(tf.get_default_graph(), "_is_loss_scaled_by_optimizer", False))


def outermost_graph() -> Graph:
    """The graph that one `Session.run`, or one eager call of a `tf.function`, executes."""
    graphs = list(_nested_graphs())
    if is_eager_outside():
        graphs = [graph for graph in graphs if graph.building_function] or graphs
    return graphs[-1]


@contextlib.contextmanager
def placed_on(device: str | None) -> Iterator[None]:
    """Builds graph ops on exactly `device`, despite open scopes and colocations, unless None."""
    with contextlib.ExitStack() as scopes:
        if device is not None and not tf.executing_eagerly():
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


def raw_session(session: Any) -> Any:
    """The Session inside a MonitoredSession, whose own `run` would set off its hooks."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session


def wrap_monitored_close(wrapper: Callable[..., None]) -> None:
    """Closes all MonitoredSessions by `wrapper(close, hooks, error_type)`."""
    base = monitored_session._MonitoredSession
    original = base._close_internal

    @functools.wraps(original)
    def close(self: Any, exception_type: Any = None) -> None:
        wrapper(functools.partial(original, self), self._hooks, exception_type)

    base._close_internal = close


def as_chiefs_config(run_config: Any, master: str) -> Any:
    result = copy.copy(run_config)
    result._is_chief, result._master = True, master
    return result


@contextlib.contextmanager
def estimator_configured(estimator: Any, run_config: Any) -> Iterator[None]:
    before = estimator._config, estimator._model_dir
    estimator._config, estimator._model_dir = run_config, run_config.model_dir
    try:
        yield
    finally:
        estimator._config, estimator._model_dir = before


def keras_session(variable: Variable) -> Any:
    """The Session that graph-mode Keras keeps `variable` in, if it is one of Keras's."""
    try:
        session = tf.keras.backend.get_session()
    except (AttributeError, ImportError):  # Keras 3 has no graph mode.
        return None
    return session if getattr(variable, "_keras_initialized", False) else None


def saved_by(saver: Any) -> list[Any]:
    """The variables and saveable objects that a Saver has been given."""
    given = getattr(saver, "_var_list", None) or []
    return tf.nest.flatten(list(given.values() if isinstance(given, dict) else given))


def copy_of(tensor: Tensor) -> Tensor:
    """Unlike `tf.identity`, it keeps the value that a ref variable has now."""
    return tf.raw_ops.DeepCopy(x=tensor)


def set_device(op: Operation, device: str) -> None:
    op._set_device(device)


def serial_number(op: Operation) -> int:
    """Its graph's `version` just after it was built."""
    return op._id


def record_on_tapes(
    name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[..., Any]
) -> None:
    """A GradientTape goes by an op's type, and so does not see `gradient_override_map`."""
    module = "record" if VERSION >= (2, 13) else "tape"
    tapes = importlib.import_module(f"tensorflow.python.eager.{module}")
    tapes.record_operation(name, list(outputs), list(inputs), backward)


def is_in_control_flow(op: Operation) -> bool:
    return op._get_control_flow_context() is not None


def replace_input(op: Operation, tensor: Tensor) -> None:
    op._update_input(0, tensor)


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
    callback: Callable[..., Any], inputs: Sequence[Tensor], dtypes: Sequence[Any]
) -> Operation:
    token = register_callback(outermost_graph(), lambda *given: callback(*given))
    result = tf.raw_ops.PyFunc(input=list(inputs), token=token, Tout=list(dtypes))
    return result[0].op if dtypes else result


def edit_on_export(graph: Graph, edit: Callable[[Any], None]) -> None:
    """Has `edit` see the nodes of each GraphDef that is made of the graph. Sessions use none."""
    if not hasattr(graph, "_graphsync_edits"):
        graph._graphsync_edits, original = set(), graph._as_graph_def

        def as_graph_def(*args: Any, **kwargs: Any) -> Any:
            graph_def, version = original(*args, **kwargs)
            for each, node in itertools.product(graph._graphsync_edits, graph_def.node):
                each(node)
            return graph_def, version

        graph._as_graph_def = as_graph_def
    graph._graphsync_edits.add(edit)


def wrap_session_run(wrap: Callable[[Any], Any]) -> None:
    """Replaces `run(session, handle, targets, fetches, feeds, ...)` in all Sessions."""
    BaseSession._do_run = functools.wraps(BaseSession._do_run)(wrap(BaseSession._do_run))


def feeds_by_name(feeds: Any) -> dict[str, Any]:
    """Those that `wrap_session_run` sees. A newer TensorFlow keeps a reference to each tensor."""
    return {(k.deref() if hasattr(k, "deref") else k).name: value for k, value in feeds.items()}


def asks_for_more(options: Any) -> bool:
    """Whether the options that `wrap_session_run` sees ask for a trace, a timeout or the like."""
    if options is None:
        return False
    parsed = tf.RunOptions.FromString(tf.compat.as_bytes(session.tf_session.TF_GetBuffer(options)))
    parsed.report_tensor_allocations_upon_oom = False
    return bool(parsed.ByteSize())


class _Callable(BaseSession._Callable):
    def __del__(self) -> None:
        with contextlib.suppress(ReferenceError):  # Its Session was a weak proxy, and has gone.
            super().__del__()


def callable_of(
    sess: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str], pool: int
) -> Any:
    """It goes by names, and so reaches nodes that the Session's Graph does not have."""
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
    options.run_options.inter_op_thread_pool = pool
    sess._extend_graph()
    return _Callable(sess, options)


def with_errors_of(sess: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Gives an error its op and that op's stack, as `run` does."""
    return sess._do_call(function, *args)


def _address_of(wrapper: Any) -> int:
    """Of the C object. SWIG tells it; pybind11 keeps it in the first word after Python's header."""
    if VERSION < (2, 2):
        return int(wrapper)
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


def extend_session(sess: Any, graph_def: Any) -> None:
    """Adds nodes to a Session, and not to its Graph. They share its variables and kernels.

    Only the C API's older kind of session has a call for that. Both kinds begin with a pointer to
    the C++ Session, which is all that the call uses.
    """
    sess._extend_graph()
    graph_def.versions.CopyFrom(sess.graph.graph_def_versions)
    data, api, pointer = graph_def.SerializeToString(), c_api(), ctypes.c_void_p
    api.TF_NewStatus.restype, api.TF_Message.restype = pointer, ctypes.c_char_p
    status = pointer(api.TF_NewStatus())
    try:
        with sess.graph._session_run_lock():
            handle = pointer(_address_of(sess._session))
            api.TF_ExtendGraph(handle, data, ctypes.c_size_t(len(data)), status)
        if api.TF_GetCode(status):
            kind = tf.errors.exception_type_from_error_code(api.TF_GetCode(status))
            raise kind(None, None, api.TF_Message(status).decode())
    finally:
        api.TF_DeleteStatus(status)


def graph_def_as_built(graph: Graph) -> Any:
    """With none of the changes of `edit_on_export`."""
    return type(graph)._as_graph_def(graph)[0]


def function_graph(graph: Graph, name: str) -> Graph:
    """Of a function that an op of `graph` calls."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    defined = graph._get_function(name)
    kept = getattr(defined, "graph", None)
    if getattr(kept, "building_function", False):
        return kept
    with graph.as_default():
        definition = getattr(defined, "cached_definition", None) or defined.definition
        return function_def_to_graph.function_def_to_graph(definition)


def has_open_session(graph: Graph) -> bool:
    return any(
        issubclass(type(owner), BaseSession)
        and vars(owner).get("_graph") is graph
        and not owner._closed
        for owner in gc.get_objects()
    )


def dataset_function() -> str | None:
    """ "parallel" or "sequential" while a function of a dataset is being traced."""
    if not tf.get_default_graph().building_function:
        return None
    kinds = [
        "Parallel" in type(local["self"]).__name__ or "MapAndBatch" in type(local["self"]).__name__
        for local in frames.callers(["__init__"])
        if isinstance(local.get("self"), dataset_ops.DatasetV2)
        and (type(local.get("num_parallel_calls")), local.get("num_parallel_calls")) != (int, 1)
    ]
    return ("parallel" if any(kinds) else "sequential") if kinds else None


def names_in_use(graph: Graph) -> Any:
    """In lower case, with the name scopes."""
    return graph._names_in_use


def c_api() -> Any:
    """Looks up symbols in TensorFlow's libraries, which are not in the global scope."""
    path = os.path.join(os.path.dirname(os.path.dirname(ops.__file__)), _MAIN_LIBRARY)
    return ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)


def label_kernel_builder(builder: int, label: str) -> None:
    api, text = c_api(), ctypes.c_char_p(label.encode())
    if hasattr(api, "TF_KernelBuilder_Label"):
        api.TF_KernelBuilder_Label(ctypes.c_void_p(builder), text)
    else:  # In the releases before that function, the C builder begins with the C++ one.
        api._ZN10tensorflow16KernelDefBuilder5LabelEPKc(ctypes.c_void_p.from_address(builder), text)


def has_kernel(op_type: str, device_type: str, label: str) -> bool:
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return any((kernel.device_type, kernel.label) == (device_type, label) for kernel in registered)


def keep_int32_on_host(op: Operation) -> None:
    """As stock GPU kernels do."""
    for attribute, tensors in [("_input_hostmem", op.inputs), ("_output_hostmem", op.outputs)]:
        places = [index for index, tensor in enumerate(tensors) if tensor.dtype == tf.int32]
        if places:
            op._set_attr(attribute, tf.AttrValue(list=tf.AttrValue.ListValue(i=places)))


def compute_stream_finder() -> Callable[[int], int] | None:
    """A function from a GPU kernel's OpKernelContext to the CUDA stream that it computes on.

    TF_GetStream serves only pluggable devices, so this asks Eigen. Its GpuDevice begins with a
    pointer to a StreamInterface, whose third virtual function gives a reference to the stream. A
    newer TensorFlow may lay that out differently, and a wrong guess would crash.
    """
    if VERSION > TESTED_VERSIONS[-1] or not hasattr(c_api(), _EIGEN_GPU_DEVICE):
        return None
    method = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    eigen_device = method((_EIGEN_GPU_DEVICE, c_api()))

    def word(address: int, index: int = 0) -> int:
        return ctypes.c_size_t.from_address(address + 8 * index).value

    def find(context: int) -> int:
        interface = word(eigen_device(context))
        return word(method(word(word(interface), 2))(interface))

    return find


def wrap_session_init(wrapper: Callable[..., None]) -> None:
    """Opens all Sessions by `wrapper(open, target, graph, config)`, where `open` takes a config."""
    original = BaseSession.__init__

    @functools.wraps(original)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        wrapper(functools.partial(original, self, target, graph), target, graph, config)

    BaseSession.__init__ = initialize


def wrap_session_target(translate: Callable[[str], Any]) -> None:
    original = BaseSession.__init__

    @functools.wraps(original)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        is_text = isinstance(target, (str, bytes))
        original(self, translate(tf.compat.as_str(target)) if is_text else target, graph, config)

    BaseSession.__init__ = initialize


def wrap_list_local_devices(wrapper: Callable[..., Any]) -> None:
    """`tf.test.is_gpu_available` and much old code open every GPU through this function."""
    original = device_lib.list_local_devices
    device_lib.list_local_devices = functools.wraps(original)(
        lambda session_config=None: wrapper(original, session_config)
    )


def wrap_eager_start(wrapper: Callable[[Callable[[], None], bool], None]) -> None:
    """Starts the eager context by `wrapper(start, needs_gpu)`. Then it takes itself out."""
    context, names = eager.context(), ("ensure_initialized", "list_logical_devices", "num_gpus")
    lock = threading.Lock()

    def first_call(name: str, *args: Any, **kwargs: Any) -> Any:
        with lock:
            if not eager_has_started():
                needs_gpu = name != names[0] or eager.default_execution_mode == eager.EAGER_MODE
                wrapper(functools.partial(type(context).ensure_initialized, context), needs_gpu)
            for other in names:
                vars(context).pop(other, None)
        return getattr(context, name)(*args, **kwargs)

    for name in names:
        setattr(context, name, functools.partial(first_call, name))


def eager_has_started() -> bool:
    return eager.context()._context_handle is not None


@contextlib.contextmanager
def gpus_hidden_from_eager() -> Iterator[None]:
    """Unlike `set_visible_devices`, it can be undone once the eager context has started."""
    context = eager.context()
    visible = context._visible_device_list
    context._visible_device_list = [device for device in visible if device.device_type != "GPU"]
    try:
        yield
    finally:
        context._visible_device_list = visible


def default_session_config() -> Any:
    return eager.context().config


def define(body: Callable[..., Tensor], *dtypes: Any) -> Any:
    """A function, defined now and apart, or it would keep the device scope of its first use."""
    with tf.Graph().as_default() as graph:
        defined = function.Defun(*dtypes)(body)
        defined.add_to_graph(graph)
    if is_eager_outside() and not eager.context().has_function(defined.name):
        eager.context().add_function_def(defined.definition)  # A tf.function does not pass it on.
    return defined


def functional_while(value: Tensor, condition: Any, body: Any) -> Tensor:
    """One While op on two functions from `define`.

    Unlike `tf.while_loop` it is the same under both kinds of control flow, and the Session does not
    inline it, so all uses share the kernels of the two functions.
    """
    return tf.raw_ops.While(input=[value], cond=condition, body=body, output_shapes=[[]])[0]


def order_loop_iterations() -> list[Tensor]:
    """Keeps iterations of the enclosing `tf.while_loop`s from being taken for one another.

    Iterations overlap, so an op can run for iteration 3 before iteration 2. A v1 loop is made to
    run one iteration at a time. A v2 loop has a counter, which is returned to tell them apart.
    """
    counters = []
    for graph in _nested_graphs():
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
    is_branch = re.search("Cond|While", type(graph).__name__)
    return not is_branch and graph._get_control_flow_context() is None


def is_in_loop() -> bool:
    for graph in _nested_graphs():
        context = graph._get_control_flow_context()
        if "While" in type(graph).__name__ or (context is not None and context.GetWhileContext()):
            return True
    return False


def can_capture_outer_tensors() -> bool:
    """Up to 2.0 the gradient of a v2 loop can use only what its forward pass has used."""
    return VERSION > (2, 0) or type(tf.get_default_graph()).__name__ != "_WhileBodyGradFuncGraph"


def captured_from(tensor: Tensor) -> Tensor | None:
    """The outer tensor that `tensor` stands for inside a v2 `cond` or loop body, if any."""
    for outer, inner in getattr(tensor.graph, "captures", ()):
        if inner is tensor:
            return outer
    return None
