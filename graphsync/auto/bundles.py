"""Finds where a tensor's bytes lie in a checkpoint. TensorFlow's own reader does not tell.

The index is a table in LevelDB's format. It maps each key to a BundleEntryProto, and the empty key
to a BundleHeaderProto.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from graphsync import compat
from graphsync.compat import tf

_FOOTER_BYTES = 48


class Place(NamedTuple):
    path: str
    offset: int


def place_of(prefix: str, key: bytes) -> Place | None:
    """Where the tensor with that key begins, or None if it was saved in slices."""
    with tf.io.gfile.GFile(prefix + ".index", "rb") as file:
        table = file.read()
    (_, _, *index), _ = _varints(table, len(table) - _FOOTER_BYTES, 4)
    entries: dict[bytes, bytes] = {}
    for _, handle in _entries(table, *index):
        entries.update(_entries(table, *_varints(handle, 0, 2)[0]))
    header = compat.BundleHeaderProto.FromString(entries[b""])
    entry = compat.BundleEntryProto.FromString(entries[key])
    if entry.slices:
        return None
    return Place(f"{prefix}.data-{entry.shard_id:05}-of-{header.num_shards:05}", entry.offset)


def _entries(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values in one block of a checkpoint's index.

    Each key shares its beginning with the one before. None is compressed.
    """
    block = table[offset : offset + size]
    end = size - 4 * (1 + int.from_bytes(block[-4:], "little"))  # Its restart points follow.
    key, place = b"", 0
    while place < end:
        (shared, own, length), place = _varints(block, place, 3)
        key = key[:shared] + block[place : place + own]
        place += own + length
        yield key, block[place - length : place]


def _varints(data: bytes, place: int, count: int) -> tuple[list[int], int]:
    """So many numbers, and the place after them."""
    numbers = []
    for _ in range(count):
        number, shift, has_more = 0, 0, True
        while has_more:
            number |= (data[place] & 0x7F) << shift
            has_more = data[place] >= 0x80
            place, shift = place + 1, shift + 7
        numbers.append(number)
    return numbers, place
