"""Averages the gradients of one backward pass, in chunks, while it runs.

Two host messages frame it. The header proves that the ranks are about to send the same tensors. The trailer
says where the backward departed from the forecast; a rank waits for it only if it saw a departure itself. A chunk
leaves early only with a gradient for each of its parameters, so the trailer can strike out those that no rank used.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import torch_internals as internals
from ...errors import OutOfStepError, name_ranks
from ...tensors import digest
from ..channel import Channel, Message
from ..step_check import header_row, send_header
from .buckets import Buckets
from .header import JOINED, merge_plans, read_header
from .index import ActiveSet, ParameterIndex

_USED, _RESEND = 1, 2  # A parameter's entry in the trailer.
_WENT_ON, _WAITED, _NEEDS_MORE, _FAILED = range(4)  # A rank's entry.


@dataclass
class ReducerState:
    """What a wrapper keeps from one reduction to the next."""

    index: ParameterIndex
    group: dist.ProcessGroup
    channel: Channel
    buckets: Buckets
    divide_by_all: bool = True  # Under `join`: rather than by the ranks that still have inputs.
    unused: set[int] = field(default_factory=set)  # Forecast, but found to get no gradient on any rank.
    trailer: Message | None = None  # The last one, if this rank has not read it.


@dataclass
class _Chunk:
    """A bucket: parameters whose gradients travel in one all-reduce, once those in `waits_for` have arrived."""

    indices: list[int]
    waits_for: set[int]
    views: list[Tensor] = field(default_factory=list)
    work: dist.Work | None = None


class Reduction:
    """The all-reduces of one backward pass."""

    def __init__(self, state: ReducerState, active: ActiveSet, due: set[int], buffers: bool, joined: bool = False):
        """`active` covers the accumulation window, and `due` the part whose gradients are still to come."""
        self._state, self._parameters, self._active = state, state.index.parameters, active
        self._planned = active.parameters - state.unused
        self._reads_trailer = len(self._planned) < len(active.parameters)
        self._buffers = sorted(active.buffers) if buffers else []
        self._sends_buffers, self._own_strides = buffers, True
        state.buckets.open(self._parameters)
        # Logits come last: the latency loss and the gates may reach them in separate passes.
        logits = self._planned & state.index.logits
        self._chunks = self._split(self._planned - logits, due)
        self._early = len(self._chunks)
        self._chunks += self._split(logits, due)
        self._chunk_of = {index: chunk for chunk in self._chunks for index in chunk.indices}
        self._sent = 0
        self._stale: set[int] = set()  # Changed after their chunk left.
        # Time for the header to travel. A count, not a poll, keeps the order of collectives equal on all ranks.
        self._head_start = len(self._planned & due) // 4
        self._divisor = len(state.channel.ranks)
        streams = [engine.stream.get() for engine in state.index.engines]
        plan = sorted(active.parameters), len(self._planned), self._buffers, [ran for *_, ran in active.pairs]
        row = JOINED if joined else header_row(streams, active.routes, digest((plan, state.buckets.digest)))
        self._header: Message | None = send_header(state.channel, row)
        self._anyone_joined = False

    def _split(self, indices: set[int], due: set[int]) -> list[_Chunk]:
        return [_Chunk(chunk, due.intersection(chunk)) for chunk in self._state.buckets.split(indices)]

    def on_gradient(self, index: int) -> None:
        chunk = self._chunk_of.get(index)
        if chunk is None or self._parameters[index].grad is None:
            return
        if chunk.work is not None:
            self._stale.add(index)
        chunk.waits_for.discard(index)
        self._head_start -= 1
        while self._head_start <= 0 and self._sent < self._early and not self._chunks[self._sent].waits_for:
            self._read_header()
            if self._chunks:
                self._send(self._chunks[self._sent])
                self._sent += 1

    @torch.no_grad()
    def _send(self, chunk: _Chunk) -> None:
        flat, chunk.views = self._state.buckets.take(chunk.indices, self._own_strides)
        grads = [self._parameters[index].grad for index in chunk.indices]
        present = [(view, grad) for view, grad in zip(chunk.views, grads, strict=True) if grad is not None]
        if len(present) < len(grads):
            flat.zero_()
        internals.copy_each(present)
        chunk.work = dist.all_reduce(flat.div_(self._divisor), group=self._state.group, async_op=True)

    def _receive(self, chunk: _Chunk, skip: set[int]) -> None:
        assert chunk.work is not None
        chunk.work.wait()  # On CUDA the stream waits, not the host.
        copies = []
        for index, view in zip(chunk.indices, chunk.views, strict=True):
            if index not in skip:
                parameter = self._parameters[index]
                if (grad := parameter.grad) is None:
                    parameter.grad = grad = torch.empty_like(parameter)
                copies.append((grad, view))
        internals.copy_each(copies)

    def _read_header(self) -> None:
        if self._header is None:
            return
        state, header, self._header = self._state, self._header, None
        try:
            if state.trailer is not None:
                trailer, state.trailer = state.trailer, None
                self._check_ranks(trailer.receive()[-len(state.channel.ranks) :].tolist())
            plans = read_header(state.channel, header)
            differ = len(set(plans.values())) > 1
            buffers = merge_plans(state.channel, state.index, self._active, plans) if differ else set()
        except OutOfStepError:
            self._chunks, self._early, self._divisor = [], 0, 0  # No rank goes on with this reduction.
            raise
        self._anyone_joined = len(plans) < self._divisor
        if differ or self._anyone_joined:
            # No forecast holds for all ranks, and a joined one has none. So the trailer says what to send.
            self._planned, self._chunks, self._chunk_of, self._early, self._reads_trailer = set(), [], {}, 0, True
            self._buffers = sorted(buffers) if self._sends_buffers and not self._anyone_joined else []
            self._own_strides = False
            self._divisor = self._divisor if state.divide_by_all else len(plans)

    def _check_ranks(self, states: list[int]) -> None:
        ranks = self._state.channel.ranks
        if _FAILED in states and set(states) != {_FAILED}:
            failed = name_ranks(rank for rank, status in zip(ranks, states, strict=True) if status == _FAILED)
            raise OutOfStepError(f"a backward pass raised on {failed} and not on the others, which used its gradients")
        if _NEEDS_MORE in states and _WENT_ON in states:
            odd = name_ranks(rank for rank, status in zip(ranks, states, strict=True) if status == _NEEDS_MORE)
            raise OutOfStepError(
                f"on {odd} alone, a parameter that the route leaves idle got a gradient, or a reentrant checkpoint "
                "gave one a second gradient. Use such parameters on all ranks or on none, and use_reentrant=False."
            )

    @torch.no_grad()
    def finish(self, changed: set[int], failed: bool = False, cautious: bool = False) -> None:
        """Sends the rest and writes the averages. `changed` got a gradient on this rank since the last reduction.

        A `cautious` rank reads the trailer even if it saw no departure.
        """
        self._read_header()
        if not self._divisor:
            return
        state, count, unsent = self._state, len(self._parameters), self._chunks[self._sent :]
        used = {index for index in changed if self._parameters[index].grad is not None}
        lacking = {index for chunk in unsent for index in chunk.indices} - used
        resend = set() if failed else (used - self._planned) | self._stale
        waits = not failed and (self._reads_trailer or cautious or bool(resend or lacking))
        marks = bytearray([_USED] * count + [_WENT_ON] * len(state.channel.ranks))
        if waits:
            for index in lacking:
                marks[index] = 0
            for index in resend:
                marks[index] = _RESEND
        marks[count + state.channel.rank] = _FAILED if failed else _NEEDS_MORE if resend else int(waits)
        trailer = state.channel.send(torch.frombuffer(marks, dtype=torch.uint8).clone())
        unused: set[int] = set()
        if lacking and waits:
            answer = trailer.receive().tolist()
            unused = {index for index in lacking if not answer[index]}
            for chunk in unsent:
                chunk.indices = [index for index in chunk.indices if index not in unused]
            self._chunks = [chunk for chunk in self._chunks if chunk.indices]
        for chunk in self._chunks[self._sent :]:
            self._send(chunk)
        buffers = self._broadcast_buffers()
        if waits:
            answer = trailer.receive().tolist()
            self._check_ranks(answer[count:])
            resend = {index for index in range(count) if answer[index] == _RESEND}
            if not self._anyone_joined:
                state.unused = (state.unused | unused) - resend
        else:
            state.trailer = trailer
            if internals.profiling():
                state.channel.drain()
        more = self._split(resend, set())
        for chunk in more:
            self._send(chunk)
        for chunk in self._chunks:
            if failed and chunk.work is not None:
                chunk.work.wait()
            else:
                self._receive(chunk, resend)
        for chunk in more:
            self._receive(chunk, set())
        state.buckets.close()
        for work, flat, tensors in buffers:
            work.wait()
            if state.channel.rank:
                internals.unflatten_into(flat, tensors)

    def _broadcast_buffers(self) -> list[tuple[Any, Tensor, list[Tensor]]]:
        """Starts sending rank 0's buffers of the layers that ran. Stock DDP sends all, and delays each forward."""
        kinds: dict[object, list[Tensor]] = {}
        for index in self._buffers:
            owner, name = self._state.index.buffers[index]
            if (buffer := owner[name]) is not None:
                # Through `.data`, since a backward still to come may have saved it.
                kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
        flats = [(internals.flatten(tensors), tensors) for tensors in kinds.values()]
        source, group = self._state.channel.ranks[0], self._state.group
        return [(dist.broadcast(flat, source, group, async_op=True), flat, tensors) for flat, tensors in flats]
