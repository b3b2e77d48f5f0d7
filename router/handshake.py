"""Brings rank 0's stream to the other ranks."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from .errors import OutOfStepError, who_has_what
from .stream import Stream
from .tensors import digest

if TYPE_CHECKING:
    from .engine import Engine

T = TypeVar("T")
PATIENCE = timedelta(seconds=120)
_BRIEF = timedelta(seconds=5)
_attached: Counter[str] = Counter()


def several_ranks(group: dist.ProcessGroup | None = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    return list(range(dist.get_world_size())) if group is None else dist.get_process_group_ranks(group)


def gather(value: T, group: dist.ProcessGroup | None, device: torch.device) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(values, value, group)
    return values


class Mailbox:
    """The handshake outside DDP. It goes through the store, so it is no collective and rank 0 never waits."""

    def __init__(self, layout: list[str], group: dist.ProcessGroup | None, purpose: str = "model") -> None:
        member = isinstance(group, dist.ProcessGroup)  # `new_group` gives the other ranks a number.
        self._ranks = ranks_of(group) if member else None
        name = f"{purpose}/{digest((layout, self._ranks))}"
        _attached[name] += 1
        self._key = f"{name}/{_attached[name]}"
        self.settled = not layout or (group is not None and not member)
        self._waited = False

    def _address(self) -> tuple[dist.Store, str, int]:
        # The launcher's store outlives a restart.
        key = f"router/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._key}"
        world: Any = dist.group.WORLD
        return world.get_group_store(), key, self._ranks[0] if self._ranks else 0

    def post(self, stream: Stream) -> None:
        if several_ranks():
            store, key, first = self._address()
            if dist.get_rank() == first:
                store.set(key, "{} {}".format(*stream.get()))

    def collect(self, stream: Stream, must: bool) -> None:
        """Without `must`, a rank that hears nothing soon draws from its own seed for now."""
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


def agree(engines: list[Engine], group: dist.ProcessGroup, device: torch.device, by_store: bool = False) -> None:
    """Collective. Checks that the ranks built the same gates, and gives all the first rank's streams."""
    if by_store:  # Under `join`, a rank with no inputs is in another collective.
        for engine in engines:
            Mailbox(engine.layout(), group, "join").collect(engine.stream, must=True)
            engine.mailbox.settled = True
        return
    layout = [line for engine in engines for line in engine.layout()]
    answers = gather((layout, [engine.stream.get() for engine in engines]), group, device)
    require_same([layout for layout, _ in answers], group, "the ranks built different gates")
    adopt(engines, answers[0][1])


def adopt(engines: list[Engine], streams: list[tuple[int, int]]) -> None:
    for engine, stream in zip(engines, streams, strict=True):
        if engine.stream.get() != stream or not engine.mailbox.settled:
            engine.stream.set(*stream)
        engine.mailbox.settled = True
        engine.logits.forget()


def share_after_join(ddp: Any, source: int) -> None:
    """Ranks that ran out of inputs made fewer forwards. They take the stream of the rank whose weights they took."""
    from .engine import engines_of

    engines = engines_of(ddp.module)
    streams = [engine.stream.get() for engine in engines]
    # Through the store: under stock DDP, a rank that had no input at all never met the router, and is not here.
    world: Any = ddp.process_group
    _attached[name := f"joined/{digest(ranks_of(world))}"] += 1
    key = f"router/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_attached[name]}"
    store = world.get_group_store()
    if dist.get_rank(world) == source:
        store.set(key, " ".join(f"{seed},{step}" for seed, step in streams))
    pairs = [entry.split(b",") for entry in store.get(key).split()]
    adopt(engines, [(int(seed), int(step)) for seed, step in pairs])
