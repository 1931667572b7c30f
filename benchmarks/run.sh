#!/usr/bin/env bash
# Runs a benchmark on the TensorFlow 2.15 stack, beside Horovod, which it builds if need be.
#
#   benchmarks/run.sh allreduce|memory|auto|fitting|large_variables|predictions|ps|hosts|stand_in|start|elastic [arguments]
set -euo pipefail
source "$(dirname "$0")/../launchers/environment.sh"
name=${1:?Name a benchmark: allreduce, memory, auto, fitting, large_variables, predictions, ps, hosts, stand_in, start or elastic.}
use_stack 2.15
use_horovod
[ "$name" != elastic ] || use_horovod_with_gloo
exec python "$root/benchmarks/$name.py" "${@:2}"
