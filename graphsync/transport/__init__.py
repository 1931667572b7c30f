"""Moving buffers between workers: shared memory, MPI, NCCL and gRPC.

Sums are taken in a fixed order. So every worker gets the same bits, and so does every run.

On one host, data goes through fixed blocks of shared memory, in chunks that fit the cache. Each
worker sums one share of a chunk, and collects the other shares. The blocks take 1.5 MB for each of
two workers, up to 2.5 MB for each of more, and under 60 MB in all up to 256 workers. A block is
unlinked as soon as all workers have mapped it, so a crash leaves nothing behind. The C code for
this has not been run on an Arm processor, whose memory ordering is weaker.

Between hosts, each chunk goes through four stages, and the next chunks follow it closely:

1. The workers of each host sum it through shared memory, a stripe each.
2. The workers that have the same stripe on the different hosts do a reduce-scatter,
3. and then an all-gather, into memory that their host shares.
4. Every worker copies the chunk from there.

Hosts may have different numbers of workers. MPI chooses the algorithms. The reduce-scatter is
`MPI_Ialltoallv` with graphsync's own arithmetic, because MPI's reductions lack 16-bit floats and
add in an order that depends on the size. Without MPI, as under `TF_CONFIG` or Ray, the native path
runs the same stages over TCP connections of its own. Gloo and the like would need a compiler or a
large package.

On GPUs, a collective is agreed like any other, and one thread of each worker then launches NCCL in
the agreed order.

Each GPU has one stream and one thread for NCCL, on which all groups launch. Where a job has several
groups, their workers agree on one order, at the cost of a further exchange for each launch.

A GPU op returns once its work is queued, so that stream must first wait for TensorFlow's. There are
two ways, and the doctor shows which is in use:

- An event on TensorFlow's compute stream costs nothing. It is used on TensorFlow 1.15 to 2.22, if
  that exports the private symbol that leads to the stream, and the stream proves to belong to the
  GPU's context.
- Otherwise `cuCtxSynchronize` makes the host wait for the GPU at each bucket.

In the other direction, the graph gets the results only when NCCL has finished. That wait takes no
inter-op thread, and does not hold up TensorFlow's stream. Inputs and results stay allocated until
then.

NCCL forbids an abort during a call, so from 2.14 on communicators are non-blocking. An older one
that is stuck in a call is left to end with the process. A small checked collective follows each
connection, as NCCL connects only then from 2.22 on.
"""
