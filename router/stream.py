"""The random stream: a seed and a step count, from which every route follows."""

import math
import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

VERSION = 2
# Hexadecimal: 1 for the version and 16 for the seed. Then version 1 has 14 for the step, and version 2 has 5 for the
# samples and 9 for the step. Both have one length, since a distributed checkpoint and an EMA load in place.
_DIGITS = 31
Position = tuple[int, int, int]  # The seed, the step, and the routes sampled since that step began.


class Stream:
    """A seed and two counts. A state dict holds them one hexadecimal digit to an element, as `16 * digit + 8`.

    That survives a cast to half precision, and weight averaging that rounds an element down, as timm's does.
    """

    def __init__(self, seed: int) -> None:
        self.set(seed % 2**64, 0)

    def set(self, seed: int, step: int, samples: int = 0) -> None:
        self._held, self._asides = (seed, step), {"sample": samples}
        self._cells: array[int] | None = None  # Shared with the last state dict, until the stream moves on.

    def position(self) -> Position:
        return (*self._held, self._asides.get("sample", 0)) if self._cells is None else _decode(self._cells)

    def get(self) -> tuple[int, int]:
        """The seed and the step, which decide the next training forward's route."""
        return self.position()[:2]

    def advance(self) -> random.Random:
        """The generator for this step's route. Python's is the same on every platform and device."""
        seed, step = self.get()
        self.set(seed, step + 1)
        return random.Random(f"{seed} {step}")

    def sample_generator(self) -> random.Random:
        """A fresh generator for `sample()`. It moves the count of samples, and not the step."""
        seed, step, samples = self.position()
        self._held, self._asides["sample"], self._cells = (seed, step), samples + 1, None
        return random.Random(f"{seed} {step} sample {samples + 1}")

    def side_generator(self) -> random.Random:
        """A fresh generator for a forward without gradients. It moves nothing that is stored."""
        seed, step = self.get()
        self._asides["no_grad"] = count = self._asides.get("no_grad", 0) + 1
        return random.Random(f"{seed} {step} no_grad {count}")

    def state(self) -> Tensor:
        """The state dict's entry, in version 1 if that can hold it. It is a view: timm's EMA copies into it."""
        seed, step, samples = self.position()
        fits = 0 < samples < 16**5 and step < 16**9
        digits = f"2{seed:016x}{samples:05x}{step:09x}" if fits else f"1{seed:016x}{step:014x}"
        cells = array("q", [16 * int(digit, 16) + 8 for digit in digits])
        if cells != self._cells and (fits or not samples):
            self._cells = cells
        return torch.frombuffer(self._cells or cells, dtype=torch.int64)

    def load(self, state: object) -> None:
        values = state.flatten().tolist() if isinstance(state, Tensor) else []
        if values and VERSION < values[0] // 16 < 16:
            raise ValueError(f"it has format version {values[0] // 16:g}, which needs a newer dynamic-zoo")
        if (
            len(values) != _DIGITS
            or not all(0 <= value < 256 for value in values)
            or not 0 < values[0] // 16 <= VERSION
        ):
            raise ValueError("it is damaged, or needs a newer dynamic-zoo; router.strip(state_dict) drops it")
        self.set(*_decode(values))


def _decode(cells: Sequence[float]) -> Position:
    digits = "".join(f"{int(cell // 16):x}" for cell in cells)
    if digits[0] == "1":
        return int(digits[1:17], 16), int(digits[17:], 16), 0
    return int(digits[1:17], 16), int(digits[22:], 16), int(digits[17:22], 16)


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
