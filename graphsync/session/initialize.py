"""The init barrier."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from graphsync.engine import reports
from graphsync.engine.exchange import Exchange
from graphsync.ops import variables
from graphsync.ops.allgather import pickled
from graphsync.ops.barrier import barrier
from graphsync.ops.broadcast import broadcast, broadcast_object
from graphsync.ops.lowering import py_func
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.session import checkpoints
from graphsync.util import errors, tf_compat
from graphsync.util.tf_compat import Variable, tf


def initialize(
    sess: Any,
    *,
    var_list: Iterable[Variable] | None = None,
    init_op: Any = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    saver: tf.train.Saver | None = None,
) -> str | None:
    """Gives all workers the same variables, and returns on all of them together.

    The chief restores the newest checkpoint, or else runs `init_op`, and then initialises what is
    still uninitialised, so weights that were loaded before survive. Each worker gets the chief's
    values of `var_list`, matched by name, and initialises its other variables and its tables.

    Args:
        sess: Any Session.
        var_list: The variables to copy from the chief. By default, the global variables.
        init_op: What the chief runs if there is no checkpoint.
        checkpoint_dir: Where the chief, and only the chief, looks for a checkpoint.
        saver: Restores it. By default, a Saver of all global variables.

    Returns:
        The path of the checkpoint that was restored, or None.
    """
    if not hasattr(sess, "run"):
        raise TypeError(f"sess must be a Session, not {sess!r}")
    sess = tf_compat.raw_session(sess)

    def fresh_start() -> None:
        if init_op is not None:
            sess.run(init_op)

    path = meet(sess, var_list, lambda: prepare(sess, checkpoint_dir, saver, fresh_start))
    fill_in(sess)
    initialize_tables(sess)
    barrier("initialize")
    return path


def prepare(
    sess: Any, checkpoint_dir: Any, saver: Any, fresh_start: Callable[[], None]
) -> str | None:
    """The chief's part."""
    path = None
    if checkpoint_dir:
        path = checkpoints.restore_newest(sess, os.fspath(checkpoint_dir), saver)
    if path is None:
        fresh_start()
    fill_in(sess)
    return path


def fill_in(sess: Any) -> None:
    """Initialises the variables that have no value yet."""
    for key in (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES):
        missing = variables.uninitialized(sess, sess.graph.get_collection(key))
        sess.run([copy.initializer for v in missing for copy in tf_compat.components(v)])


def initialize_tables(sess: Any) -> None:
    for initializer in sess.graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
        try:
            sess.run(initializer)
        except tf.errors.FailedPreconditionError as error:
            if "already initialized" not in error.message:
                raise


def meet(
    sess: Any,
    var_list: Iterable[Variable] | None,
    chief_part: Callable[[], str | None],
    timeout_secs: float | None = None,
) -> str | None:
    """Waits for the chief's part, and then copies the chief's variables to the other workers."""
    everything = sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    chosen = everything if var_list is None else variables.listed(var_list)
    on_ps = [variable for variable in everything if variables.is_on_ps(variable)]
    mine = {variables.name_of(variable): variable for variable in [*chosen, *on_ps]}
    path = problem = None
    try:
        if api.is_chief():
            path = chief_part()
    except Exception as error:
        problem = (
            str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}"
        )
        with contextlib.suppress(errors.Error):
            _gather((None, problem, {}, 0), timeout_secs)
        raise
    table = {name: _summary(variable) for name, variable in mine.items()}
    answers = _gather((path, None, table, next(api.current().graph_numbers)), timeout_secs)
    path, problem, chiefs, _ = answers[0]
    if problem is not None:
        raise errors.SetupError(f"the chief could not initialize: {problem}")
    _, _, tables, graph_numbers = zip(*answers)
    state_of(sess.graph).renumber(max(graph_numbers))
    _check_agreement(tables)
    if api.size() > 1:
        wanted = [name for name in chiefs if any(name in table for table in tables[1:])]
        _copy_from_chief(sess, mine, {name: chiefs[name] for name in wanted})
    return path


def _gather(value: Any, timeout_secs: float | None) -> list[Any]:
    request = Exchange([("operation", "initialize")], pickled(value))
    request.timeout_secs = timeout_secs
    return [pickle.loads(data.data) for data in py_func.call_now(request, "initialize")]


def _summary(variable: Variable) -> tuple[str, str, int]:
    """What the variable is, which ps it is on, and its size."""
    task = tf.DeviceSpec.from_string(variable.device).task if variables.is_on_ps(variable) else ""
    size = variables.size_of(variable)
    return variables.describe(variable), "" if task == "" else f" on ps {task or 0}", size


def _check_agreement(tables: Sequence[dict[str, Any]]) -> None:
    lines = []
    for name in dict.fromkeys(name for table in tables for name in table):
        views = ["".join(table[name][:2]) if name in table else "none" for table in tables]
        if len(set(views) - {"none"}) > 1:
            lines += [f"  {name}", reports.sides(views, "    ")]
    if lines:
        raise errors.MismatchError(
            "\n".join(["workers disagree on variables", *lines[:20]])
            + "\nEvery worker must build the same variables in the same order. Build those that "
            "only one worker has under worker_device()."
        )


def _copy_from_chief(sess: Any, mine: dict[str, Variable], chiefs: dict[str, Any]) -> None:
    sizes = {name: size for name, (_, place, size) in chiefs.items() if not place}
    for names in variables.batches(list(sizes), sizes.__getitem__):
        if api.is_chief():
            values = variables.read(sess, [mine[name] for name in names])
            broadcast_object([(value.dtype.name, value.shape) for value in values])
            broadcast(values)
            continue
        blanks = [
            np.broadcast_to(
                np.zeros((), tf.bfloat16.as_numpy_dtype if dtype == "bfloat16" else dtype), shape
            )
            for dtype, shape in broadcast_object(None)
        ]
        received = [pair for pair in zip(names, broadcast(blanks)) if pair[0] in mine]
        variables.write(sess, [mine[name] for name, _ in received], [v for _, v in received])
