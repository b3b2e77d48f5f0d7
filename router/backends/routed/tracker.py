"""Decides which backward passes average their gradients, and feeds the `Reduction` as gradients arrive."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import torch_internals as internals
from ...tensors import grad_outputs, replace
from ...tie import Grads, anchor
from .index import ActiveSet, ParameterIndex
from .reducer import ReducerState, Reduction

Untracked = Callable[[], tuple[ActiveSet, bool] | None]  # The arguments of `track` for a forward that is still running.
_trackers: "weakref.WeakSet[BackwardTracker]" = weakref.WeakSet()


@dataclass(eq=False)
class PendingForward:
    """A call of the wrapper that a backward may still reach. The nodes on its outputs keep it alive."""

    number: int
    active: ActiveSet
    sync: bool
    reductions: int  # How many had finished when it was made.
    nodes: list[weakref.ref[Node]] = field(default_factory=list)
    reached: bool = False


class BackwardTracker:
    """Follows each backward pass through hooks on the parameters, and starts a `Reduction` for one that syncs."""

    def __init__(self, state: ReducerState, before_reduction: Callable[[], bool], untracked: Untracked) -> None:
        """`before_reduction` is called as each begins, and says whether to send buffers."""
        self.state, self._before_reduction, self._untracked = state, before_reduction, untracked
        self._pending: weakref.WeakSet[PendingForward] = weakref.WeakSet()
        self._newest: PendingForward | None = None
        self._forwards = self._reductions = 0
        self._window = ActiveSet()  # What backward passes under `no_sync` have active.
        self._changed: set[int] = set()
        self._running: list[PendingForward] | None = None
        self._reduction: Reduction | None = None
        self._accumulates = self._nested = self.always_syncs = False
        self._backward_id = -1
        for other in _trackers:  # An earlier wrapper of these weights must not take this one's backward for its own.
            if other.state.index.indices(state.index.parameters):
                other._newest = None
        _trackers.add(self)
        self._hook_parameters()
        weakref.finalize(self, state.channel.drain)

    def _hook_parameters(self) -> None:
        parameters = enumerate(self.state.index.parameters)
        handles = [_hook(parameter, partial(_on_gradient, weakref.ref(self), i)) for i, parameter in parameters]
        self._unhook = weakref.finalize(self, lambda: [handle.remove() for handle in handles])

    def reindex(self, index: ParameterIndex) -> None:
        """Follows a change of the model, which may come between the batches of one step."""
        moved = self.state.index.moved_to(index)

        def renumber(indices: set[int]) -> set[int]:
            return {moved[old] for old in indices if old in moved}

        for active in (self._window, *(forward.active for forward in self._pending)):
            active.parameters, active.frozen = renumber(active.parameters), renumber(active.frozen)
            active.buffers = {old for old in active.buffers if old < len(index.buffers)}
        self._changed, self.state.unused, self.state.index = renumber(self._changed), renumber(self.state.unused), index
        self._unhook()
        self._hook_parameters()

    def recover(self) -> None:
        """After a backward that raised, plays out its collectives, so that the next ones match."""
        if self._running is not None and not internals.in_backward():
            reduction = self._reduction
            self._running = self._reduction = None
            if reduction is not None:
                self._window, self._changed = ActiveSet(), set()
                reduction.finish(set(), failed=True)

    def track(self, output: Any, active: ActiveSet, sync: bool) -> Any:
        """Returns `output`, such that a backward through any part of it is seen."""
        tensors = grad_outputs(output)
        self._newest = forward = self._new_forward(active, sync)
        self._pending.add(forward)
        if not tensors or not (active.parameters or tensors[0].requires_grad):
            return output
        # A node each: one for all would lead the backward into outputs that the loss ignores.
        return replace(output, tensors, [self._watch(tensor, forward) for tensor in tensors])

    def _new_forward(self, active: ActiveSet, sync: bool) -> PendingForward:
        self._forwards += 1
        return PendingForward(self._forwards, active, sync, self._reductions)

    def _watch(self, tensor: Tensor, forward: PendingForward) -> Tensor:
        tensor = anchor(tensor, partial(self._on_output_gradient, forward))
        forward.nodes.append(weakref.ref(cast(Node, tensor.grad_fn)))
        return tensor

    def _on_output_gradient(self, forward: PendingForward, grads: Grads) -> Grads:
        forward.reached = True
        if self._running is None:
            self._open([forward])
        elif forward not in self._running:
            self._running.append(forward)
        self._accumulates |= internals.backward_accumulates()
        if torch.is_grad_enabled():  # With `create_graph`, a penalty on this gradient is a backward to come.
            return [None if grad is None else self._watch(grad, forward) for grad in grads]
        return grads

    def _open(self, known: list[PendingForward]) -> None:
        def is_coming(forward: PendingForward) -> bool:
            return any(node is not None and internals.will_run(node) for node in (ref() for ref in forward.nodes))

        forwards = known + [forward for forward in self._pending if forward not in known and is_coming(forward)]
        if (untracked := self._untracked()) is not None:  # As in Lightning's manual optimization.
            forwards.append(self._new_forward(*untracked))
        if not forwards and self._newest is not None and not self._newest.reached:
            forwards = [self._newest]  # The loss uses no output, but a hook's activations, say.
        if forwards:
            self._running, self._accumulates = sorted(forwards, key=lambda forward: forward.number), False
            self._backward_id, self._nested = internals.backward_id(), False
            internals.after_backward(self._close)

    def on_gradient(self, index: int) -> None:
        self._changed.add(index)
        if self._reduction is None:
            if self._running is None:
                self._open([])
            self._accumulates = True
            self._start()
        if self._reduction is not None:
            self._nested |= internals.backward_id() != self._backward_id
            self._reduction.on_gradient(index)

    def _start(self) -> None:
        # A `no_sync` forward syncs too if the backward that should have carried its gradients is over.
        if any(self.always_syncs or f.sync or f.reductions < self._reductions for f in self._running or ()):
            due = self._widen_window()
            parameters = self.state.index.parameters
            due |= {i for i in self._window.parameters - due if i not in self._changed or parameters[i].grad is None}
            self._reduction = Reduction(self.state, self._window, due, self._before_reduction())

    def _widen_window(self) -> set[int]:
        active = ActiveSet()
        for forward in self._running or ():
            active.add(forward.active)
        self._window.add(active)
        return active.parameters

    def _close(self) -> None:
        try:
            if self._reduction is None and self._accumulates:
                self._start()
                if self._reduction is None:
                    self._widen_window()
            if self._reduction is not None:
                changed, self._changed, self._window = self._changed, set(), ActiveSet()
                self._reductions += 1
                # Reentrant checkpoints give a weight a gradient for each use, and no route says how many there are.
                self._reduction.finish(changed, cautious=self._nested and not self.state.index.engines)
        finally:
            self._running = self._reduction = None

    def shadow(self) -> None:
        """Takes part in the others' reduction, for a rank that has run out of inputs."""
        self.recover()
        # As under stock DDP, this rank adds zeros and keeps the gradients that it has.
        kept = [(parameter, parameter.grad) for parameter in self.state.index.parameters]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            Reduction(self.state, ActiveSet(), set(), buffers=False, joined=True).finish(set())
        finally:
            for parameter, grad in kept:
                parameter.grad = grad


def _on_gradient(reference: weakref.ref[BackwardTracker], index: int, _: Tensor) -> None:
    if (tracker := reference()) is not None:
        tracker.on_gradient(index)


def _hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Hooks the parameter even if it is frozen: it may train later."""
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handle = parameter.register_post_accumulate_grad_hook(hook)
    internals.reinstall_gradient_hooks(parameter)
    parameter.requires_grad = trainable
    return handle
