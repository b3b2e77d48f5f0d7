"""The random stream: a seed and a step count, from which every route follows."""

import math
import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

VERSION = 1
_DIGITS = 31  # Hexadecimal: 1 for the version, 16 for the seed, 14 for the step.


class Stream:
    """A seed and a step count. A state dict holds them one hexadecimal digit to an element, as `16 * digit + 8`.

    That survives a cast to half precision, and weight averaging that rounds an element down, as timm's does.
    """

    def __init__(self, seed: int) -> None:
        self.set(seed % 2**64, 0)

    def set(self, seed: int, step: int) -> None:
        self._held = seed, step
        self._cells: array[int] | None = None  # Shared with the last state dict, until the stream moves on.
        self._asides: dict[str, int] = {}

    def get(self) -> tuple[int, int]:
        return self._held if self._cells is None else _decode(self._cells)

    def advance(self) -> random.Random:
        """The generator for this step's route. Python's is the same on every platform and device."""
        seed, step = self.get()
        self.set(seed, step + 1)
        return random.Random(f"{seed} {step}")

    def side_generator(self, purpose: str) -> random.Random:
        """A fresh generator that moves neither the stream nor the draws for another purpose."""
        seed, step = self.get()
        self._asides[purpose] = count = self._asides.get(purpose, 0) + 1
        return random.Random(f"{seed} {step} {purpose} {count}")

    def state(self) -> Tensor:
        """The state dict's entry. It is a view, as a state dict's parameters are: timm's EMA copies into it."""
        seed, step = self.get()
        cells = array("q", [16 * int(digit, 16) + 8 for digit in f"{VERSION:x}{seed:016x}{step:014x}"])
        if cells != self._cells:
            self._cells = cells
        return torch.frombuffer(self._cells, dtype=torch.int64)

    def load(self, state: object) -> None:
        values = state.flatten().tolist() if isinstance(state, Tensor) else []
        if values and VERSION < values[0] // 16 < 16:
            raise ValueError(f"it has format version {values[0] // 16:g}, which needs a newer dynamic-zoo")
        if len(values) != _DIGITS or not all(0 <= value < 256 for value in values) or values[0] // 16 != VERSION:
            raise ValueError("it is damaged; router.strip(state_dict) drops it")
        self.set(*_decode(values))


def _decode(cells: Sequence[float]) -> tuple[int, int]:
    digits = "".join(f"{int(cell // 16):x}" for cell in cells)
    return int(digits[1:17], 16), int(digits[17:], 16)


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
