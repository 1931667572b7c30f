"""Answers imports of `horovod`, when `graphsync run --as-horovod` puts it on the path."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
import types
from typing import Any

from graphsync.horovod.absent import explain_absence as __getattr__
from graphsync.horovod.absent import explanation
from graphsync.horovod.runner import run

__version__ = "0.28.1"  # Scripts compare it, as three integers.

_SUBMODULES = """
    compression elastic functions keras keras.callbacks keras.elastic mpi_ops sync_batch_norm util
""".split()
_OURS = {
    "common": "",
    "common.elastic": ".elastic",
    "common.exceptions": ".errors",
    "common.process_sets": ".process_sets",
    "common.util": ".util",
    "keras": ".keras.standalone",
    "keras.callbacks": ".keras.callbacks",
    "keras.elastic": ".keras.elastic",
    "runner": ".runner",
    "tensorflow": "",
    "tensorflow.gradient_aggregation": ".aggregation",
    "tensorflow.gradient_aggregation_eager": ".aggregation",
    **{f"tensorflow.{name}": f".{name}" for name in _SUBMODULES},
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Each module is imported only when it is asked for, as some need Keras."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "horovod":
            return None
        if rest not in _OURS:
            raise ModuleNotFoundError(explanation(rest.rpartition(".")[2]), name=name)
        return importlib.util.spec_from_loader(name, self)

    def exec_module(self, module: types.ModuleType) -> None:
        ours = _OURS[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module("graphsync.horovod" + ours)


sys.meta_path.insert(0, _Finder())
importlib.import_module("horovod.tensorflow")
