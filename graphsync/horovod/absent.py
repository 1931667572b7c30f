"""The names of Horovod that the stand-in lacks, and what to use for each."""

from __future__ import annotations

from typing import Any, NoReturn

_INSTEAD = {
    "Adasum check_num_rank_power_of_2": "Use op=hvd.Average, and tune the learning rate.",
    "Product": "Use tf.reduce_prod(hvd.allgather(tensor[None]), axis=0).",
    "DistributedGradientTape PartialDistributedGradientTape": (
        "Use graphsync.reduce_gradients(tape.gradient(loss, variables))."
    ),
    "SyncBatchNormalization sync_batch_norm": (
        "Pass the moments through hvd.allreduce, and on to tf.nn.batch_normalization."
    ),
    "ProcessSet add_process_set remove_process_set global_process_set process_set_included_op": (
        "A process is in one group: choose it with hvd.init(comm)."
    ),
    "alltoall": "Use hvd.allgather, and slice out this worker's part.",
    "reducescatter grouped_reducescatter": "Use hvd.allreduce, and slice out this worker's part.",
    "grouped_allgather": "Give graphsync.allgather a list.",
    "broadcast_": "Use hvd.broadcast_variables.",
    "broadcast_object_fn": "Use hvd.broadcast_object.",
    "join": (
        'Agree on the steps first, with graphsync.allreduce(batches, "min"); or just stop, and '
        "the other workers get an OutOfRangeError."
    ),
    "elastic": "Use `graphsync run --max-restarts N`, and resume from checkpoints.",
    "rank_op size_op local_rank_op local_size_op": "Use tf.constant(hvd.rank()) and the like.",
    "start_timeline stop_timeline": "Set GRAPHSYNC_TIMELINE=trace.json for the job.",
    "keras callbacks": "Keras's fit is not covered: use a loop with graphsync.reduce_gradients.",
    "LocalGradientAggregationHelper gradient_aggregation": (
        "Use hvd.DistributedOptimizer(optimizer, backward_passes_per_step=N)."
    ),
    "gpu_available": 'Use tf.config.experimental.list_physical_devices("GPU").',
    "functions": "Use hvd.broadcast_variables, hvd.broadcast_object and hvd.allgather_object.",
}


class UnsupportedError(AttributeError, NotImplementedError):
    """An AttributeError, so that scripts which probe with `hasattr` get a plain no."""


def explain_absence(name: str) -> NoReturn:
    advice = next((text for names, text in _INSTEAD.items() if name in names.split()), None)
    advice = advice or "Use graphsync's own API; docs/horovod.md lists what the stand-in has."
    raise UnsupportedError(f"graphsync.horovod has no {name}. {advice}")


def refuse_process_set(process_set: Any) -> None:
    if process_set:
        explain_absence("ProcessSet")
