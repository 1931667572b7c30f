#!/usr/bin/env bash
# Builds an sdist, and from it a manylinux wheel for Python 3.7 and later. It needs a C compiler.
#
#   launchers/dist.sh [folder for the two, by default dist/]
set -euo pipefail
source "$(dirname "$0")/environment.sh"
out=${1:-$root/dist}
tools=$environments/dist
[ -x "$tools/bin/python" ] || "$(find_python 3.11 3.12 3.13 3)" -m venv "$tools"
export PATH=$tools/bin:$PATH
python -m pip install -q build auditwheel patchelf
built=$(mktemp -d)
trap 'rm -r "$built"' EXIT
python -m build --outdir "$built" "$root"
# It fails if the C library is missing, or needs a glibc newer than 2.17.
auditwheel repair --plat "manylinux2014_$(uname -m)" --only-plat --wheel-dir "$out" "$built"/*.whl
cp "$built"/*.tar.gz "$out"
