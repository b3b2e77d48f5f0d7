"""Decides which backward passes average their gradients, and feeds the `Reduction` as gradients arrive."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import torch_internals as internals
from ...tensors import digest, grad_outputs, replace
from ...tie import Grads, anchor
from ..step_check import BYPASSES, JOINED, TRAINS, Step, step_of
from .buckets import Layouts
from .buffers import Buffers
from .index import Draws, ParameterIndex
from .reducer import ReducerState, Reduction, Window

_trackers: "weakref.WeakSet[BackwardTracker]" = weakref.WeakSet()


class Host(Protocol):
    """What a tracker asks its wrapper."""

    def before_reduction(self) -> bool:
        """Called as each reduction begins. Whether it sends buffers."""

    def running_forward(self) -> tuple[Draws, bool] | None:
        """For a backward inside the wrapper's forward: what that has drawn, and whether to sync."""

    def bypassed(self) -> bool | None:
        """After a backward that met no forward of the wrapper: the model's `training`, or None if it is not to sync."""


@dataclass(eq=False)
class PendingForward:
    """A call of the wrapper that a backward may still reach. The nodes on its outputs keep it alive."""

    number: int
    draws: Draws
    sync: bool
    reductions: int  # How many had finished when it was made.
    training: bool | None  # The model's mode. None if it is no whole call of the wrapper.
    nodes: list[weakref.ref[Node]] = field(default_factory=list)
    reached: bool = False

    def coming(self) -> list[Node]:
        return [node for ref in self.nodes if (node := ref()) is not None and internals.will_run(node)]


class BackwardTracker:
    """Follows each backward pass through nodes on the outputs and hooks on the parameters."""

    def __init__(self, state: ReducerState, host: Host) -> None:
        self.state, self._host = state, host
        self._pending: weakref.WeakSet[PendingForward] = weakref.WeakSet()
        self._newest: PendingForward | None = None
        self._forwards = self._reductions = 0
        self._running: list[PendingForward] | None = None  # The forwards that the running backward reaches.
        self._callback: Callable[[], object] = lambda: None  # Weakly, its last act. A backward that raises drops it.
        self._accumulates = self._is_replaced = self.always_syncs = False
        self._training = True  # The mode of the last forward whose gradients were averaged.
        self._new_window()
        for other in _trackers:  # An earlier wrapper of these weights must not take this one's backward for its own.
            if not other.state.index.numbers.keys().isdisjoint(state.index.numbers):
                other._newest, other._is_replaced = None, True
                other.state.optimizers.local.clear()
        _trackers.add(self)
        self._hook_parameters()
        weakref.finalize(self, state.channel.drain)

    def _new_window(self) -> None:
        self.window, self._draws = Window(), Draws()
        self._made: Counter[bool | None] = Counter()  # Forwards that were to sync, by mode.
        self._dropped: Counter[bool | None] = Counter()  # Those of them that no backward has reached.
        self.state.optimizers.local.clear()

    def _hook_parameters(self) -> None:
        parameters = enumerate(self.state.index.parameters)
        handles = [_hook(parameter, partial(_on_gradient, weakref.ref(self), i)) for i, parameter in parameters]
        self._unhook = weakref.finalize(self, lambda: [handle.remove() for handle in handles])

    def reindex(self, index: ParameterIndex, buffers: Buffers) -> None:
        """Follows a change of the model, which may come between the batches of one step."""
        state, window = self.state, self.window
        moved = state.index.moved_to(index)

        def renumber(indices: set[int]) -> set[int]:
            return {moved[old] for old in indices if old in moved}

        new = set(range(len(index.parameters))) - set(moved.values())
        window.changed = renumber(window.changed) | {i for i in new if index.parameters[i].grad is not None}
        window.kept, state.sparse = window.kept and renumber(window.kept), renumber(state.sparse)
        if state.hook is not None:
            buckets = ([moved[old] for old in bucket if old in moved] for bucket in state.hook.buckets)
            state.hook.buckets = list(filter(None, buckets))
        state.index, state.layouts, state.buffers = index, Layouts(index.parameters), buffers
        state.drop_guards()
        self._unhook()
        self._hook_parameters()

    def recover(self) -> None:
        """After a backward that raised, plays out its collectives, so that the next ones match."""
        if self._running is not None and (self._callback() is None or not internals.in_backward()):
            self._running = None
            self._finish(failed=True)

    def track(self, output: Any, draws: Draws, sync: bool, training: bool | None = None) -> Any:
        """Returns `output`, such that a backward through any part of it is seen."""
        tensors = grad_outputs(output)
        self._newest = forward = self._new_forward(draws, sync, training)
        self._pending.add(forward)
        self._made[training] += sync
        self._dropped[training] += sync
        if not tensors or not (tensors[0].requires_grad or any(p.requires_grad for p in self.state.index.parameters)):
            return output
        # A node each: one for all would lead the backward into outputs that the loss ignores.
        return replace(output, tensors, [self._watch(tensor, forward) for tensor in tensors])

    def _new_forward(self, draws: Draws, sync: bool, training: bool | None = None) -> PendingForward:
        self._forwards += 1
        return PendingForward(self._forwards, draws, sync, self._reductions, training)

    def _watch(self, tensor: Tensor, forward: PendingForward) -> Tensor:
        tensor = anchor(tensor, partial(self._on_output_gradient, forward, len(forward.nodes)))
        forward.nodes.append(weakref.ref(cast(Node, tensor.grad_fn)))
        return tensor

    def _on_output_gradient(self, forward: PendingForward, number: int, grads: Grads) -> Grads:
        self.recover()
        running = self._open([forward]) if self._running is None else self._running
        if forward not in running:
            running.append(self._reach(forward))
        if internals.backward_accumulates():
            self._accumulates = True
            if self.state.running is None and self._syncs(running):
                roots = [forward.nodes[number](), *(node for each in running for node in each.coming())]
                self._start(running, list(filter(None, dict.fromkeys(roots))))
        if torch.is_grad_enabled():  # With `create_graph`, a penalty on this gradient is a backward to come.
            return [None if grad is None else self._watch(grad, forward) for grad in grads]
        return grads

    def _open(self, known: list[PendingForward]) -> list[PendingForward]:
        forwards = known + [forward for forward in self._pending if forward not in known and forward.coming()]
        if (inside := self._host.running_forward()) is not None:  # As in Lightning's manual optimization.
            forwards.append(self._new_forward(*inside))
        if not forwards and self._newest is not None and not self._newest.reached:
            forwards = [self._newest]  # The loss uses no output, but a hook's activations, say.
        internals.after_backward(callback := partial(self._close))
        self._callback, self._accumulates = weakref.ref(callback), False
        self._running = sorted(map(self._reach, forwards), key=lambda forward: forward.number)
        return self._running

    def _reach(self, forward: PendingForward) -> PendingForward:
        if not forward.reached and forward.reductions == self._reductions and forward.training is not None:
            self._dropped[forward.training] -= forward.sync
        forward.reached = True
        return forward

    def _note_kept(self) -> None:
        """Notes the gradients that are older than the window. With `create_graph` none can be moved."""
        parameters = self.state.index.parameters
        if torch.is_grad_enabled():
            self.window.kept = set(range(len(parameters)))
        elif self.window.kept is None:
            self.window.kept = {index for index, parameter in enumerate(parameters) if parameter.grad is not None}

    def _syncs(self, forwards: list[PendingForward]) -> bool:
        """A `no_sync` forward syncs too if the backward that should have carried its gradients is over."""
        self._note_kept()
        return any(self.always_syncs or f.sync or f.reductions < self._reductions for f in forwards)

    def _start(self, forwards: list[PendingForward], roots: list[Node]) -> None:
        state, draws = self.state, self._draws
        for forward in forwards:
            draws.add(forward.draws)
            self._training = self._training if forward.training is None else forward.training
        step = step_of(
            [engine.stream.get() for engine in state.index.engines],
            draws.routes,
            status=TRAINS if forwards else BYPASSES,
            forwards=self._made[self._training],  # Those in the other mode may be a rank's share of the validation.
            dropped=self._dropped[self._training],
            pairs=len(draws.pairs),
            sampled=digest([pair.ran for pair in draws.pairs]),
        )
        state.running = Reduction(state, self.window, step, draws.pairs, roots, self._host.before_reduction())

    def _close(self) -> None:
        forwards = self._running or []
        try:
            if self.state.running is None and self._accumulates:
                if self._syncs(forwards) or (not forwards and self._averages_bypass()):
                    self._start(forwards, [])
                else:
                    for forward in forwards:
                        self._draws.add(forward.draws)
        finally:
            self._running = None
        self._finish()

    def _finish(self, failed: bool = False) -> None:
        reduction, self.state.running = self.state.running, None
        if reduction is not None:
            self._reductions += 1
            self._new_window()
            reduction.finish(failed)

    def _averages_bypass(self) -> bool:
        """One in eval mode may be a rank's own, for a saliency map. So it stays local, and no optimizer may use it."""
        training = None if self._is_replaced else self._host.bypassed()
        if training is None or training or not self._training:
            return training is not None
        if len(self.state.channel.ranks) > 1:
            self.state.optimizers.forbid(self.state.index.parameters[index] for index in self.window.changed)
        return False

    def shadow(self) -> None:
        """Takes part in the others' reduction, for a rank that has run out of inputs."""
        self.recover()
        self._new_window()
        # As under stock DDP, this rank adds zeros and keeps the gradients that it has.
        kept = [(parameter, parameter.grad) for parameter in self.state.index.parameters]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            step = Step(status=JOINED)
            Reduction(self.state, Window(), step, [], [], buffers=False).finish()
        finally:
            for parameter, grad in kept:
                parameter.grad = grad


def _on_gradient(reference: weakref.ref[BackwardTracker], index: int, parameter: Tensor) -> None:
    """Runs for every gradient, so it does little."""
    if (tracker := reference()) is None:
        return
    if tracker._callback() is None:
        tracker.recover()
    tracker.window.changed.add(index)
    if not parameter.is_cpu:
        tracker.window.streams.add(torch.accelerator.current_stream(parameter.device))
    if (reduction := tracker.state.running) is None:
        if tracker._running is None:
            tracker._open([])
        if not tracker._accumulates:
            tracker._accumulates = True
            tracker._note_kept()
    elif reduction.overlaps:
        reduction.after_gradient(index)


def _hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Hooks the parameter even if it is frozen: it may train later."""
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handle = parameter.register_post_accumulate_grad_hook(hook)
    internals.reinstall_gradient_hooks(parameter)
    parameter.requires_grad = trainable
    return handle
