"""What a registered name stands for, as plain data."""

from dataclasses import dataclass, field
from typing import Any

NETWORK_BUILDER = "zoo.models.network:Network"
CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR_STD = (0.2470, 0.2435, 0.2616)
CIFAR = {"num_classes": 10, "input_size": (3, 32, 32), "mean": CIFAR_MEAN, "std": CIFAR_STD, "crop_pct": 1.0}


@dataclass(frozen=True)
class Entry:
    """A model: its builder as "module:name", that builder's first arguments, and what it adds to `pretrained_cfg`.

    The builder then takes `num_classes`, `in_chans` and its own options by keyword. `options` are their defaults.
    """

    builder: str
    args: tuple[Any, ...] = ()
    cfg: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def fixed(architecture: str, num_classes: int = 1000, input_size: tuple[int, int, int] = (3, 224, 224)) -> Entry:
    """A fixed MBConv network, from the text form of its architecture."""
    return Entry(NETWORK_BUILDER, (architecture,), {"num_classes": num_classes, "input_size": input_size})
