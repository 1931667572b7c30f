"""Takes every call of a collective to the engine.

call ─► now: a request, at once
     └► lower: graph nodes, for the GPU, the native path or a PyFunc
"""

from __future__ import annotations

import functools
import threading
from typing import Any, Hashable, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Tensor, tf
from graphsync.engine.request import IMMEDIATE, Request
from graphsync.ops.lowering import gpu, identity, native, py_func, runs, waiting
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.gradient import weighted, with_gradient
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.operands import Operands, as_array
from graphsync.util import frames


def call(collective: Collective, operands: Operands) -> Any:
    """What a public collective returns: results in the form of its argument."""
    values = operands.values
    if not operands.are_tensors:
        return operands.like_given(now(collective, values))
    if collective.results_differ:
        return operands.like_given(differentiable(collective, values))
    given = () if tf.executing_eagerly() else values
    collective.reduction = provenance.Reduction(collective.group, collective.operation, given)
    results = differentiable(collective, values)
    provenance.mark(results, collective.reduction)
    if tf.executing_eagerly() and collective.kind == "allreduce":
        shapes = state_of().reduced_shapes
        shapes.update(tuple(result.shape.as_list()) for result in results if len(shapes) < 4096)
    return operands.like_given(results)


def now(
    collective: Collective,
    values: Sequence[np.ndarray] = (),
    timeout_secs: float | None = None,
    key: Hashable = IMMEDIATE,
) -> Any:
    """Runs a collective on arrays, and returns its result."""
    return _complete(collective, collective.request(values), timeout_secs, key)


def _complete(
    collective: Collective,
    request: Request,
    timeout_secs: float | None = None,
    key: Hashable = IMMEDIATE,
) -> Any:
    collective.group.engine.complete(_immediate(collective, request, timeout_secs, key))
    return _result(collective, request)


def now_in_each(collectives: Sequence[Collective], key: str) -> list[Any]:
    """Runs collectives of different groups at once, and waits for as long as they take."""
    requests = [_immediate(each, each.request(()), float("inf"), key) for each in collectives]
    for collective, request in zip(collectives, requests):
        request.waits_inline = False
        collective.group.engine.post(request)
        collective.group.engine.attend(request)
    for collective, request in zip(collectives, requests):
        collective.group.engine.wait(request)
    return list(map(_result, collectives, requests))


def _immediate(
    collective: Collective, request: Request, timeout_secs: float | None, key: Hashable
) -> Request:
    request.key, request.timeout_secs = key, timeout_secs
    request.label = frames.label_call(collective.kind, collective.name)
    if collective.name is not None:
        request.context = request.context.plus("name", collective.name)
    elif key == IMMEDIATE:
        request.examine = functools.partial(identity.examine_threads, collective.group, request)
        if threading.current_thread() is not threading.main_thread():
            request.hint = threading.current_thread().name
    return request


def _result(collective: Collective, request: Request) -> Any:
    if request.error is not None:
        raise collective.group.to_raise(request.error)
    return request.result


def differentiable(collective: Collective, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = lower(collective, tensors)
    if not collective.is_differentiable:
        return results
    return with_gradient(tensors, results, weighted(collective.gradient))


def lower(
    collective: Collective, tensors: Sequence[Tensor], on_built: py_func.OnBuilt | None = None
) -> list[Tensor]:
    """Builds the nodes, and returns a result for each tensor."""
    is_alone = collective.group.size() == 1 and collective.group.included()
    if is_alone and not collective.rows_may_differ:
        return [tf.stop_gradient(tensor) for tensor in tensors]
    results: dict[int, Tensor] = {}
    on_gpu = [
        collective.has_nccl(tensor) and gpu.takes(collective.group, tensor) for tensor in tensors
    ]
    for is_gpu in sorted(set(on_gpu)):
        places = [index for index, place in enumerate(on_gpu) if place == is_gpu]
        given = [tensors[index] for index in places]
        if is_gpu:
            built = gpu.build(collective, given, _complete)
        elif native.takes(collective, given):
            built = native.build(collective, given, on_built)
        else:
            built = through_python(collective, given, [t.dtype.base_dtype for t in given], on_built)
        results.update(zip(places, built))
    for index, tensor in enumerate(tensors):
        results[index].set_shape(collective.result_shape(index, tensor.shape))
    if not tf.executing_eagerly():
        runs.watch(collective.group)
    return [results[index] for index in range(len(tensors))]


def through_python(
    collective: Collective,
    tensors: Sequence[Tensor],
    dtypes: Sequence[tf.DType],
    on_built: py_func.OnBuilt | None = None,
) -> list[Tensor]:
    """Runs or builds a collective in the engine, whose results need not be one for each tensor.

    With no `dtypes`, it gives a tensor to run.
    """
    if tf.executing_eagerly():
        results = now(collective, [as_array(tensor.numpy()) for tensor in tensors])
        return [tf.convert_to_tensor(*pair) for pair in zip(results, dtypes)]
    runs.watch(collective.group)
    if not collective.group.included():  # It may build what the members build, but not run it.
        refuse = functools.partial(waiting.raise_in_graph, collective.group.not_a_member())
        with compat.placed_on(collective.group.cpu_device):
            return compat.python_op(refuse, [], dtypes or [tf.int64]).outputs
    op = identity.Op(collective, tensors)
    return py_func.build(op, tensors, dtypes, collective.request, on_built)
