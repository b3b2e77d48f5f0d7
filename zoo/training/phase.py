"""A run is a list of phases. The loop drives each through a `PhaseRunner`."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from zoo.runs.metrics import Row


@dataclass(frozen=True)
class Phase:
    """So many steps of one kind. The name is stored in checkpoints, and seeds the phase's generators."""

    name: str
    steps: int
    lr: float = 0.0  # 0 for a phase that trains no weights. Its steps are long, so each is logged.
    decays: bool = True  # Otherwise the learning rate stays at its peak, for a later phase to lower it.
    all_images: bool = False  # Whether it trains on the architecture split too.
    final: bool = False  # Whether it trains the model that is kept: then it validates, and may average the weights.
    keeps_start: bool = True  # Whether the weights that it starts from may be kept, if no epoch beats them.


class PhaseRunner(Protocol):
    """Takes one phase's steps on `model`."""

    model: nn.Module

    def fetch(self, step: int) -> None:
        """Reads a step's images ahead of it, so that all ranks hear of an unreadable one before any needs it."""

    def step(self, step: int) -> Row:
        """Collective. Returns the step's metrics, which may be tensors."""

    def contenders(self) -> dict[str, nn.Module]:
        """The models to validate, by the prefix of their metrics."""
        return {"val": self.model}

    def state_dict(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


def steps_in(epochs: float, per_epoch: int) -> int:
    return math.ceil(round(epochs * per_epoch, 6))
