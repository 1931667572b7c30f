#!/usr/bin/env bash
# Runs a script on every slot of a hostfile: launchers/hostfile.sh HOSTFILE train.py [arguments]
# Each host must take ssh without a password, and have Python and the script at the same paths.
set -euo pipefail
exec python -m graphsync run --hostfile "${1:?Give the hostfile, and then the script.}" "${@:2}"
