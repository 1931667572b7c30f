#!/usr/bin/env bash
# Runs a script on this host: launchers/one_host.sh PROCESSES train.py [arguments]
set -euo pipefail
exec python -m graphsync run -n "${1:?Give the number of processes, and then the script.}" "${@:2}"
