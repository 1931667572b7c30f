"""Shows its arguments, and then takes its time over a signal. It needs no TensorFlow."""

import json
import os
import signal
import sys
import time

from mpi4py import MPI


def save_slowly(number, _):
    time.sleep(2)
    print(f"saved after {signal.Signals(number).name}")
    sys.exit(0)


for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, save_slowly)
print(
    f"of {MPI.COMM_WORLD.size}, {os.environ.get('GRAPHSYNC_NUM_PS')} ps: {json.dumps(sys.argv[1:])}"
)
print("to stderr", file=sys.stderr)
if "wait" in sys.argv:
    time.sleep(100)
