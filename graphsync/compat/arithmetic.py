"""TensorFlow's process-wide switches that change a kernel's arithmetic, and are in no config."""

from __future__ import annotations

from typing import Mapping

from tensorflow.python.framework import config

# The function that tells each switch, and the one that sets it. An older release has fewer.
_SWITCHES = {
    "tensor_float_32_execution_enabled": lambda on: config.enable_tensor_float_32_execution(on),
    "is_op_determinism_enabled": lambda on: (
        config.enable_op_determinism() if on else config.disable_op_determinism()
    ),
}


def switches() -> dict[str, bool]:
    return {name: getattr(config, name)() for name in _SWITCHES if hasattr(config, name)}


def set_switches(wanted: Mapping[str, bool]) -> None:
    for name, is_on in wanted.items():
        _SWITCHES[name](is_on)
