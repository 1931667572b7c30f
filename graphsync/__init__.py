"""Distributes TensorFlow 1 graph code without a rewrite."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any, List

__version__ = "0.1.0"

if TYPE_CHECKING:
    from graphsync.exports import *  # noqa: F403
else:
    # The names are imported at their first use, so that the transports run without TensorFlow.
    def __getattr__(name: str) -> Any:
        if name.isidentifier() and importlib.util.find_spec(f"graphsync.{name}"):
            return importlib.import_module(f"graphsync.{name}")
        if name == "__all__" or not name.startswith("_"):
            exports = importlib.import_module("graphsync.exports")
            globals().update(
                {name: getattr(exports, name) for name in ["__all__", *exports.__all__]}
            )
        if name not in globals():
            raise AttributeError(f"module 'graphsync' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> List[str]:
        __getattr__("__all__")
        return list(globals())
