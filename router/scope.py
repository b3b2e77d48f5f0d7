"""Follows a forward through the model: a scope opens around each call, and the outermost one starts the forward."""

from typing import Any

import torch
from torch import Tensor, nn

from . import torch_internals as internals
from .engine import FINDERS, LOCAL, Engine, Forward, Frame, engine_of, set_trainable
from .gate_base import BaseChoice, BaseGate
from .tensors import grad_outputs, replace, tensors_in
from .tie import anchor


class Scope(Frame):
    """The context manager that keeps a `Frame` on its engine's stack. A gate's scope needs only the gate."""

    @internals.eager
    def __init__(
        self, module: nn.Module, engine: Engine | None = None, method: str = "", repeats: Forward | None = None
    ):
        super().__init__(module, method)
        self.engine = engine = engine or engine_of(module)
        if engine is None:
            return
        if repeats is not None:
            self.forward, self.is_recompute = repeats, True
        elif engine.frames:
            self.forward, self.is_recompute = engine.frames[-1].forward, engine.frames[-1].is_recompute
        elif internals.in_backward():
            self.forward, self.is_recompute = engine.history.recomputed(), True
            self.outermost = id(module) in self.forward.entered
            if self.outermost and method:
                engine.history.enter_once(id(module), method)
        else:
            self._begin(engine)

    def _begin(self, engine: Engine) -> None:
        engine.unfreeze()  # In case a backward raised.
        grad, mode = torch.is_grad_enabled() or internals.in_function_forward(), engine.mode
        backend = next(filter(None, (find(engine, self.module) for find in FINDERS)), LOCAL) if grad else LOCAL
        if grad and not mode.trains_weights and not self.method:
            raise RuntimeError(
                "the architecture phase needs a call of the routed model's forward or forward_* method, not of one "
                "of its parts. Call router.attach on the module that you call."
            )
        # Called part by part, as by a feature extractor, a forward lasts until a part comes round again.
        forward = None if self.method else engine.piecewise.get(grad)
        if (
            forward is None
            or id(self.module) in forward.entered
            or (forward.mode, forward.training, forward.backend) != (mode, self.module.training, backend)
        ):
            forward = Forward(mode, grad, self.module.training, backend)
            if grad:
                engine.history.add(forward)
        if self.method:
            engine.piecewise.pop(grad, None)
        else:
            engine.piecewise[grad] = forward
        forward.entered.add(id(self.module))
        self.forward, self.outermost = forward, True
        if grad:
            engine.trained_logits = mode.trains_logits
            if mode.trains_logits:
                engine.logits.watch()
            backend.begin(engine, self)

    @internals.eager
    def __enter__(self) -> "Scope":
        if self.engine is not None:
            if self.outermost and self.forward.grad and not self.forward.mode.trains_weights:
                self.frozen = self.engine.freeze(self.module)
            self.engine.frames.append(self)
        return self

    @internals.eager
    def __exit__(self, *_: object) -> None:
        if self.engine is not None:
            self.engine.frames.pop()
            set_trainable(self.frozen, True)
            if self.outermost and self.forward.grad and not self.is_recompute:
                self.engine.history.mark_end()
                self.forward.backend.end(self.engine)

    @internals.eager
    def anchor_inputs(self, inputs: Any) -> Any:
        """Gives the inputs a gradient while the weights are frozen, or a reentrant checkpoint would skip its gates.

        Their nodes also unfreeze the weights as the backward leaves this forward: an earlier one may train them.
        """
        if (engine := self.engine) is None or not self.frozen or not torch.is_grad_enabled():
            return inputs
        floats = [tensor for tensor in tensors_in(inputs) if tensor.is_floating_point()]
        return replace(inputs, floats, [anchor(tensor, lambda _: engine.unfreeze()) for tensor in floats])

    @internals.eager
    def take(self, gate: BaseGate, inputs: object = None) -> int:
        """The branch that this forward takes at `gate`. `inputs` are those that an idle branch would have used."""
        if self.engine is None:
            if gate.training:
                raise RuntimeError(f"this {type(gate).__name__} has no router: call router.attach(model) first")
            return gate.likeliest()
        forward = self.forward
        branch = (forward.route or self.engine.draw(forward))[gate.index]
        if forward.grad:
            self.taken.append((gate, branch, inputs))
            if not self.is_recompute:
                forward.taken.append(gate)
        return branch

    @internals.eager
    def logits_of(self, choice: BaseChoice) -> Tensor:
        """The tensor through which this forward reaches the choice's logits."""
        if not torch.is_grad_enabled():
            self.forward.needs_proxies = True
        return self.forward.proxies.get(choice.index, choice.logits) if self.is_recompute else choice.logits

    @internals.eager
    def finish(self, output: Any) -> Any:
        """What the call returns: `output`, with whatever the backend adds to its graph."""
        engine, module = self.engine, self.module
        if engine is None or not (self.taken or self.outermost) or not self.forward.grad:
            return output
        mode, tensors = self.forward.mode, grad_outputs(output)
        if not tensors and len(engine.frames) > 1:  # As from a `Gate`: the frame around it has a tensor to tie to.
            engine.frames[-2].taken += self.taken
            return output
        if tensors and not torch.is_grad_enabled():
            return output  # In a reentrant checkpoint, whose recompute ties them.
        if self.outermost:
            set_trainable(self.frozen, True)
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: engine.begin_backward(mode, module))
        return self.forward.backend.finish(engine, self, output, tensors)
