"""What the environment says about how this process was started."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

# Children inherit the environment, and with it their parent's rank. This marks it as taken.
_CLAIM = "GRAPHSYNC_CLAIMED"
_IDENTITY = (
    *("PMIX_NAMESPACE", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_FD", "PMI_PORT"),
    *("MV2_COMM_WORLD_RANK", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "TF_CONFIG"),
)
_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "PMI_SIZE": "a PMI launcher (MPICH, Intel MPI or srun)",
}


class Launcher(NamedTuple):
    name: str
    size: int | None  # How many processes it started, if it says.


def find_launcher() -> Launcher | None:
    env = os.environ
    for variable, name in _SIZES.items():
        if env.get(variable, "").isdigit():
            return Launcher(name, int(env[variable]))
    # SLURM_NTASKS describes the allocation. Only a step's variables say what srun has started.
    step_tasks = env.get("SLURM_STEP_NUM_TASKS", "")
    in_step = step_tasks.isdigit() and "SLURM_PTY_PORT" not in env
    if "PMIX_RANK" in env:
        return Launcher("a PMIx launcher", int(step_tasks) if in_step else None)
    if in_step and int(step_tasks) > 1 and not env.get("TF_CONFIG", "").strip():
        return Launcher("srun", int(step_tasks))
    return None


def is_later_rank() -> bool:
    """Whether a launcher has started a rank 0 too, which can do the talking."""
    return any(os.environ.get(name, "0") != "0" for name in _IDENTITY if name.endswith("_RANK"))


def _fingerprint() -> str:
    return hashlib.sha256(repr([os.environ.get(key) for key in _IDENTITY]).encode()).hexdigest()


def claim_environment() -> None:
    os.environ[_CLAIM] = _fingerprint()


def release_environment() -> None:
    os.environ.pop(_CLAIM, None)


def environment_is_claimed() -> bool:
    """Whether the rank or TF_CONFIG that we see belongs to a parent process."""
    return os.environ.get(_CLAIM) == _fingerprint()
