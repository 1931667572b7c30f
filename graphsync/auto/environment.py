"""Hides the launcher from the script and from its children, so that they believe they are alone."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any, Iterator

from graphsync.cli.task import RANK_VARIABLES

_LAUNCHERS = re.compile(
    r"(OMPI|PMIX?|PRTE|HYDRA|MV2|PALS|ALPS|JSM)_.*|MPI_LOCAL.*|TF_CONFIG"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|STEP_NUM_TASKS)"
)
_worlds: list[Any] = []


def start_mpi() -> int | None:
    """Returns the rank that an MPI launcher has given, if that is sure to say who is the chief."""
    rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), None)
    if rank is None:
        return None
    os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")  # See cluster/world.py.
    with contextlib.suppress(ImportError, RuntimeError, OSError):  # Joining will explain it.
        from mpi4py import MPI

        _worlds.append(MPI.COMM_WORLD)
    return None if "TF_CONFIG" in os.environ else int(rank)


class WithoutHorovod:
    """It would join MPI's ranks behind mpi4py's back, and wait for the executors for ever."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "horovod":
            raise ModuleNotFoundError(
                "--auto cannot run a script for Horovod: use --as-horovod in its place", name=name
            )


def hide_launcher() -> dict[str, str]:
    """Returns the variables that it has taken away."""
    if _worlds:
        mpi: Any = sys.modules["mpi4py.MPI"]
        mpi.COMM_WORLD = mpi.COMM_SELF
    return {name: os.environ.pop(name) for name in list(os.environ) if _LAUNCHERS.fullmatch(name)}


@contextlib.contextmanager
def launcher_shown(variables: dict[str, str]) -> Iterator[None]:
    own = hide_launcher()  # The script may have set some for itself.
    os.environ.update(variables)
    if _worlds:
        sys.modules["mpi4py.MPI"].COMM_WORLD = _worlds[0]  # type: ignore[attr-defined]
    try:
        yield
    finally:
        hide_launcher()
        os.environ.update(own)
