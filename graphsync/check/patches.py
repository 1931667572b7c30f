"""Every name that `--check` replaces. Without that flag this file is never imported.

Each replacement is called with the original, and then with the original's arguments.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from typing import Any, Callable, List, Tuple

from graphsync.check import checker, files, runs

_TF = "tensorflow.python."
# Where TensorFlow has moved a module, both places are listed. Some exist only in some releases.
_OBJECT_CHECKPOINTS = f"{_TF}checkpoint.checkpoint {_TF}training.tracking.util"

Table = List[Tuple[str, str, Callable[..., Any]]]  # Modules, names, and what replaces them.

STEPS: Table = [
    (_TF + "client.session", "BaseSession._do_run", runs.do_run),
    (_TF + "client.session", "BaseSession.make_callable", runs.make_callable),
    (_TF + "client.session", "BaseSession._make_callable_from_options", runs.callable_from_options),
    (_TF + "eager.backprop", "GradientTape.gradient", checker.tape_gradient),
    ("graphsync.runtime.api", "shutdown", checker.shutdown),
]
FILES: Table = [
    (_TF + "training.saver", "Saver.save", files.save),
    (_TF + "training.saver", "Saver.restore", files.restore),
    (_OBJECT_CHECKPOINTS, "TrackableSaver.save", files.save_objects),
    (_TF + "lib.io.file_io", "atomic_write_string_to_file", files.never),
    (_TF + "lib.io.file_io", "delete_recursively_v2", files.delete_tree),
    ("shutil", "rmtree", files.delete_tree),
    (_TF + "summary.writer.event_file_writer", "EventFileWriter.__init__", files.in_scratch_folder),
    (_TF + "summary.writer.writer", "SummaryToEventTransformer._add_event", files.never),
    (_TF + "ops.gen_summary_ops", "create_summary_file_writer", files.in_scratch_folder),
    (_TF + "saved_model.builder_impl", "_SavedModelBuilder.__init__", files.in_scratch_folder),
    (
        "tensorflow_estimator.python.estimator.estimator",
        "Estimator._export_all_saved_models",
        files.export,
    ),
    ("builtins", "open", files.open_file),
    ("io", "open", files.open_file),
    ("h5py", "File.__init__", files.open_hdf5),
    (_TF + "lib.io.file_io", "FileIO.__init__", files.open_gfile),
    (_TF + "lib.io.file_io", "delete_file_v2 rename_v2 copy_v2", files.unless_training),
    ("os", "remove unlink rename replace", files.unless_training),
]


def install(table: Table) -> None:
    for modules, names, replacement in table:
        module = next(filter(None, map(_import, modules.split())), None)
        for name in names.split() if module else ():
            _replace(module, name, replacement)


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _replace(module: Any, path: str, replacement: Callable[..., Any]) -> None:
    holder, _, name = path.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if owner is None or name not in vars(owner):
        return
    original, process = getattr(owner, name), os.getpid()

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process:  # A forked child is no worker.
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    setattr(owner, name, patched)
    if inspect.ismodule(owner) and owner.__name__.startswith(("tensorflow", "graphsync")):
        # The public API holds further references to it, some under other names.
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith(("tensorflow", "graphsync")):
                for alias in [key for key, value in vars(other).items() if value is original]:
                    setattr(other, alias, patched)
