"""Small messages between the ranks' hosts. No device waits for them, and they keep no order with the job's collectives.

They travel over what the job has already shown to work: gloo if its process group has that backend, and otherwise
the store through which its ranks found each other.
"""

import os
import secrets
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import OutOfStepError, name_ranks
from ..handshake import gather, ranks_of
from ..tensors import raw_bytes

_LATE = timedelta(seconds=1)
_CONNECT = timedelta(seconds=20)
_KEPT = 16  # Answers that stay in the store. No rank is more than a step, or five messages, behind another.
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_inherited: list[object] = []


class Channel:
    """One wrapper's line between the hosts. Its only collective is an asynchronous elementwise maximum."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        """Collective. `timeout` limits the wait for a message."""
        self.rank, self.ranks, self.timeout = dist.get_rank(group), ranks_of(group), timeout
        name = gather(secrets.token_hex(8), group, device)[0]
        self.store = dist.PrefixStore(f"router/{name}", group.get_group_store())
        self.gloo: Any = None
        if "gloo" in dist.get_backend_config(group):
            with suppress(RuntimeError):  # Not `new_group`, which ranks outside `group` would have to call too.
                self.gloo = dist.ProcessGroupGloo(self.store, self.rank, len(self.ranks), _CONNECT)
            # Also so that no rank drops its channel while another is still connecting.
            if not all(gather(self.gloo is not None, group, device)):
                self.gloo = None
        self.last_work: dist.Work | None = None
        self._sent = 0
        _channels.add(self)

    def send(self, values: Tensor) -> "Message":
        """Starts taking the maximum of `values` over the ranks."""
        self._sent += 1
        return (_StoreMessage if self.gloo is None else _GlooMessage)(self, self._sent, values)

    def send_bytes(self, values: bytes | bytearray) -> "Message":
        return self.send(torch.frombuffer(bytearray(values), dtype=torch.uint8).clone())

    def gather(self, row: Sequence[int]) -> dict[int, list[int]]:
        """Each rank's row of numbers, none of them negative, by its rank in the job."""
        table = torch.zeros(len(self.ranks), len(row), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(row, device="cpu")
        return dict(zip(self.ranks, self.send(table).receive().tolist(), strict=True))

    def first_and_last(self, flags: Sequence[bool]) -> list[tuple[int, int]]:
        """For each flag, the lowest and the highest rank in the job that set it. Some rank must have."""
        count = len(self.ranks)
        claims = [(count - self.rank, self.rank) if flag else (0, 0) for flag in flags]
        answer = self.send(torch.tensor(claims, dtype=torch.int32, device="cpu")).receive().tolist()
        return [(self.ranks[count - first], self.ranks[last]) for first, last in answer]

    def drain(self) -> None:
        """Waits briefly for the last message: one in flight when Python exits would abort the process."""
        if self.last_work is not None:
            with suppress(RuntimeError):
                self.last_work.wait(2 * _LATE)


def _after_fork() -> None:
    """Keeps a child, such as a loader's worker, from ever freeing a gloo group: it would join threads that it lacks."""
    for channel in list(_channels):
        _inherited.append((channel, channel.last_work))
        channel.last_work = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Message:
    """One maximum in flight. If it times out, the ranks that never came are named."""

    def __init__(self, channel: Channel, number: int, values: Tensor) -> None:
        self._channel, self._number, self._values = channel, number, values

    def _arrives(self) -> bool:
        """Waits for the maximum, and leaves it in `_values`."""
        raise NotImplementedError

    def _present(self) -> set[int]:
        """The ranks of the group that came to a message which did not arrive."""
        raise NotImplementedError

    def receive(self) -> Tensor:
        channel, began = self._channel, time.monotonic()
        if self._arrives():
            return self._values
        waited, present = time.monotonic() - began, {channel.rank}
        with suppress(RuntimeError):  # The store may have gone with its rank.
            present |= self._present()
        absent = [rank for index, rank in enumerate(channel.ranks) if index not in present]
        timed_out = waited >= channel.timeout.total_seconds() - 0.1
        who = name_ranks(absent) if absent else "the others"
        raise OutOfStepError(
            f"rank {channel.ranks[channel.rank]} waited {waited:.0f} s for {who} "
            f"to average gradients, {'which is the timeout' if timed_out else 'and lost the connection'}. A rank has "
            "stopped, or makes fewer backward passes. Stop together with router.any_rank, use join() for uneven "
            "inputs, put a backward pass that one rank makes alone under no_sync(), or allow a long pause with "
            "distribute(model, timeout=...)."
        )

    def receive_bytes(self) -> bytes:
        return raw_bytes(self.receive())


class _GlooMessage(Message):
    """An all-reduce on the channel's own gloo group."""

    def __init__(self, channel: Channel, number: int, values: Tensor) -> None:
        super().__init__(channel, number, values)
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, channel.timeout + 5 * _LATE
        self._work = channel.last_work = channel.gloo.allreduce([values], options)

    def _arrives(self) -> bool:
        channel = self._channel
        with suppress(RuntimeError):
            return self._work.wait(_LATE)
        with suppress(RuntimeError):  # Each rank that waits says so. Those that never do are the ones to name.
            channel.store.set(f"waiting/{channel.rank}", str(self._number))
        with suppress(RuntimeError):
            return self._work.wait(max(channel.timeout - _LATE, _LATE))
        return False

    def _present(self) -> set[int]:
        time.sleep(1.5 * _LATE.total_seconds())
        store, keys = self._channel.store, (f"waiting/{index}" for index in range(len(self._channel.ranks)))
        return {index for index, key in enumerate(keys) if store.check([key]) and int(store.get(key)) >= self._number}


class _StoreMessage(Message):
    """Each rank adds its values to a log in the store. The last to do so takes the maximum, and leaves it there."""

    def __init__(self, channel: Channel, number: int, values: Tensor) -> None:
        super().__init__(channel, number, values)
        store: Any = channel.store
        self._log, self._answer, count = f"{number}/log", f"{number}/answer", f"{number}/count"
        store.append(self._log, raw_bytes(values) + channel.rank.to_bytes(8, "little"))
        self._is_known = store.add(count, 1) == len(channel.ranks)
        if self._is_known:
            rows = torch.frombuffer(bytearray(store.get(self._log)), dtype=values.dtype).view(len(channel.ranks), -1)
            self._values = rows[:, : values.numel()].amax(0).view(values.shape)
            store.set(self._answer, raw_bytes(self._values))
            for key in (self._log, count, f"{number - _KEPT}/answer"):
                store.delete_key(key)

    def _arrives(self) -> bool:
        if not self._is_known:
            with suppress(RuntimeError):
                self._channel.store.wait([self._answer], self._channel.timeout)
                answer = bytearray(self._channel.store.get(self._answer))
                self._values = torch.frombuffer(answer, dtype=self._values.dtype).view(self._values.shape)
                self._is_known = True
        return self._is_known

    def _present(self) -> set[int]:
        store, size = self._channel.store, self._values.nbytes + 8
        log = store.get(self._log) if store.check([self._log]) else b""
        return {int.from_bytes(log[end - 8 : end], "little") for end in range(size, len(log) + 1, size)}
