"""Shares MPI with graphsync, and starts children of every kind that import it."""

import multiprocessing
import os
import subprocess
import sys
import threading

import graphsync as gs


def child():
    gs.init()
    print(f"child of size {gs.size()}", flush=True)
    sys.exit(1)


def listening_ports():
    with open("/proc/net/tcp6") as six, open("/proc/net/tcp") as four:
        inodes = {f"socket:[{row.split()[9]}]" for row in [*six, *four] if row.split()[3] == "0A"}
    return {
        os.path.realpath(f"/proc/self/fd/{n}").split("/")[-1] for n in os.listdir("/proc/self/fd")
    } & inodes


if __name__ == "__main__":
    if sys.argv[1:]:
        child()
    assert "mpi4py" not in sys.modules and threading.active_count() == 1 and not listening_ports()
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    pair = world.Split(world.rank // 2)
    ports_of_mpi = listening_ports()
    waiting = pair.irecv()
    gs.init(comm=pair, backend="mpi")
    gs.init()
    assert listening_ports() == ports_of_mpi
    total = gs.allreduce(world.rank + 1, "sum")
    pair.send("mine", (pair.rank + 1) % pair.size)
    assert waiting.wait() == "mine"
    if world.rank == 1:
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=child)
            process.start()
            process.join()
        subprocess.run([sys.executable, __file__, "child"])
        if not os.fork():
            child()
        os.wait()
    gs.barrier()
    print(
        f"rank {world.rank} of {world.allreduce(1)}: {gs.rank()} of {gs.size()}, total {total}",
        flush=True,
    )
    MPI.Finalize()
