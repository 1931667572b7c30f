"""The one port that a task opens. Other tasks and TensorFlow's clients both come to it."""

from __future__ import annotations

import socket
import threading
import time
from typing import Callable

from graphsync.cluster import sockets
from graphsync.cluster.layout import Layout, split_address
from graphsync.util.base_errors import SetupError

OPENING_BYTES = 8
_MOST_UNPROVEN = 128  # Each takes a thread and a descriptor. The oldest gives way, and may retry.
_PROOF_SECS = 20

# It calls its second argument once the peer is proven, and then keeps the thread.
Service = Callable[[socket.socket, Callable[[], None]], None]


class Listener:
    """Hands each connection to the service that its first bytes ask for."""

    def __init__(self, layout: Layout) -> None:
        address = layout.addresses[layout.me]
        port = split_address(address)[1]
        try:
            self._socket = sockets.bound(port)
            self._socket.listen(4096)
        except OSError as error:
            raise SetupError(
                f"{layout.me} cannot listen at {address} ({error.strerror}): port {port} is "
                "probably taken, perhaps by a task left over from an earlier run. End that "
                "process, or choose another port."
            ) from None
        self._unproven: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        self._room = threading.Semaphore(_MOST_UNPROVEN)

    def start(self, services: dict[bytes, Service]) -> None:
        self._services = services
        threading.Thread(target=self._accept, name="graphsync-listener", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection = sockets.not_for_children(self._socket.accept()[0])
            except OSError:  # The peer has gone already, or the process is out of descriptors.
                time.sleep(0.01)
                continue
            with self._lock:
                if len(self._unproven) == _MOST_UNPROVEN:
                    sockets.hang_up(next(iter(self._unproven)))
            self._room.acquire()
            with self._lock:
                self._unproven[connection] = None
            name = "graphsync-connection"
            threading.Thread(target=self._serve, args=[connection], name=name, daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        def settle() -> None:
            connection.settimeout(None)
            with self._lock:
                if connection in self._unproven:
                    del self._unproven[connection]
                    self._room.release()

        try:
            connection.settimeout(_PROOF_SECS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            service = self._services.get(sockets.receive(connection, OPENING_BYTES))
            if service is not None:
                service(connection, settle)
        except OSError:
            pass  # Whether a task has died is for the liveness monitor to say.
        finally:
            settle()
            connection.close()
