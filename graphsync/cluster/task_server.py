"""This task's TensorFlow server, and the Session configs that go with it."""

from __future__ import annotations

import os
import socket
import threading
from typing import Sequence

from graphsync import compat
from graphsync.cluster import addresses, forwarder, gpu_choice, gpus, handshake, host, server
from graphsync.cluster.layout import Layout, split_address
from graphsync.cluster.listener import Listener, Service
from graphsync.cluster.mailbox import Mailbox
from graphsync.cluster.options import Options
from graphsync.compat import Graph, tf
from graphsync.util.base_errors import SetupError
from graphsync.util.log import logger


class TaskServer:
    """What this task has of its host: a share of the cores, a GPU, and perhaps a server."""

    def __init__(self, layout: Layout, options: Options, infos: Sequence[host.HostInfo]) -> None:
        """`infos` describes every task's host, the workers' first."""
        self._layout, self._options = layout, options
        self._server: server.Server | None = None
        self._starting = threading.Lock()
        self._port: socket.socket | None = None
        self._devices = tf.ConfigProto()  # The options that count only on the Server.
        self.runs_sessions = False  # Whether Sessions run on it, and so reach other tasks.
        self.place_among(infos)

    @property
    def device(self) -> str:
        return self._layout.me.device if self.runs_sessions else ""

    def place_among(self, infos: Sequence[host.HostInfo]) -> None:
        rank, workers = self._layout.rank, infos[: len(self._layout.workers)]
        self.local_rank, self.local_size = 0, 1
        self._cores: float | None = None
        self.has_gpus = False
        if rank is not None and len(workers) > 1:
            neighbours = [r for r, info in enumerate(workers) if info.host == workers[rank].host]
            self.local_rank, self.local_size = neighbours.index(rank), len(neighbours)
            self._cores = host.cores_for(workers[rank], workers)
            self.has_gpus = workers[rank].gpus is not None
            if self.has_gpus:
                gpu_choice.install(self.local_rank, self.local_size)
        elif self._layout.me in self._layout.ps:
            mine = infos[self._layout.tasks.index(self._layout.me)]
            if any(info.host == mine.host for info in workers):
                self._cores = host.cores_for(mine, infos)

    @property
    def has_one_core(self) -> bool:
        """Whether this task's share is a whole core, but not two."""
        return self._cores is not None and int(self._cores) == 1

    def configure(self, config: tf.ConfigProto, graph: Graph | None = None) -> tf.ConfigProto:
        """Fills in what the user has left open."""
        self._share_cores(config)
        if self._layout.me in self._layout.ps:
            config.device_count["GPU"] = 0
        if self._server is None:
            self._devices = tf.ConfigProto(
                gpu_options=config.gpu_options, device_count=config.device_count
            )
        elif self.runs_sessions and self.has_gpus and self._devices.device_count.get("GPU", 1):
            gpu_choice.check_same_gpus(config, self._devices)
        elif self.runs_sessions and self.has_gpus:
            logger.warning(
                "graphsync: shared state puts this Session on the task's server, which has no GPU. "
                "Call graphsync.init(servers=True)."
            )
        gpu_choice.configure(config, graph)
        return config

    def _share_cores(self, config: tf.ConfigProto) -> None:
        if self._cores is not None:
            share = max(1, int(self._cores))
            config.intra_op_parallelism_threads = config.intra_op_parallelism_threads or share
            # Legacy input code blocks in ops, and with one thread would wait for itself.
            config.inter_op_parallelism_threads = config.inter_op_parallelism_threads or max(
                2, share
            )

    def reserve_port(self) -> int:
        self._port = addresses.reserve_port()
        return self._port.getsockname()[1]

    def listen(self, mailbox: Mailbox | None) -> None:
        """Opens the task's port. The server starts when a Session of the owner's first comes."""
        layout = self._layout
        server.bypass_proxies(sorted({split_address(a)[0] for a in layout.addresses.values()}))
        self._allowed = forwarder.allowed_networks(self._options.extra_hosts)
        services: dict[bytes, Service] = {}
        if mailbox is not None:
            services[handshake.MAGIC] = mailbox.serve
        if layout.me in layout.tasks:
            services[forwarder.HTTP2] = forwarder.Forwarder(
                layout, mailbox, self._allowed, lambda: self._started().connect()
            ).serve
        Listener(layout).start(services)
        if self._port is not None:
            self._port.close()

    def target(self) -> str:
        """Starts the server if need be. That is put off, as the script may yet choose a GPU."""
        return self._started().target

    def _started(self) -> server.Server:
        layout = self._layout
        with self._starting:
            if self._server is None:
                if layout.tasks == [layout.me] and not layout.addresses:
                    layout.addresses = {layout.me: f"127.0.0.1:{self.reserve_port()}"}
                    self.listen(None)
                if layout.me not in layout.addresses or layout.me not in layout.tasks:
                    raise SetupError(f"{layout.me} has no TensorFlow server")
                config = self._server_config()
                is_open_to_all = any(not network.prefixlen for network in self._allowed)
                self._server = server.Server(layout, config, is_open_to_all)
                gpu_choice.fix(config)
            return self._server

    def _server_config(self) -> tf.ConfigProto:
        layout, config = self._layout, self._devices
        self._share_cores(config)
        will_run = layout.ps or self._options.servers or len(layout.tasks) == 1
        if layout.me in layout.ps or (self.has_gpus and not will_run):
            config.device_count["GPU"] = 0
            if gpus.usable():
                # So that it does not even start CUDA. Every Session on the server gains this
                # filter, so it must match no other task.
                config.device_filters.append(layout.me.device + "/device:CPU:*")
                if layout.me in layout.ps and compat.XLA_OPENS_EVERY_GPU:
                    os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gpu_choice.configure(config)
        return config
