"""A search space made of the user's own modules: any model that holds a `router.Choice` or a `router.Value`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import router
from router.tensors import map_tensors, tensors_in
from zoo.costs import CostTable, Route, Setup
from zoo.errors import InputError
from zoo.extraction.copying import copy_of, unwrapped
from zoo.extraction.fixing import subnet_of
from zoo.supernets.base import Output, Supernet


class Custom(Supernet):
    """A copy of the user's model as a supernet. Their own is left as it was.

    `example` is one batch of inputs, in any form that `zoo.price` takes. The costs are for its first sample. Where
    every gate is a choice that has `costs`, those count instead, as ms.
    """

    def __init__(self, model: nn.Module, example: Any, seed: int | None = None, table: CostTable | None = None) -> None:
        super().__init__()
        self.model, self._seed = copy_of(model := unwrapped(model)).cpu(), seed
        self._example, self.training = map_tensors(lambda x: x.detach().cpu().clone(), example), model.training
        self.input_size = tuple(example.shape[1:]) if isinstance(example, Tensor) else ()
        if not (gates := self.gates()):
            raise InputError(
                f"this {type(model).__name__} holds no router.Choice or router.Value, so there is nothing to search"
            )
        given = {name: gate.costs for name, gate in gates.items() if getattr(gate, "costs", None) is not None}
        for name in [name for name, gate in gates.items() if name not in given and gate.learns] if given else ():
            raise InputError(f"the choice {name[6:]!r} has no costs. Give costs to all choices, or to none.")
        if table is not None:
            self.cost_table = self.adopt_costs(table)
        else:
            self.price(self._given_costs(given) if given else None)
        router.attach(self, seed)

    def _given_costs(self, given: dict[str, Any]) -> CostTable:
        """A choice inside another's candidate costs nothing while that candidate is idle."""
        gates, terms = self.gates(), []
        for name in [name for name in gates if name not in given]:
            raise InputError(f"the value {name[6:]!r} has no costs, as choices can. Give costs to no choice.")
        for name, row in given.items():
            over, costs = [name], torch.tensor(row, dtype=torch.float64)
            for outer, choice in gates.items():
                if any(holds := [gates[name] in set(each.modules()) for each in choice.candidates]):  # type: ignore[union-attr]
                    over, costs = [*over, outer], costs[..., None] * torch.tensor(holds)
            terms.append((over, costs.numpy()))
        return CostTable("ms", {name: len(row) for name, row in given.items()}, terms, origin="given")

    def example(self, batch_size: int = 1) -> Any:
        size = next((len(x) for x in tensors_in(self._example) if x.ndim), 1)
        return map_tensors(lambda x: x[[0] * batch_size] if x.shape[:1] == (size,) else x, self._example)

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        return self.priced(self.model(*args, **kwargs))

    @property
    def set_grad_checkpointing(self) -> Callable[..., None]:
        """The model's own method. Like any attribute, it is missing if the model has none."""
        return self.model.set_grad_checkpointing

    def subnet(self, route: Route) -> Any:
        own = {name.removeprefix("model").removeprefix("."): pick for name, pick in self.checked(route).items()}
        return subnet_of(self.model, own, self._seed)

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        return self.cost_table if self.cost_table.origin == "given" else super().time_costs(setup, seconds)
