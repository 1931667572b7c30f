"""Who can connect to a task's TensorFlow server."""

import contextlib
import json
import unittest
from unittest import mock

import namespaces
import support
import tensorflow.compat.v1 as tf

from graphsync import testing
from graphsync.cluster import description, firewall, server

KNOCK = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 1)"


class FirewallTest(support.TestCase):
    @unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
    @support.slow
    def test_only_the_jobs_hosts_get_in(self):
        with namespaces.Hosts(4) as hosts, contextlib.ExitStack() as running:
            first, second, guest, _ = hosts.addresses

            def start(host, workers, index, **env):
                config = {
                    "cluster": {"worker": workers},
                    "task": {"type": "worker", "index": index},
                }
                command = hosts.on(host) + support.python(support.PROGRAMS / "serve.py")
                return running.enter_context(
                    support.Process(command, dict(env, TF_CONFIG=json.dumps(config)))
                )

            def who_reaches(port):
                knocks = [
                    hosts.on(host) + support.python("-c", KNOCK, first, port) for host in range(4)
                ]
                return [host for host, probe in enumerate(knocks) if support.run(probe).status == 0]

            workers = [f"{first}:3000", f"{first}:3001", f"{second}:3000"]
            one_host = start(0, ["localhost:2000"], 0)
            tasks = [
                start(0, workers, 0),
                start(0, workers, 1, GRAPHSYNC_ALLOW_HOSTS=f"{guest}/32"),
            ]
            tasks.append(start(1, workers, 2))
            one_host.wait_for("ready")
            for task, neighbours in zip(tasks, [2, 2, 1]):
                self.assertIn(f"{{6.0}} by grpc, {neighbours} here", task.wait_for("ready"))
            self.assertEqual(who_reaches(2000), [0])
            self.assertEqual(who_reaches(3000), [0, 1])
            self.assertEqual(who_reaches(3001), [0, 1, 2])

    def test_a_rendezvous_that_cannot_be_closed_gets_a_warning(self):
        with support.free_addresses(1) as addresses, self.assertLogs("graphsync") as logs:
            layout = description.from_arguments({"worker": addresses}, "worker", 0)
            with mock.patch.object(firewall, "find_listeners", side_effect=OSError("no /proc")):
                with mock.patch.object(tf.train, "Server"):
                    server.start_server(layout, tf.ConfigProto(), [], 10)
        self.assertLen(logs.output, 1)
        self.assertIn("can run code as you", logs.output[0])


if __name__ == "__main__":
    testing.main()
