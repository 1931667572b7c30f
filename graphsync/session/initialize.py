"""The init barrier."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, Operation, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allgather import gather_objects
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.barrier import Barrier
from graphsync.ops.broadcast import Broadcast, blank, send_object
from graphsync.ops.lowering import lower, runs
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ps import containers, graphs
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.runtime.job import Job
from graphsync.session import checkpoints, matching, saveables
from graphsync.training import slots
from graphsync.util import errors


def initialize(
    sess: BaseSession,
    *,
    var_list: Iterable[Variable] | None = None,
    init_op: Operation | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    saver: tf.train.Saver | None = None,
) -> str | None:
    """Gives all workers the same variables, and returns on all of them together.

    The chief restores the newest checkpoint, or else runs `init_op`, and then initialises what is
    still uninitialised, so weights that were loaded before survive. Each worker gets the chief's
    values of `var_list`, and initialises its other variables and its static tables.

    Args:
        sess: Any kind of Session.
        var_list: The variables to copy from the chief. By default, the global variables, mutable
            tables and whatever else the Saver restores.
        init_op: What the chief runs if there is no checkpoint.
        checkpoint_dir: Where the chief, and only the chief, looks for a checkpoint.
        saver: Restores it. By default, a Saver of all global variables.

    Returns:
        The path of the checkpoint that was restored, or None.

    Example:
        weight = tf.Variable(tf.random_normal([3]))
        with gs.Session() as sess:
            gs.initialize(sess)
            gs.assert_in_sync(sess)
    """
    if not hasattr(sess, "run"):
        raise TypeError(f"sess must be a Session, not {sess!r}")
    sess, job = compat.raw_session(sess), api.current()

    def fresh_start() -> None:
        if init_op is not None:
            sess.run(init_op)

    path = copy_from_chief(
        job.group,
        sess,
        lambda: prepare(job, sess, checkpoint_dir, saver, fresh_start),
        var_list,
        saver,
    )
    fill_in(sess)
    initialize_tables(sess)
    lower.now(Barrier(job.group, "initialize"))
    return path


def prepare(
    job: Job,
    sess: BaseSession,
    checkpoint_dir: str | os.PathLike[str] | None,
    saver: tf.train.Saver,
    fresh_start: Callable[[], None],
) -> str | None:
    """Restores or initialises the chief's variables. Returns the checkpoint's path, if any."""
    path = None
    if checkpoint_dir:
        path = checkpoints.restore_newest(job.layout, sess, os.fspath(checkpoint_dir), saver)
    if path is None:
        fresh_start()
    fill_in(sess)
    return path


def fill_in(sess: BaseSession) -> None:
    """Initialises the variables that have no value yet."""
    for key in (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES):
        missing = variables.uninitialized(sess, sess.graph.get_collection(key))
        sess.run([copy.initializer for v in missing for copy in compat.components(v)])


def initialize_tables(sess: BaseSession) -> None:
    for initializer in sess.graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
        try:
            sess.run(initializer)
        except tf.errors.FailedPreconditionError as error:
            if "already initialized" not in error.message:
                raise


def copy_from_chief(
    group: Group,
    sess: BaseSession,
    chief_part: Callable[[], str | None] = lambda: None,
    var_list: Iterable[Variable] | None = None,
    saver: tf.train.Saver | None = None,
    timeout_secs: float | None = None,
) -> str | None:
    """Waits for the chief's part, and then copies the chief's state to the other workers."""
    graph, path = sess.graph, None
    state = runs.watch(group, graph).part(group)
    state_of(graph).shares_variables = True
    unused = []
    if group.device:
        graphs.watch(api.current(), graph)
        unused = containers.unused_on_ps(api.current(), graph)

    def announce(path: str | None, problem: str | None) -> tuple[Any, ...]:
        news = path, problem, containers.chosen(graph), unused
        return send_object(group, news, 0, "initialize", timeout_secs=timeout_secs)

    try:
        if group.is_chief:
            path = chief_part()
    except Exception as error:
        is_ours = isinstance(error, errors.Error)
        with contextlib.suppress(errors.Error):
            announce(None, str(error) if is_ours else f"{type(error).__name__}: {error}")
        raise
    path, problem, chosen, unused = announce(path, None)
    if problem is not None:
        raise errors.SetupError(f"the chief could not initialize: {problem}")
    containers.follow_chief(graph, chosen)
    if group.device:
        _free_earlier_graphs(api.current(), sess, unused)
    # The workers now know that they hold the same graph, whatever others each has built.
    state.record.number = int(_largest(group, np.int64(next(group.pairing.graph_numbers))))
    group.pairing.graph_numbers = itertools.count(state.record.number + 1)
    if group.size() > 1:
        copy_variables(group, sess, var_list, saver if path else None)
        if var_list is None:
            copy_saveables(group, sess, saver, was_restored=path is not None)
    return path


def _free_earlier_graphs(
    job: Job, sess: BaseSession, unused_by_chief: Sequence[containers.Key]
) -> None:
    are_used: Any = containers.are_used(job, unused_by_chief)
    if are_used:
        are_used = _largest(job.group, np.array(are_used, np.uint8))
    containers.free(job, sess, [key for key, used in zip(unused_by_chief, are_used) if not used])


def _largest(group: Group, values: np.ndarray | np.int64) -> np.ndarray:
    return lower.now(Allreduce(group, "max", None, "initialize"), [np.asarray(values)])[0]


def _match(
    group: Group, table: matching.Table, root: int = 0
) -> tuple[matching.Table, dict[str, str]]:
    """What the root has and another worker needs; and this worker's name for each."""
    chiefs, names = send_object(group, table, root, "initialize"), None
    with contextlib.suppress(errors.MismatchError):
        names = matching.match([chiefs, table])[1]
    needs = [group.rank() != root and name in (names or ()) for name in chiefs]
    is_wrong, *wanted = _largest(group, np.array([names is None, *needs], np.uint8))
    if is_wrong or names is None:  # Only now does each worker look at all the others' tables.
        matching.match(gather_objects(group, table, "initialize"))
        names = matching.match([chiefs, table])[1]
    needed = {name: item for (name, item), is_wanted in zip(chiefs.items(), wanted) if is_wanted}
    return {name: item for name, item in needed.items() if not item.place}, names


def _place(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f" on ps {spec.task or 0}" if spec.job == "ps" else ""


def copy_variables(
    group: Group,
    sess: BaseSession,
    var_list: Iterable[Variable] | None = None,
    restored_by: tf.train.Saver | None = None,
    root: int = 0,
) -> None:
    is_root = group.rank() == root
    chosen = everything = sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    if var_list is not None:
        chosen = [*variables.listed(var_list), *filter(variables.is_on_ps, everything)]
    else:  # A Saver may hold local variables too, and the other workers may have no Saver.
        saved = [v for v in compat.saved_by(restored_by) if hasattr(v, "assign")]
        names = set(send_object(group, [variables.name_of(v) for v in variables.listed(saved)]))
        local = sess.graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)
        chosen += [v for v in [*local, *variables.listed(saved)] if variables.name_of(v) in names]
    sharded = slots.of(sess.graph)
    if sharded is not None:
        sharded.copy_from(root, sess, chosen)
        chosen = [variable for variable in chosen if variable.op not in sharded.slots]
    mine, table = {variables.name_of(variable): variable for variable in chosen}, {}
    firsts = {name: compat.components(variable)[0] for name, variable in mine.items()}
    for name in sorted(mine, key=lambda name: compat.serial_number(firsts[name].op)):
        details = (
            variables.describe(mine[name]),
            _place(firsts[name].device),
            variables.size_of(mine[name]),
        )
        table[name] = matching.describe(name, firsts[name].op, *details)
    wanted, names_here = _match(group, table, root)
    for batch in variables.batches(list(wanted), lambda name: wanted[name].nbytes):
        values = variables.read(sess, [mine[name] for name in batch]) if is_root else []
        layout = send_object(group, [(tf.as_dtype(v.dtype).name, v.shape) for v in values], root)
        blanks = [blank(tf.as_dtype(dtype).as_numpy_dtype, shape) for dtype, shape in layout]
        received = zip(batch, lower.now(Broadcast(group, root), values or blanks))
        pairs = [(mine[names_here[name]], value) for name, value in received if name in names_here]
        if pairs and not is_root:
            variables.write(sess, *zip(*pairs))


def copy_saveables(
    group: Group, sess: BaseSession, saver: tf.train.Saver, was_restored: bool
) -> None:
    found = saveables.listed(sess.graph, saver)
    iterators = [each.name for each in found if was_restored and saveables.is_iterator(each)]
    iterators = send_object(group, iterators)
    if iterators:
        raise errors.SetupError(
            f"the checkpoint has only the chief's position in the iterator {iterators[0]}, so "
            "every worker would resume with the chief's rows. Leave the iterator out of the Saver "
            "and of SAVEABLE_OBJECTS, and skip the rows that have been read, by the global step."
        )
    mine = {each.name: each for each in found if not saveables.is_iterator(each)}
    table = {}
    for name, saveable in mine.items():
        op = saveables.op_of(sess.graph, saveable)
        table[name] = matching.describe(name, op, type(saveable).__name__, _place(op.device), 0)
    wanted, names_here = _match(group, table)
    for name in wanted:
        values = send_object(group, saveables.read(sess, mine[name]) if group.is_chief else None)
        if name in names_here and not group.is_chief:
            saveables.write(sess, mine[names_here[name]], values)
