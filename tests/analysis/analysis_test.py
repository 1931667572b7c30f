"""Questions about a graph. No process is started."""

import types

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.analysis import ancestry, provenance, races
from graphsync.analysis.provenance import LOCAL, MIXED, REDUCED

EVERYONE = types.SimpleNamespace(ranks=[0, 1])


def reduced(tensor, group=EVERYONE):
    result = tf.identity(tensor)
    provenance.mark([result], provenance.Reduction(group))
    return result


@parameterized.parameters(False, True)
class AnalysisTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(tf.Graph().as_default())

    def test_provenance_goes_by_data_flow_and_not_by_names(self, use_resource):
        w = tf.Variable([1.0, 2.0], use_resource=use_resource)
        stored, drifting = tf.Variable([0.0, 0.0], trainable=False), tf.Variable([0.0, 0.0])
        provenance.allow_drift(drifting)
        data, fed = tf.constant([3.0, 4.0]), tf.placeholder(tf.float32, [2])
        linear, curved = (
            tf.gradients(loss, w, name="a")[0] for loss in (w * data, (w - data) ** 2)
        )
        mean = reduced(linear)
        with tf.name_scope("gradients"):
            cases = [
                (linear, LOCAL),
                (mean, REDUCED),
                (tf.clip_by_global_norm([mean], 1.0)[0][0], REDUCED),
                (mean / (tf.norm(mean) + 1e-6), REDUCED),
                (mean + 0.01 * w, REDUCED),
                (mean + tf.zeros_like(fed), REDUCED),
                (tf.while_loop(lambda g: g[0] < 9, lambda g: g * 2, [mean]), REDUCED),
                (mean + linear, MIXED),
                (mean + curved, MIXED),
                (mean + fed, MIXED),
                (mean + stored, MIXED),
                (mean + drifting, MIXED),
                (mean + tf.random_normal([2]), MIXED),
                (tf.while_loop(lambda g: g[0] < 9, lambda g: g + fed, [mean]), MIXED),
                (reduced(linear, types.SimpleNamespace(ranks=[0])), LOCAL),
            ]
        for number, (tensor, kind) in enumerate(cases):
            self.assertEqual(provenance.of([tensor], EVERYONE)[0].kind, kind, number)
        found = provenance.of([linear, curved, fed, stored + 0])
        self.assertEqual([each.is_from_model for each in found], [True, True, False, False])

    def test_writes(self, use_resource):
        v = tf.Variable(1.0, use_resource=use_resource)
        for update in (v.assign(v + 1), v.assign_add(1), v.assign(2)):
            (write,) = filter(ancestry.is_write, ancestry.ancestors([update]))
            self.assertIs(ancestry.written_by(write), v.op)
        writes = list(filter(ancestry.is_write, tf.get_default_graph().get_operations()))
        self.assertEqual(list(map(ancestry.is_relative, writes)), [False, True, True, False])

    def test_a_counter_is_read_before_it_is_incremented(self, use_resource):
        w, step = (tf.Variable(start, use_resource=use_resource) for start in (0.0, 0))
        gradient = reduced(tf.placeholder(tf.float32, []))
        slow = tf.while_loop(lambda x: x < 50, lambda x: x + 1, [0.0])
        update = w.assign_add(tf.cast(step, tf.float32) * gradient + 0 * slow)
        increment = step.assign(step + 1)
        writes = list(filter(ancestry.is_write, tf.get_default_graph().get_operations()))
        counters = races.Counters()
        counters.note_updates(
            filter(ancestry.is_write, ancestry.ancestors([update])), [gradient.op]
        )
        counters.order(writes)
        self.assertEqual([bool(op.control_inputs) for op in writes], [False] * 3 + [True])
        with tf.Session(config=support.threads(4)) as sess:
            sess.run(tf.global_variables_initializer())
            sess.run(increment)  # By itself it needs no feed.
            for _ in range(200):
                sess.run([increment, update], {gradient.op.inputs[0]: 1})
            self.assertEqual(sess.run(w), sum(range(201)))


if __name__ == "__main__":
    testing.main()
