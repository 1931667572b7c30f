#!/bin/sh
# usage: old_tensorflow.sh OUT_DIR
# Puts the mocks there, under CUDA 10's names too, and a scratch copy of TensorFlow 1.15 for GPUs.
set -eu
"$(dirname "$0")/build.sh" "${1:?usage: old_tensorflow.sh OUT_DIR}"
cd "$1"
ln -sf libcudart.so.12 libcudart.so.10.0
for name in cublas.so.10.0 cufft.so.10.0 curand.so.10.0 cusolver.so.10.0 cusparse.so.10.0 cudnn.so.7; do
  ln -sf libnvidia-ml.so.1 "lib$name"
done
[ -d python ] || python -m pip install -q --no-deps --target python tensorflow-gpu==1.15.5

# It checks each pointer through a CUDA runtime that is linked in, and cannot use the mock driver.
for library in python/tensorflow_core/libtensorflow_framework.so.1 \
  python/tensorflow_core/python/_pywrap_tensorflow_internal.so; do
  for address in $(nm "$library" | awk '/CheckPointerIsValid/ { print $1 }'); do
    printf '\303' | dd of="$library" bs=1 seek=$((0x$address)) conv=notrunc status=none  # ret
  done
done
