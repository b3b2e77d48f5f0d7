"""Compares the ranks' steps, in messages that travel beside the gradients so that a healthy step waits for none."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Collection, Sequence
from datetime import timedelta

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals as internals
from ..errors import OutOfStepError, name_ranks, who_has_what
from ..tensors import digest, raw_bytes
from .channel import Channel, Message

_CONNECT = timedelta(seconds=60)


def header_row(streams: Sequence[tuple[int, int]], routes: object, plan: int) -> list[int]:
    """What one rank says of its step. `plan` is a digest of which parameters it trains."""
    return [1, digest([seed for seed, _ in streams]), sum(step for _, step in streams), digest(routes), plan]


def send_header(channel: Channel, row: list[int]) -> Message:
    """Starts gathering every rank's row."""
    table = [[0] * len(row)] * len(channel.ranks)
    table[channel.rank] = row
    return channel.send(torch.tensor(table, device="cpu"))


def check_header(rows: dict[int, list[int]]) -> None:
    """Raises unless all ranks sent the same `header_row`."""
    ranks = list(rows)
    _, seeds, steps, routes, plans = zip(*rows.values(), strict=True)

    def sides(values: tuple[int, ...]) -> str:
        others = [rank for rank, value in zip(ranks, values, strict=True) if value != values[0]]
        return f"{name_ranks(others)} and rank {ranks[0]}" if others else ""

    if sides(seeds):
        raise OutOfStepError(
            f"{sides(seeds)} have route streams with different seeds. Load the same state dict on every rank."
        )
    if sides(steps):
        raise OutOfStepError(
            f"the ranks' route streams have counted different numbers of training forwards: "
            f"{who_has_what(ranks, steps)}. Make an extra forward in eval mode or under torch.no_grad(), "
            "and load the same state dict on every rank."
        )
    if sides(routes):
        raise OutOfStepError(
            f"{sides(routes)} took different routes or phases. All ranks must replay the same routes, accumulate "
            "the same number of batches, and hold the same logits and survival rates."
        )
    if sides(plans):
        raise OutOfStepError(
            f"{sides(plans)} train different parameters. All ranks must freeze the same ones, and call the same gates."
        )


def not_averaged(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} was unfrozen, added, replaced or cast after DistributedDataParallel wrapped the model, so its "
        "gradient is not averaged. Wrap the model again after such a change, or use router.distribute(model)."
    )


class StepCheck:
    """The two messages of each step of a stock wrapper.

    The header leaves with the first gradient, and is read after the last. The trailer says which parameters have
    a gradient. A rank reads it at once only if it lacks one that the route does not explain; else a step later.
    """

    def __init__(self, channel: Channel, count: int) -> None:
        self.channel, self._count = channel, count
        self._header: Message | None = None
        self._trailer: Message | None = None
        self._unread: Message | None = None  # The last step's trailer.
        self._stray = ""

    @staticmethod
    def connect(ddp: DistributedDataParallel, count: int) -> StepCheck | None:
        """Collective. None if the hosts cannot reach each other over gloo, which an NCCL job does not need."""
        group = ddp.process_group
        try:
            return StepCheck(Channel(group, ddp.device, internals.timeout_of(group, ddp.device), _CONNECT), count)
        except RuntimeError as problem:
            advice = "Set GLOO_SOCKET_IFNAME, or call router.verify(model) at each checkpoint"
            warnings.warn(f"the router cannot check that the ranks stay in step. {advice}. ({problem})", stacklevel=2)
            return None

    @property
    def is_open(self) -> bool:
        return self._header is not None

    def send_header(self, row: list[int], stray: str) -> None:
        """`stray` names a parameter that trains and that DDP does not know, if there is one."""
        table = torch.zeros(len(self.channel.ranks), len(row) + 1, dtype=torch.int64, device="cpu")
        table[self.channel.rank] = torch.tensor([*row, bool(stray)], device="cpu")
        self._header, self._stray = self.channel.send(table), stray

    def send_trailer(self, lacking: Collection[int], will_read: bool) -> None:
        """Marks the parameters that have a gradient here, and those that this rank trusts to have none anywhere."""
        if self._trailer is None:
            marks = bytearray(b"\1\0" * self._count)
            for index in lacking:
                marks[2 * index], marks[2 * index + 1] = 0, not will_read
            self._trailer = self.channel.send(torch.frombuffer(marks, dtype=torch.uint8).clone())

    def finish(self, read_trailer: bool) -> set[int]:
        """Raises if the ranks' steps differ. If it reads the trailer, returns the parameters that any rank used."""
        header, trailer, earlier = self._header, self._trailer, self._unread
        assert header is not None and trailer is not None
        self._header = self._trailer = self._unread = None
        rows = dict(zip(self.channel.ranks, header.receive().tolist(), strict=True))
        if strays := [rank for rank, row in rows.items() if row[-1]]:
            raise not_averaged(f"on {name_ranks(strays)}, {self._stray or 'a parameter'}")
        check_header({rank: row[:-1] for rank, row in rows.items()})
        if earlier is not None and any(map(operator.and_, *_marks(earlier))):
            raise OutOfStepError(
                "in the last step, a parameter that the route left idle got a gradient on some ranks only, so the "
                "ranks' weights now differ. Use such parameters on all ranks or on none, and load a checkpoint."
            )
        self._unread = trailer
        if internals.profiling():
            self.channel.drain()
        return {index for index, used in enumerate(_marks(trailer)[0]) if used} if read_trailer else set()


def _marks(trailer: Message) -> tuple[bytes, bytes]:
    """For each parameter, whether any rank used it, and whether any trusted that none did."""
    marks = raw_bytes(trailer.receive())
    return marks[::2], marks[1::2]
