"""What the environment says about how this process was started."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from graphsync.util.base_errors import SetupError

# For each launcher of MPI programs: the variables that hold a process's rank, and the job's size.
_LAUNCHERS = [
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("a PMI launcher (MPICH, Intel MPI, Flux or srun)", "PMI_RANK", "PMI_SIZE"),
    ("IBM's jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("a PMIx launcher", "PMIX_RANK", ""),
    ("Hydra", "PMI_ID", ""),  # With -pmi-port, it gives the size over that port.
    ("HPE's PALS", "PALS_RANKID", ""),
    ("Cray's aprun", "ALPS_APP_PE", ""),
]
# Launchers that graphsync cannot join, and the variables in which they count their processes.
_UNSUPPORTED_LAUNCHERS = {
    "HOROVOD_SIZE": "horovodrun with Gloo",
    "WORLD_SIZE": "torchrun or a PyTorchJob",
    "AWS_BATCH_JOB_NUM_NODES": "AWS Batch",
    "SM_HOSTS": "SageMaker",  # A list of names.
}
# Children inherit the environment, and with it their parent's rank. This marks it as taken.
_CLAIM = "GRAPHSYNC_CLAIMED"
_RANKS = [rank for _, rank, _ in _LAUNCHERS]
_IDENTITY = [*_RANKS, "PMIX_NAMESPACE", "PMI_FD", "PMI_PORT", "TF_CONFIG"]
_IDENTITY += ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"]


class Launcher(NamedTuple):
    name: str
    seen: str  # The variables that show it.
    rank: int
    size: int | None  # How many processes it started, if it says.
    yields_to_tf_config: bool  # It may be there only to start one task of a cluster.


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdigit() else None


def _show(*variables: str) -> str:
    return ", ".join(f"{name}={os.environ[name]}" for name in variables if name in os.environ)


def find_launcher() -> Launcher | None:
    # SLURM_NTASKS describes the allocation. Only a step's variables say what srun has started.
    step_size = None if "SLURM_PTY_PORT" in os.environ else _number("SLURM_STEP_NUM_TASKS")
    for name, rank_variable, size_variable in _LAUNCHERS:
        rank, size = _number(rank_variable), _number(size_variable)
        if rank is not None or size is not None:
            size = size or (step_size if rank_variable == "PMIX_RANK" else None)
            return Launcher(name, _show(rank_variable, size_variable), rank or 0, size, size == 1)
    if step_size is not None and step_size > 1:
        seen = _show("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        return Launcher("srun", seen, _number("SLURM_PROCID") or 0, step_size, True)
    return None


def refuse_other_clusters() -> None:
    """Raises if a process that is about to run alone shows signs of an unsupported launcher."""
    for variable, name in _UNSUPPORTED_LAUNCHERS.items():
        if (_number(variable) or 0) > 1 or "," in os.environ.get(variable, ""):
            raise SetupError(
                f"this process is one of several that {name} has started ({_show(variable)}), and "
                "graphsync cannot find the others that way. Start the job with mpirun or "
                '`graphsync run`, or set TF_CONFIG. To train alone, call init(backend="local").'
            )


def shows_a_job() -> bool:
    """Whether this process may be one of several, or the child of one."""
    signs = [_CLAIM, "TF_CONFIG", "RAY_RAYLET_PID"]
    counts = [os.environ.get(variable, "1").strip() for variable in _UNSUPPORTED_LAUNCHERS]
    return bool(find_launcher() or any(map(os.environ.get, signs)) or set(counts) - {"1"})


def is_later_rank() -> bool:
    """Whether a launcher has started a rank 0 too, which can do the talking."""
    return any(map(_number, _RANKS))


def _fingerprint() -> str:
    return hashlib.sha256(repr([os.environ.get(key) for key in _IDENTITY]).encode()).hexdigest()


def claim_environment() -> None:
    os.environ[_CLAIM] = _fingerprint()


def release_environment() -> None:
    os.environ.pop(_CLAIM, None)


def environment_is_claimed() -> bool:
    """Whether the rank or TF_CONFIG that we see belongs to a parent process."""
    return os.environ.get(_CLAIM) == _fingerprint()
