"""The schedule of progressive shrinking (Cai et al., 2020): the largest network trains first, and smaller ones join.

Smaller kernels join first, then fewer blocks, then fewer channels, each one option at a time. `done` is the share of
the training that is over.
"""

from collections.abc import Sequence
from typing import Literal

Dimension = Literal["kernel", "depth", "expansion"]

# When each dimension starts to shrink, and how many smaller networks a step trains from then on (as the authors' do).
# One learning-rate schedule spans them all, so the last starts early enough to have some of it left.
STAGES: dict[Dimension, tuple[float, int]] = {"kernel": (0.2, 1), "depth": (0.35, 2), "expansion": (0.55, 4)}
_SPAN = 0.1  # Within which all of a dimension's options have joined.


def smallest(dimension: Dimension, options: Sequence[float], done: float) -> float:
    """The smallest of the rising `options` that has joined."""
    smaller = len(options) - 1
    joined = sum(done >= round(STAGES[dimension][0] + _SPAN * at / smaller, 9) for at in range(smaller))
    return options[smaller - joined]


def students(done: float) -> int:
    """How many random networks a step trains beside the largest."""
    return max((count for start, count in STAGES.values() if done >= start), default=0)
