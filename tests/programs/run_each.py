"""Runs several scripts in one process: run_each.py FOLDER SCRIPT... Each gets a subfolder.

Under --auto it says how many steps of each were split, and which failed only when they were. With
HURRY set, the policy takes even these small steps for ones that are worth a try, at any cost. With
CUT set, every step is cut at random as if it did not fit, and if that is "variables", all variables
are split too.
"""

import importlib
import os
import runpy
import sys

import tensorflow.compat.v1 as tf

records = []
if "graphsync.auto.records" in sys.modules:
    Record = sys.modules["graphsync.auto.records"].Record
    Record.__new__ = lambda cls, _: records.append(object.__new__(cls)) or records[-1]
    if os.environ.get("HURRY"):
        policy = sys.modules["graphsync.auto.policy"]
        policy.SHORTEST_SECS = policy._FIRST_TRY_AFTER_SECS = 0
        policy._LEAST_WHOLE_RUNS = 1
        policy.Policy.setup_secs, policy._SHORTEST_JOB_SECS = 0, 1e9
        sys.modules["graphsync.auto.chief"].SHORTEST_SECS = 0
    if os.environ.get("CUT"):
        sys.path.append(os.path.dirname(os.path.dirname(__file__)))
        importlib.import_module("partition.cutting").everywhere(os.environ["CUT"] == "variables")

folder, *scripts = sys.argv[1:]
for script in scripts:
    own = os.path.join(folder, os.path.basename(script)[:-3])
    os.makedirs(own, exist_ok=True)
    sys.argv[:], sys.path[0] = [script, own], os.path.dirname(script)
    tf.reset_default_graph()
    print("script:", os.path.basename(script), flush=True)
    runpy.run_path(script, run_name="__main__")
    print(
        "split:",
        sum(record.split_runs + sum(record.fitted.values()) for record in records),
        flush=True,
    )
    print("kinds:", len(records), flush=True)
    print("sharded:", any(record.is_sharded for record in records), flush=True)
    in_shares = max((record.split_variables for record in records), default=0)
    print("in shares:", in_shares, flush=True)
    for record in records:
        if record.split_runs > 2:
            print("share:", record.product_share, flush=True)
        if record.has_fault:
            print("refused:", record.line, record.reason, flush=True)
    records.clear()
