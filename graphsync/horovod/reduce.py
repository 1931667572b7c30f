"""allreduce and reducescatter, with compression and sparse tensors."""

from __future__ import annotations

from typing import Any, Sequence

import graphsync as gs
from graphsync.compat import IndexedSlices, Tensor, tf
from graphsync.horovod import mpi_ops, names
from graphsync.horovod.compression import Compression, Compressor
from graphsync.horovod.process_sets import ProcessSet, global_process_set, group_of


def allreduce(
    tensor: Tensor | IndexedSlices,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor | IndexedSlices:
    """The average, unless `op` or `average=False` says otherwise. The devices are ignored."""
    return grouped_allreduce(
        [tensor],
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        ignore_name_scope=ignore_name_scope,
        name=name,
    )[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    if op is not None and average is not None:
        raise ValueError("op supersedes average: pass only one of them")
    if op is None:
        op = mpi_ops.Average if average or average is None else mpi_ops.Sum
    results = [t if isinstance(t, IndexedSlices) else tf.convert_to_tensor(t) for t in tensors]
    name = names.op_name("Allreduce", name, results, ignore_name_scope)
    dense = {}
    for index, tensor in enumerate(results):
        if isinstance(tensor, IndexedSlices):
            results[index] = _gather_rows(
                tensor, op, prescale_factor * postscale_factor, name, group_of(process_set)
            )
        else:
            dense[index] = compression.compress(tensor)
    if dense:
        sent = [tensor for tensor, _ in dense.values()]
        totals = mpi_ops._grouped_allreduce(
            sent, name, op, prescale_factor, postscale_factor, True, process_set
        )
        for (index, (_, context)), total in zip(dense.items(), totals):
            results[index] = compression.decompress(total, context)
    return results


def _gather_rows(
    slices: IndexedSlices, op: int, factor: float, name: str, group: gs.Group
) -> IndexedSlices:
    if op not in (mpi_ops.Average, mpi_ops.Sum):
        raise NotImplementedError(
            "only Average and Sum take IndexedSlices: use tf.convert_to_tensor or sparse_as_dense"
        )
    values, indices = gs.allgather([slices.values, slices.indices], name=name, group=group)
    values = mpi_ops.scale(values, factor)
    if op == mpi_ops.Average:  # Here Horovod does not round integers.
        values /= group.size()
    return IndexedSlices(values, indices, slices.dense_shape)


def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: int = mpi_ops.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    sent, context = compression.compress(tf.convert_to_tensor(tensor))
    factors = prescale_factor, postscale_factor
    share = mpi_ops._reducescatter(sent, name, op, ignore_name_scope, process_set, *factors)
    return compression.decompress(share, context)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: int = mpi_ops.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    if not tensors:
        return []
    sent, contexts = zip(*(compression.compress(tf.convert_to_tensor(each)) for each in tensors))
    factors = prescale_factor, postscale_factor
    shares = mpi_ops._grouped_reducescatter(sent, None, op, False, process_set, *factors)
    return list(map(compression.decompress, shares, contexts))
