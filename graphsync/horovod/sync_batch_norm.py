"""Horovod's SyncBatchNormalization, on Keras 2 and 3."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow

import graphsync as gs
from graphsync.util import tf_compat
from graphsync.util.tf_compat import tf

_Base: Any = tensorflow.keras.layers.BatchNormalization
_IS_KERAS_3 = "reduction_axes" not in inspect.signature(_Base._moments).parameters


class SyncBatchNormalization(_Base):
    """Batch normalization with the statistics of all workers' rows."""

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused in (True, None):
            raise ValueError("SyncBatchNormalization cannot be fused: pass fused=False")
        # Keras 3 refuses two layers of one name, and numbers this class's by itself.
        own = (
            {}
            if _IS_KERAS_3
            else {"fused": False, "name": kwargs.get("name") or "sync_batch_normalization"}
        )
        super().__init__(**{**kwargs, **own})

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super()._moments).bind(inputs, *args, **kwargs).arguments
        if given.get("mask") is not None:
            raise ValueError("SyncBatchNormalization takes no mask: gather the rows that count")
        axes = self._reduction_axes if _IS_KERAS_3 else given["reduction_axes"]
        return gs.moments(inputs, axes, keepdims=given.get("keep_dims", False))

    def call(self, inputs: Any, training: Any = None) -> Any:
        outputs = super().call(inputs, training=training)
        if not _IS_KERAS_3 and not tf_compat.is_eager_outside():
            known = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
            known += [update for update in self.updates if not any(update is op for op in known)]
        return outputs
