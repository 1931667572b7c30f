"""Gives a worker the GPU of its local rank, unless the script has chosen one.

Whatever makes devices first fixes which GPU is "GPU:0" for the whole process, and by default opens
them all. That may be a Session deep inside the script, or the eager context, which a Saver or a
`Dataset.map` starts before the script has shown its config. So the choice is made at those moments.
"""

from __future__ import annotations

from typing import Any, Callable

from graphsync import compat
from graphsync.compat import Graph, tf
from graphsync.util.base_errors import SetupError

# TensorFlow's complaints of a second choice. Before 2.4, XLA is the first to notice.
_REMAPPED = ("being mapped to multiple", "not supported by XLA service", "XLA_GPU_JIT device")

_place: tuple[int, int] | None = None  # The local rank and size, once the hooks are in.
_fixed: str | None = None  # The visible_device_list with which devices have been made.
_eager_has_no_gpu = False


def install(local_rank: int, local_size: int) -> None:
    global _place
    if _place is None:
        compat.wrap_session_init(_open_session)
        compat.wrap_list_local_devices(_list_local_devices)
        compat.wrap_eager_start(_start_eager)
    _place = local_rank, local_size


def configure(config: tf.ConfigProto, graph: Graph | None = None) -> None:
    """Fills in the worker's GPU, if the config names none. This starts CUDA."""
    options, count = config.gpu_options, config.device_count.get("GPU", 1)
    if _place is None or count == 0:
        return
    physical = tf.config.experimental.list_physical_devices("GPU")
    if physical and not options.visible_device_list:
        wants_many = count > 1 or len(options.experimental.virtual_devices) > 1
        chosen = _choose(wants_many or _names_a_second_gpu(graph))
        options.visible_device_list = chosen
        if not chosen:
            config.device_count["GPU"] = 0
    if 0 < len(physical) < _place[1] and not options.per_process_gpu_memory_fraction:
        options.allow_growth = True  # Or the first to come takes all of a GPU that may be shared.


def _choose(wants_many: bool = False) -> str:
    """A visible_device_list, which is empty for no GPU."""
    assert _place is not None
    if _fixed is not None:
        return _fixed
    settings = tf.config.experimental
    physical, visible = settings.list_physical_devices("GPU"), settings.get_visible_devices("GPU")
    is_settled = compat.eager_has_started() and not _eager_has_no_gpu
    is_virtual = any(map(settings.get_virtual_device_configuration, visible))
    if visible == physical and not (wants_many or is_settled or is_virtual):
        visible = physical[_place[0] % max(1, len(physical)) :][:1]
    return ",".join(str(physical.index(gpu)) for gpu in visible)


def _names_a_second_gpu(graph: Graph | None) -> bool:
    if graph is None:
        return False
    specs = map(tf.DeviceSpec.from_string, {op.device for op in graph.get_operations()})
    return any(spec.device_type == "GPU" and spec.device_index for spec in specs)


def fix(config: tf.ConfigProto) -> None:
    """Notes that devices have been made with this config."""
    global _fixed
    if _fixed is None and config.device_count.get("GPU", 1):
        _fixed = config.gpu_options.visible_device_list or None


def _make_devices(make: Callable[[Any], Any], given: Any, graph: Graph | None) -> Any:
    config = tf.ConfigProto()
    config.CopyFrom(compat.default_session_config() if given is None else given)
    if given is None and not config.gpu_options.experimental.virtual_devices:
        config.gpu_options.visible_device_list = ""  # It lists all GPUs, which is no choice.
        del config.device_count["GPU"]
    is_ours = not config.gpu_options.visible_device_list
    configure(config, graph)
    try:
        result = make(config)
    except tf.errors.OpError as error:
        if not any(complaint in error.message for complaint in _REMAPPED):
            raise
        if is_ours:  # The script has opened the GPUs before init.
            return make(given)
        raise SetupError(
            f"visible_device_list={config.gpu_options.visible_device_list!r} comes too late: "
            "TensorFlow has opened another GPU already. Choose the GPU right after init(), with "
            "tf.config.set_visible_devices or CUDA_VISIBLE_DEVICES."
        ) from error
    fix(config)
    return result


def _open_session(
    open_session: Callable[[Any], None], target: Any, graph: Graph, config: tf.ConfigProto
) -> None:
    if not isinstance(graph, (tf.Graph, type(None))):
        return open_session(config)  # TensorFlow has the complaint.
    graph = graph or tf.get_default_graph()
    if _eager_has_no_gpu:
        # tf.py_function computes in the eager context, on the device of its op.
        for op in graph.get_operations():
            if op.type == "EagerPyFunc":
                spec = tf.DeviceSpec.from_string(op.device).replace(
                    device_type="CPU", device_index=0
                )
                compat.set_device(op, spec.to_string())
    if target or not isinstance(config, (tf.ConfigProto, type(None))):
        return open_session(config)  # A server has its devices already.
    _make_devices(open_session, config, graph)


def _list_local_devices(list_devices: Callable[[Any], Any], config: tf.ConfigProto) -> Any:
    return _make_devices(list_devices, config, None)


def _start_eager(start: Callable[[], None], needs_gpu: bool) -> None:
    """A graph-mode script that is yet to choose gets an eager context that opens no GPU."""
    global _eager_has_no_gpu, _fixed
    settings = tf.config.experimental
    physical = settings.list_physical_devices("GPU")
    is_open = _fixed is None and settings.get_visible_devices("GPU") == physical
    if physical and is_open and not needs_gpu:
        with compat.gpus_hidden_from_eager():
            start()
        _eager_has_no_gpu = True
        return
    chosen = _choose()
    settings.set_visible_devices([physical[int(n)] for n in chosen.split(",") if n], "GPU")
    start()
    _fixed = chosen or None


def check_same_gpus(config: tf.ConfigProto, server_config: tf.ConfigProto) -> None:
    """Refuses a Session on this task's server that asks for other GPUs than that has."""
    asked, fixed = (c.gpu_options.visible_device_list for c in (config, server_config))
    if asked.replace(" ", "") not in ("", fixed.replace(" ", "") or "0"):
        raise SetupError(
            f"the config asks for visible_device_list={asked!r}, but this task's TensorFlow server "
            f"has started with {fixed!r}. With a ps or servers=True, choose the GPU before "
            "init(), with CUDA_VISIBLE_DEVICES or tf.config.set_visible_devices."
        )
