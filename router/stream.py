"""The random stream: a seed and a step count, from which every route follows."""

import math
import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

VERSION = 1
_LENGTH = 16  # The version, 8 bytes of seed, 7 of step.


class Stream:
    """Stored one byte to an element, so that the seed survives being averaged or cast to half precision."""

    def __init__(self, seed: int) -> None:
        self.set(seed % 2**64, 0)

    def set(self, seed: int, step: int) -> None:
        # A new array each time: a state dict taken earlier keeps its value.
        self._cells = array("q", [VERSION, *seed.to_bytes(8, "little"), *step.to_bytes(7, "little")])
        self._asides: dict[str, int] = {}

    def get(self) -> tuple[int, int]:
        cells = bytes(self._cells.tolist())
        return int.from_bytes(cells[1:9], "little"), int.from_bytes(cells[9:], "little")

    def advance(self) -> random.Random:
        """The generator for this step's route. Python's is the same on every platform and device."""
        seed, step = self.get()
        self.set(seed, step + 1)
        return random.Random(f"{seed} {step}")

    def aside(self, purpose: str) -> random.Random:
        """A fresh generator that moves neither the stream nor the draws for another purpose."""
        seed, step = self.get()
        self._asides[purpose] = count = self._asides.get(purpose, 0) + 1
        return random.Random(f"{seed} {step} {purpose} {count}")

    def state(self) -> Tensor:
        """A view, as a state dict's parameters are: timm's EMA copies into it."""
        return torch.frombuffer(self._cells, dtype=torch.int64)

    def load(self, state: object) -> None:
        values = state.flatten().tolist() if isinstance(state, Tensor) else []
        if values and values[0] >= VERSION + 0.5:
            raise ValueError(f"it has format version {values[0]:g}, which needs a newer dynamic-zoo")
        if len(values) != _LENGTH or not all(0 <= value < 255.5 for value in values) or round(values[0]) != VERSION:
            raise ValueError("it is damaged; router.strip(state_dict) drops it")
        cells = bytes(round(value) for value in values)
        self.set(int.from_bytes(cells[1:9], "little"), int.from_bytes(cells[9:], "little"))


def softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def pick(weights: Sequence[float], uniform: float) -> int:
    """An index with probability proportional to its weight; never one of weight 0."""
    left = uniform * sum(weights)
    for index, weight in enumerate(weights):
        left -= weight
        if left < 0:
            return index
    return max(range(len(weights)), key=weights.__getitem__)
