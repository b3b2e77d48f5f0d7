"""`attach`, and the `model.router` that it gives a model."""

import copy
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import torch_internals as internals
from .cost import Costs
from .distributed_checkpoint import follow_set_state_dict
from .engine import LOCAL, Engine
from .entry import intercept
from .gate_base import ROUTER_NAMES, BaseChoice, BaseGate, BaseRouter, named_gates, router_name
from .sampling import sample
from .scope import Scope
from .stream import Stream
from .tie import Grads, anchor

M = TypeVar("M", bound=nn.Module)
PHASES = ("weights", "architecture", "both")
ESTIMATORS = ("full", "two-path")


class Router(BaseRouter):
    """`model.router`: reads and steers the routes of the model's gates. `attach` makes it."""

    def __init__(self, engine: Engine, gates: dict[str, BaseGate]) -> None:
        super().__init__()
        self._engine, self._gates = engine, gates
        self._owns_stream = True  # Until a parent is attached.
        self._costs = Costs([gate for gate in gates.values() if isinstance(gate, BaseChoice)])

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_engine", "_gates", "_owns_stream", "_costs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(state)

    @property
    def stream(self) -> Tensor:
        """The seed and the step, as the state dict holds them."""
        return self._engine.stream.state()

    def _named(self, route: list[int]) -> dict[str, int]:
        return {name: route[gate.index] for name, gate in self._gates.items()}

    @property
    def route(self) -> dict[str, int]:
        """The last training forward's choices, by the gates' module names. Empty before the first."""
        route = self._engine.thread.route or self._engine.route
        return {} if route is None else self._named(route)

    @property
    def gates(self) -> dict[str, BaseGate]:
        """The model's gates by module name, in the order of a route."""
        return dict(self._gates)

    def likeliest(self) -> dict[str, int]:
        """The route of eval mode: every branch kept, each `Value`'s largest value, each `Choice`'s likeliest."""
        return {name: gate.likeliest() for name, gate in self._gates.items()}

    @internals.eager
    def sample(self) -> dict[str, int]:
        """A fresh route, the same on all ranks that make the same calls. It changes no forward's route."""
        engine = self._engine
        engine.mailbox.collect(engine.stream, must=True)
        return self._named(sample(engine, engine.stream.sample_generator()))

    @internals.eager
    def sandwich(self, random: int = 2) -> list[dict[str, int]]:
        """The routes for one step of the sandwich rule: the largest, `random` samples, and the smallest.

        The largest keeps every `Skip` and `Gate`, takes each `Value`'s largest value, and each `Choice`'s costliest
        candidate or, at equal costs, the one with most weights. A branch of probability 0 is never taken.
        """
        if isinstance(random, bool) or not hasattr(random, "__index__") or random < 0:
            raise ValueError(f"random is the number of random routes, 0 or more, not {random!r}")
        largest, smallest, learnt = {}, {}, self._engine.logits.probabilities()
        for name, gate in self._gates.items():
            row = learnt.get(gate.index) or gate.probabilities()
            possible = [branch for branch in gate.by_size() if row[branch] > 0]
            largest[name], smallest[name] = possible[-1], possible[0]
        return [largest, *(self.sample() for _ in range(random)), smallest]

    def replay(self, route: Mapping[str, int], partial: bool = False) -> AbstractContextManager[None]:
        """Forwards in this block take `route`, in training and in eval mode.

        With `partial`, the gates that it leaves out do as they would outside the block. A trace or an export that is
        made in the block holds the route, and a `deepcopy` that is made in it takes the route until the block ends.
        """
        for name in route.keys() - self._gates.keys():
            raise ValueError(f"the route names {name!r}, which is no gate of this model")
        branches = {}
        for name, gate in self._gates.items():
            if name not in route:
                if partial:
                    continue
                raise ValueError(f"the route has no entry for gate {name!r}; with partial=True it would be drawn")
            if not hasattr(branch := route[name], "__index__") or not 0 <= branch < gate.num_branches:
                raise ValueError(f"gate {name!r} takes 0 to {gate.num_branches - 1}, not {branch!r}")
            branches[gate.index] = operator.index(branch)
        return self._with(replayed=branches)

    def phase(self, name: str, estimator: str = "full") -> AbstractContextManager[None]:
        """Forwards in this block train the "weights" (as outside any block), the "architecture", or "both"."""
        if name not in PHASES:
            raise ValueError(f"the phase is one of {PHASES}, not {name!r}")
        if estimator not in ESTIMATORS:
            raise ValueError(f"the estimator is one of {ESTIMATORS}, not {estimator!r}")
        return self._with(phase=name, estimator=estimator)

    @contextmanager
    def _with(self, **changes: Any) -> Iterator[None]:
        engine, thread = self._engine, self._engine.thread
        before = thread.mode
        if "replayed" in changes:  # Another routed model in the same parent may be replaying too.
            changes["replayed"] = before.replayed | changes["replayed"]
        thread.mode = mode = dataclasses.replace(before, copies=[], **changes)
        try:
            yield
        finally:
            thread.mode = before
            for copied in mode.copies:
                copied.follow(before)
            if "phase" in changes and not internals.in_backward():
                engine.unfreeze()

    @internals.eager
    def expected_cost(self) -> Tensor:
        """The sum over the choices of probability times cost. In the "weights" phase the logits get no gradient."""
        engine, choices, mode = self._engine, self._costs.choices, self._engine.thread.mode
        if engine.thread.frames or internals.in_backward():
            with Scope(nn.Module(), engine) as scope:
                if scope.forward.mode.trains_logits:
                    return self._costs.differentiable([scope.logits_of(choice) for choice in choices])
                return anchor(self._costs.constant(engine.logits.probabilities()))
        if not mode.trains_logits:
            mistaken = mode.phase is None and engine.trained_logits
            return anchor(self._costs.constant(engine.logits.probabilities()), _refuse if mistaken else None)
        engine.logits.watch()
        cost = self._costs.differentiable([choice.logits for choice in choices])
        return (engine.backend() or LOCAL).track_cost(cost, [choice.logits for choice in choices])


def _refuse(_: Grads) -> None:
    raise RuntimeError(
        "expected_cost() was called after the phase block of its forward had ended, so it gives the logits no "
        "gradient. Move the latency loss inside the model's forward, or inside the block."
    )


def attach(model: M, seed: int | None = None, group: dist.ProcessGroup | None = None) -> M:
    """Finds the model's gates and gives it a `model.router`. Not a collective.

    The first rank of `group` decides the routes: by its `seed`, or by its torch seed. Routed models inside
    this one come under the new router. Call it again after adding or removing gates: without a `seed`, a model
    that has trained goes on with its stream. A model that has a `router` of its own, as a mixture of experts
    does, keeps it, and gets a `model.gate_router`.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("attach the model before wrapping it in DistributedDataParallel")
    attribute = router_name(model) or next((name for name in ROUTER_NAMES if not hasattr(model, name)), None)
    if attribute is None:
        raise ValueError(
            f"this {type(model).__name__} has both attributes {ROUTER_NAMES}: rename one, or attach a parent"
        )
    modules, gates = dict(model.named_modules()), named_gates(model)
    places = {id(part): (m, name) for m in modules.values() for name, part in m.named_children()}
    places |= {id(part): (m, name) for m in modules.values() for name, part in m.named_parameters(recurse=False)}
    for index, (name, gate) in enumerate(gates.items()):
        gate.index, gate.path = index, name
        gate.locate(places)
    stream, earlier = Stream(torch.initial_seed() if seed is None else operator.index(seed)), vars(model).get(attribute)
    if earlier is not None and earlier._owns_stream and seed is None and (old := earlier._engine).stream.get()[1]:
        engine = Engine(list(gates.values()), copy.deepcopy(old.stream), old.group if group is None else group)
        engine.mailbox.settled |= old.mailbox.settled
    else:
        engine = Engine(list(gates.values()), stream, group)
    for gate in gates.values():
        gate.engine = engine
    if earlier is None:
        model.register_state_dict_post_hook(_save_stream)
        model.register_load_state_dict_pre_hook(_load_stream)
    vars(model)[attribute] = Router(engine, gates)
    for name, module in modules.items():
        if held := router_name(module):
            router = vars(module)[held]
            router._engine, router._owns_stream = engine, module is model
            intercept(engine, module, name)
        elif _calls_gate(module):
            intercept(engine, module, name)
    if gates:
        follow_set_state_dict()
    return model


def _calls_gate(module: nn.Module) -> bool:
    """Whether the module's own `forward` calls a gate, and so has the output to tie a `Gate`'s idle parts to."""
    containers = (nn.ModuleList, nn.ModuleDict)
    if isinstance(module, (BaseGate, *containers)) or type(module) is nn.Sequential:
        return False
    children = list(module.children())
    children += [item for child in children if isinstance(child, containers) for item in child.children()]
    return any(isinstance(child, BaseGate) for child in children)


def _save_stream(model: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    if (router := vars(model)[name := router_name(model)])._owns_stream:
        engine = router._engine
        engine.mailbox.collect(engine.stream, must=False)
        state[f"{prefix}{name}.stream"] = engine.stream.state()


def _load_stream(model: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    router = vars(model)[name := router_name(model)]
    engine, errors, key = router._engine, rest[-1], f"{prefix}{name}.stream"
    engine.logits.forget()
    if key in state:
        stream = state.pop(key)  # From `load_state_dict`'s own copy.
        if router._owns_stream:
            try:
                engine.stream.load(stream)
            except ValueError as error:
                errors.append(f"cannot load {key}: {error}")
            else:
                engine.mailbox.post(engine.stream)
                engine.mailbox.settled = True


def strip(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the routers' streams, for a model that has no router."""
    stripped = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    for key in state_dict:
        if any(f".{key}".endswith(f".{name}.stream") for name in ROUTER_NAMES):
            del stripped[key]
    return stripped
