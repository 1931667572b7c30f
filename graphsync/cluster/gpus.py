"""Which GPU each worker gets, and whether that allows NCCL."""

from __future__ import annotations

import ctypes
from typing import Any, Sequence

from graphsync.errors import SetupError
from graphsync.tf_compat import tf


def visible() -> list[str]:
    """The UUIDs of the cards that TensorFlow can use here, in its order. It creates no device.

    Numbers would not do: under Slurm or Ray, every task may see another card as number 0.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = len(tf.config.experimental.list_physical_devices("GPU"))
    if not count or cuda.cuInit(0):
        return []
    # Only the newer call tells the MIG slices of one card apart.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    cards = []
    for number in range(count):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), number) or get_uuid(uuid, device):
            return []
        cards.append(uuid.raw.hex())
    return cards


def obstacle_to_nccl(cards: Sequence[Sequence[str]], hosts: Sequence[str]) -> str | None:
    """Given each worker's visible cards and its host: why NCCL cannot run, if it cannot."""
    owners: dict[str, int] = {}
    for rank, (seen, host) in enumerate(zip(cards, hosts)):
        if not seen:
            return f"worker {rank} sees no GPU"
        owner = owners.setdefault(seen[hosts[:rank].count(host) % len(seen)], rank)
        if owner != rank:
            return f"there are more workers than GPUs, so workers {owner} and {rank} share one"
    return None


def assign(config: Any, count: int, local_rank: int, local_size: int) -> None:
    """Narrows a worker's config to its own card, unless the user has chosen."""
    options = config.gpu_options
    if count > 1 and not options.visible_device_list:
        options.visible_device_list = str(local_rank % count)
    if 0 < count < local_size:
        # The first to come would otherwise take all the memory of a card that may be shared.
        options.allow_growth = options.allow_growth or not options.per_process_gpu_memory_fraction


def check_same_cards(asked: str, fixed: str) -> None:
    """Whatever makes devices first fixes them for the process, and the Server has."""
    if asked.replace(" ", "") != fixed.replace(" ", "") and (asked, fixed) != ("0", ""):
        raise SetupError(
            f"the config asks for visible_device_list={asked!r}, but this task's TensorFlow server "
            f"has started with {fixed!r}. Choose the cards with CUDA_VISIBLE_DEVICES instead."
        )
