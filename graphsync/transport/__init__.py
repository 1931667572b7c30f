"""Moving buffers between workers: shared memory, MPI, NCCL and gRPC."""
