"""Each candidate of each rule: the parts of an op, combined, are the whole op."""

import functools
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from tensorflow.python.framework import ops

from graphsync import testing
from graphsync.partition import candidates, rules
from graphsync.partition.inference import containers
from graphsync.partition.rules import composites, table
from graphsync.partition.step import functions, nodes, rewrites
from partition import op_cases, splitting

ROWS, WORKERS = (
    4,
    3,
)  # Every axis of the cases is a multiple of the rows, and the shares are uneven.
NAMES = sorted(op_cases.CASES)
GROUPS = [NAMES[start::24] for start in range(24)]


def build(names, rows):
    x = tf.placeholder(tf.float32, [rows, 4, 4])
    scaled = x * tf.Variable(1.0)
    results = [each for name in names for each in tf.nest.flatten(op_cases.CASES[name](scaled))]
    floats = [tf.reduce_sum(tf.sin(each)) for each in results if each.dtype.is_floating]
    sources = [x, *tf.get_collection("weights"), *tf.trainable_variables()]
    gradients = tf.gradients(floats, sources) if floats else []
    return x, results + [tf.convert_to_tensor(each) for each in gradients if each is not None]


def batch(rows):
    return np.random.RandomState(rows).uniform(0.1, 0.9, [rows, 4, 4])


class Explorer:
    """In place of the cost, it chooses a candidate that no op of the same facts has had."""

    def __init__(self):
        self.offered, self.tried, self._chosen = set(), set(), {}

    def __call__(self, node, facts, present):
        found = {
            (node.type, each.cut.label, each.cut.outer == 1): each
            for each in candidates.every(facts, present, ROWS)
        }
        self.offered.update(found)
        if node not in self._chosen:
            self._chosen[node] = next((key for key in found if key not in self.tried), None)
            self.tried.add(self._chosen[node])
        return found.get(self._chosen[node])


@functools.lru_cache(maxsize=None)
def check_by_rows(*names):
    """Returns the types of the ops that were split."""
    with tf.Graph().as_default():
        x, results = build(names, None)
        batches = [{x: batch(rows)} for rows in (7, 4, 6)]
        job = splitting.compare(results, batches, WORKERS, tolerance=1e-3, guess=lambda g: g[:1])
    assert job.split_runs == len(batches), job.reasons
    return job.split_types()


@functools.lru_cache(maxsize=None)
def check_every_candidate(*names):
    """Returns the types of the ops that were split."""
    explorer, types = Explorer(), set()
    with tf.Graph().as_default():
        x, results = build(names, ROWS)
        while not (types and explorer.offered <= explorer.tried):
            options = {"tolerance": 1e-3, "guess": lambda g: g[:1], "override": explorer}
            job = splitting.compare(results, [{x: batch(ROWS)}], WORKERS, **options)
            assert job.split_runs == 1, job.reasons
            types |= job.split_types()
    return types


# Why an op that has a gradient has no rule.
WITHOUT_A_RULE = {
    "it is in tf.contrib, and joins the rows of several runs": "Batch Unbatch",
    "TensorFlow no longer runs it, or makes it": """
        BatchNormWithGlobalNormalization QuantizeAndDequantize TopK TensorArrayConcat
        TensorArrayConcatV2 TensorArrayGather TensorArrayGatherV2 TensorArrayRead TensorArrayReadV2
        TensorArrayScatter TensorArrayScatterV2 TensorArraySplit TensorArraySplitV2
        TensorArrayWrite TensorArrayWriteV2""",
    "it needs a TPU, XLA, or several GPUs of one process": """
        AllToAll ApproxTopK CollectivePermute CrossReplicaSum NcclAllReduce NcclBroadcast
        NcclReduce TPUEmbeddingActivations""",
    "it runs in the script's process": """
        DebugGradientIdentity DebugGradientRefIdentity DebugIdentityV2 EagerPyFunc""",
    "each axis meets another, as on a diagonal": "Diag DiagPart",
    "each number depends on its place in the whole tensor": """
        StatelessParameterizedTruncatedNormal StatelessRandomGammaV2 StatelessRandomGammaV3""",
    "its rows are values of its indices, and no axis": """
        CSRSparseMatrixToDense CSRSparseMatrixToSparseTensor CompositeTensorVariantFromComponents
        CompositeTensorVariantToComponents DenseToCSRSparseMatrix RaggedFillEmptyRows RaggedGather
        RaggedTensorFromVariant RaggedTensorToSparse RaggedTensorToTensor RaggedTensorToVariant
        SparseAdd SparseFillEmptyRows SparseMatrixAdd SparseMatrixMatMul SparseMatrixMul
        SparseMatrixSoftmax SparseMatrixSparseMatMul SparseMatrixTranspose SparseReduceSum
        SparseReorder SparseSlice SparseSoftmax SparseSparseMaximum SparseSparseMinimum
        SparseTensorDenseAdd SparseTensorToCSRSparseMatrix SparseToDense TensorArrayConcatV3
        TensorArraySplitV3 TensorListConcat TensorListConcatV2 TensorListSplit""",
}


class RulesTest(support.TestCase):
    @parameterized.parameters(range(len(GROUPS)))
    def test_along_the_rows(self, group):
        self.assertNotEmpty(check_by_rows(*GROUPS[group]))

    @parameterized.parameters(range(len(GROUPS)))
    @support.slow
    def test_every_candidate(self, group):
        self.assertNotEmpty(check_every_candidate(*GROUPS[group]))

    @support.slow
    def test_every_rule_has_a_case(self):
        """Where this TensorFlow can run the op at all. A few rules only tell sizes."""
        checks = (check_by_rows, check_every_candidate)
        tested = set().union(*(check(*group) for group in GROUPS for check in checks))
        known = {*filter(op_cases.has_op, rules.RULES), *composites.BUILDERS}
        self.assertEqual(sorted(known - tested), ["RandomShuffle", "Range", "ReadVariableOp"])

    def test_every_op_with_a_gradient_has_a_rule_or_a_reason(self):
        registry = ops._gradient_registry
        wanted = {n for n in registry.list() if registry.lookup(n) and hasattr(tf.raw_ops, n)}
        handled = {*rules.RULES, *containers.TYPES, *functions.INLINERS, *rewrites.TYPES}
        handled |= {*nodes.FLOW, *nodes.IDENTITIES, "LoopCond"}
        excused = set(" ".join(WITHOUT_A_RULE.values()).split())
        self.assertEqual(sorted(wanted - handled - excused), [])
        self.assertEqual(sorted(handled & excused), [])

    def test_a_second_rule_for_an_op_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "MatMul has a rule"):
            table.rule("MatMul")(print)

    def test_a_bug_in_a_rule_is_no_reason(self):
        with mock.patch.dict(rules.RULES, Sin=lambda op: None + 1):
            with self.assertRaisesRegex(AssertionError, "graphsync has a bug: TypeError"):
                check_by_rows.__wrapped__("Sin", "MatMul")


if __name__ == "__main__":
    testing.main()
