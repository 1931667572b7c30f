"""What the script has set for its process and its Session, and which card each worker gets."""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple, Sequence

from graphsync import compat
from graphsync.auto import environment
from graphsync.compat import Graph, Method, tf


class Settings(NamedTuple):
    """What an executor needs, to compute as the chief does."""

    config: bytes
    variables: Mapping[str, str | None]  # Of the environment. None is one that has been removed.
    switches: Mapping[str, bool]
    cards: Sequence[int]  # Those that the script has named. A single one is the chief's.

    @classmethod
    def of(cls, config: tf.ConfigProto, cards: Sequence[int]) -> Settings:
        return cls(config.SerializeToString(), environment.changes(), compat.switches(), cards)

    def adopt(self, local_rank: int) -> tf.ConfigProto:
        """Makes them this process's own. Returns the config for its Session."""
        environment.apply(self.variables)
        compat.set_switches(self.switches)
        config = tf.ConfigProto.FromString(self.config)
        config.allow_soft_placement, config.log_device_placement = True, False
        del config.session_inter_op_thread_pool[:]
        cards = list(self.cards)
        if len(cards) == 1:
            cards += [card for card in range(len(physical_gpus())) if card not in cards]
        config.gpu_options.visible_device_list = (
            str(cards[local_rank % len(cards)]) if cards else ""
        )
        return config


def physical_gpus() -> list[tf.config.PhysicalDevice]:
    return tf.config.experimental.list_physical_devices("GPU")


def _named_gpus(graph: Graph) -> set[int]:
    specs = map(tf.DeviceSpec.from_string, {op.device for op in graph.get_operations()})
    return {spec.device_index or 0 for spec in specs if spec.device_type == "GPU"}


def with_own_card(
    given: tf.ConfigProto | None, graph: Graph, shares_host: bool
) -> tuple[tf.ConfigProto, list[int]]:
    """The config for the chief's Session on a host with GPUs, and `Settings.cards`."""
    config = tf.ConfigProto()
    config.CopyFrom(compat.default_session_config() if given is None else given)
    options, physical = config.gpu_options, physical_gpus()
    visible = [physical.index(gpu) for gpu in tf.config.experimental.get_visible_devices("GPU")]
    if given is None:  # TensorFlow's own lists all the visible cards, which is no choice.
        options.visible_device_list = ""
        if visible:
            del config.device_count["GPU"]
    cards = [int(card) for card in options.visible_device_list.split(",") if card.strip()]
    if len(cards) == 1 and shares_host:  # It may be an executor's.
        cards, options.visible_device_list = [], ""
    if not cards and len(visible) < len(physical):  # The eager context may have opened these.
        cards = visible
    named = _named_gpus(graph)
    if len(named) <= 1 and physical and config.device_count.get("GPU", 1):
        # Whichever GPU the graph names, it is placed on the one that the chief has.
        config.allow_soft_placement = True
        if cards or named - {0}:
            options.visible_device_list = str(cards[0] if cards else 0)
    return config, cards


def is_one_card(listing: str | None) -> bool:
    return listing is not None and listing.strip() not in ("", "-1") and "," not in listing


def ignore_choice_of_one_card(original: Method, self: object, key: str, value: str) -> None:
    """Replaces `os.environ.__setitem__`, so that the script cannot choose a single card.

    The card that a script names may be an executor's.
    """
    if not (self is os.environ and key == environment.CARDS and is_one_card(value)):
        original(self, key, value)
