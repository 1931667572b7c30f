"""Shared variables, queues and weight channels."""

import time
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync import testing
from graphsync.ps import weight_channel
from graphsync.testing import multiprocess


class Shared:
    def test_a_counter_loses_no_update(self):
        for trial in range(5):
            with tf.Graph().as_default(), tf.name_scope(f"scope_{gs.rank()}"):
                gs.barrier()
                counter = gs.shared_variable(f"counter {trial}", tf.zeros([], tf.int32))
                self.assertIs(gs.shared_variable(f"counter {trial}", 9), counter)
                self.assertEmpty(tf.global_variables() + tf.local_variables())
                add = counter.assign_add(1)
                with gs.Session() as sess:
                    for _ in range(20):
                        sess.run(add)
                    gs.initialize(sess)
                    self.assertEqual(sess.run(counter), 20 * gs.size())

    def test_other_variables_stay_on_their_worker(self):
        own = tf.Variable(gs.rank(), collections=[tf.GraphKeys.LOCAL_VARIABLES])
        total = gs.allreduce(gs.allreduce(own, "sum"), "max")
        base = gs.shared_variable("base", 10)
        with gs.Session() as sess:
            gs.initialize(sess)
            time.sleep(0.2 * gs.is_chief())  # The others' ops must wait in their own processes.
            self.assertEqual(sess.run([own + base, total]), [10 + gs.rank(), sum(range(gs.size()))])

    def test_another_shape_or_dtype_raises(self):
        gs.shared_variable("v", [1.0, 2.0])
        for value, text in [([1.0], r"float32\[1\]"), ([1, 2], r"int32\[2\]")]:
            with self.assertRaisesRegex(gs.MismatchError, rf'"v" exists as float32\[2\].*{text}'):
                gs.shared_variable("v", value)

    def test_eager_and_graph_code_see_the_same_objects(self):
        with support.eager_mode():
            total, queue = (
                gs.shared_variable("total", 0.0),
                gs.shared_queue("q", [tf.int32, tf.string]),
            )
            total.assign_add(2)
            queue.enqueue((gs.rank(), "handshake"))
            gs.barrier()
            self.assertEqual([float(total), int(queue.size())], [2 * gs.size(), gs.size()])
        gs.barrier()
        fetches = [
            gs.shared_variable("total", 0.0),
            gs.shared_queue("q", [tf.int32, tf.string]).dequeue(),
        ]
        with gs.Session() as sess:
            value, (number, text) = sess.run(fetches)
        self.assertEqual([value, text], [2 * gs.size(), b"handshake"])
        self.assertCountEqual(gs.allgather_object(number), range(gs.size()))

    def test_no_reader_sees_a_mix_of_versions(self):
        pair = [tf.Variable(tf.zeros([n])) for n in (100000, 1)]
        advance = [variable.assign_add(tf.ones_like(variable)) for variable in pair]
        channel = gs.WeightChannel("weights", pair)
        with tf.Session() as sess:
            gs.initialize(sess)
            self.assertEqual(channel.pull(sess), 0)
            gs.barrier()
            version = 0
            while version < 60:
                if gs.is_chief():
                    sess.run(advance)
                    version += 1
                    self.assertEqual(channel.publish(sess), version)
                else:
                    version = channel.pull(sess, min_version=version + 1)
                    self.assertEqual(set(np.concatenate(sess.run(pair))), {version})


@support.everywhere(workers=2, ps=1)
class OnPsTest(Shared, support.TestCase):
    pass


@support.slow
@support.everywhere(workers=3, servers=True)
class OnChiefTest(Shared, support.TestCase):
    pass


@support.slow
@support.everywhere(workers=3, mpi=False)
class WithoutMpiTest(Shared, support.TestCase):
    pass


@support.everywhere(workers=1)
class OneProcessTest(Shared, support.TestCase):
    pass


class CasesTest(support.TestCase):
    @support.slow
    @multiprocess(3, 1, block_ps=False)
    def test_the_ps_reads_a_queue_until_the_producers_have_left(self):
        queue = gs.shared_queue("items", tf.int32, [], capacity=4)
        item = tf.placeholder(tf.int32, [])
        put, get, items = queue.enqueue(item), queue.dequeue(), []
        with gs.Session() as sess:
            if not gs.is_ps():
                time.sleep(0.3 * gs.rank())
                for number in range(5):
                    sess.run(put, {item: 5 * gs.rank() + number})
                return
            with self.assertRaises(tf.errors.OutOfRangeError):
                while True:
                    items.append(sess.run(get))
        self.assertCountEqual(items, range(15))
        self.assertTrue(gs.workers_done())

    @multiprocess(2, 1)
    def test_a_channel_in_eager_mode(self):
        with support.eager_mode():
            w = tf.Variable([float(gs.rank())] * 2, use_resource=True)
            channel = gs.WeightChannel("w", [w])
            if gs.is_chief():
                return self.assertEqual(channel.publish(), 1)
            self.assertEqual(channel.pull(min_version=1), 1)
            self.assertSame(w.numpy(), [0, 0])
            with mock.patch.object(weight_channel._Store, "get") as fetching:
                self.assertEqual(channel.pull(), 1)
            fetching.assert_not_called()
            with self.assertRaisesRegex(gs.WaitTimeoutError, 'version 2 of channel "w"'):
                channel.pull(min_version=2, timeout_secs=0.1)
            with self.assertRaisesRegex(gs.MismatchError, r"float32\[2\].*float32\[3\]"):
                gs.WeightChannel("w", [tf.Variable([0.0] * 3, use_resource=True)]).pull()

    @multiprocess()
    def test_with_no_servers_the_error_names_the_option(self):
        self.assertRaisesRegex(gs.SetupError, "servers=True", gs.shared_variable, "v", 0)
        self.assertRaisesRegex(gs.SetupError, "servers=True", gs.shared_queue, "q", tf.int32)


if __name__ == "__main__":
    testing.main()
