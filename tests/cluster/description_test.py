"""TF_CONFIG and the cluster arguments, as people write them."""

import json
import os
import random
from unittest import mock

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.cluster import description
from graphsync.runtime import api

CLUSTER = {"chief": ["a:1"], "worker": ["b:2", "c:3"], "ps": ["d:4"]}
CLEAN = json.dumps({"cluster": CLUSTER, "task": {"type": "worker", "index": 1}})


def meaning(layout):
    return layout.jobs(), layout.me, layout.rank


class DescriptionTest(support.TestCase):
    def test_the_chief_is_rank_0(self):
        self.assertEqual(meaning(description.from_tf_config(CLEAN)), (CLUSTER, ("worker", 1), 2))

    @parameterized.parameters(
        CLEAN.replace("chief", "master"),
        CLEAN.replace("1}", '"1"}'),
        CLEAN.replace('"b:2"', '" b : 2 "').replace('"worker"', '" Worker"'),
        CLEAN.replace('"b:2", "c:3"', '"b:2,grpc://c:3"'),
        CLEAN.replace('["d:4"]', '"d:4"'),
        CLEAN.replace('["b:2", "c:3"]', '{"1": "c:3", "0": "b:2"}'),
        CLEAN.replace('"task"', '"environment": "cloud", "rpc_layer": "grpc", "task"'),
        CLEAN.replace('"', "'"),
        CLEAN.replace("]", ",]"),
        "\ufeff" + CLEAN + "\r\n",
        f"'{CLEAN}'",
        json.dumps(CLEAN),
    )
    def test_the_same_as_a_clean_one(self, text):
        self.assertEqual(
            meaning(description.from_tf_config(text)), meaning(description.from_tf_config(CLEAN))
        )

    @parameterized.parameters(
        (CLEAN.replace("c:3", "b:2"), "worker 0 and worker 1 both have the address b:2"),
        (CLEAN.replace("c:3", "host1:port"), "worker 1, 'host1:port', is still a placeholder"),
        (CLEAN.replace("c:3", "c"), "not a host and a port"),
        (CLEAN.replace("c:3", "c:70000"), "1 to 65535"),
        (CLEAN.replace("1}", "2}"), "index 2 is out of range.*0 to 1"),
        (CLEAN.replace("1}", '"one"}'), "whole number"),
        (CLEAN.replace(', "index": 1', ""), "no index"),
        (CLEAN.replace('"ps"', '"worker"'), "'worker' stands twice"),
        (CLEAN.replace('"ps"', '"master"'), "more than once"),
        (CLEAN.replace('"ps"', '"server"'), "'server' is no job"),
        (CLEAN[:-1], "not valid JSON"),
        (json.dumps({"cluster": CLUSTER}), '"task"'),
        (json.dumps(CLUSTER), 'under the key "cluster"'),
        ("[1]", "not an object"),
        (CLEAN.replace("cluster", "clustr").replace("1}", "0}"), 'under the key "cluster"'),
        (f'{{"TF_CONFIG": {CLEAN}}}', 'under the key "cluster"'),
        (json.dumps({"env": [CLEAN]}), 'under the key "cluster"'),
        ('{"task": {"type": "ps", "index": 0}}', 'no "cluster"'),
        ("[" * 5000 + "]" * 5000, "nested more than"),
        ("{'a':" * 5000 + "1" + "}" * 5000, "nested more than"),
    )
    def test_a_mistake_is_named(self, text, message):
        self.assertRaisesRegex(
            gs.SetupError, "TF_CONFIG.*" + message, description.from_tf_config, text
        )

    def test_random_damage_never_crashes(self):
        choices, outcomes = random.Random(0), set()
        for _ in range(2000):
            at = choices.randrange(len(CLEAN))
            text = (
                CLEAN[:at]
                + choices.choice(["", *'{}[]",:0 a', "null"])
                + CLEAN[at + choices.randrange(8) :]
            )
            try:
                outcomes.add(type(description.from_tf_config(text)).__name__)
            except gs.SetupError:
                outcomes.add("refused")
        self.assertEqual(outcomes, {"Layout", "refused"})

    def test_under_a_launcher(self):
        def configs(cluster, *tasks):
            return [
                json.dumps({"cluster": cluster, "task": {"type": t, "index": i}}) for t, i in tasks
            ]

        each = configs(CLUSTER, ("ps", 0), ("worker", 1), ("chief", 0), ("worker", 0))
        self.assertEqual(description.among_ranks(each, 0).me, ("ps", 0))
        for texts in (each[1:], [*each, ""], [each[2]] * 4):
            self.assertRaisesRegex(gs.SetupError, "disagree", description.among_ranks, texts, 0)
        inherited = configs({"worker": ["a:1", "b:1"]}, *[("worker", 0)] * 4)
        for texts in (inherited, ["", "{}"], ['{"job": {"args": ["--workers", 4]}}'] * 2):
            self.assertIsNone(description.among_ranks(texts, 0))

    def test_arguments(self):
        for cluster in [
            tf.train.ClusterSpec(CLUSTER),
            dict(CLUSTER, worker="b:2,c:3", evaluator=[""]),
        ]:
            self.assertEqual(
                meaning(description.from_arguments(cluster, "ps", "0")), (CLUSTER, ("ps", 0), None)
            )

    def test_an_evaluator_waits_for_nobody(self):
        self.addCleanup(api.forget)
        text = json.dumps({"cluster": CLUSTER, "task": {"type": "evaluator", "index": 0}})
        with mock.patch.dict(os.environ, TF_CONFIG=text):
            self.assertRaisesRegex(gs.SetupError, "num_ps=2, but the cluster lists 1", gs.init, 2)
            self.assertRaisesRegex(gs.SetupError, "MPI launcher", gs.init, backend="mpi")
            gs.init()
        self.assertEqual((gs.size(), gs.is_chief(), gs.is_ps(), gs.target()), (3, False, False, ""))
        self.assertRaisesRegex(gs.SetupError, "evaluator 0", gs.rank)


if __name__ == "__main__":
    testing.main()
