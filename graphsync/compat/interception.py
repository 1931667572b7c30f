"""The one place that sees the runs of Sessions, by whichever method they are made."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.util.object_identity import ObjectIdentityDictionary

from graphsync.compat.classes import BaseSession, Tensor
from graphsync.compat.patching import patch

# It takes the Session, a partial run's handle, target ops, fetched tensors, feeds, options and
# metadata, and gives a list of values.
Run = Callable[..., Any]


class _Fed:
    """A feed's key, like the references that a newer TensorFlow uses."""

    def __init__(self, tensor: Tensor) -> None:
        self.deref = lambda: tensor


class _Interceptor:
    def __init__(self) -> None:
        self._wraps: list[Callable[[Run], Run]] = []

    def add(self, wrap: Callable[[Run], Run]) -> None:
        """`wrap` gives what replaces a `Run`. That may add fetches at the end."""
        base = session.BaseSession
        if wrap in self._wraps:
            return
        if not self._wraps:
            patch(base, "make_callable", _make_callable)
            patch(base, "_make_callable_from_options", self._make_keras_callable)
        self._wraps.append(wrap)
        base._do_run = functools.wraps(base._do_run)(wrap(base._do_run))

    def _make_keras_callable(
        self, original: Callable[..., Any], sess: BaseSession, options: Any
    ) -> Any:
        find, options = sess.graph.as_graph_element, copy.deepcopy(options)
        connected = [find(pair.from_tensor).op for pair in options.tensor_connection]
        targets, fetches = [*map(find, options.target), *connected], list(map(find, options.fetch))
        keys = [_Fed(find(name)) for name in options.feed]
        is_special = bool(connected or options.run_options.ByteSize())

        @functools.lru_cache(maxsize=None)
        def made(*more: str) -> Any:
            wider = copy.deepcopy(options)
            wider.fetch.extend(more)
            return original(sess, wider)

        def innermost(*given: Any) -> Any:
            *_, wanted, feeds, _, metadata = given
            more = [tensor.name for tensor in wanted[len(fetches) :]]
            return made(*more)(*feeds.values(), run_metadata=metadata)

        run: Run = functools.reduce(lambda inner, wrap: wrap(inner), self._wraps, innermost)

        def call(*values: Any, run_metadata: Any = None) -> Any:
            feeds = dict(zip(keys, map(np.asarray, values)))
            return run(sess, None, targets, fetches, feeds, is_special, run_metadata)

        return call


def _make_callable(
    original: Callable[..., Any],
    sess: BaseSession,
    fetches: Any,
    feed_list: Any = None,
    accept_options: bool = False,
) -> Any:
    """With feeds, TensorFlow's own goes through `run`. Without, it would go unseen."""
    if feed_list is not None:
        return original(sess, fetches, feed_list, accept_options)
    handler = session._FetchHandler(sess.graph, fetches, ObjectIdentityDictionary())
    if accept_options:
        return functools.partial(sess.run, fetches, None)
    given: Any = (None, handler.targets(), handler.fetches(), {}, None, None)
    if isinstance(fetches, tf.Operation):
        return lambda: sess._do_run(*given) or None
    return lambda: handler.build_results(sess, sess._do_run(*given))


intercept_runs = _Interceptor().add


def fed_tensor(key: Any) -> Tensor:
    return key.deref() if hasattr(key, "deref") else key


def feeds_by_name(feeds: Any) -> dict[str, Any]:
    return {fed_tensor(key).name: value for key, value in feeds.items()}


def run_options(options: Any) -> tf.RunOptions:
    """The RunOptions behind the options that a `Run` is given."""
    if options is None or isinstance(options, bool):
        return tf.RunOptions()
    return tf.RunOptions.FromString(tf.compat.as_bytes(session.tf_session.TF_GetBuffer(options)))


def asks_for_more(options: Any) -> bool:
    """Whether they ask for a trace, a timeout or the like."""
    if options is None or isinstance(options, bool):
        return bool(options)
    parsed = run_options(options)
    parsed.report_tensor_allocations_upon_oom = False
    return bool(parsed.ByteSize())
