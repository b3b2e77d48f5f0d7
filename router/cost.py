"""The expected cost of a model's choices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .gate_base import BaseChoice


class Costs:
    """Sums the choices' costs. A choice inside another's candidate counts as often as that candidate runs."""

    _candidates: list[list[int]] | None = None  # By id, as they were when `_find_nested` last ran.

    def __init__(self, choices: list[BaseChoice]) -> None:
        self.choices = choices
        self._table: tuple[object, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"choices": self.choices, "_table": None}

    def _find_nested(self) -> None:
        """For each choice, the choices around it, by row, and which of their candidates hold it."""
        self._conditions: dict[nn.Module, list[tuple[int, list[int]]]] = {choice: [] for choice in self.choices}
        for row, outer in enumerate(self.choices):
            inside = [set(candidate.modules()) for candidate in outer.candidates]
            for inner in self.choices:
                if holding := [branch for branch, modules in enumerate(inside) if inner in modules]:
                    self._conditions[inner].append((row, holding))

    def _rows(self) -> list[tuple[float, ...]]:
        if all(choice.costs is None for choice in self.choices):
            raise RuntimeError("expected_cost() needs a Choice with costs: Choice(candidates, costs=[...])")
        if (candidates := [list(map(id, choice.candidates)) for choice in self.choices]) != self._candidates:
            self._find_nested()
            self._candidates = candidates
        return [choice.costs or (0.0,) * choice.num_branches for choice in self.choices]

    def _reach(self, choice: nn.Module, probabilities: Any) -> Any:
        return math.prod(sum(probabilities[row][j] for j in holding) for row, holding in self._conditions[choice])

    def constant(self, probabilities: dict[int, list[float]]) -> Tensor:
        """The expected cost from the host's copy of the probabilities: one kernel, and no gradient."""
        costs, rows = self._rows(), [probabilities[choice.index] for choice in self.choices]
        total = sum(
            self._reach(choice, rows) * sum(p * cost for p, cost in zip(row, prices, strict=True))
            for choice, row, prices in zip(self.choices, rows, costs, strict=True)
        )
        logits = self.choices[0].logits
        return torch.full((), total, dtype=torch.promote_types(logits.dtype, torch.float32), device=logits.device)

    def differentiable(self, logits: Sequence[Tensor]) -> Tensor:
        costs = self._rows()
        device, dtype = logits[0].device, torch.promote_types(logits[0].dtype, torch.float32)
        rows = [row.to(device) for row in logits]
        even = len({len(row) for row in rows}) == 1
        padded = torch.stack(rows) if even else pad_sequence(rows, batch_first=True, padding_value=-math.inf)
        probabilities = padded.softmax(1, dtype=dtype)
        if self._table is None or self._table[0] != (costs, device, dtype):
            table = [[*row, *[0.0] * (padded.shape[1] - len(row))] for row in costs]
            with torch.inference_mode(False):
                self._table = (costs, device, dtype), torch.tensor(table, dtype=dtype, device=device)
        each = (probabilities * self._table[1]).sum(1)
        if any(self._conditions.values()):
            each = torch.stack([each[row] * self._reach(c, probabilities) for row, c in enumerate(self.choices)])
        return each.sum()
