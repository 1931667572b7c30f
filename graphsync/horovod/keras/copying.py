"""Copies a Keras optimizer that has no state yet, with all that has been set on it."""

from __future__ import annotations

import inspect
import numbers
import re
from typing import Any, Mapping, MutableSet

_PLAIN = (type(None), numbers.Number, str, bytes, re.Pattern)


def copy_as(cls: Any, optimizer: Any) -> Any:
    """A new optimizer of that class. A config lacks some settings, such as what has no decay."""
    result = cls.from_config(optimizer.get_config())
    _copy_settings(optimizer, result)
    return result


def _copy_settings(source: object, target: object) -> None:
    for name, value in vars(source).items():
        present = vars(target).get(name)
        if hasattr(value, "apply_gradients") and type(present) is type(value):
            _copy_settings(value, present)  # The optimizer inside a LossScaleOptimizer.
        elif name.startswith("_self_") or inspect.ismethod(value):
            continue  # Those names are TensorFlow's, for tracking variables.
        elif name not in vars(target):
            vars(target)[name] = _copied(value)
        elif _is_setting(value) and not (_is_setting(present) and present == value):
            vars(target)[name] = _copied(value)


def _is_setting(value: object) -> bool:
    if isinstance(value, Mapping):
        return _is_setting([*value, *value.values()])
    if isinstance(value, (list, tuple, frozenset, MutableSet)):
        return all(map(_is_setting, value))
    is_function = callable(value) and not (hasattr(value, "get_config") or inspect.ismethod(value))
    return isinstance(value, _PLAIN) or is_function


def _copied(value: object) -> object:
    """Keras has its own kinds of containers, which belong to one object."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MutableSet):
        return set(value)
    return list(value) if isinstance(value, list) else value
