"""Opening Sessions, and running what their graphs do not have."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import os
from typing import Any, Callable, List, Mapping, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client.session import tf_session
from tensorflow.python.eager import context as eager

from graphsync.compat.classes import BaseSession, Graph
from graphsync.compat.patching import Method, patch
from graphsync.compat.symbols import c_api
from graphsync.compat.versions import VERSION
from graphsync.util.errors import SetupError

SessionCallable = Callable[..., List[Any]]  # From the values of its feeds to those of its fetches.


class _Callable(BaseSession._Callable):
    def __del__(self) -> None:
        try:
            super().__del__()
        except (ReferenceError, TypeError, AttributeError):
            pass  # Its Session was a weak proxy and has gone, or Python is shutting down.


def callable_of(
    sess: BaseSession,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
    run_options: tf.RunOptions,
    stand_ins: Mapping[str, str] | None = None,
) -> SessionCallable:
    """A callable that goes by names, and so reaches nodes that the Session's Graph does not have.

    The readers of each tensor in `stand_ins` get the tensor that it maps to.
    """
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
    options.run_options.MergeFrom(run_options)
    for replaced, stand_in in (stand_ins or {}).items():
        options.tensor_connection.add(from_tensor=stand_in, to_tensor=replaced)
    sess._extend_graph()
    return _Callable(sess, options)


def with_errors_of(sess: BaseSession, function: SessionCallable, *args: Any) -> list[Any]:
    """Calls the function, and gives any error its op and that op's stack, as `run` does."""
    return sess._do_call(function, *args)


def _address_of(wrapper: Any) -> int:
    """The address of the C object behind a Python wrapper.

    SWIG tells it; pybind11 keeps it in the first word after Python's header.
    """
    if VERSION < (2, 2):
        return int(getattr(wrapper, "this", wrapper))
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


def _words_at(address: int, count: int) -> tuple[int, ...]:
    """Reads memory through a pipe, so that a bad address raises OSError and does not crash."""
    words = (ctypes.c_size_t * count).from_address(address)
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as source, open(writer, "wb", 0) as sink:
        sink.write(words)
        return tuple(type(words).from_buffer_copy(source.read(ctypes.sizeof(words))))


@functools.lru_cache(maxsize=None)
def check_wrapper_layout() -> None:
    """Proves `_address_of` on a TF_Buffer, whose second word is its length."""
    length = 1237
    buffer = tf_session.TF_NewBufferFromString(bytes(length))
    try:
        is_as_assumed = _words_at(_address_of(buffer), 2)[1] == length
    except OSError:
        is_as_assumed = False
    finally:
        tf_session.TF_DeleteBuffer(buffer)
    if not is_as_assumed:
        raise SetupError(
            f"TensorFlow {tf.__version__} wraps its C objects in a way that graphsync does not "
            "know, so it cannot add nodes to a Session. Upgrade graphsync, or use an older "
            "TensorFlow."
        )


def extend_session(sess: BaseSession, graph_def: tf.GraphDef) -> None:
    """Adds nodes to a Session, and not to its Graph. They share its variables and kernels.

    Only the C API's older kind of session has a call for that. Both kinds begin with a pointer to
    the C++ Session, which is all that the call uses.
    """
    check_wrapper_layout()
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


def config_of(sess: BaseSession) -> tf.ConfigProto:
    """What the Session was opened with, once TensorFlow had added its process-wide settings."""
    return sess._config


@functools.lru_cache(maxsize=None)
def has_cpu_pool() -> bool:
    """Whether tensors on the CPU come from a pool that never shrinks, as they do with oneDNN."""
    module = "pywrap_tensorflow" if VERSION < (2, 1) else "_pywrap_util_port"
    package = "tensorflow.python" if VERSION < (2, 5) else "tensorflow.python.util"
    return bool(importlib.import_module(f"{package}.{module}").IsMklEnabled())


def pool_bytes(sess: BaseSession) -> int | None:
    """The size of TensorFlow's pool on the Session's first GPU, if it has one."""
    cards = [device for device in sess.list_devices() if device.device_type == "GPU"]
    return cards[0].memory_limit_bytes if cards else None


def has_open_session(graph: Graph) -> bool:
    return any(
        issubclass(type(owner), BaseSession)
        and vars(owner).get("_graph") is graph
        and not owner._closed
        for owner in gc.get_objects()
    )


def wrap_session_init(wrapper: Callable[..., None]) -> None:
    """Opens all Sessions by `wrapper(open, target, graph, config)`, where `open` takes a config."""

    def initialize(
        original: Method,
        self: BaseSession,
        target: str | bytes = "",
        graph: Graph | None = None,
        config: tf.ConfigProto | None = None,
    ) -> None:
        wrapper(functools.partial(original, self, target, graph), target, graph, config)

    patch(BaseSession, "__init__", initialize)


def wrap_session_target(translate: Callable[[str], str]) -> None:
    def initialize(
        original: Method, self: BaseSession, target: str | bytes = "", *args: Any, **kwargs: Any
    ) -> None:
        is_text = isinstance(target, (str, bytes))
        original(self, translate(tf.compat.as_str(target)) if is_text else target, *args, **kwargs)

    patch(BaseSession, "__init__", initialize)


class Session(tf.Session):
    """A base for a Session whose constructor may raise before TensorFlow's has run."""

    _session = None  # The destructor reads it.

    def close(self) -> None:
        if hasattr(self, "_closed"):
            super().close()


def describe_server(server: tf.train.Server, definition: tf.train.ServerDef) -> None:
    server._server_def = definition


def default_session_config() -> tf.ConfigProto:
    return eager.context().config
