"""The environment: the script does not see the launcher's, and the executors get the script's."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from typing import Any, Iterator, Mapping

from graphsync.cli.task import RANK_VARIABLES

_LAUNCHERS = re.compile(
    r"(OMPI|PMIX?|PRTE|HYDRA|MV2|PALS|ALPS|JSM)_.*|MPI_LOCAL.*|TF_CONFIG"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|STEP_NUM_TASKS)"
)
CARDS = "CUDA_VISIBLE_DEVICES"
# Those that TensorFlow and the libraries under it read.
_FOR_KERNELS = re.compile(r"(TF|XLA|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|OMP|KMP|MKL|DNNL|ONEDNN)_.*")
_AT_START = dict(os.environ)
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


def changes() -> dict[str, str | None]:
    """The variables for kernels that have been set since the start, or removed."""
    names = [name for name in {*os.environ, *_AT_START} if _FOR_KERNELS.fullmatch(name)]
    changed = [name for name in names if os.environ.get(name) != _AT_START.get(name)]
    return {name: os.environ.get(name) for name in changed if not _LAUNCHERS.fullmatch(name)}


def apply(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def take_back_choice_of_cards() -> str | None:
    """Shows the cards that the process has begun with. Returns those that the script has chosen."""
    chosen = os.environ.get(CARDS)
    apply({CARDS: _AT_START.get(CARDS)})
    return chosen


def send_changes() -> None:
    """Sends the executors the chief's changes to its environment, as it imports TensorFlow.

    That reads some variables only then.
    """
    variables = {name: value for name, value in changes().items() if name != CARDS}
    for world in _worlds:
        for rank in range(1, world.size):
            world.send(variables, rank)


def receive_changes() -> None:
    for world in _worlds:
        while world.size > 1 and not world.iprobe(0):  # MPI would spin on a core of the script's.
            time.sleep(0.02)
        if world.size > 1:
            apply(world.recv(source=0))


class WithoutHorovod:
    """Refuses to import Horovod, which would join MPI's ranks and wait for the executors."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "horovod":
            raise ModuleNotFoundError(
                "--auto cannot run a script for Horovod: use --as-horovod in its place", name=name
            )


def hide_launcher() -> dict[str, str]:
    """Makes the process look as if no launcher had started it. Returns the variables removed."""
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
