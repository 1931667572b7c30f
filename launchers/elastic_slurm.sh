#!/usr/bin/env bash
# Runs a script on the nodes of a Slurm job, and goes on when one of them fails. It has not been run
# under Slurm.
#
#   sbatch --nodes=4 --ntasks-per-node=4 --gpus-per-node=4 launchers/elastic_slurm.sh train.py [arguments]
#
# The job ends with the node that runs this script, and Slurm gives a running job no further nodes.
#SBATCH --no-kill
#SBATCH --signal=B:TERM@60
set -euo pipefail
: "${1:?Give the script to run.}"
export SLURM_OVERLAP=1 # The daemons and the workers are steps on the same nodes.
exec graphsync run --min-workers "${MIN_WORKERS:-1}" --slots-per-host "${SLURM_NTASKS_PER_NODE:-1}" \
  -H "$(scontrol show hostnames | paste -sd ,)" "$@"
