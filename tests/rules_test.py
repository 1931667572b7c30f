"""Each rule of partition/: the parts of an op, combined, are the whole op. It needs no launch."""

import functools
import zlib
from unittest import mock

import numpy as np
import splitting
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.partition import plan, rules

raw, nn = tf.raw_ops, tf.nn


def weights(*shape):
    return tf.Variable(np.random.RandomState(shape).uniform(-1, 1, shape).astype(np.float32))


def ids(x, limit):
    return tf.cast(x * 1000, tf.int32) % limit


def each_of(names, build):
    return lambda x: [build(getattr(raw, name), x) for name in names.split() if hasattr(raw, name)]


UNARY = """Abs Acos Asin Atan Ceil Cos Cosh Digamma Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan
    Lgamma Log Log1p Neg OnesLike Reciprocal Rint Round Rsqrt Sigmoid Sign Sin Sinh Sqrt Square
    Tan Tanh ZerosLike"""
BINARY = """Add AddV2 Div DivNoNan Equal FloorDiv Greater GreaterEqual Less LessEqual Maximum
    Minimum Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub Xdivy Xlogy"""


def logic(x):
    a, b = x > 0.3, x[:, :1] < 0.6
    both = [a & b, a | b, ~a, tf.reduce_any(a, 0), tf.reduce_all(a, [0, 1]), tf.reduce_any(a, 2)]
    return [*both, tf.where(a, x, -x), tf.where(a[:, 0, 0], x, -x), tf.where_v2(b, x, 0.5)]


def reductions(x):
    functions = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
    found = [
        f(x, axes, keep)
        for f in functions
        for axes, keep in [(0, False), (-1, True), ([0, 2], True)]
    ]
    return [*found, tf.reduce_mean(ids(x, 9)), tf.argmax(x, 0), tf.argmax(x, 1), tf.argmin(x, 2)]


def merged(x):
    by_time = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4])
    joined = tf.concat([x, x * x, tf.concat([x + 1, x], 0)], 0)
    return [
        tf.reshape(by_time @ weights(4, 2), [3, -1, 2]),
        tf.reshape(tf.reshape(x, [-1, 4]) * 2, [-1, 6]),
        tf.reshape(by_time, [-1]) + tf.reshape(x, [-1]),
        tf.reshape(x, [2, -1]),
        *tf.split(joined, 2),
    ]


def images(x):
    kernel, options = weights(3, 3, 4, 4), {"ksize": 2, "strides": 2, "padding": "SAME"}
    pooled = nn.max_pool(x, **options)
    (slopes,) = tf.gradients(pooled * pooled, x)
    return [
        nn.conv2d(x, kernel, 2, "SAME"),
        nn.depthwise_conv2d(x, weights(2, 2, 4, 1), [1] * 4, "VALID"),
        nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], 8, 8, 4], 2),
        slopes,
        nn.avg_pool(x, **options),
        nn.lrn(x, 1),
        tf.image.resize_bilinear(x, [5, 6]),
        tf.image.resize_nearest_neighbor(x, [5, 6]),
        tf.depth_to_space(x, 2),
    ]


def batch_norms(x):
    found = []
    for name in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
        for training in (False, True):
            known = tf.zeros([0]) if training else tf.fill([4], 0.5)
            given = {"scale": weights(4), "offset": weights(4), "mean": known, "variance": known}
            outputs = getattr(raw, name)(x=x, is_training=training, **given)
            found += [outputs[0], *map(tf.stop_gradient, outputs[1:3] * training)]
    return found


def lstm_cell(x):
    state, peep = x[:, 0, :2], weights(2)
    given = {"w": weights(6, 8), "wci": peep, "wcf": peep, "wco": peep, "b": weights(8)}
    given.update(x=x[:, 1], cs_prev=state, h_prev=state * 2, use_peephole=True)
    forward = raw.LSTMBlockCell(**given)._asdict()
    del forward["h"]
    backward = raw.LSTMBlockCellGrad(cs_grad=state, h_grad=x[:, 2, 2:], **given, **forward)
    return list(map(tf.stop_gradient, [*forward.values(), *backward]))


def draws(x):
    """Only where they lie can be compared."""
    shape = tf.shape(x)
    found = [tf.random_uniform(shape), tf.random_normal(shape), tf.truncated_normal(shape)]
    found.append(tf.cast(tf.random_uniform(shape, 0, 5, tf.int32), tf.float32))
    return [tf.abs(each + x) < 100 for each in found]


def gathers(x):
    table = tf.Variable(np.arange(12, dtype=np.float32).reshape(6, 2), use_resource=True)
    return [
        tf.gather(table, ids(x, 6)),
        raw.Gather(params=weights(6, 2), indices=ids(x, 6)),
        tf.gather(x, [2, 0], axis=1),
        tf.gather(x, [1, 0]),
        tf.stop_gradient(raw.GatherV2(params=x, indices=ids(x[:, 0], 3), axis=1, batch_dims=1)),
        tf.gather_nd(weights(6, 6, 2), ids(x[..., :2], 6)),
        tf.one_hot(ids(x, 5), 5, axis=0),
        tf.unsorted_segment_sum(x, ids(x[..., 0], 5), 5),
        tf.reverse_sequence(x, ids(x[:, 0, 0], 4), 1),
    ]


# Each gets a tensor of [rows, 3, 4] between 0.1 and 0.9, unless it names other sizes.
CASES = {
    "unary": each_of(UNARY, lambda op, x: op(x=x)),
    "activations": each_of(
        "Elu LeakyRelu Relu Relu6 Selu Softplus Softsign", lambda op, x: op(features=x - 0.5)
    ),
    "binary": each_of(BINARY, lambda op, x: op(x=x, y=x[:, :1] + tf.square(weights(3, 1)))),
    "others": lambda x: [
        *(tf.stop_gradient(op(gradients=x, outputs=x - 0.5)) for op in (raw.EluGrad, raw.SeluGrad)),
        tf.stop_gradient(raw.SoftplusGrad(gradients=x, features=x)),
        tf.atan2(x, x * x + 1),
        tf.stop_gradient(raw.ClipByValue(t=x, clip_value_min=0.2, clip_value_max=0.7)),
        tf.add_n([x, x * x, tf.check_numerics(x, "")]),
        raw.Snapshot(input=tf.stop_gradient(raw.PreventGradient(input=x))),
        nn.bias_add(tf.identity(x), weights(4)),
        tf.fill(tf.shape(x), 2.0) * x,
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        x * tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None, None],
        x * tf.placeholder_with_default(tf.ones([1, 3, 4]), [None, 3, 4]),
    ],
    "logic": logic,
    "reductions": reductions,
    "scans": lambda x: [
        *(f(x, axis) for f in (tf.cumsum, tf.cumprod) for axis in (0, 1)),
        *(tf.reverse(x, [axis]) for axis in (0, -1)),
        nn.l2_loss(x),
        *nn.top_k(x, 2),
    ],
    "products": lambda x: [
        tf.matmul(x[:, 0], x[:, 1], transpose_b=True),
        tf.matmul(weights(2, 4), x[:, 0], transpose_b=True),
        tf.matmul(x, x, adjoint_a=True),
        tf.matmul(x, weights(1, 4, 2)),
        raw.BatchMatMul(x=x, y=x, adj_y=True),
        tf.einsum("bti,ij->tbj", x, weights(4, 2)),
        tf.einsum("bti,btj->ij", x, x),
        tf.einsum("...i,...j->...ij", x, x),
        tf.stop_gradient(raw.Einsum(inputs=[x, x], equation="bti,bui->ubt")),
        tf.tensordot(x, weights(4, 2), 1),
    ],
    "losses": lambda x: [
        nn.softmax(x),
        nn.log_softmax(x, 0),
        nn.log_softmax(x),
        nn.softmax_cross_entropy_with_logits_v2(nn.softmax(x * 3), x),
        nn.sparse_softmax_cross_entropy_with_logits(labels=ids(x[..., 0], 4), logits=x),
        raw.InTopK(predictions=x[:, 0], targets=ids(x[:, 1, 0], 4), k=2),
        raw.InTopKV2(predictions=x[:, 0], targets=ids(x[:, 1, 0], 4), k=2),
    ],
    "shapes": lambda x: [
        tf.squeeze(tf.expand_dims(x, 0)),
        tf.squeeze(x[:, :1], [1]),
        *tf.unstack(tf.stack([x, x * x], -2), axis=1),
        *tf.split(tf.concat([x, -x], 2), 2, 2),
        *tf.split(x, [1, -1], 1),
        tf.tile(x, [1, 2, 1]),
        tf.tile(x, [2, 1, 1]),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]]),
        tf.pad(x, [[1, 0], [0, 0], [0, 0]]),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=3.0),
        tf.pad(x, [[0, 0], [1, 1], [0, 0]], "REFLECT"),
    ],
    "slices": lambda x: [
        x[1:],
        x[::-1],
        x[0],
        x[None, ..., 1:3],
        x[: tf.shape(x)[0], -1, ::2],
        tf.slice(x, [0, 1, 0], [-1, 2, 3]),
        tf.slice(x, [1, 0, 0], [1, -1, -1]),
    ],
    "merged": merged,
    "gathers": gathers,
    "lstm_cell": lstm_cell,
    "draws": draws,
    "images 4 4 4": images,
    "batch_norms 3 2 4": batch_norms,
    "volumes 3 3 3 2": lambda x: [
        nn.conv3d(x, weights(2, 2, 2, 2, 3), [1] * 5, "SAME"),
        nn.max_pool3d(x, 2, 1, "VALID"),
    ],
}


@functools.lru_cache(maxsize=None)
def check(name):
    """With gradients. Returns the types of the ops that were split."""
    numbers = np.random.RandomState(zlib.crc32(name.encode()))
    shape, size = list(map(int, name.split()[1:])) or [3, 4], numbers.randint(2, 4)
    with tf.Graph().as_default(), mock.patch.object(plan, "_GOOD_SHARE", 0):  # Along axis 0.
        x = tf.placeholder(tf.float32, [None, *shape])
        results = CASES[name](x)
        floats = [tf.reduce_sum(tf.sin(each)) for each in results if each.dtype.is_floating]
        floats = [each for each in floats if "Snapshot" not in each.op.inputs[0].op.inputs[0].name]
        gradients = tf.gradients(floats, [x, *tf.trainable_variables()]) if floats else []
        results += [tf.convert_to_tensor(each) for each in gradients if each is not None]
        batches = [{x: numbers.uniform(0.1, 0.9, [rows, *shape])} for rows in (7, size, 2 * size)]
        return splitting.compare(results, batches, size, tolerance=1e-3).split_types()


class RulesTest(support.TestCase):
    @parameterized.named_parameters((name.split()[0], name) for name in CASES)
    def test_the_parts_give_the_whole(self, name):
        self.assertNotEmpty(check(name))

    def test_every_rule_has_a_case(self):
        """Where this TensorFlow builds the op at all."""
        tested = set().union(*map(check, CASES))
        known = {name for name in rules.RULES if hasattr(raw, name)} | {"SumToShape"}
        self.assertEqual(sorted(known - tested), [])


if __name__ == "__main__":
    testing.main()
