#!/usr/bin/env bash
# Runs a script on every task of a Slurm job:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 launchers/slurm.sh train.py [arguments]
#
# Open MPI talks to Slurm through PMIx. For MPICH, set SLURM_MPI_TYPE=pmi2.
#
# A minute before the time limit the tasks get SIGTERM, so that the chief can save.
#SBATCH --signal=TERM@60
set -euo pipefail
: "${1:?Give the script to run.}"
# From Slurm 22.05 to 23.11, srun does not inherit sbatch's --cpus-per-task.
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  --kill-on-bad-exit --label python -u "$@"
