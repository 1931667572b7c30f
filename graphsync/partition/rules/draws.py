"""Ops that draw random numbers. With no seed, each worker may draw its own part."""

from __future__ import annotations

from graphsync.partition.definitions import Definition
from graphsync.partition.rules.op import Op
from graphsync.partition.rules.table import Factors, Sizes, rule, sized

_CUDNN = [f"CudnnRNN{way}{version}" for way in ("", "Backprop") for version in ("", "V2", "V3")]
# TensorFlow calls these stateful only so that they are neither folded nor merged.
KEEP_NO_STATE = frozenset(["CheckNumerics", "CheckNumericsV2", *_CUDNN])


def draws_numbers(definition: Definition) -> bool:
    """Whether an op that has a seed among its attributes gives other numbers in each run."""
    if definition.type in _CUDNN:
        return definition.attr("dropout") > 0
    if definition.type.startswith("Fractional"):  # Each run begins at the seed again.
        return not (definition.attr("seed") or definition.attr("seed2"))
    return True


@rule("RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt")
def from_a_shape(op: Op) -> Factors:
    result = range(len(op.value(0)))
    return Factors([Sizes(result)], [result])


@rule("RandomGamma RandomPoissonV2")
def from_parameters(op: Op) -> Factors:
    samples = [("samples", axis) for axis in range(len(op.value(0)))]
    return Factors([Sizes(samples), op.labels(1)], [samples + op.labels(1)])


@rule("Multinomial")
def multinomial(op: Op) -> Factors:
    return Factors(["n."], [["n", sized(op.scalar(1))]])


@rule("RandomShuffle")
def shuffle(op: Op) -> Factors:
    data = op.labels(0)
    return Factors([data], [data], data)
