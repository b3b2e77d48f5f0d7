"""Brings rank 0's stream to the other ranks through the process group's store, and compares what ranks hold."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from itertools import zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import OutOfStepError, who_has_what
from .stream import Stream
from .tensors import digest

T = TypeVar("T")
PATIENCE = timedelta(seconds=120)
_BRIEF = timedelta(seconds=5)
_uses: Counter[str] = Counter()
_local = ContextVar("local", default=False)


def several_ranks(group: dist.ProcessGroup | None = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    return list(range(dist.get_world_size())) if group is None else dist.get_process_group_ranks(group)


def gather(value: T, group: dist.ProcessGroup | None, device: torch.device) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(values, value, group)
    return values


def next_key(name: str) -> str:
    """`name` with a count of its uses, which is the same on ranks that make the same calls."""
    _uses[name] += 1
    return f"{name}/{_uses[name]}"


def store_key(key: str) -> str:
    """`key` within this attempt of the job: the launcher's store outlives a restart."""
    return f"router/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{key}"


@contextmanager
def local_models() -> Iterator[None]:
    """Models attached inside are this rank's alone: they wait for no seed, and take no key from later models."""
    token = _local.set(True)
    try:
        yield
    finally:
        _local.reset(token)


class Mailbox:
    """The store key at which the first rank leaves a model's stream. It is no collective, and rank 0 never waits."""

    def __init__(self, layout: list[str], group: dist.ProcessGroup | None, purpose: str = "model") -> None:
        layout = [] if _local.get() else layout
        member = isinstance(group, dist.ProcessGroup)  # `new_group` gives the other ranks a number.
        self._ranks = ranks_of(group) if member else None
        self._key = next_key(f"{purpose}/{digest((layout, self._ranks))}")
        self.settled = not layout or (group is not None and not member)
        self._waited = False

    def _address(self) -> tuple[dist.Store, str, int]:
        world: Any = dist.group.WORLD
        return world.get_group_store(), store_key(self._key), self._ranks[0] if self._ranks else 0

    def post(self, stream: Stream) -> None:
        if several_ranks():
            store, key, first = self._address()
            if dist.get_rank() == first:
                store.set(key, "{} {}".format(*stream.get()))

    def collect(self, stream: Stream, must: bool) -> None:
        """Takes the first rank's stream. Without `must`, a rank that hears nothing soon keeps its own for now."""
        if self.settled or not several_ranks():
            return
        store, key, first = self._address()
        if dist.get_rank() == first:
            self.post(stream)
        else:
            if not must and self._waited and not store.check([key]):
                return
            self._waited = True
            try:
                store.wait([key], PATIENCE if must else _BRIEF)
            except RuntimeError:
                if not must:
                    return
                raise OutOfStepError(
                    f"rank {dist.get_rank()} waited {PATIENCE.total_seconds():g} s for rank {first}'s seed. Either "
                    f"rank {first} built other gates or attached fewer such models, or it does not train this one: "
                    "then say which ranks do, with router.attach(model, group=...)."
                ) from None
            stream.set(*map(int, store.get(key).split()))
        self.settled = True


def require_same(lists: Sequence[Sequence[str]], group: dist.ProcessGroup | None, problem: str) -> None:
    """Raises at the first entry in which the ranks' lists differ."""
    for entries in zip_longest(*lists, fillvalue="nothing"):
        if len(set(entries)) > 1:
            raise OutOfStepError(f"{problem}: {who_has_what(ranks_of(group), entries)}")
