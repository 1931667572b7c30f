"""Runs several scripts in one process: run_each.py FOLDER SCRIPT... Each gets a subfolder."""

import os
import runpy
import sys

import tensorflow.compat.v1 as tf

folder, *scripts = sys.argv[1:]
for script in scripts:
    own = os.path.join(folder, os.path.basename(script)[:-3])
    os.makedirs(own, exist_ok=True)
    sys.argv[:], sys.path[0] = [script, own], os.path.dirname(script)
    tf.reset_default_graph()
    runpy.run_path(script, run_name="__main__")
