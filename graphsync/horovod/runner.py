"""horovod.run: calls a function on every worker of a new job.

The hosts may share no disk. So the function goes to worker 0 on its standard input, and the results
come back in one line of its standard output.
"""

from __future__ import annotations

import base64
import subprocess
import sys
from typing import Any, Callable, Mapping, Sequence

import cloudpickle

import graphsync as gs
from graphsync.cluster import world

_MARK = "graphsync-results:"


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: Any = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Any = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Returns each worker's result, in the order of their ranks."""
    if any([min_num_proc, max_num_proc, min_np, max_np, host_discovery_script, output_filename]):
        raise ValueError(
            "horovod.run can neither be elastic nor write the workers' output to files. For those, "
            "put the function in a script, and start it with `graphsync run --as-horovod`."
        )
    interfaces = network_interfaces or network_interface
    if interfaces and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces)
    options = {
        "num-proc": np or num_proc,
        "hosts": hosts,
        "hostfile": hostfile,
        "slots-per-host": slots,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "mpi-args": mpi_args,
        "interface": interfaces,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    launcher = [executable or sys.executable, "-m", "graphsync", "run", "--as-horovod", "--no-tag"]
    # The function's own module is found by the path, so that has to be set before it is loaded.
    call = cloudpickle.dumps((sys.path, cloudpickle.dumps((func, args, kwargs or {}))))
    return _results_of(
        [*launcher, *flags, "-m", "graphsync.horovod"], base64.b64encode(call).decode()
    )


def _results_of(command: Sequence[str], call: str) -> list[Any]:
    results, pipe = None, subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, errors="replace") as job:
        assert job.stdin is not None and job.stdout is not None
        print(call, file=job.stdin, flush=True)
        for line in job.stdout:
            text, mark, encoded = line.partition(_MARK)
            print(text, end="", flush=True)
            if mark:
                results = encoded
    if job.returncode or results is None:
        raise RuntimeError(f"the workers of horovod.run have failed, with status {job.returncode}")
    return list(map(cloudpickle.loads, cloudpickle.loads(base64.b64decode(results))))


def work() -> None:
    """What each process of that job does."""
    workers = world.import_mpi().COMM_WORLD
    call = workers.bcast(sys.stdin.readline() if workers.rank == 0 else None)
    path, function = cloudpickle.loads(base64.b64decode(call))
    sys.path += [folder for folder in path if folder not in sys.path]
    func, args, kwargs = cloudpickle.loads(function)
    result = cloudpickle.dumps(func(*args, **kwargs))
    gs.shutdown()  # Or a worker that still reduces would wait for this one.
    sys.stdout.flush()
    results = workers.gather(result)
    if workers.rank == 0:
        print(_MARK + base64.b64encode(cloudpickle.dumps(results)).decode(), flush=True)
