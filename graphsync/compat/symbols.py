"""TensorFlow's C API, and the symbols behind it."""

from __future__ import annotations

import ctypes
import os
from typing import Callable

from tensorflow.core.protobuf import tensor_bundle_pb2
from tensorflow.python.framework import kernels, ops

from graphsync.compat.versions import TESTED_VERSIONS, VERSION

_MAIN_LIBRARY = "_pywrap_tensorflow_internal.so"
_EIGEN_GPU_DEVICE = "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen9GpuDeviceEEERKT_v"


def c_api() -> ctypes.CDLL:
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


BundleEntryProto = tensor_bundle_pb2.BundleEntryProto
BundleHeaderProto = tensor_bundle_pb2.BundleHeaderProto
