"""Keeps a TFRecord file whole when every worker writes it, as BERT does before it trains.

Equal records can have different bytes, so writers must not share a file. Nor can the chief write
for all, as the hosts may not share a disk. So each writes a hidden file, and renames it.
"""

from __future__ import annotations

import os
import uuid
from typing import Any

from graphsync.auto import meeting, report


def open_writer(original: Any, self: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    final = os.path.realpath(os.fsdecode(path))
    folder, name = os.path.split(final)
    # The others are URLs, devices, pipes, and paths that TensorFlow will refuse in its own words.
    if not (os.access(folder, os.W_OK) and (os.path.isfile(final) or not os.path.exists(final))):
        return original(self, path, *args, **kwargs)
    report.say(
        "every worker writes this TFRecord file, and the last replaces the others'. If each writes "
        "its own shard, put its rank in the file's name"
    )
    hidden = os.path.join(folder, f".{name[:100]}.{uuid.uuid4().hex}")
    original(self, hidden, *args, **kwargs)
    self._graphsync_paths = hidden, final


def publish(original: Any, self: Any) -> None:
    original(self)
    if "_graphsync_paths" in vars(self):
        with meeting.inside():
            os.replace(*vars(self).pop("_graphsync_paths"))


def close(original: Any, self: Any, *args: Any) -> Any:
    """Many scripts leave it to the writer's end."""
    if "_graphsync_paths" in vars(self):
        self.close()
    else:
        return original(self, *args)
