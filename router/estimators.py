"""The binary-gate gradient: `dL/dlogit_i = p_i (G_i - sum_j p_j G_j)`, where `G_j = <dL/dy, candidate_j(x)>`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import torch_internals as internals
from .engine import Engine, Forward
from .gate_base import BaseChoice
from .scope import Scope
from .tensors import map_tensors, replace, scratch_buffers, tensors_in
from .tie import Grads, anchor, tie


@internals.eager
def keep_inputs(scope: Scope, choice: BaseChoice, inputs: Any) -> Any:
    """Copies of the inputs, as the drawn candidate may work in place. None if the logits do not train."""
    if scope.engine is None or not (scope.forward.grad and scope.forward.mode.trains_logits):
        return None
    if not scope.logits_of(choice).requires_grad or not torch.is_grad_enabled():
        return None
    return map_tensors(lambda tensor: tensor.detach().clone(), inputs)


@internals.eager
def with_gate_gradient(scope: Scope, choice: BaseChoice, inputs: Any, output: Any) -> Any:
    """`output`, passed through a node whose backward gives the choice's logits their gradient."""
    outputs = _floats(output)
    if not outputs:
        raise TypeError(f"the candidates of {choice.path!r} must return floating-point tensors")
    # One entry for each place, even where a tensor stands twice: other candidates may differ there.
    tensors, device = tensors_in(inputs), outputs[0].device.type
    marks = [torch.empty(0) for _ in tensors]  # The tensors go through `save_for_backward`, for checkpoints to free.
    autocast = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    assert scope.engine is not None
    call = _Call(choice, scope.engine, scope.forward, replace(inputs, tensors, marks), marks, device, *autocast)
    results = iter(_GateGradient.apply(call, scope.logits_of(choice), *tensors, *outputs))
    return map_tensors(lambda tensor: next(results) if tensor.is_floating_point() else tensor, output)


def _floats(output: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, output)  # type: ignore[func-returns-value]
    return [tensor for tensor in found if tensor.is_floating_point()]


@dataclass
class _Call:
    """How a choice was called, to repeat the call with another candidate."""

    choice: BaseChoice
    engine: Engine
    forward: Forward
    inputs: Any
    marks: list[Tensor]
    device: str
    autocast: bool
    dtype: torch.dtype

    def run(self, branch: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        candidate = self.choice.candidates[branch]
        args, kwargs = replace(self.inputs, self.marks, [tensor.clone() for tensor in tensors])
        with (
            torch.no_grad(),
            torch.autocast(self.device, self.dtype, self.autocast, cache_enabled=False),
            scratch_buffers(candidate),
            Scope(self.choice, self.engine, repeats=self.forward),
        ):
            output = candidate(*args, **kwargs)
        self.forward.backend.release(candidate)
        return _floats(output)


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
    @internals.eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        choice, unused = call.choice, [None] * len(call.marks)
        if all(grad is None for grad in grads):
            return None, None, *unused, *grads
        logits, *tensors = ctx.saved_tensors
        inputs, outputs = tensors[: len(unused)], tensors[len(unused) :]
        assert call.forward.route is not None
        drawn, pair = call.forward.route[choice.index], call.forward.pairs.get(choice.index)
        compared = sorted(set(pair or range(choice.num_branches)))
        dtype = torch.promote_types(logits.dtype, torch.float32)  # These sums overflow half precision.
        with torch.no_grad():
            wide = [None if grad is None else grad.to(torch.promote_types(grad.dtype, dtype)) for grad in grads]
            inner = [_inner(choice, j, wide, outputs if j == drawn else call.run(j, inputs)) for j in compared]
            g = torch.stack(inner).to(logits.device, dtype)
            p = (logits if pair is None else torch.stack([logits[j] for j in compared])).softmax(0, dtype=dtype)
            g = torch.where(p > 0, g, 0)  # A masked candidate may give NaN, and 0 times that is NaN.
            gradient = (p * (g - (p * g).sum())).to(logits.dtype)
            if pair is not None:
                by_branch, zero = dict(zip(compared, gradient, strict=True)), gradient.new_zeros(())
                gradient = torch.stack([by_branch.get(j, zero) for j in range(choice.num_branches)])
                call.engine.logits.note_pair(choice, pair)
        if torch.is_grad_enabled():  # With `create_graph`. These nodes run only in a derivative that would be wrong.
            refuse = partial(_refuse_higher_derivative, choice.path)
            gradient = tie(gradient, [gradient], [logits, *outputs, *(g for g in grads if g is not None)], refuse)
            guard = anchor(logits, refuse)
            grads = tuple(None if grad is None else tie(grad, [grad], [guard]) for grad in grads)
        return None, gradient, *unused, *grads


def _refuse_higher_derivative(path: str, _: Grads) -> None:
    raise RuntimeError(
        f"the gate gradient of {path!r} is a first-order estimate, and has no derivative. Compute a gradient penalty "
        "or any higher derivative in the weights phase, outside router.phase('architecture') and phase('both')."
    )


def _inner(choice: BaseChoice, branch: int, grads: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Tensor:
    shapes = [tuple(output.shape) for output in outputs]
    if len(shapes) != len(grads) or any(g is not None and g.shape != s for g, s in zip(grads, shapes, strict=True)):
        raise ValueError(
            f"candidate {branch} of {choice.path!r} returns shapes {shapes}, unlike the drawn one. "
            "To be compared, all candidates must return the same shapes."
        )
    first, *rest = [(grad * output).sum() for grad, output in zip(grads, outputs, strict=True) if grad is not None]
    return sum(rest, first)
