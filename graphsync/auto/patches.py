"""Every name that `--auto` and `--check` replace. Without those flags this file is never imported.

Each replacement is called with the original, and then with the original's arguments.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from typing import Any, Callable, List, Tuple

from graphsync.auto import check, files, gradients, records, refusals, runs, sessions

_TF = "tensorflow.python."
# Where TensorFlow has moved a module, both places are listed. Some exist only in some releases.
_CHECKPOINTS = f"{_TF}checkpoint.checkpoint_management {_TF}training.checkpoint_management"
_OBJECT_CHECKPOINTS = f"{_TF}checkpoint.checkpoint {_TF}training.tracking.util"
_ADDED = ("__new__", "__exit__", "__del__")  # A class gets these even if it has none of its own.

Table = List[Tuple[str, str, Callable[..., Any]]]  # Modules, names, and what replaces them.

BOTH: Table = [
    (_TF + "client.session", "BaseSession._do_run", runs.do_run),
    (_TF + "client.session", "BaseSession.make_callable", runs.make_callable),
    (_TF + "client.session", "BaseSession._make_callable_from_options", runs.callable_from_options),
    (_TF + "training.saver", "Saver.save", files.save),
    (_TF + "training.saver", "Saver.restore", sessions.restore),
    (_OBJECT_CHECKPOINTS, "TrackableSaver.save", files.save_objects),
    (_TF + "lib.io.file_io", "atomic_write_string_to_file", files.on_the_writer),
    (_TF + "lib.io.file_io", "delete_recursively_v2", files.delete_tree),
    ("shutil", "rmtree", files.delete_tree),
    (_TF + "summary.writer.event_file_writer", "EventFileWriter.__init__", files.in_scratch_folder),
    (_TF + "summary.writer.writer", "SummaryToEventTransformer._add_event", files.on_the_writer),
    (_TF + "ops.gen_summary_ops", "create_summary_file_writer", files.in_scratch_folder),
    (_TF + "saved_model.builder_impl", "_SavedModelBuilder.__init__", files.in_scratch_folder),
    (
        "tensorflow_estimator.python.estimator.estimator",
        "Estimator._export_all_saved_models",
        files.export,
    ),
]
AUTO: Table = [
    (_TF + "ops.gradients_util", "_GradientsHelper", gradients.backward_pass),
    (_TF + "training.optimizer", "Optimizer.__new__", gradients.new_optimizer),
    (_TF + "client.session", "BaseSession.__init__", sessions.open_session),
    (_TF + "client.session", "BaseSession.close", sessions.close_session),
    (_TF + "training.supervisor", "SVSummaryThread.run_loop", sessions.timed_summary),
    (_CHECKPOINTS, "get_checkpoint_state", files.as_the_chief_sees_it),
    (_CHECKPOINTS, "latest_checkpoint", files.as_the_chief_sees_it),
    (_TF + "lib.io.tf_record", "TFRecordWriter.__init__", records.open_writer),
    (_TF + "lib.io.tf_record", "TFRecordWriter.flush TFRecordWriter.close", records.publish),
    (_TF + "lib.io.tf_record", "TFRecordWriter.__exit__ TFRecordWriter.__del__", records.close),
    ("os", "mkdir", files.make_folder),
    ("os", "makedirs", files.make_folder),
    ("os", "_Environ.__setitem__", sessions.set_environment),
    (_TF + "training.server_lib", "Server.__init__", refusals.server),
    (_TF + "distribute.distribute_lib", "StrategyBase.scope Strategy.scope", refusals.strategy),
    (_TF + "eager.backprop", "GradientTape.gradient", refusals.eager_gradients),
    ("graphsync.training.optimizer", "DistributedOptimizer.__init__", refusals.already_ported),
    ("graphsync.training.gradients", "reduce_gradients", refusals.already_ported),
]
CHECK: Table = [
    ("builtins", "open", check.open_file),
    ("io", "open", check.open_file),
    ("h5py", "File.__init__", check.open_hdf5),
    (_TF + "lib.io.file_io", "FileIO.__init__", check.open_gfile),
    (_TF + "lib.io.file_io", "delete_file_v2 rename_v2 copy_v2", check.unless_training),
    ("os", "remove unlink rename replace", check.unless_training),
    (_TF + "eager.backprop", "GradientTape.gradient", check.tape_gradient),
    ("graphsync.runtime.api", "shutdown", check.shutdown),
]


def install(is_auto: bool, is_check: bool) -> None:
    files.is_dry, files.is_chief_only = is_check, is_auto
    if is_auto:
        refusals.cluster()
        sys.meta_path.insert(0, refusals.HorovodFinder())
    for modules, names, replacement in BOTH + AUTO * is_auto + CHECK * is_check:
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
    if owner is None or not (name in vars(owner) or name in _ADDED):
        return
    original, process = getattr(owner, name, lambda *_: None), os.getpid()

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process and name != "__new__":  # A forked child is no worker.
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    setattr(owner, name, staticmethod(patched) if name == "__new__" else patched)
    if inspect.ismodule(owner) and owner.__name__.startswith(("tensorflow", "graphsync")):
        # The public API holds further references to it, some under other names.
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith(("tensorflow", "graphsync")):
                for alias in [key for key, value in vars(other).items() if value is original]:
                    setattr(other, alias, patched)
