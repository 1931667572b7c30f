"""A small use of each op that has a rule. Gradients bring in the rest.

Each case gets a tensor of [rows, 4, 4] between 0.1 and 0.9, and gives a tensor or a list of them.
"""

import functools

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels, ops

raw, nn, linalg, image = tf.raw_ops, tf.nn, tf.linalg, tf.image
CASES = {}


def has_op(name):
    if name == "TensorStridedSliceUpdate" and tf.__version__.startswith("1."):
        return False  # Its kernel crashes.
    registered = kernels.get_registered_kernels_for_op(name).kernel
    return hasattr(raw, name) and any(kernel.device_type == "CPU" for kernel in registered)


def for_each(names, build):
    """A case for each of those raw ops that this TensorFlow can run."""

    def run(name, x):
        found = build(getattr(raw, name), x)
        return found if name in ops._gradient_registry.list() else constant(found)

    for name in filter(has_op, names.split()):
        CASES[name] = functools.partial(run, name)


def case(function):
    CASES[function.__name__] = function
    return function


def numbers(*shape):
    return tf.constant(np.random.RandomState([1, *shape]).uniform(-1, 1, shape), tf.float32)


def weights(*shape):
    """Their gradients are compared too."""
    tf.add_to_collection("weights", numbers(*shape))
    return tf.get_collection("weights")[-1]


def rows(x):
    return tf.shape(x)[0]


def ids(x, limit):
    """Of the shape of `x`. They do not depend on its rounding."""
    return tf.reshape(tf.range(tf.size(x)) ** 2 // 3 % limit, tf.shape(x)) + tf.cast(x, tf.int32)


def images(x):
    return tf.sin(x[..., None] * 3 + numbers(4, 4, 4) * 3)


def volumes(x):
    return images(x)[..., None] * numbers(2)


def definite(x):
    return tf.matmul(x, x, transpose_b=True) * 0.2 + tf.diag([1.0, 3, 5, 8])


def complex_(x):
    return tf.complex(x, x * x)


def parts(z):
    return [tf.real(z), tf.imag(z)]


def constant(tensors):
    return list(map(tf.stop_gradient, tf.nest.flatten(tensors)))


def twice(build, x):
    """With a gradient, whose own gradient brings in further ops."""
    result = build(x)
    return [result, *tf.gradients(result * result, x)]


# Elementwise.

for_each(
    """Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1
    BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Ceil Cos Cosh Dawsn Digamma Erf Erfc
    Erfinv Exp Expint Expm1 Floor FresnelCos FresnelSin Inv IsFinite IsInf IsNan Lgamma Log Log1p
    Ndtri Neg OnesLike Reciprocal Rsqrt Sigmoid Sign Sin Sinh Spence Sqrt Square Tan Tanh
    ZerosLike""",
    lambda op, x: op(x=x),
)
for_each("Rint Round", lambda op, x: op(x=x * 0.4 + tf.cast(ids(x, 3), tf.float32)))
for_each("Acosh", lambda op, x: op(x=x + 1))
for_each(
    "Elu LeakyRelu Relu Relu6 Selu Softplus Softsign",
    lambda op, x: op(features=x + tf.cast(ids(x, 2) * 2 - 2, tf.float32)),
)
for_each(
    "Add AddV2 Div DivNoNan Mul MulNoNan Pow RealDiv SquaredDifference Sub Xdivy Xlog1py Xlogy",
    lambda op, x: op(x=x, y=x[:, :1] + tf.square(weights(4, 1))),
)
for_each(
    "Equal Greater GreaterEqual Less LessEqual Maximum Minimum NotEqual",
    lambda op, x: op(x=x, y=tf.cast(ids(x[:, :1], 2), tf.float32)),
)
for_each(
    "BitwiseAnd BitwiseOr BitwiseXor FloorDiv FloorMod Mod TruncateDiv TruncateMod",
    lambda op, x: op(x=ids(x, 11), y=ids(x[:, :1], 3) + 1),
)
for_each("ApproximateEqual", lambda op, x: op(x=x, y=x + tf.cast(ids(x, 2), tf.float32)))
for_each("Invert", lambda op, x: op(x=ids(x, 9)))
for_each("Igamma Igammac", lambda op, x: op(a=x + 1, x=x[:, :1]))
for_each("Polygamma", lambda op, x: op(a=tf.ones_like(x), x=x + 1))
for_each("Zeta", lambda op, x: op(x=tf.stop_gradient(x) + 2, q=x + 1))
for_each("Betainc", lambda op, x: op(a=tf.stop_gradient(x) + 1, b=2.0, x=x))
for_each("NextAfter", lambda op, x: op(x1=x, x2=x[:, :1] + 1))
for_each("Atan2", lambda op, x: op(y=x, x=x * x + 1))
for_each("Angle Real Imag", lambda op, x: op(input=tf.conj(complex_(x))))
for_each("ComplexAbs", lambda op, x: op(x=complex_(x)))
for_each("CheckNumerics CheckNumericsV2", lambda op, x: op(tensor=x, message=""))
for_each("Snapshot PreventGradient StopGradient", lambda op, x: constant(op(input=x)))
for_each("EluGrad SeluGrad", lambda op, x: constant(op(gradients=x, outputs=x - 1)))
for_each("SoftplusGrad", lambda op, x: constant(op(gradients=x, features=x)))
for_each("InvGrad", lambda op, x: op(y=x, dy=x * x))
for_each("RandomGammaGrad", lambda op, x: constant(op(alpha=x + 1, sample=x)))
for_each("ClipByValue", lambda op, x: constant(op(t=x, clip_value_min=0.2, clip_value_max=0.7)))
for_each("BiasAdd BiasAddV1", lambda op, x: op(value=x, bias=weights(4)))


@case
def logic(x):
    a, b = ids(x, 3) > 0, ids(x[:, :1], 2) < 1
    both = [a & b, a | b, ~a, tf.reduce_any(a, 0), tf.reduce_all(a, [0, 1])]
    return [*both, tf.where(a, x, -x), tf.where(a[:, 0, 0], x, -x), tf.where_v2(b, x, 0.5)]


@case
def passing_on(x):
    shape = tf.shape(x)
    return [
        tf.add_n([x, tf.identity(x) * x]),
        tf.accumulate_n([x, x * x], tf.TensorShape(None)) if x.shape.is_fully_defined() else x,
        *tf.identity_n([x, weights(4)]),
        tf.fill(shape, 2.0) * tf.broadcast_to(x[:, :1], shape),
        x * tf.cast(tf.range(shape[0]), tf.float32)[:, None, None],
        tf.placeholder_with_default(x, x.shape),
        tf.ensure_shape(x, x.shape),
    ]


def on_a_grid(x):
    """Halfway between the values to which a quantizer may round differently."""
    return tf.cast(ids(x, 4), tf.float32) / 3 + x * 1e-4 + 1e-3


@case
def fake_quantized(x):
    x, lows, highs = on_a_grid(x), tf.zeros([4]), tf.ones([4]) * 0.9
    return [
        tf.fake_quant_with_min_max_args(x, 0, 1, 2),
        tf.fake_quant_with_min_max_vars(x, lows[0] * weights(), highs[0], 2),
        tf.fake_quant_with_min_max_vars_per_channel(x, lows * weights(4), highs, 2),
    ]


for_each(
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
    lambda op, x: op(
        input=on_a_grid(x),
        input_min=0.0,
        input_max=1.0,
        signed_input=False,
        num_bits=2,
        range_given=True,
    ),
)
for_each(
    "QuantizeAndDequantizeV3",
    lambda op, x: op(
        input=on_a_grid(x), input_min=0.0, input_max=1.0, signed_input=False, num_bits=2
    ),
)

# Reductions.


def untied(x):
    """No two elements are within rounding of each other."""
    return (
        x * 0.01
        + tf.cast(
            ids(x, 5) * tf.size(x) + tf.reshape(tf.range(tf.size(x)), tf.shape(x)), tf.float32
        )
        / 8
    )


def reductions(op, x):
    return [op(input=x, axis=axes, keep_dims=keep) for axes, keep in [(0, False), ([0, -1], True)]]


for_each("Sum Mean EuclideanNorm", reductions)
for_each("Prod", lambda op, x: reductions(op, x * 0.2 + 0.9))
for_each("Max Min", lambda op, x: reductions(op, untied(x)))
for_each("ArgMax ArgMin", lambda op, x: [op(input=untied(x), dimension=axis) for axis in (0, 2)])
for_each(
    "Cumsum Cumprod CumulativeLogsumexp", lambda op, x: [op(x=x, axis=axis) for axis in (0, 1)]
)
for_each("ReverseV2", lambda op, x: [op(tensor=x, axis=[axis]) for axis in (0, -1)])
for_each("Reverse", lambda op, x: op(tensor=x, dims=[False, True, False]))
for_each("Roll", lambda op, x: [op(input=x, shift=1, axis=axis) for axis in (0, 1)])
for_each("L2Loss", lambda op, x: op(t=x))
for_each("TopKV2", lambda op, x: list(op(input=untied(x), k=2)))
for_each("NthElement", lambda op, x: op(input=untied(x), n=1))
for_each("IsotonicRegression", lambda op, x: constant(op(input=untied(x))))
CASES["mean_of_ints"] = lambda x: tf.reduce_mean(ids(x, 9), 0)

# Matrices.

for_each(
    "MatMul SparseMatMul",
    lambda op, x: [op(a=x[:, 0], b=x[:, 1], transpose_b=True), op(a=x[:, 0], b=weights(4, 4))],
)
for_each("BatchMatMul", lambda op, x: op(x=x, y=x, adj_y=True))
for_each("BatchMatMulV2", lambda op, x: [op(x=x, y=weights(1, 4, 4)), op(x=x, y=x, adj_x=True)])
for_each("BatchMatMulV3", lambda op, x: op(x=x, y=weights(4, 4), Tout=tf.float32))
for_each(
    "Einsum",
    lambda op, x: constant(
        [op(inputs=[x, x], equation=e) for e in ("bti,bui->ubt", "...i,...j->...ij")]
    ),
)
CASES["einsums"] = lambda x: [
    tf.einsum("bti,ij->tbj", x, weights(4, 4)),
    tf.einsum("bti,btj->ij", x, x),
]
CASES["tensordot"] = lambda x: tf.tensordot(x, weights(4, 2), 1)
for_each(
    "Cholesky MatrixInverse MatrixSquareRoot MatrixDeterminant",
    lambda op, x: op(input=definite(x) / 3),
)
for_each("LogMatrixDeterminant", lambda op, x: op(input=definite(x))[1])
for_each("MatrixSolve MatrixTriangularSolve", lambda op, x: op(matrix=definite(x), rhs=x))
for_each("MatrixSolveLs", lambda op, x: constant(op(matrix=definite(x), rhs=x, l2_regularizer=0.1)))
for_each("BandedTriangularSolve", lambda op, x: constant(op(matrix=x[:, :2] + 1, rhs=x)))
for_each("TridiagonalSolve", lambda op, x: op(diagonals=x[:, :3] + [[0.0], [4], [0]], rhs=x))
for_each(
    "TridiagonalMatMul",
    lambda op, x: op(superdiag=x[:, :1], maindiag=x[:, 1:2], subdiag=x[:, 2:3], rhs=x),
)
for_each("Qr", lambda op, x: list(op(input=definite(x))))
for_each(
    "Svd",
    lambda op, x: [tf.square(op(input=definite(x))[1]), op(input=definite(x), compute_uv=False)[0]],
)
for_each("SelfAdjointEigV2", lambda op, x: op(input=definite(x))[0])
for_each(
    "Eig",
    lambda op, x: constant(tf.reduce_sum(tf.abs(op(input=definite(x), Tout=tf.complex64)[0]), 1)),
)
for_each("MatrixBandPart", lambda op, x: op(input=x, num_lower=1, num_upper=0))
for_each("MatrixDiag", lambda op, x: op(diagonal=x))
for_each(
    "MatrixDiagV2 MatrixDiagV3",
    lambda op, x: op(diagonal=x, k=0, num_rows=-1, num_cols=-1, padding_value=0.0),
)
for_each("MatrixDiagPart", lambda op, x: op(input=x))
for_each("MatrixDiagPartV2 MatrixDiagPartV3", lambda op, x: op(input=x, k=0, padding_value=0.0))
for_each("MatrixSetDiag", lambda op, x: op(input=x, diagonal=x[:, 0]))
for_each("MatrixSetDiagV2 MatrixSetDiagV3", lambda op, x: op(input=x, diagonal=x[:, 0], k=0))
for_each("Cross", lambda op, x: op(a=x[..., :3], b=x[..., 1:]))
for_each("FFT IFFT FFT2D IFFT2D", lambda op, x: parts(op(input=complex_(x))))
for_each("FFT3D IFFT3D", lambda op, x: parts(op(input=complex_(images(x)))))
CASES["real_ffts"] = lambda x: [
    tf.signal.irfft(tf.signal.rfft(x)),
    tf.signal.irfft2d(tf.signal.rfft2d(x)),
]


@case
def sparse_product(x):
    """Its first row and its last have entries."""
    count = tf.cast(rows(x), tf.int64)
    indices = tf.stack([[0, 1], [0, 3], [count - 1, 2]])
    sparse = tf.SparseTensor(indices, numbers(3), tf.stack([count, 4]))
    return tf.sparse.sparse_dense_matmul(sparse, weights(4, 4)) * x[:, 0]


for_each(
    "SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv",
    lambda op, x: constant(
        op(
            sp_indices=tf.cast(ids(x[:, 0, :2], 4), tf.int64),
            sp_values=x[:, 0, 0],
            sp_shape=[4, 4],
            dense=numbers(4, 4) + 2,
        )
    ),
)

# Images.

WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
WINDOW_3D = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 2, 2, 2, 1], "padding": "VALID"}
CASES["conv2d"] = lambda x: nn.conv2d(images(x), weights(3, 3, 4, 4), 2, "SAME")
CASES["depthwise"] = lambda x: nn.depthwise_conv2d(images(x), weights(2, 2, 4, 1), [1] * 4, "VALID")
CASES["deconv"] = lambda x: nn.conv2d_transpose(
    images(x), weights(3, 3, 2, 4), [rows(x), 8, 8, 2], 2
)
CASES["conv3d"] = lambda x: nn.conv3d(volumes(x), weights(2, 2, 2, 2, 3), [1] * 5, "SAME")
CASES["atrous"] = lambda x: nn.atrous_conv2d(images(x), weights(2, 2, 4, 2), 2, "SAME")
CASES["dilation"] = lambda x: nn.dilation2d(
    untied(images(x)), weights(2, 2, 4) * 1e-2, [1] * 4, [1] * 4, "SAME"
)
for_each(
    "MaxPool MaxPoolV2",
    lambda op, x: twice(lambda y: op(input=y, **WINDOW), untied(images(x)) / 100),
)
for_each("MaxPoolWithArgmax", lambda op, x: list(op(input=untied(images(x)), **WINDOW)))
for_each(
    "MaxPool3D",
    lambda op, x: twice(lambda y: op(input=y, **WINDOW_3D), untied(volumes(x) * 0.5) / 100),
)
for_each("AvgPool", lambda op, x: op(value=images(x), **WINDOW))
for_each("AvgPool3D", lambda op, x: op(input=volumes(x), **WINDOW_3D))


def fractional_pool(op, x):
    """The gradient of the average needs a static shape."""
    found = op(
        value=untied(images(x)), pooling_ratio=[1, 1.4, 1.4, 1], deterministic=True, seed=1, seed2=2
    )
    return (
        list(found)
        if x.shape.is_fully_defined() or op is raw.FractionalMaxPool
        else constant(found)
    )


for_each("FractionalAvgPool FractionalMaxPool", fractional_pool)
for_each("LRN", lambda op, x: op(input=images(x), depth_radius=1))
for_each(
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
    lambda op, x: op(images=images(x), size=[5, 6]),
)
for_each(
    "ScaleAndTranslate",
    lambda op, x: op(images=images(x), size=[5, 3], scale=[1.2, 0.8], translation=[0.0, 0.5]),
)
for_each("DepthToSpace SpaceToDepth", lambda op, x: op(input=images(x), block_size=2))
for_each("SpaceToBatch", lambda op, x: op(input=images(x), paddings=[[0, 0], [1, 1]], block_size=2))
for_each(
    "BatchToSpace",
    lambda op, x: op(input=tf.tile(images(x), [4, 1, 1, 1]), crops=[[0, 0], [1, 1]], block_size=2),
)
for_each(
    "ExtractImagePatches",
    lambda op, x: constant(
        op(images=images(x), ksizes=[1, 2, 2, 1], strides=[1] * 4, rates=[1] * 4, padding="VALID")
    ),
)
for_each(
    "ExtractVolumePatches",
    lambda op, x: constant(
        op(input=volumes(x), ksizes=[1, 2, 2, 2, 1], strides=[1] * 5, padding="VALID")
    ),
)
for_each("RGBToHSV HSVToRGB", lambda op, x: constant(op(images=x[..., :3] * 0.1 + [0.2, 0.5, 0.8])))
for_each("AdjustContrastv2", lambda op, x: constant(op(images=images(x), contrast_factor=2.0)))
TRANSFORM = {"output_shape": [3, 3], "interpolation": "BILINEAR"}
for_each(
    "ImageProjectiveTransformV2",
    lambda op, x: constant(
        op(images=images(x), transforms=[[1, 0, 0.3, 0, 1, 0.2, 0, 0]], **TRANSFORM)
    ),
)
for_each(
    "ImageProjectiveTransformV3",
    lambda op, x: constant(
        op(
            images=images(x),
            transforms=x[:, 0, :1] * [0, 0, 1, 0, 0, 1, 0, 0] + [1, 0, 0, 0, 1, 0, 0, 0],
            fill_value=0.0,
            **TRANSFORM,
        )
    ),
)


@case
def crops(x):
    boxes = x[:, 0] * 0.1 + [0.05, 0.05, 0.75, 0.75]
    return image.crop_and_resize(images(x), boxes, ids(x[:, 0, 0], 2), [2, 2])


def batch_norms(op, x):
    found, given = [], {"x": images(x), "scale": weights(4), "offset": weights(4)}
    for training, known in [(False, tf.fill([4], 0.5)), (True, tf.zeros([0]))]:
        outputs = op(is_training=training, mean=known, variance=known, **given)
        found += [outputs[0], *constant(outputs[1:3] if training else [])]
    return found


for_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norms)

# Losses and cells.

for_each("Softmax LogSoftmax", lambda op, x: op(logits=x))
CASES["cross_entropy"] = lambda x: nn.softmax_cross_entropy_with_logits_v2(nn.softmax(x * 3), x)
CASES["sparse_entropy"] = lambda x: nn.sparse_softmax_cross_entropy_with_logits(
    labels=ids(x[..., 0], 4), logits=x
)
for_each(
    "InTopK InTopKV2",
    lambda op, x: op(predictions=untied(x[:, 0]), targets=ids(x[:, 1, 0], 4), k=2),
)


def ctc(op, x):
    indices = tf.cast(tf.stack([tf.range(rows(x)), tf.zeros([rows(x)], tf.int32)], 1), tf.int64)
    labels = {"labels_indices": indices, "labels_values": ids(x[:, 0, 0], 2) + 1}
    return op(inputs=tf.transpose(x, [1, 0, 2]), sequence_length=ids(x[:, 0, 0], 2) + 3, **labels)[
        0
    ]


for_each("CTCLoss CTCLossV2", ctc)


def lstm_weights():
    peep = weights(4)
    return {
        "w": weights(8, 16),
        "wci": peep,
        "wcf": peep,
        "wco": peep,
        "b": weights(16),
        "use_peephole": True,
    }


@case
def lstm_cell(x):
    given = dict(lstm_weights(), x=x[:, 1], cs_prev=x[:, 0], h_prev=x[:, 2])
    forward = raw.LSTMBlockCell(**given)._asdict()
    del forward["h"]
    backward = raw.LSTMBlockCellGrad(cs_grad=x[:, 3], h_grad=x[:, 2], **given, **forward)
    return constant([*forward.values(), *backward])


for_each(
    "BlockLSTM BlockLSTMV2",
    lambda op, x: (
        op(
            seq_len_max=4,
            x=tf.transpose(x, [1, 0, 2]),
            cs_prev=x[:, 0],
            h_prev=x[:, 1],
            **lstm_weights(),
        ).h
    ),
)


def lstm_gradient(op, x):
    """TensorFlow's own gradients do not use every version of it."""
    steps = tf.transpose(x, [1, 0, 2])
    given = dict(lstm_weights(), seq_len_max=4, x=steps, cs_prev=x[:, 0], h_prev=x[:, 1])
    forward = raw.BlockLSTM(**given)._asdict()
    return list(op(cs_grad=steps, h_grad=steps, **given, **forward))


for_each("BlockLSTMGrad BlockLSTMGradV2", lstm_gradient)


@case
def gru_cell(x):
    given = {"x": x[:, 0], "h_prev": x[:, 1], "w_ru": weights(8, 8), "w_c": weights(8, 4)}
    given.update(b_ru=weights(8), b_c=weights(4))
    r, u, c, h = raw.GRUBlockCell(**given)
    return constant([h, *raw.GRUBlockCellGrad(r=r, u=u, c=c, d_h=x[:, 2], **given)])


# Shapes and slices.

CASES["squeezes"] = lambda x: [tf.squeeze(tf.expand_dims(x, 0)), tf.squeeze(x[:, :1], [1])]
CASES["stacks"] = lambda x: tf.unstack(tf.stack([x, x * x], -2), axis=1)[:2]
CASES["splits"] = lambda x: [*tf.split(tf.concat([x, -x], 2), 2, 2), *tf.split(x, [1, -1], 1)]
CASES["old_concat"] = lambda x: raw.Concat(concat_dim=0, values=[x, x * x])
CASES["tiles"] = lambda x: [tf.tile(x, [2, 1, 4]), tf.tile(x[:1], [rows(x), 1, 1]) * x]
CASES["conjugate"] = lambda x: parts(tf.transpose(complex_(x), [2, 0, 1], conjugate=True))
CASES["slices"] = lambda x: [
    tf.slice(x, [0, 1, 0], [-1, 2, 4]),
    tf.slice(x, [1, 0, 0], [1, -1, -1]),
]
CASES["strides"] = lambda x: [x[1:], x[::-1], x[None, ..., 1:3], x[: rows(x), -1, ::2], x[:, :-1]]
for_each(
    "TensorStridedSliceUpdate",
    lambda op, x: op(
        input=x,
        begin=[0, 1],
        end=[0, 3],
        strides=[1, 1],
        value=x[:, :2] ** 2,
        begin_mask=1,
        end_mask=1,
    ),
)


@case
def pads(x):
    middle = [[0, 0], [1, 1], [0, 0]]
    first = tf.pad(x, [[1, 0], [0, 0], [0, 0]])
    return [first, tf.pad(x, middle, constant_values=3.0), tf.pad(x, middle, "REFLECT")]


@case
def merged_axes(x):
    by_time = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4])
    return [
        tf.reshape(by_time @ weights(4, 2), [4, -1, 2]),
        tf.reshape(tf.reshape(x, [-1, 4]) * 2, [-1, 8]),
        tf.reshape(by_time, [-1]) + tf.reshape(x, [-1]),
        tf.reshape(x, [2, -1]),
    ]


@case
def joined_batches(x):
    joined, count = tf.sin(tf.concat([x, x * x, tf.concat([x + 1, x], 0)], 0)), rows(x)
    uneven = tf.split(joined, [count, -1, 2 * count])
    return [
        *tf.split(joined, 2),
        *uneven,
        joined[:count],
        joined[count : 3 * count],
        joined[2 * count :],
    ]


# Indices and segments.


def table():
    with tf.init_scope():
        return tf.Variable(lambda: numbers(6, 4), use_resource=True)


CASES["lookups"] = lambda x: [
    tf.gather(table(), ids(x, 6)),
    raw.Gather(params=weights(6, 4), indices=ids(x, 6)),
]
CASES["gathers"] = lambda x: [
    tf.gather(x, [2, 0], axis=1),
    tf.gather(x, [1, 0]),
    tf.gather(x, ids(x[:, 0], 2)),
]
CASES["batch_gather"] = lambda x: constant(
    raw.GatherV2(params=x, indices=ids(x[:, 0], 3), axis=1, batch_dims=1)
)
CASES["gather_nd"] = lambda x: tf.gather_nd(weights(6, 6, 4), ids(x[..., :2], 6))
for_each(
    "ResourceGatherNd",
    lambda op, x: constant(
        op(resource=table().handle, indices=ids(x[..., :1], 6), dtype=tf.float32)
    ),
)
CASES["one_hot"] = lambda x: tf.one_hot(ids(x, 5), 5, axis=0)
CASES["reverse_sequence"] = lambda x: tf.reverse_sequence(x, ids(x[:, 0, 0], 4), 1)
CASES["masks"] = lambda x: [tf.boolean_mask(x, ids(x[:, 0, 0], 3) > 0), tf.where(ids(x, 7) > 4)]
CASES["unique"] = lambda x: [
    *tf.unique(tf.reshape(ids(x, 23), [-1])),
    tf.unique(ids(x[:, 0, 0], 3), tf.int64)[1],
]
CASES["scatter_nd"] = lambda x: tf.scatter_nd(ids(x[..., :1], 5), x, [5, 4])
for_each(
    "TensorScatterAdd TensorScatterSub TensorScatterUpdate TensorScatterMax TensorScatterMin",
    lambda op, x: op(tensor=tf.transpose(x, [1, 0, 2]), indices=[[2]], updates=x[None, :, 0] + 1),
)
for_each(
    "ScatterNdNonAliasingAdd",
    lambda op, x: op(input=tf.transpose(x * 2, [1, 0, 2]), indices=[[2]], updates=x[None, :, 0]),
)


def sorted_ids(x):
    """Some segments have no row."""
    return tf.range(rows(x)) // 2 * 3 // 2


for_each("SegmentSum SegmentMean SegmentProd", lambda op, x: op(data=x, segment_ids=sorted_ids(x)))
for_each("SegmentMax SegmentMin", lambda op, x: op(data=untied(x) - 9, segment_ids=sorted_ids(x)))
for_each(
    "UnsortedSegmentSum UnsortedSegmentProd",
    lambda op, x: op(data=x + 0.5, segment_ids=ids(x[..., 0], 5), num_segments=6),
)
for_each(
    "UnsortedSegmentMax UnsortedSegmentMin",
    lambda op, x: op(data=untied(x), segment_ids=ids(x[..., 0], 2), num_segments=2),
)
for_each(
    "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN",
    lambda op, x: op(data=weights(6, 4), indices=ids(x[:, 0, 0], 6), segment_ids=sorted_ids(x)),
)
for_each(
    "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments "
    "SparseSegmentSqrtNWithNumSegments",
    lambda op, x: op(
        data=weights(6, 4),
        indices=ids(x[:, 0, 0], 6),
        segment_ids=sorted_ids(x),
        num_segments=rows(x) + 1,
    ),
)
CASES["partition"] = lambda x: tf.dynamic_partition(x, ids(x[:, 0, 0], 2), 3)
for_each(
    "DynamicStitch ParallelDynamicStitch",
    lambda op, x: op(
        indices=[[0, 2, 4, 6], [1, 3, 5, 7]],
        data=[tf.transpose(each, [1, 0, 2]) for each in (x, x * x)],
    ),
)


@case
def draws(x):
    """With no seed, only where they lie can be compared."""
    shape = tf.shape(x)
    found = [tf.random_uniform(shape), tf.random_normal(shape), tf.truncated_normal(shape)]
    found += [tf.random_gamma([4], x + 1)[0], tf.random.poisson(x, [4])[0], tf.random_shuffle(x)]
    integers = [tf.random_uniform(shape, 0, 5, tf.int32), tf.multinomial(x[:, 0], 4)[..., None]]
    return [tf.abs(tf.cast(each, tf.float32) + x) < 100 for each in found + integers]
