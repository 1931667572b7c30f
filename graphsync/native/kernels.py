"""Registers the kernels of c/kernels.c with the TensorFlow that is running, and tests them.

They are further kernels of the stock PyFunc op, which a node chooses by a label. Placing such a
node fails where graphsync is missing, so the labels are taken off when a graph is saved.
"""

from __future__ import annotations

import ctypes
import functools
import subprocess
import sys
import threading
from ctypes import c_char_p, c_void_p
from typing import Any, Sequence

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.native import loader, path
from graphsync.util import arrays

# In the order of the table in c/graphsync.h.
_API = """AllocateTensor DataTypeSize DeleteStatus DeleteTensor Dim GetInput NewStatus NumDims
    NumInputs OpKernelContext_Failure SetOutput SetStatus TensorByteSize TensorData
    TensorMaybeMove TensorType""".split()
_OPS = ("step_id", "post", "settle", "wait", "collect", "count", "sum_rows")
_PREFIX = "graphsync_"
_TRIAL_SECS = 120
_registering = threading.Lock()


def call(name: str, inputs: Sequence[Tensor], dtypes: Sequence[tf.DType]) -> list[Tensor]:
    graph, given = tf.get_default_graph(), [tensor.dtype.base_dtype for tensor in inputs]
    attributes = _attributes(_PREFIX + name, tuple(given), tuple(dtypes))
    compat.edit_on_export(graph, _take_label_off)
    return compat.create_op("PyFunc", inputs, dtypes, attributes, name).outputs


def constant(number: int) -> Tensor:
    """An int64, in half the time that `tf.constant` takes."""
    code = tf.int64.as_datatype_enum
    value = tf.AttrValue(tensor={"dtype": code, "tensor_shape": {}, "int64_val": [number]})
    attributes = {"dtype": tf.AttrValue(type=code), "value": value}
    return compat.create_op("Const", [], [tf.int64], attributes).outputs[0]


@functools.lru_cache(maxsize=256)
def _attributes(label: str, *dtypes: Sequence[tf.DType]) -> dict[str, tf.AttrValue]:
    given, returned = (tf.AttrValue(list={"type": [d.as_datatype_enum for d in t]}) for t in dtypes)
    text = tf.AttrValue(s=label.encode())
    return {"token": text, compat.KERNEL_LABEL: text, "Tin": given, "Tout": returned}


def _take_label_off(node: tf.NodeDef) -> None:
    if compat.KERNEL_LABEL in node.attr and node.attr[compat.KERNEL_LABEL].s.startswith(
        _PREFIX.encode()
    ):
        del node.attr[compat.KERNEL_LABEL]


def numpy_dtype(code: int) -> Any:
    return tf.as_dtype(code).as_numpy_dtype


def register(name: str, device_type: str, compute: Any) -> None:
    api, label = compat.c_api(), _PREFIX + name

    def function(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)(("TF_" + name, api))

    new_builder = function("NewKernelBuilder", c_void_p, c_char_p, c_char_p, *[c_void_p] * 3)
    builder = new_builder(
        b"PyFunc", device_type.encode(), None, ctypes.cast(compute, c_void_p), None
    )
    compat.label_kernel_builder(builder, label)
    status = function("NewStatus", c_void_p)()
    function("RegisterKernelBuilder", None, c_char_p, c_void_p, c_void_p)(
        label.encode(), builder, status
    )
    function("DeleteStatus", None, c_void_p)(status)
    if not compat.has_kernel("PyFunc", device_type, label):
        raise RuntimeError("it did not take the kernels")


@functools.lru_cache(maxsize=None)
def obstacle(library: ctypes.CDLL) -> str | None:
    """Registers the C ops with TensorFlow, or says why that is not possible."""
    if compat.VERSION > compat.TESTED_VERSIONS[-1]:
        # The C API may change, and a failure may be a crash. Nor could the trial run here:
        # a process's first Session fixes the thread pools and GPUs for all later ones.
        command = [sys.executable, "-c", f"import {__name__} as ops; ops.trial()"]
        try:
            subprocess.run(command, input=b"", capture_output=True, timeout=_TRIAL_SECS, check=True)
        except (OSError, subprocess.SubprocessError):
            return f"its ops fail their trial on TensorFlow {tf.__version__}"
    try:
        _register(library)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"TensorFlow's C API is not usable ({error})"
    return None


def _register(library: ctypes.CDLL) -> None:
    table = [ctypes.cast(getattr(compat.c_api(), "TF_" + name), c_void_p) for name in _API]
    library.graphsync_bind((c_void_p * len(table))(*table))
    with _registering:  # A kernel that two threads have registered can never be used.
        for name in _OPS:
            if not compat.has_kernel("PyFunc", "CPU", _PREFIX + name):
                register(name, "CPU", getattr(library, "graphsync_op_" + name))


def trial() -> None:
    """Takes tensors through the ops, and negates them in the fallback. Raises if that fails."""
    library = loader.find()[0]
    _register(library)
    memory = arrays.aligned_bytes(path.memory_bytes(library, 2))
    memory[:] = 0
    alone, updates = path.on_one_host(library, memory, 0, 2, 0, False), ctypes.c_int64()

    def negate(handle: Any) -> Any:
        fallback = path.Fallback(int(handle), numpy_dtype)
        fallback.succeed([-value for value in fallback.values])
        return -handle

    with tf.Graph().as_default() as graph, tf.device("/device:CPU:0"):
        record = path.OpRecord(ctypes.pointer(path.GraphRecord()), updates=ctypes.pointer(updates))
        op = tf.constant(alone.open_record(graph, record, "", "allreduce"), tf.int64)
        (step_id,) = call("step_id", [op], [tf.float64])
        kept = tf.placeholder(tf.float32) + 1
        (handle,) = call("post", [op, step_id, kept, kept * 2], [tf.int64])
        handle = tf.py_func(negate, call("wait", [handle], [tf.int64, tf.bool])[:1], tf.int64)
        fetches = [kept, *call("collect", [handle], [tf.float32] * 2)]
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as sess:
            results = [value.tolist() for value in sess.run(fetches, {kept.op.inputs[0]: [[0, 1]]})]
            sess.run(call("count", [op], [tf.int64]))
    if results != [[[1, 2]], [[-1, -2]], [[-2, -4]]] or updates.value != 1:
        raise RuntimeError(f"the ops gave {results}, and counted {updates.value}")
