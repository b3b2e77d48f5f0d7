"""Brings rank 0's stream to the other ranks through the process group's store, and compares what ranks hold."""

import json
import time
import weakref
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
from .stream import Position, Stream
from .tensors import digest

T = TypeVar("T")
PATIENCE = timedelta(seconds=120)
_BRIEF = timedelta(seconds=5)
_uses: Counter[str] = Counter()
_local = ContextVar("local", default=False)
_starts: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, int]] = weakref.WeakKeyDictionary()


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


def _store() -> dist.Store:
    world: Any = dist.group.WORLD
    return world.get_group_store()


def start_of(writer: int) -> int:
    """How many times rank `writer` has started, which keeps its keys apart from those of earlier attempts.

    The launcher's store outlives a restart, and its restart count differs between nodes. So each rank counts its own
    starts in the store. A reader notes the count that it sees, and after its own restart asks for a higher one.
    """
    world: Any = dist.group.WORLD
    known, store, counter = _starts.setdefault(world, {}), _store(), f"router/starts/{writer}"
    if writer == dist.get_rank():
        return known.get(writer) or known.setdefault(writer, store.add(counter, 1))
    seen = f"{counter}/seen by/{dist.get_rank()}"
    least = known.get(writer) or known.setdefault(writer, store.add(seen, 0) + 1)
    store.set(seen, str(count := store.add(counter, 0)))
    return max(count, least)


def write(key: str, streams: Sequence[Stream]) -> None:
    """Leaves the streams' positions in the store."""
    _store().set(f"router/{start_of(dist.get_rank())}/{key}", json.dumps([stream.position() for stream in streams]))


def read(key: str, writer: int, patience: timedelta) -> list[Position] | None:
    """What rank `writer` wrote in this attempt of the job. None if it does not come in time."""
    deadline, pause = time.monotonic() + patience.total_seconds(), 0.002
    while not _store().check([address := f"router/{start_of(writer)}/{key}"]):
        if time.monotonic() >= deadline:
            return None
        time.sleep(pause := min(2 * pause, 0.5))
    return [tuple(position) for position in json.loads(_store().get(address))]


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

    @property
    def _first(self) -> int:
        return self._ranks[0] if self._ranks else 0

    def post(self, stream: Stream) -> None:
        if several_ranks() and dist.get_rank() == self._first:
            write(self._key, [stream])

    def collect(self, stream: Stream, must: bool) -> None:
        """Takes the first rank's stream. Without `must`, a rank that hears nothing soon keeps its own for now."""
        if self.settled or not several_ranks():
            return
        if dist.get_rank() == (first := self._first):
            self.post(stream)
        else:
            found = read(self._key, first, PATIENCE if must else _BRIEF * (not self._waited))
            self._waited = True
            if found is None and must:
                raise OutOfStepError(
                    f"rank {dist.get_rank()} waited {PATIENCE.total_seconds():g} s for rank {first}'s seed. Either "
                    f"rank {first} built other gates or attached fewer such models, or it does not train this one: "
                    "then say which ranks do, with router.attach(model, group=...)."
                )
            if found is None:
                return
            stream.set(*found[0])
        self.settled = True


def require_same(lists: Sequence[Sequence[str]], group: dist.ProcessGroup | None, problem: str) -> None:
    """Raises at the first entry in which the ranks' lists differ."""
    for entries in zip_longest(*lists, fillvalue="nothing"):
        if len(set(entries)) > 1:
            raise OutOfStepError(f"{problem}: {who_has_what(ranks_of(group), entries)}")
