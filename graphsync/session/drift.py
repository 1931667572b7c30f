"""assert_in_sync."""

from __future__ import annotations

from typing import Any, Iterable

from graphsync.ops import variables
from graphsync.ops.allgather import gather_objects
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.util import tf_compat
from graphsync.util.errors import MismatchError
from graphsync.util.tf_compat import Variable, tf


def assert_in_sync(
    sess: Any, var_list: Iterable[Variable] | None = None, *, group: Group | None = None
) -> None:
    """Raises MismatchError on every worker, naming the variables whose values differ.

    By default it compares the trainable variables. It adds no ops, and sends only checksums.
    Eager variables need no `sess`.

    Example:
        weight = tf.Variable(tf.random_normal([3]))
        with gs.Session() as sess:
            gs.initialize(sess)
            gs.assert_in_sync(sess, [weight])
    """
    group = api.group_of(group)
    if var_list is None:
        if sess is None:
            raise ValueError("pass a Session, or the eager variables as var_list")
        var_list = tf_compat.raw_session(sess).graph.get_collection(
            tf.GraphKeys.TRAINABLE_VARIABLES
        )
    chosen = [v for v in variables.listed(var_list) if not variables.is_on_ps(v)]
    names = [variables.name_of(variable) for variable in chosen]
    sums = variables.checksums(sess, chosen)
    tables = gather_objects(group, dict(zip(variables.steady_names(names), zip(names, sums))))
    differing = {}
    for key, (name, _) in {k: v for table in reversed(tables) for k, v in table.items()}.items():
        views = [table[key][1] if key in table else "no such variable" for table in tables]
        if len(set(views)) > 1:
            differing[key] = (name, views)
    if differing:
        listing = ", ".join(name for name, _ in differing.values())
        first, views = next(iter(differing.values()))
        raise MismatchError(
            f"variables differ between workers: {listing}\n"
            f"  {first}\n{group.engine.members.sides(views, '    ')}\n"
            "Call graphsync.initialize() first, and update them only with reduced gradients."
        )
