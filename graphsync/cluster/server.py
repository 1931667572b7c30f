"""Starts this task's TensorFlow server, and opens internal Sessions on servers."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from typing import Any, Sequence

from graphsync.cluster import firewall
from graphsync.cluster.layout import Layout, Task, split_address
from graphsync.util.deadline import Deadline
from graphsync.util.errors import SetupError
from graphsync.util.log import logger
from graphsync.util.tf_compat import Graph, tf


def start_server(
    layout: Layout, config: Any, allow_hosts: Sequence[str], timeout_secs: float | None
) -> Any:
    hosts = sorted({split_address(address)[0] for address in layout.addresses.values()})
    _bypass_proxies(hosts)
    networks = _resolve(layout, allow_hosts, timeout_secs)
    address = layout.addresses[layout.me]
    port = split_address(address)[1]
    jobs = {job: addresses for job, addresses in layout.jobs().items() if job != "evaluator"}
    try:
        server = tf.train.Server(jobs, layout.me.job, layout.me.number, config=config, start=False)
    except tf.errors.UnknownError as error:
        raise SetupError(
            f"{layout.me} cannot listen at {address}: port {port} is probably taken, perhaps by "
            "a task left over from an earlier run. End that process, or choose another port."
        ) from error
    _close_firewall(port, networks, speak=layout.rank == 0)
    server.start()
    keep_for_ever(server)
    return server


def _bypass_proxies(hosts: Sequence[str]) -> None:
    """gRPC sends even loopback traffic to a proxy, unless the exact host is exempt."""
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


def _resolve(
    layout: Layout, allow_hosts: Sequence[str], timeout_secs: float | None
) -> set[firewall.Network]:
    networks = set()
    for host in allow_hosts:
        try:
            networks.update(firewall.resolve(host))
        except (OSError, UnicodeError) as error:
            raise SetupError(f"allow_hosts: {host!r} is no host or network: {error}") from None
    deadline = Deadline(timeout_secs)
    for task, address in layout.addresses.items():
        warned = False
        while True:
            try:
                networks.update(firewall.resolve(split_address(address)[0]))
                break
            except OSError as error:
                if task not in layout.tasks:
                    break
                # Under Kubernetes a name appears only once its pod has started.
                what = f"the host name of {layout.describe(task)} to resolve ({error})"
                if not warned:
                    logger.warning("graphsync: waiting for %s. Is it spelled right?", what)
                    warned = True
                deadline.check(what.__str__)
                time.sleep(0.5)
    return {network for network in networks if not network.is_loopback}


def _close_firewall(port: int, networks: set[firewall.Network], speak: bool) -> None:
    try:
        listeners = firewall.find_listeners(port)
        if not listeners:
            raise OSError("its listening socket was not found")
        for descriptor in listeners:
            firewall.admit_only(descriptor, networks)
    except OSError as error:
        if speak or sys.platform == "linux":  # Off Linux, every task would say the same.
            logger.warning(
                "graphsync: cannot restrict who connects to TensorFlow's server (%s). Anyone who "
                "reaches port %d can run code as you: put a firewall in front of the job.",
                *(error, port),
            )
        return

    def release_port() -> None:
        # A forked child that held the port open would make this task look alive after its death.
        while listeners:
            os.close(listeners.pop())

    os.register_at_fork(after_in_child=release_port)


def keep_for_ever(value: Any) -> None:
    """A Server cannot be stopped, and closing a Session on one that is gone blocks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def open_session(layout: Layout, task: Task, graph: Graph, target: str | None = None) -> Any:
    """A Session that involves `task` alone, and so does not care who else is running."""
    config = tf.ConfigProto(device_filters=[task.device])
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.Session(target or f"grpc://{layout.addresses[task]}", graph, config)
    keep_for_ever(session)
    return session
