"""Small messages between the ranks' hosts, on a gloo group of their own: no device waits for them."""

import os
import secrets
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import OutOfStepError, name_ranks
from ..handshake import gather, ranks_of

_LATE = timedelta(seconds=1)
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_inherited: list[object] = []


class Channel:
    """The gloo group of one wrapper, whose only collective is an asynchronous maximum."""

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta, connect: timedelta | None = None
    ) -> None:
        """Collective: all ranks connect, or all raise. `timeout` limits a message's wait, and `connect` this one."""
        self.rank, self.ranks, self.timeout = dist.get_rank(group), ranks_of(group), timeout
        # Not `new_group`, which ranks outside `group` would have to call too.
        name = gather(secrets.token_hex(8), group, device)[0]
        self.store = dist.PrefixStore(f"router/{name}", group.get_group_store())
        problem, limit = "", connect or timeout + 5 * _LATE
        try:
            self._gloo: Any = dist.ProcessGroupGloo(self.store, self.rank, len(self.ranks), limit)
        except RuntimeError as error:
            problem = str(error) or "no connection"
        # Also so that no rank drops its channel while another is still connecting.
        if problem := max(gather(problem, group, device)):
            raise RuntimeError(problem)
        self._options = dist.AllreduceOptions()
        self._options.reduceOp, self._options.timeout = dist.ReduceOp.MAX, timeout + 5 * _LATE
        self._sent = 0
        self._last: dist.Work | None = None
        _channels.add(self)

    def send(self, values: Tensor) -> "Message":
        """Starts taking the maximum of `values` over the ranks."""
        self._sent += 1
        self._last = self._gloo.allreduce([values], self._options)
        return Message(self, self._sent, values, self._last)

    def drain(self) -> None:
        """Waits briefly for the last message: one in flight when Python exits would abort the process."""
        if self._last is not None:
            with suppress(RuntimeError):
                self._last.wait(2 * _LATE)


def _after_fork() -> None:
    """Keeps a child, such as a loader's worker, from ever freeing a gloo group: it would join threads that it lacks."""
    for channel in list(_channels):
        _inherited.append((channel, channel._last))
        channel._last = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Message:
    """One collective in flight. If it times out, the ranks that never came are named."""

    def __init__(self, channel: Channel, number: int, values: Tensor, work: dist.Work) -> None:
        self._channel, self._number, self._values, self._work = channel, number, values, work

    def _arrives(self, within: timedelta) -> bool:
        try:
            self._work.wait(within)
        except RuntimeError:
            return False
        return True

    def receive(self) -> Tensor:
        channel, began = self._channel, time.monotonic()
        if self._arrives(_LATE):
            return self._values
        # Each rank that waits says so in the store. Those that never do are the ones to name.
        with suppress(RuntimeError):
            channel.store.set(f"waiting/{channel.rank}", str(self._number))
        if self._arrives(max(channel.timeout - _LATE, _LATE)):
            return self._values
        waited = time.monotonic() - began
        time.sleep(1.5 * _LATE.total_seconds())
        absent = [rank for index, rank in enumerate(channel.ranks) if index != channel.rank and not self._waits(index)]
        timed_out = waited >= channel.timeout.total_seconds() - 0.1
        who = name_ranks(absent) if absent else "the others"
        raise OutOfStepError(
            f"rank {channel.ranks[channel.rank]} waited {waited:.0f} s for {who} "
            f"to average gradients, {'which is the timeout' if timed_out else 'and lost the connection'}. A rank has "
            "stopped, or makes fewer backward passes. Stop together with router.any_rank, use join() for uneven "
            "inputs, or allow a long pause with distribute(model, timeout=...)."
        )

    def _waits(self, index: int) -> bool:
        store, key = self._channel.store, f"waiting/{index}"
        try:
            return store.check([key]) and int(store.get(key)) >= self._number
        except RuntimeError:  # The store went with its rank.
            return False
