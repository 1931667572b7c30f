"""Checks that each of Horovod's public names has the same arguments here, or advice."""

import inspect

import horovod.tensorflow as theirs

import graphsync.horovod as ours

INCIDENTAL = """
    check_extension handle_average_backwards_compatibility os refs_to_vars split_list tf util
    vars_to_refs version warnings
"""


def arguments(function):
    given = inspect.signature(function).parameters.values()
    return [
        (p.name, p.default if isinstance(p.default, (int, float, str)) else None) for p in given
    ]


for name in set(dir(theirs)) - set(INCIDENTAL.split()):
    if name.startswith("_"):
        continue
    try:
        mine = getattr(ours, name)
    except NotImplementedError as error:
        assert "own API" not in str(error), name
    else:
        if callable(mine):
            original = theirs.mpi_ops._basics.init if name == "init" else getattr(theirs, name)
            hidden = [("args", None), ("kwargs", None)]  # Behind a decorator.
            assert arguments(original) in (arguments(mine), hidden), name
assert arguments(ours.mpi_ops._allreduce) == arguments(theirs.mpi_ops._allreduce)
