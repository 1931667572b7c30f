"""Finds the host's GPUs without starting CUDA, and tells whether the workers can each have one.

Starting CUDA would fix CUDA_VISIBLE_DEVICES, which scripts often set after `init`. NVML does not.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_uint, c_void_p
from typing import Any, NamedTuple, Sequence

from graphsync.compat import tf

# The tests compare these with nvml.h.
DECLARATIONS: dict[str, list[Any]] = {
    "nvmlDeviceGetCount_v2": [POINTER(c_uint)],
    "nvmlDeviceGetHandleByIndex_v2": [c_uint, POINTER(c_void_p)],
    "nvmlDeviceGetUUID": [c_void_p, c_char_p, c_uint],
    "nvmlInit_v2": [],
    "nvmlShutdown": [],
    "nvmlSystemGetDriverVersion": [c_char_p, c_uint],
}
SHARING_FIX = (
    "NCCL needs a GPU for each worker: start fewer workers on the host, or let each choose its own"
)


class Gpus(NamedTuple):
    """A process's view of its host's GPUs. The lists of UUIDs are None if NVML does not tell."""

    driver: str
    installed: Sequence[str] | None
    visible: Sequence[str] | None


def find() -> Gpus | None:
    """This host's GPUs, or None if it has none or CUDA_VISIBLE_DEVICES hides them all."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None

    def succeeds(name: str, *arguments: Any) -> bool:
        function = getattr(nvml, name, None)
        if function is not None:
            function.argtypes = DECLARATIONS[name]
        return function is not None and function(*arguments) == 0

    def text(name: str, *arguments: Any) -> str:
        buffer = ctypes.create_string_buffer(96)
        return buffer.value.decode() if succeeds(name, *arguments, buffer, len(buffer)) else ""

    if not succeeds("nvmlInit_v2"):
        return None
    driver, count, handle = text("nvmlSystemGetDriverVersion"), c_uint(), c_void_p()
    installed = None
    if succeeds("nvmlDeviceGetCount_v2", byref(count)):
        installed = [
            text("nvmlDeviceGetUUID", handle)
            for index in range(count.value)
            if succeeds("nvmlDeviceGetHandleByIndex_v2", index, byref(handle))
        ]
    succeeds("nvmlShutdown")
    visible = _visible(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return None if visible == [] else Gpus(driver, installed, visible)


def usable() -> Gpus | None:
    return find() if tf.test.is_built_with_cuda() else None


def _visible(installed: list[str] | None, setting: str | None) -> list[str] | None:
    """The installed GPUs that a setting of CUDA_VISIBLE_DEVICES leaves.

    As in CUDA, an entry is a number or the start of a UUID, and a wrong one ends the list.
    """
    if setting is None:
        return installed
    visible = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break
        if installed is None or entry.startswith("MIG-"):
            return None
        found = [u for i, u in enumerate(installed) if entry == str(i) or u.startswith(entry)]
        if len(found) != 1:
            break
        visible += found
    return visible


def sharing(uuids: Sequence[str | None]) -> str | None:
    """Says which workers share a GPU, from each one's UUID where it is known."""
    owners: dict[str, int] = {}
    for rank, uuid in enumerate(uuids):
        if uuid is not None and owners.setdefault(uuid, rank) != rank:
            return f"workers {owners[uuid]} and {rank} share a GPU. {SHARING_FIX}"
    return None


def lack(views: Sequence[Gpus | None], hosts: Sequence[str]) -> str | None:
    """Why no choice of GPUs would give each worker its own."""
    by_host: dict[str, list[Any]] = {}
    for rank, (view, host) in enumerate(zip(views, hosts)):
        if view is None:
            return (
                f"worker {rank} sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES there, and "
                "that its TensorFlow is built for CUDA"
            )
        by_host.setdefault(host, []).append(view.installed)
    for host, lists in by_host.items():
        if None not in lists and len(set().union(*lists)) < len(lists):
            return f"{host.split()[0]} has more workers than GPUs. {SHARING_FIX}"
    return None


def sharing_by_default(views: Sequence[Gpus | None], hosts: Sequence[str]) -> str | None:
    """Which workers will share a GPU, unless the script chooses others."""
    seen = [view and view.visible for view in views]
    local_ranks = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    return sharing([s[n % len(s)] if s else None for s, n in zip(seen, local_ranks)])
