"""Horovod's SyncBatchNormalization, on Keras 2 and 3."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow

import graphsync as gs
from graphsync import compat
from graphsync.compat import Tensor, tf

_Base: Any = tensorflow.keras.layers.BatchNormalization
_IS_KERAS_3 = hasattr(_Base, "stateless_call")


class SyncBatchNormalization(compat.BatchMoments, _Base):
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

    def batch_moments(
        self, inputs: Tensor, axes: Sequence[int], keepdims: bool, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if mask is not None:
            raise ValueError("SyncBatchNormalization takes no mask: gather the rows that count")
        return gs.moments(inputs, axes, keepdims=keepdims)

    def call(self, inputs: Tensor, training: bool | Tensor | None = None) -> Tensor:
        outputs = super().call(inputs, training=training)
        if not _IS_KERAS_3 and not compat.is_eager_outside():
            known = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
            known += [update for update in self.updates if not any(update is op for op in known)]
        return outputs
