"""Horovod's compressors: `compress` gives a tensor and a context, which `decompress` takes."""

from __future__ import annotations

from graphsync.compat import Tensor, tf


class Compressor:
    """The base for compressors of your own. By itself it changes nothing."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, tf.DType | None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: tf.DType | None) -> Tensor:
        return tensor


class NoneCompressor(Compressor):
    pass


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, tf.DType | None]:
        dtype = tensor.dtype.base_dtype
        return tf.cast(tensor, tf.float16 if dtype.is_floating else dtype), dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: tf.DType | None) -> Tensor:
        return tf.cast(tensor, ctx)


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
