"""The binary-gate gradient: `dL/dlogit_i = p_i (G_i - sum_j p_j G_j)`, where `G_j = <dL/dy, candidate_j(x)>`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import private
from .forward import Forward
from .scope import Scope
from .tensors import map_tensors, replace, scratch_buffers, tensors_in


@private.eager
def keep_inputs(scope: Scope, choice: Any, inputs: Any) -> Any:
    """Copies for the idle candidates, since the drawn one may work in place. None if no gate gradient is due."""
    if scope.engine is None or not (scope.forward.grad and scope.forward.mode.trains_logits):
        return None
    if not scope.logits_of(choice).requires_grad or not torch.is_grad_enabled():
        return None
    return map_tensors(lambda tensor: tensor.detach().clone(), inputs)


@private.eager
def with_gate_gradient(scope: Scope, choice: Any, inputs: Any, output: Any) -> Any:
    outputs = _floats(output)
    if not outputs:
        raise TypeError(f"the candidates of {choice.path!r} must return floating-point tensors")
    # One entry for each place, even where a tensor stands twice: other candidates may differ there.
    tensors, device = tensors_in(inputs), outputs[0].device.type
    marks = [torch.empty(0) for _ in tensors]  # The tensors go through `save_for_backward`, for checkpoints to free.
    autocast = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    call = _Call(choice, scope.forward, replace(inputs, tensors, marks), marks, device, *autocast)
    results = iter(_GateGradient.apply(call, scope.logits_of(choice), *tensors, *outputs))
    return map_tensors(lambda tensor: next(results) if tensor.is_floating_point() else tensor, output)


def _floats(output: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, output)
    return [tensor for tensor in found if tensor.is_floating_point()]


@dataclass
class _Call:
    """How a choice was called, to repeat the call with another candidate."""

    choice: Any
    forward: Forward
    inputs: Any
    marks: list[Tensor]
    device: str
    autocast: bool
    dtype: torch.dtype

    def run(self, way: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        candidate = self.choice.candidates[way]
        args, kwargs = replace(self.inputs, self.marks, [tensor.clone() for tensor in tensors])
        with (
            torch.no_grad(),
            torch.autocast(self.device, self.dtype, self.autocast, cache_enabled=False),
            scratch_buffers(candidate),
            Scope(self.choice.engine, self.choice, within=self.forward),
        ):
            return _floats(candidate(*args, **kwargs))


class _GateGradient(torch.autograd.Function):
    """Runs the idle candidates in backward, one at a time and with no graph: memory stays that of one path."""

    @staticmethod
    def forward(ctx: Any, call: _Call, logits: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        inputs, outputs = tensors[: len(call.marks)], tensors[len(call.marks) :]
        ctx.save_for_backward(logits, *inputs, *outputs)
        return tuple(output.clone() for output in outputs)  # The next layer may work in place.

    @staticmethod
    @private.eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        choice, unused = call.choice, [None] * len(call.marks)
        if all(grad is None for grad in grads):
            return None, None, *unused, *grads
        logits, *tensors = ctx.saved_tensors
        inputs, outputs = tensors[: len(unused)], tensors[len(unused) :]
        assert call.forward.route is not None
        drawn, pair = call.forward.route[choice.index], call.forward.pairs.get(choice.index)
        ways = sorted(set(pair or range(choice.options)))
        dtype = torch.promote_types(logits.dtype, torch.float32)  # These sums overflow half precision.
        with torch.no_grad():
            wide = [None if grad is None else grad.to(torch.promote_types(grad.dtype, dtype)) for grad in grads]
            inner = [_inner(choice, way, wide, outputs if way == drawn else call.run(way, inputs)) for way in ways]
            g = torch.stack(inner).to(logits.device, dtype)
            p = (logits if pair is None else torch.stack([logits[way] for way in ways])).softmax(0, dtype=dtype)
            gradient = (p * (g - (p * g).sum())).to(logits.dtype)
            if pair is not None:
                zero = gradient.new_zeros(())
                gradient = torch.stack([gradient[ways.index(w)] if w in ways else zero for w in range(choice.options)])
                choice.engine.logits.note_pair(choice, pair)
        return None, gradient, *unused, *grads


def _inner(choice: Any, way: int, grads: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Tensor:
    if len(outputs) != len(grads) or any(
        g is not None and g.shape != o.shape for g, o in zip(grads, outputs, strict=False)
    ):
        raise ValueError(
            f"candidate {way} of {choice.path!r} returns shapes {[tuple(o.shape) for o in outputs]}, unlike the drawn "
            "one. To be compared, all candidates must return the same shapes."
        )
    first, *rest = [(grad * output).sum() for grad, output in zip(grads, outputs, strict=True) if grad is not None]
    return sum(rest, first)
