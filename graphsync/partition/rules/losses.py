"""Softmaxes and losses. Each treats its rows, `n`, apart, and needs all the classes, `c`."""

from __future__ import annotations

from graphsync.partition.rules.op import Op
from graphsync.partition.rules.table import Factors, rule
from graphsync.partition.rules.worker import Ref, Worker


@rule("Softmax LogSoftmax")
def softmax(op: Op) -> Factors:
    data = op.labels(0)
    return Factors([data], [data], data[-1:])


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op) -> Factors:
    inputs = [".c" if op.dims(place)[:1] == (1,) else "nc" for place in (0, 1)]
    return Factors(inputs, ["n", "nc"], whole="c", broadcasts=True)


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Op) -> Factors:
    return Factors(["nc", "n"], ["n", "nc"], whole="c")


@rule("InTopK InTopKV2")
def in_top_k(op: Op) -> Factors:
    return Factors(["n.", "n"], ["n"])


@rule("CTCLoss CTCLossV2")
def ctc_loss(op: Op) -> Factors:
    """The labels are a sparse tensor, of which each worker picks the entries in its own rows."""

    def local(worker: Worker, logits: Ref, indices: Ref, labels: Ref, lengths: Ref) -> list[Ref]:
        return worker.original(logits, *worker.own_entries(indices, labels, 0, 2), lengths)

    inputs = ["tnc", None, None, "n"]
    return Factors(inputs, ["n", "tnc"], whole="tc", local={"n": local}, contiguous=["n"])
