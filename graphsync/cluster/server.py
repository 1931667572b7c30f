"""Starts this task's TensorFlow server, and opens internal Sessions on servers."""

from __future__ import annotations

import ctypes
import os
import socket
from typing import Any, Sequence

from graphsync import compat
from graphsync.cluster import firewall
from graphsync.cluster.layout import Layout, Task, split_address
from graphsync.compat import Graph, tf
from graphsync.util.base_errors import SetupError

_inner_targets: dict[str, Any] = {}


class Server:
    """A TensorFlow server on a private port. The forwarder listens at the task's address."""

    def __init__(self, layout: Layout, config: tf.ConfigProto, is_open_to_all: bool) -> None:
        self._firewall = wall = firewall.Firewall()
        address, me = layout.addresses[layout.me], layout.me
        jobs = {job: addresses for job, addresses in layout.jobs().items() if job != "evaluator"}
        jobs[me.job][me.number] = f"localhost:{wall.port}"
        obstacle = firewall.obstacle()
        self._is_guarded = obstacle is None
        try:
            if obstacle is None:
                with wall.around_building():
                    server = tf.train.Server(jobs, *me, config=config, start=False)
            elif is_open_to_all:
                server = tf.train.Server(jobs, *me, config=config, start=False)
            else:
                raise OSError(obstacle)
        except OSError as error:
            raise SetupError(
                f"{me} cannot keep other users away from its TensorFlow server ({error}), and "
                "they could run code as you. If nobody else can reach this host or log in to it, "
                'pass init(allow_hosts="0.0.0.0/0").'
            ) from None
        server.start()
        keep_for_ever(server)
        self.target = f"grpc://localhost:{split_address(address)[1]}"
        if not _inner_targets:
            compat.wrap_session_target(lambda target: _inner_targets.get(target, target))
        # By its own target, a Session finds a server in its process, and uses no connection.
        _inner_targets[self.target] = _inner_targets[f"grpc://{address}"] = server.target

    def connect(self) -> socket.socket:
        if self._is_guarded:
            return self._firewall.connect()
        return socket.create_connection(("localhost", self._firewall.port))


def bypass_proxies(hosts: Sequence[str]) -> None:
    """Exempts these hosts from the environment's proxies.

    gRPC sends even loopback traffic to a proxy, unless the exact host is exempt.
    """
    env = os.environ
    if any(env.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = ["localhost", *hosts]
        # Other programs read no_proxy in preference to NO_PROXY, so its entries are carried over.
        before = env.get("no_proxy") or env.get("NO_PROXY")
        env["no_proxy"] = ",".join([before, *exempt] if before else exempt)
        if before == "*":
            env["no_grpc_proxy"], env["no_proxy"] = ",".join(exempt), before
        elif env.get("no_grpc_proxy"):
            env["no_grpc_proxy"] += "," + ",".join(exempt)


def keep_for_ever(value: Any) -> None:
    """A Server cannot be stopped, and closing a Session on one that is gone blocks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def open_session(layout: Layout, task: Task, graph: Graph, target: str | None = None) -> tf.Session:
    """A Session that involves `task` alone, and so does not care who else is running."""
    config = tf.ConfigProto(device_filters=[task.device])
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.Session(target or f"grpc://{layout.addresses[task]}", graph, config)
    keep_for_ever(session)
    return session
