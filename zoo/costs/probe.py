"""Runs any route of a routed model, and says which part of the model each piece of the work belongs to."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from router import Choice, Skip, Value
from router.gate_base import named_gates
from router.tensors import map_tensors, tensors_in
from zoo.costs.measuring import private_randomness
from zoo.costs.tape import Call, Tape
from zoo.errors import InputError
from zoo.extraction.copying import Copier
from zoo.extraction.recalibration import arguments
from zoo.models.macs import counting_macs
from zoo.util.checks import one_line


class Site(NamedTuple):
    """A part of a model that is the same part on every route: from a weight's use or a gate's edge, to the next.

    `gates` are those around it, on which it surely depends.
    """

    gates: tuple[str, ...]
    name: str


class Work(NamedTuple):
    """One call at a site. Calls with the same `signature` differ only in their tensors' values."""

    site: Site
    call: Call
    signature: Hashable
    macs: int


def _shapes(value: Any) -> str:
    return repr(map_tensors(lambda tensor: (*tensor.shape, tensor.dtype), value))


class Run(Tape):
    """One forward: its `work`, the shapes that each gate gave, and how many values of each weight it `read`."""

    def __init__(self, inputs: Any, weights: Mapping[int, str], counter: FlopCounterMode) -> None:
        super().__init__(inputs)
        self.work: list[Work] = []
        self.shapes: dict[Site, str] = defaultdict(str)
        self.read: dict[str, int] = {}
        self.output: Any = None
        # The weights behind each constant, by its id.
        self._sources: dict[int, tuple[str, ...]] = {key: (name,) for key, name in weights.items()}
        self._counter, self._counted, self._site = counter, 0, Site((), "")
        self._starts: list[int] = []
        self._asked: set[str] = set()

    def _weights(self, call: Call) -> list[tuple[str, Tensor]]:
        return [(name, t) for t in tensors_in(call[1:3]) for name in self._sources.get(id(t), ())]

    def constant(self, call: Call) -> None:
        if made := tensors_in(call.result):
            self._sources |= dict.fromkeys(map(id, made), tuple({name: 0 for name, _ in self._weights(call)}))
            self.calls.append(call)  # Keeps them alive, and so their ids apart.
            if self._counter.get_total_flops() > self._counted:
                self.add(call)

    def add(self, call: Call) -> None:
        flops, self._counted = (total := self._counter.get_total_flops()) - self._counted, total
        weights = self._weights(call)
        for name, tensor in weights:
            self.read[name] = max(self.read.get(name, 0), tensor.numel())
        if flops and weights:
            self._site = Site(self._site.gates, weights[0][0])
        self.work.append(Work(self._site, call, (call.name, _shapes(call[1:3])), flops // 2))

    def enter_gate(self, name: str, gate: nn.Module) -> None:
        if not isinstance(gate, Value):
            self._site = Site((*self._site.gates, name), "start")
            self.shapes[self._site] += ""

    def leave_gate(self, name: str, gate: nn.Module, output: Any) -> None:
        if not isinstance(gate, Value):
            self._site = Site(self._site.gates[:-1], f"after {name}")
            self.shapes[self._site] += _shapes(tensors_in(output))
        elif name not in self._asked:  # A value that many layers ask for must not join them into one site.
            self._site = Site(self._site.gates, f"after {name}")
            self._asked.add(name)

    def enter_branch(self) -> None:
        self._starts.append(len(self.work))

    def leave_branch(self, call: Call) -> None:
        """A branch that holds no gates counts as one call, so that it is timed as the module that it is."""
        inner, self.work = self.work[(start := self._starts.pop()) :], self.work[:start]
        self._site = Site(self._site.gates, "branch")
        if inner or not (type(call.function) is nn.Identity or hasattr(call.function, "extracted")):
            signature = repr(call.function), *(work.signature for work in inner)
            self.work.append(Work(self._site, call, signature, sum(work.macs for work in inner)))


class Probe:
    """A copy of a model in eval mode, which shares its weights and takes any route that it is told to."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model = Copier(model, share_weights=True).finish().eval()
        self.device = next(self.model.parameters(), torch.empty(0)).device
        self.example = map_tensors(lambda tensor: tensor.detach().to(self.device), arguments(example))
        self.gates = named_gates(self.model)
        parts = [part for gate in self.gates.values() if isinstance(gate, Choice) for part in gate.candidates]
        parts += [gate.branch for gate in self.gates.values() if isinstance(gate, Skip)]
        self._branches = [part for part in dict.fromkeys(parts) if not named_gates(part)]

    def run(self, route: Mapping[str, int]) -> Run:
        """A gate that the route leaves out does as in eval mode."""
        args, kwargs = map_tensors(torch.clone, self.example)
        weights = {id(weight): name for name, weight in self.model.named_parameters()}
        with ExitStack() as stack, private_randomness(self.device), counting_macs(self.model) as counter:
            run = Run((args, kwargs), weights, counter)
            for name, gate in self.gates.items():
                if name in route:  # A gate with no router takes its likeliest branch.
                    vars(gate)["likeliest"] = partial(int, route[name])
                    stack.enter_context(gate.register_forward_pre_hook(lambda g, _, n=name: run.enter_gate(n, g)))
                    stack.enter_context(gate.register_forward_hook(lambda g, _, y, n=name: run.leave_gate(n, g, y)))
            for branch in self._branches:
                stack.enter_context(branch.register_forward_pre_hook(lambda *_: run.enter_branch()))
                leave = branch.register_forward_hook(lambda *call: run.leave_branch(Call(*call)), with_kwargs=True)
                stack.enter_context(leave)
            try:
                with run:
                    run.output = self.model(*args, **kwargs)
            except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
                shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in tensors_in(self.example))
                raise InputError(
                    f"the model cannot take the example ({shapes}) on the route {dict(route)}: {one_line(error)}"
                ) from error
        return run
