"""Small helpers of Horovod's that scripts import."""

from __future__ import annotations

import re

from graphsync.cluster import gpus
from graphsync.compat import tf


def _executing_eagerly() -> bool:
    return bool(tf.executing_eagerly())


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return gpus.usable() is not None


def check_num_rank_power_of_2(num_rank: int) -> bool:
    return num_rank > 0 and not num_rank & (num_rank - 1)


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    ours, theirs = ([int(part) for part in re.findall(r"\d+", text)[:3]] for text in (ver, target))
    return ours >= theirs
