"""Worker 1 ends in the way that the first argument names, while worker 0 is busy."""

import os
import signal
import sys
import threading
import time

from absl import app

import graphsync as gs


def main(argv):
    how = argv[1]
    if how == "return 3":
        from mpi4py import MPI  # noqa: F401 (MPI is then the script's, not graphsync's)
    gs.init()
    with open("/proc/self/maps") as maps:
        print(f"pid {os.getpid()} uses {[row for row in maps if '/shm/#' in row]}", flush=True)
    gs.barrier()
    if gs.is_chief():
        time.sleep(300)
    print(f"ending at {time.time()}", flush=True)
    if how == "raise, with a thread":
        threading.Thread(target=time.sleep, args=(300,)).start()
        raise KeyError("the cause")
    if how == "exit":
        sys.exit(1)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "abort":
        gs.abort("out of coffee")
    return 3


app.run(main)
