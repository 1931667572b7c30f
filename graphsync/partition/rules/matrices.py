"""Matrix products, and ops that treat a batch of matrices or vectors one by one."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync.partition import sizes
from graphsync.partition.rules.op import Op, Unknown
from graphsync.partition.rules.table import Factors, broadcast, broadcast_result, rule, sized
from graphsync.partition.rules.worker import Ref, Worker
from graphsync.partition.sizes import Size


def _product(op: Op, inputs: Sequence[Sequence[Any]], result: Sequence[Any]) -> Factors:
    """A split inner axis gives partial sums, as in a weight's gradient."""
    lengths: dict[Any, Size] = {}
    for labels, given in zip(inputs, op.inputs):
        for label, size in zip(labels, given.dims or ()):
            if label is not None:
                lengths[label] = sizes.most_telling(lengths.get(label, size), size)
    return Factors(inputs, [result], operations=sizes.product([2, *lengths.values()]))


@rule("MatMul SparseMatMul")
def matmul(op: Op) -> Factors:
    first = "ki" if op.attr("transpose_a") else "ik"
    second = "jk" if op.attr("transpose_b") else "kj"
    return _product(op, [first, second], "ij")


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batch_matmul(op: Op) -> Factors:
    rank = max(op.rank(0, at_least=2), op.rank(1, at_least=2)) - 2
    first, second = (broadcast(op.dims(place)[:-2], rank) for place in (0, 1))
    result = [*broadcast_result([first, second], rank), "i", "j"]
    first += "ki" if op.attr("adj_x") else "ik"
    second += "jk" if op.attr("adj_y") else "kj"
    return _product(op, [first, second], result)._replace(broadcasts=True)


@rule("Einsum")
def einsum(op: Op) -> Factors:
    given, result = op.attr("equation").decode().split("->")
    terms = given.split(",")
    named = [len(term.replace("...", "")) for term in terms]
    rank = max(op.rank(place, at_least=count) - count for place, count in enumerate(named))

    def labelled(term: str, dims: Sequence[Size]) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *broadcast(dims[len(before) : len(dims) - len(after)], rank), *after]

    inputs = [labelled(term, op.dims(place)) for place, term in enumerate(terms)]
    before, dots, after = result.partition("...")
    output = [*before, *broadcast_result(inputs, rank if dots else 0), *after]
    diagonals = [label for each in [*inputs, output] for label in each if each.count(label) > 1]
    return _product(op, inputs, output)._replace(whole=diagonals, broadcasts=True)


@rule("SparseTensorDenseMatMul")
def sparse_dense_matmul(op: Op) -> Factors:
    """Every worker has the whole sparse matrix, and picks the entries in its own rows."""
    rows, columns = op.value(2, length=2)

    def local(worker: Worker, indices: Ref, values: Ref, shape: Ref, dense: Ref) -> list[Ref]:
        count = worker.cast(worker.op("Pack", worker.run()[1]), shape.dtype)
        shape = worker.op("ConcatV2", count, worker.op("Slice", shape, [1], [1]), 0)
        return worker.original(*worker.own_entries(indices, values, 0, 2), shape, dense)

    inner = "r" if op.attr("adjoint_a") else None
    dense = ["j", inner] if op.attr("adjoint_b") else [inner, "j"]
    result = [sized(columns), "j"] if op.attr("adjoint_a") else [sized(rows), "j"]
    if op.attr("adjoint_a") and op.dims(3)[dense.index("r")] != rows:
        raise Unknown
    return Factors([None, None, None, dense], [result], local={"r": local}, contiguous=["r"])


# For each input and each output, how many of its last axes make up one item of the batch. Further
# inputs are replicated.
_ITEM_RANKS = {
    "Cholesky MatrixInverse MatrixSquareRoot MatrixBandPart": ([2], [2]),
    "MatrixDeterminant": ([2], [0]),
    "LogMatrixDeterminant": ([2], [0, 0]),
    "MatrixSolve MatrixSolveLs MatrixTriangularSolve BandedTriangularSolve": ([2, 2], [2]),
    "TridiagonalSolve": ([2, 2], [2]),
    "TridiagonalMatMul": ([2, 2, 2, 2], [2]),
    "Qr": ([2], [2, 2]),
    "Svd": ([2], [1, 2, 2]),
    "SelfAdjointEigV2 Eig": ([2], [1, 2]),
    "MatrixDiag MatrixDiagV2 MatrixDiagV3": ([1], [2]),
    "MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3": ([2], [1]),
    "MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3": ([2, 1], [2]),
    "Cross": ([1, 1], [1]),
    "FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB": ([1], [1]),
    "FFT2D IFFT2D RFFT2D IRFFT2D": ([2], [2]),
    "FFT3D IFFT3D AdjustContrastv2": ([3], [3]),
    "NthElement": ([1], [0]),
    "IsotonicRegression": ([1], [1, 1]),
}
_RANKS_BY_TYPE = {name: ranks for names, ranks in _ITEM_RANKS.items() for name in names.split()}
_DIAGONALS = {"MatrixDiagV": 1, "MatrixDiagPartV": 1, "MatrixSetDiagV": 2}  # Where `k` is.


@rule(" ".join(_RANKS_BY_TYPE))
def item_by_item(op: Op) -> Factors:
    given, results = _RANKS_BY_TYPE[op.type]
    if op.type[:-1] in _DIAGONALS and len(set(op.ints(_DIAGONALS[op.type[:-1]]))) > 1:
        raise Unknown  # Several diagonals take one more axis.
    counts = [op.rank(place, at_least=rank) - rank for place, rank in enumerate(given)]
    batches = [broadcast(op.dims(place)[:count], max(counts)) for place, count in enumerate(counts)]
    batch = broadcast_result(batches, max(counts))
    inputs = [labels + [None] * rank for labels, rank in zip(batches, given)]
    outputs: list[Any] = [batch + [None] * rank for rank in results]
    if not (op.attr("compute_uv", True) and op.attr("compute_v", True)):
        outputs[1:] = [None] * len(outputs[1:])
    return Factors(inputs, outputs, broadcasts="TriangularSolve" in op.type)
