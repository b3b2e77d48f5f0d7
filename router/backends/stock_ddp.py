"""The backend for stock DDP, which needs a gradient for every parameter in every step."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals as internals
from ..engine import Backend, Engine, Frame, register_backend
from ..errors import OutOfStepError
from ..gate_base import BaseGate
from ..sync import agree, share_after_join
from ..tie import Grads, anchor, is_inert, tie

_backends: weakref.WeakKeyDictionary[DistributedDataParallel, StockDDPBackend] = weakref.WeakKeyDictionary()
_SUSPECT_STEPS = 100
_SECOND_BACKWARD = (
    "stock DDP averages only the first backward after a forward, so this one would leave the ranks with different "
    "gradients. Sum the losses and call backward once, alternate forward and backward, or use router.distribute(model)."
)
_COST_ALONE = (
    "stock DDP does not average a backward through expected_cost() alone. Move the latency loss inside the model's "
    "forward, add it to the task loss, or use router.distribute(model)."
)
_UNFINISHED = (
    "static_graph did not average this backward: a parameter got fewer gradients than in the first step. Either a "
    "layer is skipped without a gate, or a weight serves several reentrant checkpoints or forwards. Add a gate, use "
    "the other kind of checkpoint, or use router.distribute(model)."
)


@register_backend
def _find(*_: object) -> StockDDPBackend | None:
    if (ddp := internals.active_ddp()) is None or isinstance(ddp, internals.BareDDP):
        return None
    return _backends.get(ddp) or _backends.setdefault(ddp, StockDDPBackend(ddp))


class StockDDPBackend(Backend):
    """Ties idle parameters to the output, so that DDP sees them, and takes their zero gradients back afterwards."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)
        self._streams: weakref.WeakKeyDictionary[Engine, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._zeroed: dict[int, Tensor] = {}
        # By gate and branch. They last, since DDP itself forbids changing the parameters that it wraps.
        self._idle: dict[tuple[nn.Module, int], list[Tensor]] = {}
        self._scheduled = self._armed = self._output_ignored = False
        self._reductions = self._suspect = 0
        self._looks_for_unused = ddp.find_unused_parameters
        self._fills_zeros = self._tie_ran = self._outside_cost_ran = False
        internals.after_join(ddp, share_after_join)

    def _fill_zeros(self, ddp: DistributedDataParallel) -> None:
        self._fills_zeros = True
        embeddings = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(module.weight) for module in embeddings if module.sparse}
        handles = [
            p.register_hook(partial(self._on_gradient, weakref.ref(p), id(p) in sparse))
            for p in ddp.parameters()
            if p.requires_grad
        ]
        weakref.finalize(ddp, lambda: [handle.remove() for handle in handles])

    def begin(self, engine: Engine, frame: Frame) -> None:
        ddp = self._ddp()
        assert ddp is not None
        # With `find_unused_parameters`, DDP itself leaves alone what got no gradient on any rank. But under `join`,
        # a rank that has run out of inputs keeps reporting the parameters of its last step as used.
        if not self._fills_zeros and (ddp.static_graph or not ddp.find_unused_parameters or internals.joining(ddp)):
            self._fill_zeros(ddp)
        if self._scheduled:  # The last backward raised.
            self._take_back()
        if engine not in self._streams:
            engine.backend = weakref.ref(self)
            if any(gate.training for gate in engine.gates):
                agree([engine], ddp.process_group, ddp.device, by_store=internals.joining(ddp))
                self._streams[engine] = engine.stream.get()
        elif self._streams[engine] != engine.stream.get():
            self._suspect = _SUSPECT_STEPS  # Moved outside DDP, perhaps on this rank alone.
        self._armed |= ddp.require_backward_grad_sync

    def end(self, engine: Engine) -> None:
        if engine in self._streams:
            self._streams[engine] = engine.stream.get()

    def idle_parameters(self, gate: BaseGate, taken: int) -> list[Tensor]:
        if (gate, taken) not in self._idle:
            self._idle[gate, taken] = super().idle_parameters(gate, taken)
        return self._idle[gate, taken]

    def finish(self, engine: Engine, frame: Frame, output: Any, tensors: list[Tensor]) -> Any:
        if not tensors and frame.outermost and not frame.is_recompute:
            raise RuntimeError(
                f"under DDP, a routed {type(frame.module).__name__} must be called from a forward or forward_* "
                "method that returns tensors (alone, or in tuples, lists, dicts or dataclasses)"
            )
        idle = self.idle_tensors(engine, frame) + frame.frozen
        if not tensors or not frame.outermost:
            return tie(output, tensors, idle) if tensors and idle else output
        # One node for all outputs and all logits, so that the graph is the same whatever ran and the loss uses.
        forward, choices = frame.forward, engine.choices
        if not frame.method:
            inside = set(internals.modules_of([frame.module]))
            choices = [choice for choice in choices if choice in inside]
        choices = [choice for choice in choices if choice.logits.requires_grad]
        logits = [choice.logits for choice in choices]
        token = None
        if forward.needs_proxies and forward.mode.trains_logits and logits and not frame.is_recompute:
            forward.proxies = {choice.index: choice.logits.detach().requires_grad_() for choice in choices}
            token = _CollectProxies.apply(list(forward.proxies.values()), *logits)
            internals.run_last(token.grad_fn)
        if not idle and not logits and not tensors[0].requires_grad:
            return output
        # A gradient on the token's device keeps its node in that device's queue, behind the recomputes.
        extra = [] if token is None else [torch.zeros_like(token)]
        on_backward = partial(self._on_backward, self._reductions, extra, [is_inert(t) for t in tensors])
        return tie(output, tensors, ([] if token is None else [token]) + logits + idle, on_backward)

    def _on_backward(self, reductions: int, extra: list[Tensor], inert: list[bool], grads: Grads) -> Grads:
        if internals.backward_accumulates():
            # A backward inside the wrapper's forward, as in Lightning's manual optimization, arms DDP by itself.
            if reductions < self._reductions and not self._armed and internals.active_ddp() is not self._ddp():
                raise RuntimeError(_SECOND_BACKWARD)
            self._tie_ran = True
            self._schedule()
        self._output_ignored |= any(grad is None and not idle for grad, idle in zip(grads, inert, strict=True))
        return [*grads, *extra]

    def track_cost(self, cost: Tensor, logits: list[Tensor]) -> Tensor:
        """Watches the cost's backward: DDP averages it only along with the model's output."""
        ddp = self._ddp()
        return anchor(cost, self._on_outside_cost) if ddp is not None and ddp.require_backward_grad_sync else cost

    def _on_outside_cost(self, _: Grads) -> None:
        if internals.backward_accumulates():
            self._outside_cost_ran = True
            self._schedule()

    def _on_gradient(self, reference: weakref.ref[Tensor], sparse: bool, grad: Tensor | None) -> None:
        parameter = reference()
        if grad is not None:
            self._zeroed.pop(id(parameter), None)
        elif parameter is not None and parameter.grad is None:
            # Left undefined on the first step, `static_graph` would never average this parameter again.
            # Later, DDP zeroes its bucket by itself, which saves a tensor and a copy.
            if sparse or self._looks_for_unused or not self._reductions:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if sparse else zeros
            self._zeroed[id(parameter)] = parameter
            self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            internals.after_backward(self._after_backward)

    def _after_backward(self) -> None:
        if self._outside_cost_ran and not self._tie_ran:
            self._take_back()
            raise RuntimeError(_COST_ALONE)
        if self._armed and (ddp := self._ddp()) is not None:
            internals.finish_first_step(ddp)
            if internals.is_reducing(ddp):
                if ddp.static_graph:  # DDP would say so only after the optimizer has used these gradients.
                    raise RuntimeError(_UNFINISHED)
                self._scheduled = False  # Another backward may bring the rest.
                return
        self._reductions += self._armed
        # Reading the averaged zeros waits for the device, so it takes a reason.
        self._zeroed = {key: p for key, p in self._zeroed.items() if p.grad is not None}
        if self._armed and self._zeroed and (self._output_ignored or self._suspect):
            grads = [p.grad for p in self._zeroed.values() if p.grad is not None]
            used = torch.stack([(g.to_dense() if g.is_sparse else g).any().to(grads[0].device) for g in grads]).tolist()
            if any(used) and self._suspect and not self._output_ignored:
                raise OutOfStepError(
                    f"rank {torch.distributed.get_rank()} skipped a branch that another rank ran. Its stream moved "
                    "outside DDP: by a training forward with gradients on the inner model, or by loading a state."
                )
            # Another rank's loss used the output that this one ignored.
            self._zeroed = {key: p for (key, p), keep in zip(self._zeroed.items(), used, strict=True) if not keep}
        self._suspect = max(0, self._suspect - 1)
        self._output_ignored &= not self._armed  # It counts until the window's gradients are averaged.
        self._armed = False
        self._take_back()

    def _take_back(self) -> None:
        for parameter in self._zeroed.values():
            parameter.grad = None
        self._zeroed = {}
        self._scheduled = self._tie_ran = self._outside_cost_ran = False


class _CollectProxies(torch.autograd.Function):
    """Gives the logits their proxies' gradients. DDP takes one, but the cost and a reentrant recompute bring two."""

    @staticmethod
    def forward(ctx: Any, proxies: list[Tensor], *logits: Tensor) -> Tensor:
        ctx.proxies = proxies
        return logits[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = [proxy.grad for proxy in ctx.proxies]
        for proxy in ctx.proxies:
            proxy.grad = None

        def check() -> None:
            if any(proxy.grad is not None for proxy in ctx.proxies):
                raise RuntimeError("reentrant checkpoints on several devices lose gate gradients: use the other kind")

        internals.after_backward(check)
        return None, *grads
