"""Lets the workers that still have data train on, when others have none."""

from __future__ import annotations

from graphsync import compat
from graphsync.compat import BaseSession
from graphsync.ops.allgather import gather_objects
from graphsync.ops.join import wait_for_all
from graphsync.runtime import api
from graphsync.session import initialize
from graphsync.util.errors import MismatchError


def join(sess: BaseSession | None = None) -> int:
    """For a worker that is out of data. It returns once every worker has called it.

    Until then the others train on, and their means are over those that still train.

    Args:
        sess: If given, on every worker, its global variables become those of the last worker.

    Returns:
        The rank of the worker that was the last to call it.

    Example:
        weight = tf.Variable(0.0)
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
        train_op = optimizer.minimize(weight * 1)
        with gs.Session() as sess:
            gs.initialize(sess)
            for _ in range(1 + gs.rank()):
                sess.run(train_op)
            assert gs.join(sess) == gs.size() - 1
            assert sess.run(weight) == -gs.size()
    """
    if sess is not None and not hasattr(sess, "run"):
        raise TypeError(f"sess must be a Session, or None: got {sess!r}")
    group = api.current().group
    last = wait_for_all(group)
    given = gather_objects(group, sess is not None, "join")
    if any(given) and not all(given):
        sides = group.engine.members.sides(["a Session" if has else "none" for has in given])
        raise MismatchError(
            f"workers disagree on join's sess\n{sides}\nPass it on all, or on none."
        )
    if sess is not None and group.size() > 1:
        initialize.copy_variables(group, compat.raw_session(sess), root=last)
    return last
