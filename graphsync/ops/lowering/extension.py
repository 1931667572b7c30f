"""Builds nodes for a Session that its Graph never has, so that the script exports none."""

from __future__ import annotations

import copy
import uuid
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, Graph, Operation, SessionCallable, tf


class Extension:
    """Collects such nodes.

    They go by their names, and may take any tensor of the script's graph.
    """

    def __init__(self) -> None:
        self.prefix, self.graph_def = f"graphsync_{uuid.uuid4().hex}/", tf.GraphDef()
        self._functions: dict[str, Any] = {}  # The script's FunctionDefs and our own, by name.

    def add(self, op_type: str, inputs: Sequence[str], device: str, **attrs: Any) -> str:
        name = f"{self.prefix[:-1]}_{op_type}_{len(self.graph_def.node)}"  # No copy's name.
        values = {key: compat.attr_value(value) for key, value in attrs.items()}
        self.graph_def.node.add(name=name, op=op_type, input=inputs, device=device, attr=values)
        return name

    def copy(self, op: Operation, rename: Callable[[str], str] = str) -> tf.NodeDef:
        """Adds a copy of the op, under the prefix.

        `rename` gives the names of the copy's inputs.
        """
        node = self.graph_def.node.add()
        node.CopyFrom(op.node_def)
        node.name = self.prefix + op.name
        for index, given in enumerate(node.input):
            source, colon, port = given.lstrip("^").partition(":")
            mark = "^" if given.startswith("^") else ""
            node.input[index] = mark + rename(source) + colon + port
        return node

    def edit_functions(self, node: tf.NodeDef, graph: Graph, edit: Callable[[Any], bool]) -> bool:
        """Has the node call edited copies of its functions, and returns whether any differs.

        `edit` changes a FunctionDef in place, and returns whether it has.
        """
        if not self._functions:
            library = compat.graph_def_as_built(graph).library
            self._functions = {each.signature.name: each for each in library.function}
        called = [f for attr in node.attr.values() for f in [attr.func, *attr.list.func] if f.name]
        has_changed = False
        for each in called:
            function = copy.deepcopy(self._functions[each.name])
            if edit(function):
                suffix = f"{self.prefix[:-1]}_{len(self.graph_def.library.function)}"
                each.name = function.signature.name = f"{each.name}_{suffix}"
                self.graph_def.library.function.append(function)
                self._functions[each.name] = function
                has_changed = True
        return has_changed

    def constant(self, value: Any, device: str, dtype: tf.DType = tf.int32) -> str:
        array = np.array(value, dtype.as_numpy_dtype)
        return self.add("Const", [], device, dtype=dtype, value=array)

    def reshape(self, tensor: str, dtype: tf.DType, shape: Sequence[int], device: str) -> str:
        return self.add("Reshape", [tensor, self.constant(shape, device)], device, T=dtype)

    def concat(self, tensors: Sequence[str], dtype: tf.DType, device: str) -> str:
        if len(tensors) == 1:
            return tensors[0]
        inputs = [*tensors, self.constant(0, device)]
        return self.add("ConcatV2", inputs, device, T=dtype, N=len(tensors))

    def read(self, variable: tf.NodeDef) -> str:
        dtype = dtype_of(variable)
        if variable.op == "VarHandleOp":
            return self.add("ReadVariableOp", [variable.name], variable.device, dtype=dtype)
        return self.add("Identity", [variable.name], variable.device, T=dtype)

    def is_initialized(self, variable: tf.NodeDef) -> str:
        if variable.op == "VarHandleOp":
            return self.add("VarIsInitializedOp", [variable.name], variable.device)
        inputs, dtype = [variable.name], dtype_of(variable)
        return self.add("IsVariableInitialized", inputs, variable.device, dtype=dtype)

    def assign(self, variable: tf.NodeDef, value: str) -> str:
        inputs, dtype = [variable.name, value], dtype_of(variable)
        if variable.op == "VarHandleOp":
            return self.add("AssignVariableOp", inputs, variable.device, dtype=dtype)
        return self.add("Assign", inputs, variable.device, T=dtype, validate_shape=False)


def place(node: tf.NodeDef, device: str) -> None:
    """Puts a copied node on that device, whatever its original was colocated with."""
    node.device = device
    if compat.COLOCATION in node.attr:
        del node.attr[compat.COLOCATION]


def dtype_of(variable: tf.NodeDef) -> tf.DType:
    return tf.as_dtype(variable.attr["dtype"].type)


def shape_of(variable: tf.NodeDef) -> tf.TensorShape:
    return tf.TensorShape(variable.attr["shape"].shape)


def make_callable(
    sess: BaseSession,
    feeds: Iterable[str] = (),
    fetches: Iterable[str] = (),
    targets: Iterable[str] = (),
    options: tf.RunOptions | None = None,
) -> SessionCallable:
    """A callable for nodes or tensors, by name. A node stands for its first output."""
    fed, fetched = ([n if ":" in n else f"{n}:0" for n in names] for names in (feeds, fetches))
    nodes = [name.partition(":")[0] for name in targets]
    if not fetched and not nodes:  # TensorFlow refuses to run nothing.
        return lambda *values: []
    return compat.callable_of(sess, fed, fetched, nodes, options or tf.RunOptions())
