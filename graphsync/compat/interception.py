"""The one place that sees the runs of Sessions, by whichever method they are made."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Hashable, List, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session
from tensorflow.python.util.object_identity import ObjectIdentityDictionary

from graphsync.compat.classes import BaseSession, Operation, Tensor
from graphsync.compat.patching import Method, patch

# The keys are tensors, or references to them. `RunCall` has methods that tell which.
Feeds = Mapping[Hashable, np.ndarray]


class RunCall(NamedTuple):
    """One run of a Session, as TensorFlow hands it to its runtime."""

    sess: BaseSession
    handle: str | None  # Of a partial run.
    targets: Sequence[Operation]
    fetches: Sequence[Tensor]
    feeds: Feeds
    options: object  # A TF_Buffer with the RunOptions, or None.
    metadata: object  # Where the RunMetadata goes, or None.
    # Whether it comes from a callable of Keras's that has options or connects tensors.
    is_special_callable: bool = False

    @property
    def ends(self) -> list[Operation | Tensor]:
        return [*self.targets, *self.fetches]

    @property
    def fed(self) -> list[Tensor]:
        return [_fed_tensor(key) for key in self.feeds]

    def feeds_by_name(self) -> dict[str, np.ndarray]:
        return {_fed_tensor(key).name: value for key, value in self.feeds.items()}

    def run_options(self) -> tf.RunOptions:
        if self.options is None:
            return tf.RunOptions()
        serialized = tf.compat.as_bytes(session.tf_session.TF_GetBuffer(self.options))
        return tf.RunOptions.FromString(serialized)

    def asks_for_more(self) -> bool:
        """Whether its options ask for a trace, a timeout or the like."""
        if self.options is None:
            return self.is_special_callable
        options = self.run_options()
        options.report_tensor_allocations_upon_oom = False
        return bool(options.ByteSize())


Run = Callable[[RunCall], List[Any]]  # It gives a value for each fetch.


def _fed_tensor(key: Any) -> Tensor:
    return key.deref() if hasattr(key, "deref") else key


class _FeedKey:
    """A feed's key, like the references that a newer TensorFlow uses."""

    def __init__(self, tensor: Tensor) -> None:
        self.deref = lambda: tensor


class _Interceptor:
    def __init__(self) -> None:
        self._wraps: list[Callable[[Run], Run]] = []

    def add(self, wrap: Callable[[Run], Run]) -> None:
        """Sends all runs through what `wrap` makes of a `Run`. That may add fetches at the end."""
        if wrap in self._wraps:
            return
        if not self._wraps:
            self._install()
        self._wraps.append(wrap)
        self._run: Run = wrap(self._run)

    def _install(self) -> None:
        base, original = session.BaseSession, session.BaseSession._do_run
        self._run = lambda call: original(*call[:-1])
        base._do_run = functools.wraps(original)(lambda *given: self._run(RunCall(*given)))
        patch(base, "make_callable", _make_callable)
        patch(base, "_make_callable_from_options", self._make_keras_callable)

    def _make_keras_callable(
        self, original: Method, sess: BaseSession, options: config_pb2.CallableOptions
    ) -> Method:
        find, options = sess.graph.as_graph_element, copy.deepcopy(options)
        connected = [find(pair.from_tensor).op for pair in options.tensor_connection]
        targets, fetches = [*map(find, options.target), *connected], list(map(find, options.fetch))
        keys = [_FeedKey(find(name)) for name in options.feed]
        is_special = bool(connected or options.run_options.ByteSize())

        @functools.lru_cache(maxsize=None)
        def callable_with(*more_fetches: str) -> Method:
            wider = copy.deepcopy(options)
            wider.fetch.extend(more_fetches)
            return original(sess, wider)

        def innermost(call: RunCall) -> list[Any]:
            more = [tensor.name for tensor in call.fetches[len(fetches) :]]
            return callable_with(*more)(*call.feeds.values(), run_metadata=call.metadata)

        run: Run = innermost
        for wrap in self._wraps:
            run = wrap(run)

        def call(*values: Any, run_metadata: tf.RunMetadata | None = None) -> list[Any]:
            feeds: Feeds = dict(zip(keys, map(np.asarray, values)))
            return run(RunCall(sess, None, targets, fetches, feeds, None, run_metadata, is_special))

        return call


def _make_callable(
    original: Method,
    sess: BaseSession,
    fetches: Any,
    feed_list: Any = None,
    accept_options: bool = False,
) -> Any:
    """Replaces `Session.make_callable`, whose callables bypass `_do_run` if they have no feeds."""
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
