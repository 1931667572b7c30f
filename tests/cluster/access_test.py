"""Who can connect to a task, and to its TensorFlow server."""

import contextlib
import json
import os
import random
import re
import resource
import socket
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import namespaces
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.cluster import firewall, forwarder, handshake, keys, server, sockets
from graphsync.cluster.description import from_arguments
from graphsync.runtime import api
from graphsync.testing import multiprocess

STRANGER = 54321
needs_root = unittest.skipUnless(os.geteuid() == 0, "a second user id needs root")


def ports_of(pid):
    """Those that listen in its network namespace."""
    rows = [row.split() for row in Path(f"/proc/{pid}/net/tcp6").read_text().splitlines()]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


def who_gets_in(attempts, prefix=()):
    output = support.run([*prefix, *support.python(support.PROGRAMS / "visitor.py", *attempts)])
    outcomes = dict(re.findall(r"(?m)^(\S+) (7|refused)$", output.succeeded()))
    assert set(outcomes) == set(attempts), output.output
    return [attempt for attempt in attempts if outcomes[attempt] == "7"]


def descend():
    with tf.device(gs.replica_device_setter()):
        w = tf.Variable(0.0)
        step = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0)).minimize(w * 1.0)
    with gs.Session() as sess:
        gs.initialize(sess)
        sess.run(step)
        return sess.run(w)


class OneHostTest(support.TestCase):
    @multiprocess(mpi=False, backend="grpc")
    def test_with_no_shared_state_there_is_no_server(self):
        self.assertEqual(descend(), -1)
        self.assertIsNone(api.current().task_server._server)

    @needs_root
    @support.slow
    @multiprocess(2, ps=1)
    def test_only_the_owner_runs_ops_and_no_noise_stops_the_job(self):
        if gs.is_chief():
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            public = gs.cluster_spec().job_tasks("ps")[0]
            inner = api.current().task_server._server._firewall.port
            owners = [f"0:{public}", f"0:{gs.target()[len('grpc://') :]}"]
            others = [f"{STRANGER}:{public}", f"{STRANGER}:localhost:{inner}"]
            self.assertEqual(who_gets_in(owners + others), owners)
            noise = random.Random(0)
            openings = [b"", handshake.MAGIC, handshake.MAGIC[:3], forwarder.HTTP2[:5]]
            for number in range(1100):
                connection = self.enter_context(sockets.connect(public, 10))
                garbage = bytes(noise.randrange(256) for _ in range(noise.randrange(40)))
                connection.sendall(openings[number % 4] + garbage if number < 100 else b"")
        gs.barrier()
        self.assertEqual(descend(), -1)
        self.assertEqual(gs.allreduce(1, "sum", group=gs.group([0, 1])), 2)

    @multiprocess(1)
    def test_nobody_connects_while_the_server_is_being_built(self):
        walls, connected, done, build = [], [], threading.Event(), tf.train.Server

        def knock():
            while not done.is_set():
                with socket.socket() as client:
                    client.settimeout(0.001)
                    if not client.connect_ex(("127.0.0.1", walls[0].port)):
                        client.settimeout(0.2)
                        with contextlib.suppress(OSError):
                            connected.extend(client.recv(1))  # gRPC greets whom it has accepted.

        def slowly(*args, **kwargs):
            knocker.start()
            built = build(*args, **kwargs)
            done.wait(0.3)
            return built

        knocker, make = threading.Thread(target=knock), firewall.Firewall
        with mock.patch.object(firewall, "Firewall", lambda: walls.append(make()) or walls[0]):
            with mock.patch.object(tf.train, "Server", slowly):
                support.rejoin(servers=True)
                gs.target()
        done.wait(0.3)
        done.set()
        knocker.join()
        self.assertEmpty(connected)

    def test_a_port_that_cannot_be_guarded_is_refused_or_opened_on_purpose(self):
        layout = from_arguments({"worker": ["localhost:1"]}, "worker", 0)
        self.enter_context(mock.patch.object(firewall, "obstacle", lambda: "no filters"))
        self.enter_context(mock.patch.dict(server._inner_targets, {"": ""}))
        built = self.enter_context(mock.patch.object(tf.train, "Server"))
        with self.assertRaisesRegex(gs.SetupError, "no filters.*allow_hosts"):
            server.Server(layout, tf.ConfigProto(), is_open_to_all=False)
        built.assert_not_called()
        server.Server(layout, tf.ConfigProto(), is_open_to_all=True)
        built().start.assert_called_once()

    def test_a_closed_socket_is_nobodys(self):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            with socket.create_connection(listener.getsockname()):
                accepted = self.enter_context(listener.accept()[0])
                ends = sockets.ends(accepted)
                self.assertTrue(sockets.is_this_users(*ends))
            self.assertFalse(sockets.is_this_users(*ends))


class HandshakeTest(support.TestCase):
    CLUSTER = {"worker": ["a:1", "b:1", "c:1"]}

    def shake(self, secret=b"key", wanted=1, cluster=CLUSTER, replayed=None):
        """What the listener, worker 1, makes of a caller; and what the caller has sent."""
        self.enter_context(mock.patch.object(sockets, "ends", lambda _: [("192.0.2.1", 1)] * 2))
        caller = handshake.Handshake(from_arguments(cluster, "worker", 0), keys.Key(secret, ""))
        layout = from_arguments(self.CLUSTER, "worker", 1)
        near, far = map(self.enter_context, socket.socketpair())
        far.settimeout(10)
        spy = mock.Mock(wraps=near)

        def call():
            if replayed is not None:
                return near.sendall(replayed)
            try:
                caller.call(spy, layout.tasks[wanted])
            except handshake.Stranger:
                near.sendall(bytes(32))
                return "refused"

        with ThreadPoolExecutor(1) as thread:
            calling = thread.submit(call)
            self.assertEqual(sockets.receive(far, 8), handshake.MAGIC)
            try:
                answer = str(handshake.Handshake(layout, keys.Key(b"key", "")).answer(far))
            except handshake.Stranger:
                answer = "refused"
        return answer, calling.result(), b"".join(c[0][0] for c in spy.sendall.call_args_list)

    def test_a_proof_holds_once(self):
        *outcomes, sent = self.shake()
        self.assertEqual(outcomes, ["worker 0", None])
        self.assertEqual(self.shake(replayed=sent)[0], "refused")

    @parameterized.parameters(
        {"secret": b"other"}, {"wanted": 2}, {"cluster": {"worker": ["a:1", "b:1", "d:1"]}}
    )
    def test_both_ends_refuse(self, **difference):
        self.assertEqual(self.shake(**difference)[:2], ("refused", "refused"))


class KeyTest(support.TestCase):
    def test_where_it_comes_from(self):
        home = Path(self.create_tempdir())
        self.enter_context(mock.patch.dict(os.environ, HOME=str(home), GRAPHSYNC_KEY=""))
        keys.find(from_arguments({"worker": ["localhost:1", "127.0.0.1:2"]}, "worker", 0))
        self.assertEmpty(list(home.iterdir()))
        layout = from_arguments({"worker": ["a:1", "b:1"]}, "worker", 0)
        with ThreadPoolExecutor(8) as threads:
            self.assertLen(set(threads.map(keys.find, [layout] * 8)), 1)
        (path,) = (home / ".graphsync").iterdir()
        self.assertEqual(path.stat().st_mode & 0o777, 0o600)
        with mock.patch.dict(os.environ, GRAPHSYNC_KEY=path.read_text() + "\r\n"):
            from_variable = keys.find(layout).secret
        self.assertEqual(from_variable, keys.find(layout).secret)
        path.chmod(0o644)
        self.assertRaisesRegex(gs.SetupError, "other users can get at", keys.find, layout)
        os.environ["GRAPHSYNC_KEY"] = "secret"
        self.assertRaisesRegex(gs.SetupError, "could be guessed", keys.find, layout)


@unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
@support.slow
class SeveralHostsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.hosts = self.enter_context(namespaces.Hosts(4))
        self.home = self.create_tempdir().full_path

    def start(self, host, cluster, job, index, **env):
        config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        command = self.hosts.on(host) + support.python(support.PROGRAMS / "serve.py")
        env = {"HOME": self.home, "TF_CONFIG": config, **env}
        return self.enter_context(support.Process(command, env))

    def test_the_owner_gets_in_from_the_jobs_hosts_and_anybody_from_an_allowed_one(self):
        first, second, guest, _ = self.hosts.addresses
        cluster = {"worker": [f"{first}:3000", f"{second}:3000"], "ps": [f"{first}:3001"]}
        ps = self.start(0, cluster, "ps", 0, GRAPHSYNC_ALLOW_HOSTS=f"{guest}/32")
        for worker in [self.start(index, cluster, "worker", index) for index in range(2)]:
            self.assertIn("{3.0} by grpc, 1 here", worker.wait_for("ready"))
        ps.wait_for("ready")
        ports = ports_of(ps.popen.pid)
        self.assertLen(ports, 4)
        ports.remove(3000)
        attempts = [f"{user}:{first}:{port}" for user in (0, STRANGER) for port in ports]
        owner, stranger = (f"{user}:{first}:3001" for user in (0, STRANGER))
        for host, admitted in enumerate([[owner], [owner], [owner, stranger], []]):
            self.assertEqual(who_gets_in(attempts, self.hosts.on(host)), admitted, host)
        self.assertIn(f"refused a Session from {second}", ps.output)

    def test_hosts_with_different_keys_are_told_what_to_do(self):
        cluster = {"worker": [f"{address}:3000" for address in self.hosts.addresses[:2]]}
        homes = [self.home, self.create_tempdir().full_path]
        for task in [self.start(i, cluster, "worker", i, HOME=homes[i]) for i in range(2)]:
            self.assertEqual(task.wait(60).status, 1)
            self.assertRegex(task.output, "not have this job's key.*Copy that file.*GRAPHSYNC_KEY")


if __name__ == "__main__":
    testing.main()
