"""Each end of a connection proves that it belongs to the job, before anything else is read.

    caller    MAGIC, a nonce, its place, the place of the task that it wants, the cluster's digest
    listener  MAGIC, a nonce, the cluster's digest, a proof
    caller    a proof

A proof is an HMAC of all that came before it, so it fits no other connection, task or cluster. An
end that the kernel knows to be this user's, on this host, needs none.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
import socket
import struct

from graphsync.cluster import sockets
from graphsync.cluster.keys import Key
from graphsync.cluster.layout import Layout, Task

MAGIC = b"gsync/1\n"
_HELLO = struct.Struct("!8s16sII16s")
_NONCE_BYTES, _DIGEST_BYTES, _PROOF_BYTES = 16, 16, 32
NOT_OURS = (
    "something answers there that has not called graphsync.init(), such as a bare TensorFlow "
    "server or SageMaker's own ps. Every task must run the script and call init(); or leave the ps "
    "out of the cluster."
)


class Stranger(Exception):
    """The other end is not in this job."""


class OtherCluster(Stranger):
    """The peer belongs to another job. It may be left over from an earlier run."""


class Handshake:
    def __init__(self, layout: Layout, key: Key) -> None:
        self._key, self._me = key, layout.me
        self._tasks = layout.tasks + sorted(set(layout.addresses) - set(layout.tasks))
        described = repr([(task, layout.addresses[task]) for task in layout.tasks])
        self._digest = hashlib.sha256(described.encode()).digest()[:_DIGEST_BYTES]

    def call(self, connection: socket.socket, task: Task) -> None:
        places = map(self._tasks.index, (self._me, task))
        hello = _HELLO.pack(MAGIC, secrets.token_bytes(_NONCE_BYTES), *places, self._digest)
        connection.sendall(hello)
        if sockets.receive(connection, len(MAGIC)) != MAGIC:
            raise Stranger(NOT_OURS)
        reply = sockets.receive(connection, _NONCE_BYTES + _DIGEST_BYTES)
        self._check(connection, b"listener", hello + reply, reply[_NONCE_BYTES:])
        connection.sendall(self._proof(b"caller", hello + reply))

    def answer(self, connection: socket.socket) -> Task:
        """Completes the handshake on a connection whose MAGIC has been read.

        Returns who has called.
        """
        hello = MAGIC + sockets.receive(connection, _HELLO.size - len(MAGIC))
        _, _, caller, wanted, digest = _HELLO.unpack(hello)
        is_for_me = wanted == self._tasks.index(self._me) and caller < len(self._tasks)
        reply = secrets.token_bytes(_NONCE_BYTES)
        reply += self._digest if is_for_me else bytes(_DIGEST_BYTES)
        connection.sendall(MAGIC + reply + self._proof(b"listener", hello + reply))
        self._check(connection, b"caller", hello + reply, digest if is_for_me else b"")
        return self._tasks[caller]

    def _proof(self, role: bytes, said: bytes) -> bytes:
        return hmac.digest(self._key.secret, role + said, "sha256")

    def _check(self, connection: socket.socket, role: bytes, said: bytes, digest: bytes) -> None:
        proof = sockets.receive(connection, _PROOF_BYTES)
        if digest != self._digest:
            raise OtherCluster(
                "it describes the cluster differently. All tasks of a job must list the same "
                "addresses, in the same order."
            )
        if not hmac.compare_digest(proof, self._proof(role, said)):
            if not sockets.is_this_users(*sockets.ends(connection)):
                raise Stranger(f"it does not have this job's key. {self._key.advice}")
