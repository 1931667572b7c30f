"""Convolutions, pooling and the like. Each treats the images of its batch, `n`, apart."""

from __future__ import annotations

from typing import Any

from graphsync.partition import sizes
from graphsync.partition.rules.op import Op, Unknown
from graphsync.partition.rules.table import Factors, Merged, Part, Sizes, rule, sized
from graphsync.partition.sizes import Size


def _image(op: Op) -> str:
    """The axes of a batch. A window that spans several images would join them."""
    windows = [op.attr(name) for name in ("ksize", "ksizes", "strides")]
    if op.type in ("MaxPoolV2", "MaxPoolGradV2", "MaxPoolGradGradV2"):
        windows = [op.ints(place) for place in (-2, -1)]
    if any(window and window[0] != 1 for window in windows) or op.attr("include_batch_in_index"):
        raise Unknown
    if not op.attr("data_format", b"N").startswith(b"N"):
        raise Unknown
    return "n...." if "3D" in op.type or "Volume" in op.type else "n..."


def _shape_of_images(op: Op, place: int) -> list[Any]:
    return ["n", *map(sized, op.value(place, length=len(_image(op)))[1:])]


def _operations(op: Op, pixels: Size, kernel: tuple[Size, ...] | None) -> Size:
    """The operations of a convolution whose result has that many pixels."""
    return sizes.product([2, pixels, *(kernel or ())])


def _pixels(op: Op, place: int) -> Size:
    """The places of a batch at which the kernel is applied, if it has a stride of 1."""
    dims = list(op.inputs[place].dims or [1] * 4)
    del dims[1 if op.attr("data_format", b"").startswith(b"NC") else -1]
    return sizes.product(dims)


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(op: Op) -> Factors:
    pixels = sizes.floor_divide(_pixels(op, 0), sizes.product(op.attr("strides")))
    return Factors(
        [_image(op)], [_image(op)], operations=_operations(op, pixels, op.inputs[1].dims)
    )


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def input_gradient(op: Op) -> Factors:
    result, work = _shape_of_images(op, 0), _operations(op, _pixels(op, 2), op.inputs[1].dims)
    return Factors([Sizes(result), None, _image(op)], [result], operations=work)


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(op: Op) -> Factors:
    """The batch is summed over, so splitting it leaves each worker one term of the sum."""
    result, work = list(map(sized, op.value(1))), _operations(op, _pixels(op, 2), op.value(1))
    return Factors([_image(op), None, _image(op)], [result], operations=work)


@rule("MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax AvgPool AvgPool3D LRN Dilation2D")
@rule("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad")
@rule("DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches ScaleAndTranslate")
def on_one_batch(op: Op) -> Factors:
    return Factors([_image(op)], [_image(op)] * op.output_count)


@rule("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad")
def on_two_batches(op: Op) -> Factors:
    return Factors([_image(op)] * 2, [_image(op)])


@rule("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradWithArgmax FractionalMaxPoolGrad")
@rule("MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad LRNGrad")
def on_three_batches(op: Op) -> Factors:
    return Factors([_image(op)] * 3, [_image(op)])


@rule("AvgPoolGrad AvgPool3DGrad FractionalAvgPoolGrad")
def average_gradient(op: Op) -> Factors:
    result = _shape_of_images(op, 0)
    return Factors([Sizes(result), _image(op)], [result])


@rule("FractionalAvgPool FractionalMaxPool")
def fractional_pool(op: Op) -> Factors:
    """All images share the windows. Only with a seed would all workers choose the same."""
    is_seeded = op.attr("seed") or op.attr("seed2")
    return Factors(["n..."], ["n...", None, None], whole="" if is_seeded else "n")


@rule("Dilation2DBackpropInput Dilation2DBackpropFilter")
def dilation_gradient(op: Op) -> Factors:
    return Factors(["n...", None, "n..."], ["n..." if op.type.endswith("Input") else "..."])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(op: Op) -> Factors:
    """One transform may serve all images."""
    is_shared = op.dims(1)[:1] == (1,)
    return Factors(["n...", None if is_shared else "n."], ["n..."], broadcasts=True)


@rule("CropAndResize")
def crop(op: Op) -> Factors:
    """A box may lie in any image, so it is the boxes that are split."""
    return Factors([None, "b.", "b"], ["b..."])


@rule("CropAndResizeGradImage")
def crop_gradient(op: Op) -> Factors:
    return Factors(["b...", "b.", "b"], [list(map(sized, op.value(3)))])


@rule("CropAndResizeGradBoxes")
def boxes_gradient(op: Op) -> Factors:
    return Factors(["b...", None, "b.", "b"], ["b."])


@rule("SpaceToBatch SpaceToBatchND BatchToSpace BatchToSpaceND")
def blocks(op: Op) -> Factors:
    """The larger batch has a run of all the images for each place in a block."""
    count = sizes.product(op.ints(1)) if op.type.endswith("ND") else op.attr("block_size") ** 2
    rest, given = [None] * (op.rank(0, at_least=1) - 1), op.dims(0)[0]
    images = given if op.type.startswith("Space") else sizes.divide(given, count)
    if images is None:
        raise Unknown
    small = [Merged(images, [Part("n", images)]), *rest]
    large = [Merged(sizes.times(count, images), [Part("n", images, outer=count)]), *rest]
    return Factors([small], [large]) if op.type.startswith("Space") else Factors([large], [small])


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(op: Op) -> Factors:
    """The rule for batch norm with given statistics. In training it has been taken apart."""
    data = op.labels(0)
    return Factors([data], [data, *[None] * (op.output_count - 1)], data[1:])


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def batch_norm_gradient(op: Op) -> Factors:
    data = op.labels(1)
    return Factors([data, data], [data, ".", ".", None, None], data[1:])
