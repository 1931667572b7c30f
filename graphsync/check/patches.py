"""Every name that `--check` replaces.

Each replacement is called with the original, and then with the original's arguments.
"""

from __future__ import annotations

import builtins
import importlib.util
import inspect
import io
import os
import shutil
import sys
from typing import Any, Callable

import wrapt

from graphsync import compat
from graphsync.check import files
from graphsync.compat import Method, tf


def protect_files() -> None:
    places = compat.saving_methods()
    file_io = places.file_io
    table: list[Any] = [
        (tf.train.Saver, "save", files.save),
        (tf.train.Saver, "restore", files.restore),
        (*places.save_objects, files.save_objects),
        (*places.add_event, files.never),
        *[(*place, files.in_scratch_folder) for place in places.taking_a_folder],
        (file_io, "atomic_write_string_to_file", files.never),
        (file_io, "delete_recursively_v2", files.delete_tree),
        (shutil, "rmtree", files.delete_tree),
        (builtins, "open", files.open_file),
        (io, "open", files.open_file),
        (file_io.FileIO, "__init__", files.open_object),
        (file_io, "file_exists_v2 stat_v2", files.look),
        (os, "stat", files.look),
        (file_io, "delete_file_v2", files.remove),
        (os, "remove unlink", files.remove),
        (file_io, "rename_v2", files.rename),
        (os, "rename replace", files.rename),
        (file_io, "copy_v2", files.copy),
    ]
    for owner, names, replacement in table:
        for name in names.split():
            replace(owner, name, replacement)
    if importlib.util.find_spec("h5py"):
        replace(importlib.import_module("h5py").File, "__init__", files.open_object)
    wrapt.register_post_import_hook(
        lambda module: replace(module.Estimator, places.estimator_export, files.export),
        compat.ESTIMATOR_MODULE,
    )


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original, process = getattr(owner, name), os.getpid()

    def in_this_process(original: Method, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process:  # A forked child is no worker.
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    compat.patch(owner, name, in_this_process)
    if inspect.ismodule(owner) and owner.__name__.startswith(("tensorflow", "graphsync")):
        # The public API holds further references to it, some under other names.
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith(("tensorflow", "graphsync")):
                for alias in [key for key, value in vars(other).items() if value is original]:
                    setattr(other, alias, getattr(owner, name))
