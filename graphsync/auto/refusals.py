"""Scripts that `--auto` cannot handle."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import graphsync as gs
from graphsync.auto import report
from graphsync.util import frames, tf_compat
from graphsync.util.tf_compat import tf

_BY_HAND = "Run it without --auto; docs/migrating.md shows how to port such a script."


def refuse(reason: str) -> NoReturn:
    report.stop(f"--auto cannot run this script: {report.here()}: {reason}", 2)


def cluster() -> None:
    if "ps" in gs.cluster_spec().jobs:
        refuse(f"the job has parameter servers. {_BY_HAND}")


def server(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not frames.is_ours(sys._getframe(2).f_code.co_filename):
        refuse(f"it starts a tf.train.Server, and so is distributed already. {_BY_HAND}")
    return original(*args, **kwargs)


def strategy(original: Any, self: Any) -> Any:
    if not type(self).__name__.startswith("_Default"):
        refuse(f"it uses {type(self).__name__}, and so is distributed already. {_BY_HAND}")
    return original(self)


def already_ported(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not frames.is_ours(sys._getframe(2).f_code.co_filename):
        refuse("it reduces its gradients with graphsync already. Run it without --auto.")
    return original(*args, **kwargs)


class HorovodFinder:
    """A script that can do without Horovod catches the ImportError, and runs as a plain one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "horovod":
            raise Refused(
                f"--auto cannot run this script: {report.here()}: it is written for Horovod. Use "
                "--as-horovod in place of --auto."
            )


class Refused(ModuleNotFoundError):
    pass


def eager_gradients(
    original: Any, self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    if tf_compat.is_eager_outside() and any(
        hasattr(each, "assign") for each in tf.nest.flatten(sources)
    ):
        refuse(
            "the script trains eagerly or in a tf.function, and --auto sees only a Session's runs. "
            "Port it with graphsync.reduce_gradients."
        )
    return original(self, target, sources, *args, **kwargs)
