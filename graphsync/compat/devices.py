"""The calls by which TensorFlow opens the GPUs."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator

from tensorflow.python.client import device_lib
from tensorflow.python.eager import context as eager

from graphsync.compat.patching import patch


def wrap_list_local_devices(wrapper: Callable[..., Any]) -> None:
    """Wraps the function through which `tf.test.is_gpu_available` and old code open every GPU."""
    patch(
        device_lib,
        "list_local_devices",
        lambda original, session_config=None: wrapper(original, session_config),
    )


def wrap_eager_start(wrapper: Callable[[Callable[[], None], bool], None]) -> None:
    """Starts the eager context by `wrapper(start, needs_gpu)`. Then it takes itself out."""
    context, names = eager.context(), ("ensure_initialized", "list_logical_devices", "num_gpus")
    lock = threading.Lock()

    def first_call(name: str, *args: Any, **kwargs: Any) -> Any:
        with lock:
            if not eager_has_started():
                needs_gpu = name != names[0] or eager.default_execution_mode == eager.EAGER_MODE
                wrapper(functools.partial(type(context).ensure_initialized, context), needs_gpu)
            for other in names:
                vars(context).pop(other, None)
        return getattr(context, name)(*args, **kwargs)

    for name in names:
        setattr(context, name, functools.partial(first_call, name))


def eager_device() -> str:
    """What the open device scopes have chosen for eager ops."""
    return eager.context().device_name


def eager_has_started() -> bool:
    return eager.context()._context_handle is not None


@contextlib.contextmanager
def gpus_hidden_from_eager() -> Iterator[None]:
    """Hides them for a while.

    `set_visible_devices` cannot be undone once eager mode has started.
    """
    context = eager.context()
    visible = context._visible_device_list
    context._visible_device_list = [device for device in visible if device.device_type != "GPU"]
    try:
        yield
    finally:
        context._visible_device_list = visible
