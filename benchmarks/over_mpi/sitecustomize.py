"""On PYTHONPATH, it has a job under --auto treat each worker as a host, whose bytes MPI moves."""

import functools

import wrapt


@wrapt.when_imported("graphsync.auto.joining")
def _use_mpi(joining):
    joining.Options = functools.partial(joining.Options, backend="mpi")
