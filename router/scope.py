"""Follows a forward through the model. The outermost scope starts it; each scope ties what idled inside it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import private
from .engine import FSDP_REFUSAL, Engine, set_trainable, wants_grad
from .forward import Forward
from .stock import Stock
from .tensors import carriers, replace, tensors_in
from .tie import anchor, tie

if TYPE_CHECKING:
    from .switch import Switch


class Scope:
    """One call of a routed model, a gate, or the module that holds a gate."""

    forward: Forward

    @private.eager
    def __init__(self, engine: Engine | None, module: nn.Module, method: str = "", within: Forward | None = None):
        self.engine, self.module = engine, module
        self.method = method  # Set for the entry points of a whole routed model.
        self.outermost = self.again = False
        self._idle: list[tuple[Switch, int, Any]] = []
        self._frozen: list[Tensor] = []
        if engine is None:
            return
        if within is not None:
            self.forward, self.again = within, True
        elif engine.scopes:
            self.forward, self.again = engine.scopes[-1].forward, engine.scopes[-1].again
        elif private.in_backward():
            self.forward, self.again = engine.history.recomputed(), True
            self.outermost = id(module) in self.forward.entered
            if self.outermost and method:
                engine.history.enter_once(id(module), method)
        else:
            self.forward, self.outermost = self._begin(engine), True

    def _begin(self, engine: Engine) -> Forward:
        engine.thaw()  # In case a backward raised.
        grad, mode, ddp = wants_grad(), engine.mode, private.active_ddp()
        if grad and private.is_sharded(self.module):
            raise RuntimeError(FSDP_REFUSAL)
        if grad and not mode.trains_weights and not self.method:
            raise RuntimeError(
                "the architecture phase needs a call of the routed model's forward or forward_* method, not of one "
                "of its parts. Call router.attach on the module that you call."
            )
        stock = None
        if grad and ddp is not None and not isinstance(ddp, private.BareDDP):
            stock = Stock.of(ddp).begin(engine)
        # Called part by part, as by a feature extractor, a forward lasts until a part comes round again.
        forward = None if self.method else engine.piecewise.get(grad)
        if (
            forward is None
            or id(self.module) in forward.entered
            or (forward.mode, forward.training, forward.stock) != (mode, self.module.training, stock)
        ):
            forward = Forward(mode, grad, self.module.training, stock)
            if grad:
                engine.history.add(forward)
        if self.method:
            engine.piecewise.pop(grad, None)
        else:
            engine.piecewise[grad] = forward
        forward.entered.add(id(self.module))
        if grad:
            engine.trained_logits = mode.trains_logits
            if mode.trains_logits:
                engine.logits.watch()
            if isinstance(ddp, private.BareDDP):
                ddp.forwards.append((engine, self.module, forward))  # type: ignore[operator, union-attr]
        return forward

    @private.eager
    def __enter__(self) -> Scope:
        if self.engine is not None:
            if self.outermost and self.forward.grad and not self.forward.mode.trains_weights:
                self._frozen = self.engine.freeze(self.module)
            self.engine.scopes.append(self)
        return self

    @private.eager
    def __exit__(self, *_: object) -> None:
        if self.engine is not None:
            self.engine.scopes.pop()
            set_trainable(self._frozen, True)
            if self.outermost and self.forward.grad and not self.again:
                self.engine.history.mark_end()
                if self.forward.stock is not None:
                    self.forward.stock.end(self.engine)

    @private.eager
    def admit(self, inputs: Any) -> Any:
        """With the weights frozen, a reentrant checkpoint would see no input with a gradient, and skip its gates.

        The same nodes tell when the backward leaves this forward: an earlier one may need the weights thawed.
        """
        if self.engine is None or not self._frozen or not torch.is_grad_enabled():
            return inputs
        thaw = partial(_end_backward, self.engine)
        floats = [tensor for tensor in tensors_in(inputs) if tensor.is_floating_point()]
        return replace(inputs, floats, [anchor(tensor, thaw) for tensor in floats])

    @private.eager
    def take(self, gate: Switch, inputs: Any = None) -> int:
        """The way that this forward takes at `gate`. `inputs` are those that an idle branch would have used."""
        if self.engine is None:
            if gate.training:
                raise RuntimeError(f"this {type(gate).__name__} has no router: call router.attach(model) first")
            return gate.likeliest()
        forward = self.forward
        way = (forward.route or self.engine.draw(forward))[gate.index]
        if forward.grad:
            self._idle.append((gate, way, inputs))
            if not self.again:
                forward.taken.append(gate)
        return way

    @private.eager
    def logits_of(self, choice: Any) -> Tensor:
        """The tensor through which this forward reaches the choice's logits."""
        if not torch.is_grad_enabled():
            self.forward.needs_stand_ins = True
        return self.forward.stand_ins.get(choice.index, choice.logits) if self.again else choice.logits

    @private.eager
    def finish(self, output: Any) -> Any:
        engine = self.engine
        if engine is None or not (self._idle or self.outermost) or not self.forward.grad:
            return output
        forward, outputs = self.forward, carriers(output)
        if not outputs:  # As from a `Gate`: the scope around this one has a tensor to tie to.
            if len(engine.scopes) > 1:
                engine.scopes[-2]._idle += self._idle
            elif forward.stock is not None and self.outermost and not self.again:
                raise RuntimeError(
                    f"under DDP, a routed {type(self.module).__name__} must be called from a forward or forward_* "
                    "method that returns tensors (alone, or in tuples, lists, dicts or dataclasses)"
                )
            return output
        if not torch.is_grad_enabled():
            return output  # In a reentrant checkpoint, whose recompute ties them.
        if self.outermost:
            set_trainable(self._frozen, True)
            for tensor in outputs:
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(_begin_backward, engine, forward.mode, self.module))
        if forward.stock is None:
            # Nothing needs the idle parameters. But `backward()` must work when all that trains was skipped.
            if outputs[0].requires_grad or not (self._frozen or self._idle_tensors()):
                return output
            return tie(output, outputs, [])
        idle = self._idle_tensors()
        if self.outermost:
            return forward.stock.tie_outputs(self, output, outputs, idle + self._frozen)
        return tie(output, outputs, idle) if idle else output

    def _idle_tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        known = {} if self.forward.stock is None else self.forward.stock.idle_parameters
        for gate, way, inputs in self._idle:
            if (gate, way) not in known:
                parts = [part for other, branch in enumerate(gate.branches()) if other != way for part in branch]
                known[gate, way] = private.parameters_of(part for part in parts if isinstance(part, nn.Module))
                known[gate, way] += [part for part in parts if isinstance(part, Tensor)]
            tensors += known[gate, way] + tensors_in(inputs)
        # The outermost scope ties all logits, whether their gates ran or not.
        logits = {id(choice.logits) for choice in self.engine.choices} if self.engine else set()
        return [tensor for tensor in tensors if tensor.requires_grad and id(tensor) not in logits]


def _begin_backward(engine: Engine, mode: Any, module: nn.Module, _: Tensor | None) -> None:
    engine.begin_backward(mode, module)


def _end_backward(engine: Engine, _: object) -> None:
    engine.thaw()
