"""Follows a forward through the model: a scope opens around each call, and the outermost one starts the forward."""

import threading
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_internals as internals
from .callers import callers, in_method_around
from .engine import FINDERS, LOCAL, Engine, Forward, Frame, Mode, engine_of, set_trainable
from .gate_base import ROUTER_NAMES, BaseChoice, BaseGate
from .sampling import draw, undraw
from .tensors import grad_outputs, replace, tensors_in
from .tie import anchor

_first_scopes: dict[int, "Scope"] = {}  # By thread: the open scope that is outside all others, of whatever model.
_COPIED = (
    "{} was copied or moved into this model after it was attached, so it is missing from the model's route and "
    "saved stream. Call router.attach(model) again."
)
_RECORDED = (
    "a tracer would fix one random route of this routed model for good, at {!r}. Trace it in eval mode, or choose the "
    "route: `with model.router.replay(route):`. For a zoo model's feature maps, use features_only=True."
)


@internals.eager
def drawn_branch(gate: BaseGate) -> int | None:
    """The gate's branch, if its call needs no scope: within a forward that has its route, and nothing to tie or refuse.

    That is most calls, and a scope is most of what a gate costs on the host.
    """
    engine: Any = gate.engine
    if engine is None or not (frames := engine.thread.frames):
        return None
    forward = frames[-1].forward
    if forward.route is None or forward.recorded or forward.backend.ties_branches:
        return None
    if engine.gates[gate.index] is not gate:
        return None
    branch = forward.route[gate.index]
    if not gate.runs_branch:
        frames[-1].taken.append((gate, branch))
    return branch


class Scope(Frame):
    """The context manager that keeps a `Frame` on its thread's stack. A gate's scope needs only the gate."""

    @internals.eager
    def __init__(
        self, module: nn.Module, engine: Engine | None = None, method: str = "", repeats: Forward | None = None
    ):
        self.module, self.method, self.taken, self.frozen = module, method, [], []
        self.engine = engine = engine or engine_of(module)
        if engine is None:
            return
        self.thread = thread = engine.thread
        if repeats is not None:
            self.forward, self.is_recompute = repeats, True
        elif thread.frames:
            around = thread.frames[-1]
            self.forward, self.is_recompute = around.forward, around.is_recompute
        elif internals.in_backward():
            history = engine.backward_history()
            self.forward, self.is_recompute = history.recomputed(), True
            self.outermost = id(module) in self.forward.entered
            if self.outermost and method:
                history.enter_once(id(module), method)
        elif (shared := self._forward_of_another_thread(engine)) is not None:
            self.forward = shared
        elif (finished := self._finished_forward()) is not None:
            self.forward = finished
        else:
            self._begin(engine)

    def _finished_forward(self) -> Forward | None:
        """For a `Value` or `Gate` that is read after a training forward: a record of its route. Nothing is drawn.

        A method of the model that did not make that forward is computing something new, so there the gate draws.
        """
        gate, thread = self.module, self.thread
        if self.method or not isinstance(gate, BaseGate) or gate.runs_branch or not gate.training:
            return None
        if thread.whole is None or (route := thread.whole.route) is None or route is not thread.route:
            return None
        if in_method_around(gate, but=thread.callers):
            return None
        route = [thread.mode.replayed.get(index, branch) for index, branch in enumerate(route)]
        thread.read[id(gate)] = gate.index, route[gate.index]
        return Forward(thread.mode, False, True, LOCAL, route, recorded=internals.is_recording())

    def _forward_of_another_thread(self, engine: Engine) -> Forward | None:
        """A forward may hand parts of the model to other threads, where gradients are on by default."""
        others = [state for state in list(engine.threads.values()) if state is not self.thread]
        if not self.method and torch.is_grad_enabled():
            for frame in (frame for state in others for frame in state.frames[:1]):
                return frame.forward
        if others and self.thread.mode == Mode() and any(state.mode != Mode() for state in others):
            warnings.warn("another thread's router.replay or phase block does not apply to this forward", stacklevel=1)
        return None

    def _refuse_if_copied(self, engine: Engine) -> None:
        """A copy of a part has an engine of its own, with the same seed, which no `model.router` saves or steers."""
        outer = _first_scopes.get(threading.get_ident())
        if outer is None or outer.engine is None or (engine.nested_in and engine.nested_in() is outer.engine):
            return
        if any(gate.training for gate in internals.modules_of([self.module]) if isinstance(gate, BaseGate)):
            names = {module: name for name, module in outer.module.named_modules()}
            routers = [vars(module).get(name) for module in names for name in ROUTER_NAMES]
            owners = [router for router in routers if getattr(router, "_owns_stream", False)]
            if self.module in names and all(getattr(router, "_engine", None) is not engine for router in owners):
                raise RuntimeError(_COPIED.format(repr(names[self.module])))
            engine.nested_in = weakref.ref(outer.engine)

    def _begin(self, engine: Engine) -> None:
        self._refuse_if_copied(engine)
        grad, mode = torch.is_grad_enabled() or internals.in_function_forward(), self.thread.mode
        if grad:
            engine.unfreeze()  # In case a backward raised.
        backend = next(filter(None, (find(engine, self.module) for find in FINDERS)), LOCAL) if grad else LOCAL
        if grad and not mode.trains_weights and not self.method:
            raise RuntimeError(
                "the architecture phase needs a call of the routed model's forward or forward_* method, not of one "
                "of its parts. Call router.attach on the module that you call."
            )
        # Called part by part, as by a feature extractor, a forward lasts until a part comes round again.
        forward = None if self.method else self.thread.piecewise.get(grad)
        if (
            forward is None
            or id(self.module) in forward.entered
            or (forward.mode, forward.training, forward.backend) != (mode, self.module.training, backend)
        ):
            forward = Forward(mode, grad, self.module.training, backend)
            if grad:
                self.thread.history.add(forward)
        if self.method:
            self.thread.piecewise.pop(grad, None)
            self.thread.callers = callers() if engine.has_readable_gates else []
        else:
            self.thread.piecewise[grad] = forward
            if (read := self.thread.read) and not in_method_around(self.module, but=self.thread.callers):
                forward.entered.update(read)  # They may have been this forward's first parts.
                forward.held = dict(read[id(gate)] for gate in engine.gates if gate.training and id(gate) in read)
        self.thread.whole, self.thread.read = forward if self.method else None, {}
        forward.entered.add(id(self.module))
        forward.recorded = internals.is_recording()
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
            if not (frames := self.thread.frames):
                _first_scopes.setdefault(threading.get_ident(), self)
            frames.append(self)
        return self

    @internals.eager
    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.engine is None:
            return
        (frames := self.thread.frames).pop()
        if not frames:
            if _first_scopes.get(threading.get_ident()) is self:
                del _first_scopes[threading.get_ident()]
            set_trainable(self.frozen, True)
            if self.outermost and self.forward.grad and not self.is_recompute:
                self.thread.history.mark_end()
                if error is not None:
                    undraw(self.engine, self.forward, error)
                    self.forward.backend.abort(self.engine)
                self.forward.backend.end(self.engine)

    @internals.eager
    def anchor_inputs(self, inputs: Any) -> Any:
        """Gives the inputs a gradient while the weights are frozen, or a reentrant checkpoint would skip its gates.

        Their nodes also unfreeze the weights as the backward leaves this forward: an earlier one may train them.
        """
        self.inputs = inputs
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
        forward, self.inputs = self.forward, inputs
        if gate.training:
            if self.engine.gates[gate.index] is not gate:
                raise RuntimeError(_COPIED.format(f"a second {gate.path!r}"))
            is_fixed = not forward.recorded or gate.index in forward.mode.replayed
            if not is_fixed and (gate.learns or max(gate.probabilities()) < 1):
                raise RuntimeError(_RECORDED.format(gate.path))
        branch = (forward.route or draw(self.engine, forward))[gate.index]
        if forward.grad:
            self.taken.append((gate, branch))
            if forward.pairs and not self.is_recompute:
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
        engine = self.engine
        if engine is None or not (self.taken or self.outermost) or not self.forward.grad:
            return output
        tensors = [output] if isinstance(output, Tensor) and output.requires_grad else grad_outputs(output)
        if not tensors and len(self.thread.frames) > 1:  # As from a `Gate`: the frame around it has a tensor.
            self.thread.frames[-2].taken += self.taken
            return output
        if tensors and not torch.is_grad_enabled():
            return output  # In a reentrant checkpoint, whose recompute ties them.
        if self.outermost:
            self._watch_backward(engine, tensors)
        return self.forward.backend.finish(engine, self, output, tensors)

    def _watch_backward(self, engine: Engine, tensors: list[Tensor]) -> None:
        """Tells the engine when a backward enters this forward."""
        set_trainable(self.frozen, True)
        mode, thread = self.forward.mode, None if self.is_recompute else self.thread
        module = weakref.ref(self.module)  # Weakly, since a module may keep its output.
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: engine.begin_backward(mode, module(), thread))
