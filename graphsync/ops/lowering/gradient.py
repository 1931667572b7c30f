"""Makes the results of a collective differentiable."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any, Callable, List, Sequence

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops.lowering.graph_state import state_of

# From the floating-point inputs, and the gradients of their results, to their own gradients.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], List[Tensor]]

_numbers = itertools.count()


class _Gradients:
    """What a graph has of the gradients of its collectives."""

    def __init__(self) -> None:
        self.backward_functions: list[Callable[..., Any]] = []
        # The identities that `set_weight` has yet to find, and whether a worker sends each.
        self.unweighted: dict[Operation, bool] = {}
        # Where it cannot reach: an op, or the graph's version while a cond or a loop was built.
        self.unweighable: list[Operation | int] = []


def with_gradient(
    inputs: Sequence[Tensor], results: Sequence[Tensor], backward: Backward, apart: bool = False
) -> list[Tensor]:
    """Copies of the results whose gradient is `backward`.

    With `apart`, each result has a node of its own, and so does not wait for the others.
    The nodes take the inputs too, as `tf.gradients` follows only edges that carry floats. Grappler
    prunes those edges, so the inputs' memory can still be reused.
    """
    which = [
        i for i, value in enumerate(inputs) if value.dtype.is_floating or value.dtype.is_complex
    ]
    wrapped = list(results)
    if tf.executing_eagerly():
        outputs, sources = [results[i] for i in which], [inputs[i] for i in which]
        attach = tf.custom_gradient(
            lambda *_: (outputs, lambda *g: _run(backward, sources, outputs, g))
        )
        if which:
            for index, output in zip(which, attach(*sources)):
                wrapped[index] = output
        return wrapped
    # In a graph, tf.custom_gradient would search all of it for variables at every call.
    name = f"GraphsyncGradient{next(_numbers)}"
    gradient = tf.RegisterGradient(name)(_Gradient(backward))
    with tf.get_default_graph().gradient_override_map({"IdentityN": name}):
        parts = [[index] for index in which] if apart else [which]
        for part in filter(None, parts):
            given = [*(results[i] for i in part), *(inputs[i] for i in part)]
            dtypes = [tensor.dtype.base_dtype for tensor in given]
            codes = tf.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in dtypes]})
            op = compat.create_op("IdentityN", given, dtypes, {"T": codes})
            joined = op.outputs
            compat.record_on_tapes(name, joined, op.inputs, functools.partial(gradient, op))
            for index, output in zip(part, joined):
                wrapped[index] = output
    return wrapped


def weighted(backward: Backward) -> Backward:
    """Wraps a gradient function whose result passes between workers, and may enter a weighted mean.

    That mean weighs each worker's whole gradient by that worker's weight, though part of it has
    come from the others' losses. So what a worker sends must carry its weight, and what it receives
    must lose it. Both pass through identities, until `set_weight` finds those.
    """

    def run(inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        if tf.executing_eagerly() or not compat.is_outside_control_flow():
            results, state = backward(inputs, given), state_of()
            is_here = not tf.executing_eagerly() and state.graph is tf.get_default_graph()
            unweighable = state.extra(_Gradients).unweighable
            if tf.executing_eagerly():
                unweighable.clear()  # Or it would grow with every step.
            unweighable.append(results[0].op if is_here else state.graph.version)
            return results
        sent = [tf.identity(gradient) for gradient in given]
        received = [tf.identity(gradient) for gradient in backward(inputs, sent)]
        for tensors, is_sent in [(sent, True), (received, False)]:
            state_of().extra(_Gradients).unweighted.update(
                (tensor.op, is_sent) for tensor in tensors
            )
        return received

    return run


def is_unweighable(gradients: Sequence[Tensor]) -> bool:
    """Whether they have passed between workers where `set_weight` cannot reach."""
    state = state_of()
    unweighable = state.extra(_Gradients).unweighable
    if tf.executing_eagerly() or not unweighable:
        return bool(unweighable)
    versions = [each for each in unweighable if isinstance(each, int)]
    places = {*unweighable, *ancestry.holders(state.graph, versions)}
    # With no holder yet, the cond or the loop is still being built.
    return None in places or bool(places & ancestry.ancestors(gradients))


def forget_unweighable() -> None:
    """Forgets where `set_weight` cannot reach, once those gradients have been reduced."""
    state_of().extra(_Gradients).unweighable.clear()


def set_weight(gradients: Sequence[Tensor], weight: Tensor) -> None:
    """Puts the weight into the identities of `weighted` that these gradients have passed."""
    unweighted = state_of(weight.graph).extra(_Gradients).unweighted
    found = unweighted and ancestry.ancestors(gradients) & set(unweighted)
    for op in sorted(found, key=compat.serial_number):
        factor = weight if unweighted.pop(op) else tf.div_no_nan(tf.ones_like(weight), weight)
        with tf.colocate_with(op):
            compat.replace_input(op, times(op.inputs[0], factor))


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """The tensor times the factor. A factor of 0 gives 0, even with NaN."""
    dtype = tensor.dtype.base_dtype
    wide = tf.float32 if dtype.size == 2 else dtype
    return tf.cast(tf.math.multiply_no_nan(tf.cast(tensor, wide), tf.cast(factor, wide)), dtype)


def _run(
    backward: Backward,
    sources: Sequence[Tensor],
    outputs: Sequence[Tensor],
    given: Sequence[Tensor | None],
) -> list[Tensor]:
    dense = [
        tf.zeros_like(output) if value is None else tf.convert_to_tensor(value)
        for value, output in zip(given, outputs)
    ]
    return backward(sources, dense)


class _Gradient:
    """A weak reference to a gradient function that the graph owns. TensorFlow never forgets one."""

    def __init__(self, backward: Backward) -> None:
        owned = functools.partial(backward)
        state_of().extra(_Gradients).backward_functions.append(owned)
        self._backward: Any = weakref.ref(owned)

    def __call__(self, op: Operation, *given: Tensor | None) -> list[Tensor | None]:
        inputs, count = list(op.inputs), len(given) // 2
        return [None] * count + _run(self._backward(), inputs[count:], inputs[:count], given)
