"""Averages a Session's variables over the workers, between two runs."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import BaseSession, tf
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import extension, lower
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.identity import Op

_KIND = "the moving statistics"


class Average:
    """Writes the mean of the `sources` to the `destinations`. They travel as one array."""

    def __init__(
        self,
        sess: BaseSession,
        collective: Op,
        sources: Sequence[tf.NodeDef],
        destinations: Sequence[tf.NodeDef],
    ) -> None:
        """The workers are those of the `collective`, after which the average is taken."""
        self._collective = collective
        nodes, device = Extension(), collective.group.cpu_device
        values = []
        for variable in sources:
            dtype = extension.dtype_of(variable)
            flat = nodes.reshape(nodes.read(variable), dtype, [-1], device)
            values.append(nodes.add("Cast", [flat], device, SrcT=dtype, DstT=tf.float64))
        joined = nodes.concat(values, tf.float64, device)

        lengths = [extension.shape_of(variable).num_elements() for variable in sources]
        fed = nodes.add("Placeholder", [], device, dtype=tf.float64)
        cuts = [fed, nodes.constant(lengths, device, tf.int64), nodes.constant(0, device)]
        parts = nodes.add("SplitV", cuts, device, T=tf.float64, num_split=len(sources))
        writes = []
        for place, variable in enumerate(destinations):
            dtype, shape = extension.dtype_of(variable), extension.shape_of(variable).as_list()
            mean = nodes.add("Cast", [f"{parts}:{place}"], device, SrcT=tf.float64, DstT=dtype)
            writes.append(nodes.assign(variable, nodes.reshape(mean, dtype, shape, device)))

        compat.extend_session(sess, nodes.graph_def)
        self._read = extension.make_callable(sess, fetches=[joined])
        self._write = extension.make_callable(sess, [fed], targets=writes) if writes else None

    def run(self) -> None:
        (own,) = self._read()
        counts = np.isfinite(own)  # A worker that has had no rows has NaNs.
        sent = [np.where(counts, own, 0), counts.astype(np.float64)]
        adding = Allreduce(self._collective.group, "sum", None, _KIND)
        total, count = lower.now(adding, sent, key=(_KIND, self._collective.record.place))
        if self._write is not None:
            self._write(np.divide(total, count, out=np.array(own), where=count > 0))
