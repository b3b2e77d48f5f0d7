"""The header: a message that compares the ranks' steps, and travels while the backward pass runs."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..errors import OutOfStepError, name_ranks, who_has_what
from ..tensors import digest
from .channel import Channel

_INVERT = bytes(range(255, -1, -1))
TRAINS, BYPASSES, JOINED, CHANGED = range(4)


class Step(NamedTuple):
    """What one rank says of its step. Each field travels as 32 bits."""

    seeds: int = 0  # A digest of the route streams' seeds.
    draws: int = 0  # The routes that they have drawn.
    routes: int = 0  # A digest of this step's.
    status: int = TRAINS
    parameters: int = 0  # A digest of what the backend needs to be the same about them.
    forwards: int = 0  # Those through the wrapper since the last reduction.
    dropped: int = 0  # Those of them that no backward pass has reached.
    order: int = 0  # A digest of the order in which the gradients will come.
    pairs: int = 0  # How many the two-path estimator drew.
    sampled: int = 0  # A digest of those whose choice ran.


_FORMAT = struct.Struct(f"<{len(Step._fields)}I")


def step_of(streams: Sequence[tuple[int, int]], routes: object, **more: int) -> Step:
    return Step(digest([seed for seed, _ in streams]), sum(step for _, step in streams), digest(routes), **more)


class Header:
    """Finds out where the ranks' steps differ, in a message whose size does not grow with the number of ranks.

    It holds each byte and its complement, so that the maximum over the ranks also gives the minimum.
    """

    def __init__(self, channel: Channel, step: Step, marks: Sequence[int] = ()) -> None:
        """Sends it. `marks` are further numbers to compare, of 16 bits."""
        self._channel, self._step = channel, Step(*(value % 2**32 for value in step))
        data = _FORMAT.pack(*self._step) + array("H", marks).tobytes()
        self._message = channel.send_bytes(data + data.translate(_INVERT))

    @cached_property
    def _bounds(self) -> tuple[bytes, bytes]:
        answer = self._message.receive_bytes()
        return answer[len(answer) // 2 :].translate(_INVERT), answer[: len(answer) // 2]

    def differences(self) -> set[str]:
        """The fields that are not the same on all ranks. Waits for the message."""
        least, most = map(_FORMAT.unpack_from, self._bounds)
        return {name for name, low, high in zip(Step._fields, least, most, strict=True) if low != high}

    def common_marks(self) -> set[int]:
        """The places at which all ranks have the same mark, other than 0."""
        least, most = (array("H", bound[_FORMAT.size :]) for bound in self._bounds)
        return {place for place, low in enumerate(least) if low and low == most[place]}

    def steps(self) -> dict[int, Step]:
        """Each rank's step. If they differ in more than their order this is a collective, for after the backward."""
        if self.differences() <= {"order"}:
            return dict.fromkeys(self._channel.ranks, self._step)
        return {rank: Step(*row) for rank, row in self._channel.gather(self._step).items()}

    def check(self) -> None:
        require_same_route(self.steps())


def sides(steps: dict[int, Step], field: str) -> str:
    """For example "rank 2 and rank 0", if they differ in this field; else nothing."""
    (first, value), *rest = ((rank, getattr(step, field)) for rank, step in steps.items())
    others = [rank for rank, other in rest if other != value]
    return f"{name_ranks(others)} and rank {first}" if others else ""


def require_same_route(steps: dict[int, Step]) -> None:
    if who := sides(steps, "seeds"):
        raise OutOfStepError(f"{who} have route streams with different seeds. Load the same state dict on every rank.")
    if sides(steps, "draws"):
        raise OutOfStepError(
            f"the ranks' route streams have counted different numbers of training forwards: "
            f"{who_has_what(list(steps), [step.draws for step in steps.values()])}. Make an extra forward in eval "
            "mode or under torch.no_grad(), and load the same state dict on every rank."
        )
    if who := sides(steps, "routes"):
        raise OutOfStepError(
            f"{who} took different routes or phases. All ranks must replay the same routes, accumulate "
            "the same number of batches, and hold the same logits and survival rates."
        )
