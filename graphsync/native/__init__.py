"""The native path: collectives in C, for workers that are in step.

The C library is optional. It includes no header of TensorFlow, MPI or Python and links to none of
them, so one build survives an upgrade. It calls MPI through pointers that it gets from mpi4py. If
it is missing or fails its self-test on any worker, all workers use the engine and NumPy.

It runs `allreduce` and `reducescatter` of floats, `allgather` and `alltoall` of numbers, and dense
and sparse gradients, anywhere but in a `tf.while_loop` or a dataset. Each takes three kernels:

- `post` holds on to the tensors, and gives a handle.
- `wait` joins a round, which runs everything that all workers have posted. An all-reduce overwrites
  its input if nothing else refers to that.
- `collect` gives the results.

A collective takes the native path only if every worker reaches it within 20 ms. Otherwise all of
them fall back to the engine, which does every long wait and every diagnosis. Both paths give the
same bits. On one host a round of the native path is held in shared memory. Over MPI it takes two
all-reduces, because MPI lets no worker withdraw from one that it has begun.

The kernels are registered at run time through TensorFlow's C API, as further kernels of the stock
`PyFunc` op, and a node chooses them by a label. The labels are taken off when a graph is saved, so
saved graphs open without graphsync. That API promises no stable ABI. So on a TensorFlow that is
newer than any tested, `init` first tries the kernels in a subprocess, and does without them if that
fails.
"""
