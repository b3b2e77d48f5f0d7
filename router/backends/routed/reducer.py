"""Averages the gradients of one backward pass. Two messages between the hosts frame it.

The header leaves as the pass begins. It compares the ranks' steps, and finds the gradients that come at the same place
on every rank. Those are all-reduced while the pass runs. The trailer follows the pass, and says which other gradients
any rank has. So each collective is one that all ranks have agreed on, and all start it at the same point.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, pairwise, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node

from ... import torch_internals as internals
from ...errors import OutOfStepError, name_ranks
from ...tie import Grads
from ..channel import Channel
from ..step_check import JOINED, Header, Step
from .buckets import Bucket, Layouts
from .buffers import Buffers
from .forecast import forecast
from .header import share_pairs, training_ranks
from .index import Pair, ParameterIndex
from .optimizers import OptimizerWatch
from .transfer import CommHook, Sender, average_sparse

_TRAINABLE, _SPARSE, _DENSE = 1, 2, 3  # What the trailer says of a gradient that has not left.
_WORTH_A_BROADCAST = 2**18  # Bytes. Below that, another collective costs more than the traffic that it saves.


@dataclass
class ReducerState:
    """What a wrapper keeps from one reduction to the next."""

    index: ParameterIndex
    layouts: Layouts
    buffers: Buffers
    group: dist.ProcessGroup
    channel: Channel
    caps: list[int]  # The buckets' sizes, from the last back. The last is small, since nothing hides its all-reduce.
    reduce_dtype: torch.dtype | None
    hook: CommHook | None = None
    divide_by_all: bool = True  # Under `join`: rather than by the ranks that still have inputs.
    sparse: set[int] = field(default_factory=set)
    guards: dict[int, tuple[Node, Any]] = field(default_factory=dict)  # Accumulators that call `before_gradient`.
    optimizers: OptimizerWatch = field(default_factory=OptimizerWatch)
    running: "Reduction | None" = None

    def drop_guards(self) -> None:
        while self.guards:
            self.guards.popitem()[1][1].remove()


@dataclass
class Window:
    """What this rank has done since the last reduction: one backward pass, or several under `no_sync`."""

    changed: set[int] = field(default_factory=set)  # The parameters that autograd reached.
    kept: set[int] | None = None  # Those that had a gradient before.
    streams: set[torch.Stream] = field(default_factory=set)


class Reduction:
    """The collectives of one backward pass."""

    def __init__(
        self, state: ReducerState, window: Window, step: Step, pairs: list[Pair], roots: list[Node], buffers: bool
    ) -> None:
        """Sends the header. `roots` are the nodes on the model's outputs, none of which has run."""
        self._state, self._window, self._pairs, self._parameters = state, window, pairs, state.index.parameters
        self._sends_buffers, self._joined = buffers and len(state.channel.ranks) > 1, step.status == JOINED
        self._sender = Sender(
            state.group, state.reduce_dtype, len(state.channel.ranks), window.kept or (), window.streams
        )
        self._coming, marks = self._forecast(roots if state.layouts.nbytes > state.caps[0] else [])
        step = step._replace(parameters=state.layouts.digest, order=hash(tuple(self._coming)))
        self._header = Header(state.channel, step, marks)
        if self._sends_buffers:
            state.buffers.before_backward()
        self._backward_id = internals.backward_id()
        self._lock = threading.Lock()  # Each device has an autograd thread.
        self._head_start = state.caps[0]  # Bytes that must come before the header is read and anything leaves.
        self._planned: list[list[int]] | None = None  # The buckets that leave during the pass.
        self._waits_for: list[set[int]] = []
        self._arrived: set[int] = set()
        self._sent: list[Bucket] = []
        self._bucket_of: dict[int, Bucket] = {}  # For the gradients that have left.
        self._stale: set[int] = set()  # Those of them that have grown since.
        self.overlaps = bool(self._coming)

    def _forecast(self, roots: list[Node]) -> tuple[list[int], list[int]]:
        state, marks = self._state, [0] * len(self._parameters)
        arrivals = {i: a for i, a in forecast(roots, state.index.numbers).items() if i not in state.sparse}
        for index, (node, place) in arrivals.items():
            marks[index] = place
            if index not in state.guards or state.guards[index][0] is not node:
                state.guards[index] = node, node.register_prehook(partial(_guard, weakref.ref(state), index))
        return list(arrivals), marks

    def _plan(self) -> list[list[int]]:
        """Waits for the header, and cuts the gradients that all ranks are sure of into buckets."""
        state, differences = self._state, self._header.differences()
        common = self._header.common_marks() if self._coming and differences <= {"order", "sampled"} else set()
        self._layouts = state.layouts.plain if "parameters" in differences or state.hook else state.layouts.own
        if state.hook is None:
            order = sorted(common, reverse=True) if "order" in differences else [i for i in self._coming if i in common]
            planned = state.layouts.split(order, state.caps)
        else:
            order = []
            whole = [common.issuperset(bucket) for bucket in state.hook.buckets[:-1]]
            planned = state.hook.buckets[: [*whole, False].index(False)]
        # A gradient that travels alone waits for the next one, by when autograd has let go of it.
        following = dict(pairwise(order))
        self._waits_for = [{*b, following.get(b[0], b[0])} if len(b) == 1 else set(b) for b in planned]
        # Another rank reads its header later, if it has fewer gradients of its own. The first bucket waits for that.
        lacking = state.caps[0]
        for index in chain.from_iterable(planned):
            self._waits_for[0].add(index)
            if (lacking := lacking - self._layouts[index].nbytes) <= 0:
                return planned
        return []

    def before_gradient(self, index: int, has_gradient: bool) -> None:
        """Called before autograd adds to a gradient. A reentrant checkpoint may add to one that is on its way."""
        if not has_gradient:
            self.after_gradient(index)
        elif index in self._bucket_of:
            with self._lock, torch.no_grad():
                if not (parameter := self._parameters[index]).is_cpu:
                    self._window.streams.add(torch.accelerator.current_stream(parameter.device))
                self._sender.receive(self._bucket_of[index])
                self._stale.add(index)  # The average is the same on all ranks, so averaging again keeps it.

    def after_gradient(self, index: int) -> None:
        if internals.backward_id() != self._backward_id:  # From a reentrant checkpoint, and so not the one forecast.
            return
        with self._lock:
            self._arrived.add(index)
            if self._planned is None:
                self._head_start -= self._state.layouts.own[index].nbytes
                if self._head_start > 0:
                    return
                self._planned = self._plan()
            while len(self._sent) < len(self._planned) and self._waits_for[len(self._sent)] <= self._arrived:
                self._send_planned(self._planned[len(self._sent)])

    @torch.no_grad()
    def _send_planned(self, indices: list[int]) -> None:
        bucket = Bucket(indices, self._parameters, self._layouts)
        grads = [None if (grad := p.grad) is None or grad.is_sparse else grad for p in bucket.parameters]
        if (hook := self._state.hook) is None:
            self._sender.average(bucket, grads)
        else:
            self._sender.call_hook(bucket, grads, hook, len(self._sent))
        self._sent.append(bucket)
        self._bucket_of |= {index: bucket for index, grad in zip(indices, grads, strict=True) if grad is not None}

    @torch.no_grad()
    def finish(self, failed: bool = False) -> None:
        """Sends the rest, and writes the averages. If the pass `failed`, only matches the others' collectives."""
        state, count = self._state, len(self._parameters)
        planned = self._plan() if self._planned is None else self._planned
        for indices in planned[len(self._sent) :]:
            self._send_planned(indices)
        steps = training_ranks(self._header)
        share_pairs(state.channel, steps, self._pairs)
        if not state.divide_by_all:
            self._sender.divisor = len(steps)
        claims = bytes(len(state.buffers.layers))
        if self._sends_buffers:
            claims = state.buffers.claims(self._window.changed, state.channel.rank == 0)
        flags = bytes([failed, not failed and not self._joined])
        trailer = state.channel.send_bytes(flags + self._marks() + claims).receive_bytes()
        if trailer[0]:
            return self._abandon(failed, others_went_on=bool(trailer[1]))
        carried, late, best = trailer[2 : 2 + count], trailer[2 + count : 2 + 2 * count], trailer[2 + 2 * count :]
        end_broadcast = state.buffers.broadcast(claims, best, state.channel, state.group)
        self._average_late(late, set(compress(range(count), carried)))
        end_broadcast()

    def _marks(self) -> bytearray:
        """For each parameter, whether a bucket has carried its gradient; then what kind it has still to send."""
        parameters, count = self._parameters, len(self._parameters)
        marks = bytearray(2 * count)
        for index in self._bucket_of:
            marks[index] = 1
        if self._state.hook is not None:
            marks[count:] = bytes(_TRAINABLE * parameter.requires_grad for parameter in parameters)
        for index in (self._window.changed - self._bucket_of.keys()) | self._stale:
            if (grad := parameters[index].grad) is not None:
                marks[count + index] = _SPARSE if grad.is_sparse else _DENSE
        return marks

    def _abandon(self, failed: bool, others_went_on: bool) -> None:
        for bucket in self._sent:
            self._sender.receive(bucket)
        if others_went_on:
            ranks = name_ranks(rank for rank, (flag,) in self._state.channel.gather([failed]).items() if flag)
            raise OutOfStepError(
                f"a backward pass raised on {ranks} and not on the others. Clear the gradients on every rank to go on."
            )

    def _average_late(self, marks: bytes, carried: set[int]) -> None:
        state, flying = self._state, list(self._sent)
        marked = list(compress(range(len(marks)), marks))[::-1]
        sparse = [index for index in marked if marks[index] == _SPARSE and index not in carried]
        state.sparse.update(sparse)
        dense = [index for index in marked if marks[index] == _DENSE or (marks[index] == _SPARSE and index in carried)]
        state.sparse.difference_update(dense)
        early = {index for bucket in flying for index in bucket.indices}
        if not early.isdisjoint(dense):  # Sent again, on top of their averages.
            self._land(flying, carried)
            flying.clear()
        used = carried.union(dense)
        if state.hook is not None:
            flying += self._call_hook(state.hook, marked, used)
            dense = [index for index in dense if index in early]
        for holder, indices in self._split_by_holder(dense):
            flying.append(bucket := Bucket(indices, self._parameters, self._layouts))
            self._sender.average(bucket, list(map(_dense_gradient, bucket.parameters)), holder)
        self._land(flying, used)
        for index in sparse:
            average_sparse(self._parameters[index], state.channel, state.group, self._sender.divisor)

    def _land(self, buckets: list[Bucket], used: set[int]) -> None:
        for bucket in buckets:
            self._sender.receive(bucket)
            filled = bucket.fill_absent(used)
            if not self._joined:
                self._state.optimizers.expect(parameter for parameter in filled if not parameter.requires_grad)

    def _call_hook(self, hook: CommHook, trainable: list[int], used: set[int]) -> list[Bucket]:
        """Gives the hook the rest of its buckets, with new ones for parameters that have begun to train."""
        known = self._state.sparse.union(*hook.buckets)
        new = [index for index in trainable if index not in known]
        hook.buckets += self._state.layouts.split(new, self._state.caps[-1:], singly=False)
        buckets = [Bucket(indices, self._parameters, self._layouts) for indices in hook.buckets[len(self._sent) :]]
        for number, bucket in enumerate(buckets, len(self._sent)):
            grads = [_dense_gradient(self._parameters[index]) if index in used else None for index in bucket.indices]
            self._sender.call_hook(bucket, grads, hook, number)
        return buckets

    def _split_by_holder(self, indices: list[int]) -> list[tuple[int | None, list[int]]]:
        """Buckets, each with the rank that alone has its gradients, if one does. The ranks take turns to send."""
        state = self._state

        def is_large(part: Sequence[int]) -> bool:
            return sum(self._layouts[index].nbytes for index in part) >= _WORTH_A_BROADCAST

        held: dict[int | None, list[int]] = {}
        if len(state.channel.ranks) > 1 and is_large(indices):
            holders = state.channel.first_and_last([self._parameters[index].grad is not None for index in indices])
            for index, (first, last) in zip(indices, holders, strict=True):
                if first == last:
                    held.setdefault(first, []).append(index)
            held = {holder: part for holder, part in held.items() if is_large(part)}
            alone = set(chain.from_iterable(held.values()))
            indices = [index for index in indices if index not in alone]
        held[None] = indices
        turns = ([(rank, b) for b in state.layouts.split(part, state.caps[-1:])] for rank, part in held.items())
        return [turn for turn in chain.from_iterable(zip_longest(*turns)) if turn is not None]


def _dense_gradient(parameter: Tensor) -> Tensor | None:
    if (grad := parameter.grad) is not None and grad.is_sparse:  # Another rank's is dense.
        parameter.grad = grad = torch.zeros_like(parameter).add_(grad)
    return grad


def _guard(reference: weakref.ref[ReducerState], index: int, grads: Grads) -> None:
    if (state := reference()) is not None and state.running is not None:
        state.running.before_gradient(index, grads[0] is not None)
