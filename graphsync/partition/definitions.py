"""What an op is, apart from its name and its inputs: a type, attributes and a device."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Operation, tf

_LARGE_BYTES = 1 << 18


class Definition:
    """Ops that are alike share one, so whatever follows from it is worked out once."""

    def __init__(self, proto: tf.NodeDef, dtypes: Sequence[tf.DType], op_def: Any) -> None:
        self.proto, self.op_def = proto, op_def
        self.type: str = proto.op
        self.device: str = proto.device
        self.dtypes = tuple(dtypes)  # Of the outputs.
        self.is_large = proto.ByteSize() > _LARGE_BYTES

    def attr(self, name: str, otherwise: Any = None) -> Any:
        """An attribute, as `Operation.get_attr` gives it. An older TensorFlow's op has fewer."""
        if name not in self.proto.attr:
            return otherwise
        value = self.proto.attr[name]
        field = value.WhichOneof("value")
        if field == "list":
            return [each for _, items in value.list.ListFields() for each in items]
        return tf.as_dtype(value.type) if field == "type" else getattr(value, field)

    def changed(self, **attrs: Any) -> Definition:
        proto = tf.NodeDef()
        proto.CopyFrom(self.proto)
        for name, value in attrs.items():
            proto.attr[name].CopyFrom(compat.attr_value(value))
        return Definition(proto, self.dtypes, self.op_def)


_known: weakref.WeakValueDictionary[bytes, Definition] = weakref.WeakValueDictionary()


def of_op(op: Operation, proto: tf.NodeDef) -> Definition:
    """The definition of one of the script's ops. It takes over `proto`, that op's NodeDef."""
    for field in ("name", "input", "experimental_debug_info"):
        proto.ClearField(field)
    attrs = proto.attr
    for name in (compat.COLOCATION, compat.OUTPUT_SHAPES):
        if name in attrs:
            del attrs[name]
    key = proto.SerializeToString(deterministic=True)
    found = _known.get(key)
    if found is None:
        found = Definition(proto, [tensor.dtype for tensor in op.outputs], op.op_def)
        if not found.is_large:
            _known[key] = found
    return found


def constant(value: Any, dtype: tf.DType) -> Definition:
    array = np.array(value, dtype.as_numpy_dtype)
    return define("Const", (), dtype=dtype).changed(value=array)


@functools.lru_cache(maxsize=4096, typed=True)
def define(op_type: str, given: tuple[tf.DType, ...], **attrs: Any) -> Definition:
    """A new op that takes inputs of the `given` dtypes. Those settle its attributes for types."""
    op_def = compat.op_def(op_type)
    rest = [dtype.base_dtype for dtype in given]
    for arg in op_def.input_arg:
        is_list = arg.number_attr or arg.type_list_attr
        count = len(given) - len(op_def.input_arg) + 1 if is_list else 1
        own, rest = rest[:count], rest[count:]
        if arg.number_attr:
            attrs[arg.number_attr] = count
        if arg.type_list_attr:
            attrs[arg.type_list_attr] = own
        if arg.type_attr:
            attrs.setdefault(arg.type_attr, own[0])
    proto = tf.NodeDef(
        op=op_type, attr={name: compat.attr_value(value) for name, value in attrs.items()}
    )
    for attr in op_def.attr:
        if attr.name not in attrs and attr.HasField("default_value"):
            proto.attr[attr.name].CopyFrom(attr.default_value)
    dtypes = [dtype for arg in op_def.output_arg for dtype in _output_dtypes(arg, proto)]
    return Definition(proto, dtypes, op_def)


def _output_dtypes(arg: Any, proto: tf.NodeDef) -> list[tf.DType]:
    if arg.type_list_attr:
        return list(map(tf.as_dtype, proto.attr[arg.type_list_attr].list.type))
    dtype = tf.as_dtype(proto.attr[arg.type_attr].type if arg.type_attr else arg.type)
    if arg.is_ref:
        dtype = tf.as_dtype(dtype.name + "_ref")
    return [dtype] * (proto.attr[arg.number_attr].i if arg.number_attr else 1)


@functools.lru_cache(maxsize=None)
def is_number(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def is_fetchable(dtype: tf.DType) -> bool:
    return is_number(dtype) or dtype == tf.string


def is_ref(dtype: tf.DType) -> bool:
    return dtype != dtype.base_dtype
