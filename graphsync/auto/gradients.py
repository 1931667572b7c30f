"""Averages a script's gradients: as they are computed if possible, and else as they are applied."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import graphsync as gs
from graphsync.auto import refusals, report
from graphsync.ops.lowering import provenance
from graphsync.training.gradients import values_of
from graphsync.util import tf_compat
from graphsync.util.tf_compat import tf


class _Running(threading.local):
    def __init__(self) -> None:
        self.names: set[str] = set()


_running = _Running()


def _outermost(name: str, first: Callable[[], Any], nested: Callable[[], Any]) -> Any:
    if name in _running.names:
        return nested()
    _running.names.add(name)
    try:
        return first()
    finally:
        _running.names.remove(name)


def backward_pass(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Under `tf.gradients` and `compute_gradients`, so that clipping sees the whole batch's."""
    compute = functools.partial(original, ys, xs, *args, **kwargs)

    def compute_and_average() -> list[Any]:
        gradients = compute()
        if tf_compat.is_eager_outside():
            return gradients
        trained = {variable.op: variable for variable in tf.trainable_variables()}
        owners = [
            trained.get(getattr(x, "op", None))
            for x in (xs if isinstance(xs, (list, tuple)) else [xs])
        ]
        chosen = [
            i for i, owner in enumerate(owners) if owner is not None and gradients[i] is not None
        ]
        if chosen:
            report.say(
                f"the gradients of {len(chosen)} variable(s) are averaged over {gs.size()} workers"
            )
            for index, (mean, _) in zip(
                chosen, gs.reduce_gradients([(gradients[i], owners[i]) for i in chosen])
            ):
                gradients[index] = mean
        return gradients

    # The gradient of a loop or a custom op is a backward pass of its own.
    return _outermost("backward pass", compute_and_average, compute)


def new_optimizer(_: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """A subclass may override either method, so they are replaced in each instance."""
    optimizer: Any = object.__new__(cls)
    if not issubclass(cls, gs.DistributedOptimizer):
        for name in ("compute_gradients", "apply_gradients"):
            vars(optimizer)[name] = functools.partial(_through_ours, optimizer, name)
    return optimizer


def _through_ours(optimizer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    def distributed() -> Any:
        try:
            wrapped = gs.DistributedOptimizer(optimizer)
        except TypeError as error:
            refusals.refuse(f"it is distributed already ({error}).")
        if method == "apply_gradients":
            pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
            _prepare(pairs)
            return wrapped.apply_gradients(pairs, *args[1:], **kwargs)
        return wrapped.compute_gradients(*args, **kwargs)

    own = getattr(type(optimizer), method)
    return _outermost(method, distributed, lambda: own(optimizer, *args, **kwargs))


def _prepare(pairs: list[Any]) -> None:
    if tf.executing_eagerly():
        return
    # A weight decay that is added to an averaged gradient is the same everywhere.
    provenance.mark(
        [variable.op.outputs[0] for variable in tf.trainable_variables()], provenance.SHARED
    )
    given = [values_of(gradient) for gradient, _ in pairs if gradient is not None]
    if not all(source.reduced and not source.backprop for source in provenance.trace(given)[0]):
        report.say(
            "these gradients are averaged only as they are applied. If the script has clipped them "
            "before, that was by each worker's own norm, unless they were averaged above as well"
        )
