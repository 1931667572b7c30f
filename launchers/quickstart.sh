#!/usr/bin/env bash
# Installs graphsync in a virtual environment, and trains MNIST on four processes.
# Arguments go to examples/train.py.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_stack newest
export TF_CPP_MIN_LOG_LEVEL=${TF_CPP_MIN_LOG_LEVEL:-3}
exec mpirun --allow-run-as-root --oversubscribe --bind-to none -n 4 \
  python "$root/examples/train.py" "$@"
