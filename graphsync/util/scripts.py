"""Runs the user's script in this process. It imports no TensorFlow."""

from __future__ import annotations

import os
import runpy
import sys


def run_script(words: list[str]) -> None:
    """As Python itself would, given a path or -m and a module, and then their arguments."""
    if words[0] == "-m":
        sys.argv[:] = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")
