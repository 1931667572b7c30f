"""Finds the optimizers inside and around one of ours, and runs their own methods through it."""

from __future__ import annotations

import functools
import types
from typing import Any, Iterator

from graphsync import compat
from graphsync.compat import Method, Variable, tf
from graphsync.util import frames


def inner_optimizers(optimizer: tf.train.Optimizer) -> list[tf.train.Optimizer]:
    """The optimizer, and all those that it wraps."""
    found = [optimizer]
    for each in found:
        inner = [value for value in vars(each).values() if isinstance(value, tf.train.Optimizer)]
        found += [new for new in inner if not any(new is old for old in found)]
    return found


def outermost_caller(optimizer: tf.train.Optimizer, ours: type) -> tf.train.Optimizer | None:
    """The outermost optimizer, of another class than `ours`, that wraps it and is calling it."""
    callers = [local.get("self") for local in frames.callers(compat.OPTIMIZER_METHODS)]
    for caller in reversed(callers):
        is_foreign = isinstance(caller, tf.train.Optimizer) and not isinstance(caller, ours)
        if is_foreign and any(inner is optimizer for inner in inner_optimizers(caller)):
            return caller
    return None


def own_variables(holder: object, depth: int = 2) -> Iterator[Variable]:
    """The variables that an optimizer keeps outside its slots, such as a loss scale."""
    for value in getattr(holder, "__dict__", {}).values():
        if compat.is_variable(value):
            yield value
        elif depth > 1 and not isinstance(value, (tf.train.Optimizer, tf.Tensor, tf.Graph)):
            yield from own_variables(value, depth - 1)


def routed(optimizer: tf.train.Optimizer, compute: Method, apply: Method) -> tf.train.Optimizer:
    """The same optimizer, with the same state, whose gradients pass through two functions.

    Each gets the method that was called, and its arguments. It does not matter whether a method
    such as `minimize` reaches them through `self`, `super()` or an optimizer that it holds.
    """
    routes = {"compute_gradients": compute, "apply_gradients": apply}

    def route(name: str, owner: tf.train.Optimizer) -> Method:
        return functools.partial(routes[name], getattr(owner, name))

    class Above:
        def __getattribute__(self, name: str) -> Any:
            if name in routes:
                return route(name, optimizer)
            value = object.__getattribute__(self, name)
            return routed(value, compute, apply) if isinstance(value, tf.train.Optimizer) else value

    class Below(tf.train.Optimizer):
        def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
            method = functools.partial(tf.train.Optimizer.compute_gradients, optimizer)
            return compute(method, *args, **kwargs)

        def apply_gradients(self, *args: Any, **kwargs: Any) -> Any:
            method = functools.partial(tf.train.Optimizer.apply_gradients, optimizer)
            return apply(method, *args, **kwargs)

    cls = type(optimizer)
    bases = (Above, Below) if cls is tf.train.Optimizer else (Above, cls, Below)
    twin: Any = object.__new__(types.new_class(cls.__name__, bases))
    object.__setattr__(twin, "__dict__", vars(optimizer))
    return twin
