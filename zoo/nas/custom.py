"""A search space made of the user's own modules: any model with `router.Choice`s in it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import router
from zoo.errors import InputError
from zoo.latency import Setup, measure, measure_modules
from zoo.models.searchable import Output, Searchable

_GATES = (router.Skip, router.Gate)


class Custom(Searchable):
    """A copy of the user's model as a supernet. Their own is left as it was."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        super().__init__()
        choices = {name: module for name, module in model.named_modules() if isinstance(module, router.Choice)}
        if any(isinstance(getattr(module, "router", None), router.Router) for module in model.modules()):
            raise InputError("search takes a model before router.attach; for the zoo's supernet, give it the space")
        if not choices:
            raise InputError(f"this {type(model).__name__} holds no router.Choice, so there is nothing to search")
        for name, choice in choices.items():
            if any(isinstance(inner, router.Choice) for inner in choice.candidates.modules()):
                raise InputError(f"the choice {name!r} holds another, and search prices only choices side by side")
        unpriced = [name for name, choice in choices.items() if choice.costs is None]
        if 0 < len(unpriced) < len(choices):
            raise InputError(f"the choice {unpriced[0]!r} has no costs. Give costs to all choices, or to none.")
        self.cost_unit, self._seed = "ms", seed
        self.is_timed = bool(unpriced)  # Otherwise the costs are the user's, in a unit of their own.
        self._unrouted = [copy.deepcopy(model).cpu()]  # In a list, so that it is no part of this module.
        self.model = copy.deepcopy(model).cpu()
        router.attach(self, seed)

    def forward(self, x: Tensor) -> Output:
        return self.priced(self.model(x))

    def labels(self) -> dict[str, list[str]]:
        return {
            name.removeprefix("model."): [f"{pick} {type(c).__name__}" for pick, c in enumerate(choice.candidates)]
            for name, choice in self.choices().items()
        }

    def set_grad_checkpointing(self) -> None:
        self.model.set_grad_checkpointing()  # type: ignore[operator]

    def subnet(self, path: Sequence[int]) -> nn.Module:
        like = next(self.parameters())
        holder = nn.ModuleDict({"model": copy.deepcopy(self._unrouted[0])}).to(like.device)
        holder.load_state_dict(router.strip(self.state_dict()))
        choices = [module for module in holder.modules() if isinstance(module, router.Choice)]
        picked: dict[Any, nn.Module] = {c: c.candidates[pick] for c, pick in zip(choices, path, strict=True)}
        for name, module in list(holder.named_modules(remove_duplicate=False)):
            if module in picked:
                holder.set_submodule(name, picked[module])
        network = holder["model"].train(self.training)
        routed = any(isinstance(module, _GATES) for module in network.modules())
        return router.attach(network, self._seed) if routed else network

    @torch.no_grad()
    def measure(self, input_shape: Sequence[int], setup: Setup) -> None:
        """Times every candidate on the input that it gets, and the whole network for the rest."""
        model = copy.deepcopy(self._unrouted[0]).eval()
        choices = [module for module in model.modules() if isinstance(module, router.Choice)]
        calls: list[tuple[int, Any]] = []
        hooks = [
            choice.register_forward_pre_hook(lambda _, args, at=at: calls.append((at, copy.deepcopy(args))))
            for at, choice in enumerate(choices)
        ]
        model(torch.zeros(setup.batch_size, *input_shape).contiguous(memory_format=torch.channels_last))
        for hook in hooks:
            hook.remove()
        places = [(at, pick, args) for at, args in calls for pick in range(choices[at].options)]
        times = measure_modules([(choices[at].candidates[pick], args) for at, pick, args in places], setup)
        costs = [[0.0] * choice.options for choice in choices]
        for (at, pick, _), time in zip(places, times, strict=True):
            costs[at][pick] += time
        for choice, row in zip(self.choices().values(), costs, strict=True):
            choice.costs = row
        cheapest = [row.index(min(row)) for row in costs]
        self.fixed_cost = max(0.0, measure(self.subnet(cheapest), input_shape, setup) - sum(map(min, costs)))
