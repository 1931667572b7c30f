"""python -m graphsync.restarts.forkserver LISTENER: forks the tasks of the next launches.

Importing TensorFlow is most of a task's start, so it does that once, while the job still runs.
A forked task takes on the environment, folder, descriptors and cores of the one that has asked.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import re
import select
import signal
import socket
import sys
import threading
from typing import Any, NamedTuple, Sequence

from graphsync.cluster import host_daemon
from graphsync.cluster.host_daemon import Channel
from graphsync.util.scripts import run_script

MOST_DESCRIPTORS = 200  # One message can pass 253.
_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SLOW_MODULES = "tensorflow tensorflow.compat.v1 tensorflow_estimator keras tf_keras".split()
_READ_AT_IMPORT = re.compile(
    rf"(TF|TF2|KERAS|XLA|OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|GRPC|PROTOCOL_BUFFERS)_.*|{host_daemon.VARIABLE}"
)


def describe_imports() -> dict[str, Any]:
    """What a task has imported, for a forkserver to do the same.

    Its script may have set variables first.
    """
    return {
        "executable": sys.executable,
        "path": list(map(str, sys.path)),
        "variables": {k: v for k, v in os.environ.items() if _READ_AT_IMPORT.fullmatch(k)},
        "modules": [name for name in _SLOW_MODULES if name in sys.modules],
    }


class Request(NamedTuple):
    words: Sequence[str]  # What follows the interpreter.
    environment: dict[str, str]
    folder: str
    cpus: set[int]
    umask: int
    descriptors: Sequence[int]  # The numbers that the files sent with it are to have.


def _preload(imports: dict[str, Any]) -> None:
    own, sys.path[:] = sys.path[:], imports["path"]
    for name in [*imports["modules"], "graphsync.exports"]:
        importlib.import_module(name)
    sys.path[:] = own
    with os.scandir("/proc/self/fd") as files:
        if any(os.readlink(file.path).startswith("/dev/nvidia") for file in files):
            sys.exit("CUDA has started, and does not survive a fork")


def _serve(listener: socket.socket, orders: int) -> tuple[Request, list[int]]:
    """Forks a task for each request. It returns only in such a task."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while orders not in select.select([listener.fileno(), orders], [], [])[0]:
        with contextlib.suppress(OSError):
            channel = Channel(listener.accept()[0])
            if os.fork() == 0:
                listener.close()
                return _fork_task(channel)
            channel.close()
    os._exit(0)


def _fork_task(channel: Channel) -> tuple[Request, list[int]]:
    """Forks the task, and returns in it.

    This process stays, to report the task's status, and to kill it if nobody waits for that.
    """
    task = None
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        fields, files = channel.receive()
        task = os.fork()
        if task == 0:
            channel.close()
            return Request(*fields), files
        for file in files:
            os.close(file)
        threading.Thread(target=_kill_when_closed, args=(channel,), daemon=True).start()
        channel.send(task)
        status = os.waitpid(task, 0)[1]
        channel.send(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
        if os.WIFEXITED(status) and not os.WEXITSTATUS(status):
            os._exit(0)
    finally:
        if task != 0:
            os.killpg(os.getpid(), signal.SIGKILL)
    raise AssertionError("it has been killed")


def _kill_when_closed(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        channel.receive(None)
    os.killpg(os.getpid(), signal.SIGKILL)  # The script's children too, as mpirun would.


def _become(request: Request, files: Sequence[int], reserved: Sequence[int]) -> None:
    for number, file in zip(request.descriptors, files):
        os.dup2(file, number)
        os.close(file)
    for number in set(reserved) - set(request.descriptors):
        os.close(number)
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.folder)
    os.sched_setaffinity(0, request.cpus)
    os.umask(request.umask)
    for number in _HANDLED:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()  # Python's own generator sees to that by itself.


def main() -> None:
    def out_of_the_way(descriptor: int) -> int:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, MOST_DESCRIPTORS)

    for number in _HANDLED:
        signal.signal(number, lambda *_: None)
    listener = socket.socket(fileno=out_of_the_way(int(sys.argv[1])))
    orders, nothing = out_of_the_way(0), os.open(os.devnull, os.O_RDWR)
    reserved = range(3, MOST_DESCRIPTORS)  # What the imports open must not have a task's numbers.
    for descriptor in reserved:
        os.dup2(nothing, descriptor)
    before = dict(os.environ)
    _preload(json.loads(sys.stdin.readline()))
    set_by_imports = dict(os.environ.items() - before.items())
    sys.stdout.flush()
    os.dup2(nothing, 1)
    request, files = _serve(listener, orders)
    _become(request, files, [*reserved, orders])
    os.environ.update(set_by_imports)
    run_script(list(request.words))


if __name__ == "__main__":
    main()
