#!/usr/bin/env bash
# Installs what the tests need in a virtual environment, and runs them.
#
#   launchers/test.sh [--stack newest|2.15|1.15|all|openmpi4|mpich|intel|libraries] [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"
stacks=newest
if [ "${1:-}" = --stack ]; then
  stacks=${2:?--stack needs a name, or all}
  shift 2
fi
[ "$stacks" = all ] && stacks="newest 2.15 1.15"
cd "$root"
for stack in $stacks; do
  (
    use_stack "$stack"
    [ "$stack" != 2.15 ] || use_horovod
    python -m pytest "$@"
  )
done
