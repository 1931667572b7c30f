"""Runs several scripts in one process: run_each.py FOLDER SCRIPT... Each gets a subfolder.

Under --auto it says how many steps of each were split, and which failed only when they were.
"""

import os
import runpy
import sys

import tensorflow.compat.v1 as tf

records = []
if "graphsync.auto.steps" in sys.modules:
    Record = sys.modules["graphsync.auto.steps"].Record
    Record.__new__ = lambda cls: records.append(object.__new__(cls)) or records[-1]

folder, *scripts = sys.argv[1:]
for script in scripts:
    own = os.path.join(folder, os.path.basename(script)[:-3])
    os.makedirs(own, exist_ok=True)
    sys.argv[:], sys.path[0] = [script, own], os.path.dirname(script)
    tf.reset_default_graph()
    print("script:", os.path.basename(script), flush=True)
    runpy.run_path(script, run_name="__main__")
    print("split:", sum(record.split_runs for record in records), flush=True)
    print("sharded:", any(record.is_sharded for record in records), flush=True)
    for record in records:
        if record.split_runs > 2:
            print("share:", record.heavy_share, flush=True)
        if "failed" in record.refusal:
            print("refused:", record.line, record.refusal, flush=True)
    records.clear()
