"""The parts of an elastic job that need no launch."""

import argparse
import contextlib
import io
import os
import pickle
import random
import socket
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync import testing
from graphsync.cli import discovery, elastic, main, run, sizing
from graphsync.cli.launch import Ending, cause_among
from graphsync.cluster import host_daemon
from graphsync.cluster.host_daemon import EXITED, FAILED, KILLED, LOST_PEER
from graphsync.ops.lowering import runs
from graphsync.restarts import commits, daemon, values
from graphsync.restarts.iterators import Iterators
from graphsync.runtime import api


class SizingTest(support.TestCase):
    def test_a_host_that_keeps_failing_is_left_out_for_longer(self):
        cooldowns, now, lengths = sizing.Cooldowns(10, 60), 0, []
        for _ in range(6):
            lengths.append(cooldowns.note_failure("a", now, has_trained=False))
            self.assertEqual(cooldowns.barred(now + lengths[-1] - 1e-3) - {"a"}, set())
            self.assertEqual("a" in cooldowns.barred(now), bool(lengths[-1]))
            now += lengths[-1]
            self.assertEqual(cooldowns.barred(now), set())
        self.assertEqual(lengths, [0, 10, 20, 40, 60, 60])
        self.assertEqual(cooldowns.note_failure("a", now + 121, False), 0)
        cooldowns.note_notice("b", now)
        self.assertEqual((cooldowns.avoided(now + 1), cooldowns.avoided(now + 200)), ({"b"}, set()))

    def test_any_choice_keeps_within_the_limits_and_has_the_newest_commits(self):
        chance = random.Random(0)
        for _ in range(500):
            names = list("abcdef")
            slots = {h: chance.randint(1, 4) for h in chance.sample(names, chance.randint(1, 6))}
            first, avoided = chance.sample(names, 2), set(chance.sample(names, 2))
            least = chance.randint(1, 4)
            most = chance.randint(max(2, least), 9)
            counts = sizing.choose(slots, first, avoided, least, most)
            total, good = sum(counts.values()), sum(slots[h] for h in slots.keys() - avoided)
            self.assertBetween(total, min(max(least, min(good, most)), sum(slots.values())), most)
            self.assertTrue(all(0 < count <= slots[host] for host, count in counts.items()))
            self.assertTrue(good < least or not avoided & set(counts))
            self.assertTrue(first[0] not in counts or next(iter(counts)) == first[0])

            held = {h: {key: [chance.randint(0, 5), 0] for key in (0, 1)} for h in names}
            counts = sizing.with_holders(counts, held, most)
            self.assertBetween(sum(counts.values()), total, max(most, 3))
            for key in (0, 1):
                newest = [max(held[h][key] for h in among) for among in (counts, names)]
                self.assertEqual(*newest)

    def test_the_cause_of_an_ending(self):
        for hows, wanted in [
            ([FAILED, KILLED], FAILED),
            ([KILLED, FAILED], KILLED),
            ([EXITED], FAILED),
            ([EXITED, KILLED], KILLED),
            ([LOST_PEER, EXITED], LOST_PEER),
            ([FAILED, "lost"], "lost"),
        ]:
            cause = cause_among([Ending(how, "a", 1) for how in hows])
            self.assertEqual(cause.how, wanted, hows)


class OptionsTest(support.TestCase):
    def limits(self, text):
        parser = argparse.ArgumentParser()
        run.add_arguments(parser)
        return elastic.limits(parser.parse_args(text.split()))

    def test_horovods_spellings(self):
        text = "-np 4 --min-np 2 --max-np 8 --reset-limit 3 --elastic-timeout 5"
        found = self.limits(text + " --blacklist-cooldown-range 1 2")
        self.assertEqual(found, (4, 2, 8, True, 3, 5, (1, 2)))
        self.assertEqual(self.limits("-np 4 --max-np 8")[:3], (4, 4, 8))
        self.assertEqual(self.limits("--min-workers 2 --max-workers 3 --num-ps 1")[:3], (3, 3, 4))

    def test_what_cannot_work_is_refused(self):
        plain = self.create_tempfile("hosts.sh", "echo a").full_path
        for words, message in [
            ("--min-workers 3 --max-workers 2", "in this order"),
            ("--min-workers 0", "1 or more"),
            ("--min-workers 5 -H a:2,b:2", "more than the hosts' 4 slots"),
            ("--min-workers 1 --cooldown-range 5 1", "and then the most"),
            ("--host-discovery-script nowhere.sh", "there is no discovery script"),
            (f"--host-discovery-script {plain}", "chmod \\+x"),
            (f"--host-discovery-script {plain} -H a", "leave -H and --hostfile out"),
        ]:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                self.assertEqual(main.main(["run", *words.split(), __file__]), 2)
            self.assertRegex(said.getvalue(), message)


class DiscoveryTest(support.TestCase):
    def ask(self, text):
        self.script = Path(self.create_tempdir(), "my hosts; $(x)")
        self.script.write_text(text)
        self.script.chmod(0o700)
        return discovery.Discovery(str(self.script), 2).ask()

    def test_its_output_is_read_as_a_hostfile(self):
        found = self.ask(r"printf '\357\273\277A:1\r\n# spare\n\nb slots=3\nc\nd:0\n'")
        self.assertEqual(found, {"a": 1, "b": 3, "c": 2})
        self.assertEqual(discovery.Discovery("echo e:4", 1).ask(), {"e": 4})

    def test_each_way_of_failing_has_its_message(self):
        self.enter_context(mock.patch.object(discovery, "_LONGEST_SECS", 0.5))
        for text, message in [
            ("echo a; echo denied >&2; exit 3", "exited with 3: 'denied'"),
            ("echo '-oProxyCommand=x'", "output, line 1: write"),
            ("true", "no host with a free slot"),
            ("yes a", "more than 1 MB"),
            ('sleep 100 & echo $! >"$0.pid"; wait', "has hung for 0.5 s"),
        ]:
            self.assertRaisesRegex(gs.SetupError, message, self.ask, text)
        child, deadline = int(Path(f"{self.script}.pid").read_text()), time.monotonic() + 10
        while support.is_running(child):
            self.assertLess(time.monotonic(), deadline)


class DaemonTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.job = f"test-{os.getpid()}-{self.id()[-30:]}"
        self.address = host_daemon.address_of(self.job, 1)
        self.daemon = daemon.Daemon(self.address, lambda *news: None)

    def ask(self, launch, *request, **options):
        variable = {
            host_daemon.VARIABLE: host_daemon.LaunchSpec(launch, 1, self.job, [0, 1]).encode()
        }
        with mock.patch.dict(os.environ, variable):
            return host_daemon.ask(*request, **options)

    def put(self, launch, key, data):
        with commits._new_file() as file:
            file.write(data)
            file.flush()
            return self.ask(launch, "put", key, 0, True, files=[file.fileno()])[0]

    def get(self, key):
        for file in self.ask(9, "get", key)[1]:
            with open(file, "rb"):
                return os.pread(file, 100, 0)

    def test_it_keeps_the_last_commits_and_none_from_a_launch_that_has_ended(self):
        self.assertTrue(self.put(0, 0, b"first") and self.put(0, 0, b"second"))
        self.daemon.end(0)
        self.assertIsNone(self.put(0, 0, b"late"))
        self.assertEqual(self.get(0), b"second")
        for key in range(1, 6):
            self.put(1, key, b"%d" % key)
        self.assertEqual(list(map(self.get, range(6))), [None, None, b"2", b"3", b"4", b"5"])

    @unittest.skipUnless(os.geteuid() == 0, "needs root, to be another user")
    def test_another_user_gets_nothing_and_is_not_believed(self):
        self.put(0, 0, b"weights")
        with socket.socket(socket.AF_UNIX) as visitor, socket.socket(socket.AF_UNIX) as impostor:
            os.seteuid(65534)
            try:
                with mock.patch.object(os, "geteuid", lambda: 0):
                    visitor.connect(self.address)
                    visitor.settimeout(30)
                    self.assertEqual(visitor.recv(1), b"")
                impostor.bind(host_daemon.address_of(self.job, 0))
                impostor.listen(1)
            finally:
                os.seteuid(0)
            self.assertEqual(self.get(0), b"weights")
            self.assertRaises(PermissionError, host_daemon.connect_to, impostor.getsockname())


class StateTest(support.TestCase):
    def setUp(self):
        super().setUp()
        tf.reset_default_graph()

    @testing.multiprocess()
    def test_all_workers_start_from_the_chiefs(self):
        weight = tf.Variable(1.0 + gs.rank())
        table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
        key = tf.constant([5], tf.int64)
        with tf.Session() as sess:
            sess.run([weight.initializer, table.insert(key, key + gs.rank())])
            state = gs.elastic(lambda state: state)(gs.State(rank=[gs.rank()]))
            self.assertEqual(
                (state.rank, sess.run(weight), *sess.run(table.lookup(key))), ([0], 1, 5)
            )
        with support.eager_mode():
            module = tf.Module()
            module.weight, others = tf.Variable(gs.rank()), [tf.Variable([gs.rank()])]
            gs.elastic(gs.State.commit)(gs.State(module=module, others=others))
            self.assertEqual([module.weight.numpy(), *others[0].numpy()], [0, 0])

    def test_what_would_resume_wrongly_is_refused(self):
        train, weight = gs.elastic(lambda state: None), tf.Variable(1.0, name="weight")
        self.assertRaisesRegex(gs.SetupError, "has no variables", train, gs.State(step=0))
        self.assertRaisesRegex(gs.SetupError, "not been restored", gs.State().commit)
        self.assertRaisesRegex(TypeError, "must be a State", train, 0)
        self.assertRaisesRegex(ValueError, "name of State's own", gs.State, commit=1)
        with tf.Session() as sess:
            self.assertRaisesRegex(gs.SetupError, "weight has no value", train, gs.State(sess=sess))
            sess.run(weight.initializer)
            for value in (argparse.Namespace(weight=weight), lambda: None):
                state = gs.State(sess=sess, extra=value)
                self.assertRaisesRegex(TypeError, "extra of this State cannot be", train, state)

    def test_a_commit_of_other_variables_is_refused(self):
        first, second = tf.Variable([1.0], name="first"), tf.Variable([1.0, 2.0], name="second")
        with tf.Session() as sess:
            sess.run(tf.global_variables_initializer())
            names, *records = pickle.loads(pickle.dumps(list(values.read(sess, [first]))))
            for given, message in [
                ([second], r"shape \(1,\) in"),
                ([first, second], r"\(second\)"),
            ]:
                with self.assertRaisesRegex(gs.SetupError, message):
                    values.write(sess, given, names, iter(records))


class IteratorsTest(support.TestCase):
    def launch(self, positions=None, batch=4, skip=0, goes_on_after_reset=None):
        """Takes three batches. Returns their first rows, and the positions to commit."""
        with tf.Graph().as_default(), tf.Session() as sess:
            rows = tf.data.Dataset.range(100).skip(skip).batch(batch)
            if goes_on_after_reset is None:
                iterator = tf.data.make_one_shot_iterator(rows)
            else:
                iterator = tf.data.make_initializable_iterator(rows)
            weight = tf.Variable(0.0)
            first = iterator.get_next()[0]
            train = weight.assign_add(tf.cast(first, tf.float32))
            sess.run(weight.initializer)
            iterators = runs.observer(Iterators, api.current().group)
            iterators.goes_on_after_reset = bool(goes_on_after_reset)
            if positions is not None:
                iterators.resume(positions)
            if goes_on_after_reset is not None:
                sess.run(iterator.initializer)
            return [sess.run([first, train])[0] for _ in range(3)], iterators.positions()

    @testing.multiprocess(1)
    def test_they_go_on_unless_the_script_finds_its_own_place(self):
        _, positions = self.launch()
        rows, later = self.launch(positions)
        self.assertEqual((rows, self.launch(later)[0]), ([12, 16, 20], [24, 28, 32]))
        self.assertEqual(self.launch(positions, batch=6)[0], [12, 18, 24])
        self.assertEqual(self.launch(positions, skip=12)[0], [12, 16, 20])
        for goes_on, first in [(True, 12), (False, 0)]:
            _, positions = self.launch(goes_on_after_reset=goes_on)
            self.assertEqual(self.launch(positions, goes_on_after_reset=goes_on)[0][0], first)


class RowSamplerTest(support.TestCase):
    def test_each_row_comes_once_an_epoch_whatever_the_sizes(self):
        chance = random.Random(0)
        for _ in range(100):
            rows, batch, seed = (
                chance.randint(1, 40),
                chance.randint(1, 12),
                chance.choice([None, 7]),
            )
            epochs = [[], []]
            for step in range(2 * gs.RowSampler(rows, batch).steps_per_epoch):
                size, sampler = chance.randint(1, 9), gs.RowSampler(rows, batch, seed)
                for rank in range(size):
                    with mock.patch.multiple(api, size=lambda s=size: s, rank=lambda r=rank: r):
                        epochs[step // sampler.steps_per_epoch] += list(sampler.rows(step))
            self.assertSame(np.sort(epochs), [range(rows)] * 2)
            if seed is None or rows > 10:
                self.assertEqual(epochs[0] == epochs[1], seed is None)


if __name__ == "__main__":
    testing.main()
