"""Decides which backward passes average their gradients, and feeds the `Reduction` as gradients arrive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import private
from .plan import Touched
from .reduction import Link, Reduction
from .tensors import carriers, replace
from .tie import Grads, anchor


@dataclass(eq=False)
class _Ticket:
    """One forward's claim on a backward. The nodes on its outputs keep it alive."""

    number: int
    touched: Touched
    sync: bool
    reductions: int  # How many had finished when it was made.
    nodes: list[weakref.ref[Any]] = field(default_factory=list)
    presented: bool = False


class Exchange:
    def __init__(
        self, link: Link, before_reduction: Callable[[], bool], unclaimed: Callable[[], tuple[Touched, bool] | None]
    ) -> None:
        """`before_reduction` is called as each begins, and says whether to send buffers.

        `unclaimed` gives the arguments of `claim` for a forward that is still running, if there is one.
        """
        self.link, self._before_reduction, self._unclaimed = link, before_reduction, unclaimed
        self._tickets: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        self._newest: _Ticket | None = None
        self._issued = self._reductions = 0
        self._window = Touched()  # What backward passes under `no_sync` have touched.
        self._changed: set[int] = set()
        self._running: list[_Ticket] | None = None
        self._reduction: Reduction | None = None
        self._accumulates = False
        handles = [_hook(p, partial(_on_gradient, weakref.ref(self), i)) for i, p in enumerate(link.map.parameters)]
        weakref.finalize(self, lambda: [handle.remove() for handle in handles])
        weakref.finalize(self, link.channel.drain)

    def recover(self) -> None:
        """After a backward that raised, plays out its collectives, so that the next ones match."""
        if self._running is not None and not private.in_backward():
            reduction = self._reduction
            self._running = self._reduction = None
            if reduction is not None:
                self._window, self._changed = Touched(), set()
                reduction.finish(set(), failed=True)

    def claim(self, output: Any, touched: Touched, sync: bool) -> Any:
        """Returns `output`, such that a backward through any part of it is seen."""
        tensors = carriers(output)
        self._newest = ticket = self._issue(touched, sync)
        self._tickets.add(ticket)
        if not tensors or not (touched.parameters or tensors[0].requires_grad):
            return output
        # A node each: one for all would lead the backward into outputs that the loss ignores.
        return replace(output, tensors, [self._stamp(tensor, ticket) for tensor in tensors])

    def _issue(self, touched: Touched, sync: bool) -> _Ticket:
        self._issued += 1
        return _Ticket(self._issued, touched, sync, self._reductions)

    def _stamp(self, tensor: Tensor, ticket: _Ticket) -> Tensor:
        tensor = anchor(tensor, partial(self._on_ticket, ticket))
        ticket.nodes.append(weakref.ref(tensor.grad_fn))
        return tensor

    def _on_ticket(self, ticket: _Ticket, grads: Grads) -> Grads:
        ticket.presented = True
        if self._running is None:
            self._open([ticket])
        elif ticket not in self._running:
            self._running.append(ticket)
        self._accumulates |= private.backward_is_whole()
        if torch.is_grad_enabled():  # With `create_graph`, a penalty on this gradient is a backward to come.
            return [None if grad is None else self._stamp(grad, ticket) for grad in grads]
        return grads

    def _open(self, known: list[_Ticket]) -> None:
        def is_coming(ticket: _Ticket) -> bool:
            return any(node is not None and private.will_run(node) for node in (ref() for ref in ticket.nodes))

        tickets = known + [ticket for ticket in self._tickets if ticket not in known and is_coming(ticket)]
        if (unclaimed := self._unclaimed()) is not None:  # As in Lightning's manual optimization.
            tickets.append(self._issue(*unclaimed))
        if not tickets and self._newest is not None and not self._newest.presented:
            tickets = [self._newest]  # The loss uses no output, but a hook's activations, say.
        if tickets:
            self._running, self._accumulates = sorted(tickets, key=lambda ticket: ticket.number), False
            private.after_backward(self._close)

    def on_gradient(self, index: int) -> None:
        self._changed.add(index)
        if self._reduction is None:
            if self._running is None:
                self._open([])
            self._accumulates = True
            self._start()
        if self._reduction is not None:
            self._reduction.on_gradient(index)

    def _start(self) -> None:
        # A `no_sync` forward syncs too if the backward that should have carried its gradients is over.
        if self._running and any(ticket.sync or ticket.reductions < self._reductions for ticket in self._running):
            due = self._widen_window()
            self._reduction = Reduction(self.link, self._window, due, self._before_reduction())

    def _widen_window(self) -> set[int]:
        touched = Touched()
        for ticket in self._running or ():
            touched.add(ticket.touched)
        self._window.add(touched)
        return touched.parameters

    def _close(self) -> None:
        try:
            if self._reduction is None and self._accumulates:
                self._start()
                if self._reduction is None:
                    self._widen_window()
            if self._reduction is not None:
                changed, self._changed, self._window = self._changed, set(), Touched()
                self._reductions += 1
                self._reduction.finish(changed)
        finally:
            self._running = self._reduction = None

    def shadow(self) -> None:
        """Takes part in the others' reduction, for a rank that has run out of inputs."""
        self.recover()
        # As under stock DDP, this rank adds zeros and keeps the gradients that it has.
        kept = [(parameter, parameter.grad) for parameter in self.link.map.parameters]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            Reduction(self.link, Touched(), set(), send_buffers=False, joined=True).finish(set())
        finally:
            for parameter, grad in kept:
                parameter.grad = grad


def _on_gradient(reference: weakref.ref[Exchange], index: int, _: Tensor) -> None:
    if (exchange := reference()) is not None:
        exchange.on_gradient(index)


def _hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Frozen parameters too: they may be thawed later."""
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handle = parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad = trainable
    return handle
