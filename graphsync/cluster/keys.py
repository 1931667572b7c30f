"""The secret by which the tasks of a job know each other."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

from graphsync.cluster import sockets
from graphsync.cluster.layout import Layout
from graphsync.util.base_errors import SetupError

VARIABLE = "GRAPHSYNC_KEY"
FILE = "~/.graphsync/key"
_SHORTEST = 16
_MAKE_ONE = "`openssl rand -hex 32` makes one"


class Key(NamedTuple):
    secret: bytes
    advice: str  # For when a peer has another.


def new() -> Key:
    """A random key, for a launcher to hand out."""
    return Key(secrets.token_bytes(32), "Some other program has taken that port.")


def find(layout: Layout) -> Key:
    """The key of a cluster that no launcher has started."""
    if all(layout.host_of(task) == "localhost" for task in layout.addresses):
        if sockets.kernel_tells_users():
            # A shared key would let a stranger here pass our proofs on to another host, where the
            # same user runs a job at the same addresses.
            return new()._replace(advice="Another user has taken that port: choose another.")
    same = f"give every task the same {VARIABLE} ({_MAKE_ONE})"
    if os.environ.get(VARIABLE, "").strip():
        advice = f"This task has {VARIABLE} set: {same}."
        return Key(_checked(os.fsencode(os.environ[VARIABLE]), VARIABLE), advice)
    path = Path(os.path.expanduser(FILE))
    try:
        secret = _read_or_make(path)
    except OSError as error:  # Tasks of one host need none.
        return new()._replace(advice=f"This task cannot keep a key in {path} ({error}): {same}.")
    return Key(
        secret,
        f"This task's key is in {path}. Copy that file to {FILE} on the job's other hosts, "
        f"readable by you alone; or {same}.",
    )


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # Tasks that start together must all end up with one key, and never see half of it.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    status = path.stat()
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise SetupError(
            f"other users can get at the key in {path}, and with it could run code as you. "
            "Delete the file on every host, so that a new key is made, and copy that one with "
            "`scp -p`."
        )
    return _checked(path.read_bytes(), str(path))


def _checked(secret: bytes, source: str) -> bytes:
    if len(secret.strip()) < _SHORTEST:
        raise SetupError(
            f"the key in {source} could be guessed: it needs {_SHORTEST} characters or more "
            f"({_MAKE_ONE})"
        )
    return secret.strip()
