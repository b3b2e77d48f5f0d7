"""The gates that a model is built from."""

import math
import re
from collections.abc import Callable, Iterable, Set
from numbers import Real
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from . import torch_internals as internals
from .compiling import call_branch
from .estimators import keep_inputs, with_gate_gradient
from .gate_base import BaseChoice, BaseGate, Part
from .references import Ref
from .scope import Scope, drawn_branch
from .stream import pick

T = TypeVar("T")


class _KeepOrDrop(BaseGate):
    """A gate with one branch, which a route keeps (1) or drops (0)."""

    def __init__(self, survival: float, paper_scaling: bool) -> None:
        super().__init__()
        self.survival = survival
        self.paper_scaling = paper_scaling

    @property
    def survival(self) -> float:
        return self._survival

    @survival.setter
    def survival(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"survival is a probability from 0 to 1, not {value!r}")
        self._survival = float(value)

    @property
    def num_branches(self) -> int:
        return 2

    def probabilities(self) -> list[float]:
        return [1 - self._survival, self._survival]

    def draw(self, uniform: float) -> int:
        return int(uniform >= 1 - self._survival)

    def likeliest(self) -> int:
        return 1

    def extra_repr(self) -> str:
        return f"survival={self._survival:g}" + ", paper_scaling=True" * self.paper_scaling

    @internals.eager
    def _scale(self, kept: int) -> float:
        if not kept:
            return 0.0
        if self.paper_scaling:
            return 1.0 if self.training else self._survival
        if self.training and not self._survival:
            raise ValueError(f"the replayed route keeps {self.path!r}, whose survival is 0: its scale is infinite")
        return 1 / self._survival if self.training else 1.0


class Skip(_KeepOrDrop):
    """`x + branch(x) / survival` when kept, `x` when dropped, and `x + branch(x)` in eval mode.

    `shortcut(x)` stands for `x` if given. With `paper_scaling` the branch is not scaled in training,
    and is multiplied by `survival` in eval mode. Further arguments of a call go to the branch.
    """

    def __init__(
        self,
        branch: nn.Module,
        survival: float,
        shortcut: Callable[[Tensor], Tensor] | None = None,
        paper_scaling: bool = False,
    ) -> None:
        super().__init__(survival, paper_scaling)
        if not isinstance(branch, nn.Module):
            raise TypeError(f"a Skip's branch must be an nn.Module, not {type(branch).__name__}")
        self.branch = branch
        self.shortcut = shortcut

    def branches(self) -> list[list[Part]]:
        return [[], [self.branch]]

    @internals.eager_frame
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # An output with no gradient would need the scope to tie it to the graph.
        if (kept := drawn_branch(self)) is not None and self.shortcut is None and x.requires_grad:
            return self._add_branch(x, kept, (x, *args), kwargs) if kept else x
        with Scope(self) as scope:
            kept = scope.take(self, (args, kwargs))
            y = x if self.shortcut is None else call_branch(self, "shortcut", self.shortcut, (x,), {})
            return scope.finish(self._add_branch(y, kept, (x, *args), kwargs))

    @internals.eager_frame
    def _add_branch(self, y: Tensor, kept: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        scale = self._scale(kept)
        return torch.add(y, call_branch(self, "branch", self.branch, args, kwargs), alpha=scale) if scale else y


class Gate(_KeepOrDrop):
    """Switches modules of a block that you wrote. Calling it gives 0.0 when dropped, else the branch's scale.

    `owns` lists the modules (or parameters) that run only when the gate is kept. They stay where they are,
    so no state-dict key changes. Called after a training forward of the model, it gives what that forward used.
    """

    runs_branch = False

    def __init__(self, survival: float, owns: Iterable[Part] | Part, paper_scaling: bool = False) -> None:
        super().__init__(survival, paper_scaling)
        parts: list[Any] = [owns] if isinstance(owns, nn.Module | Tensor) else list(owns)
        for part in parts:
            if not isinstance(part, nn.Module | nn.Parameter):
                raise TypeError(f"a Gate owns modules and parameters, not {type(part).__name__}")
        self._given = parts
        self._places: list[tuple[Ref[nn.Module], str]] | None = None  # Weak, since a parent holds this gate.

    def locate(self, places: dict[int, tuple[nn.Module, str]]) -> None:
        # From here on a part is whatever stands in its place: `convert_sync_batchnorm` replaces modules.
        for part in self.branches()[1]:
            if id(part) not in places:
                raise ValueError(f"gate {self.path!r} owns a {type(part).__name__} that is not part of the model")
        found = [places[id(part)] for part in self.branches()[1]]
        self._places, self._given = [(Ref(parent), name) for parent, name in found], []

    def branches(self) -> list[list[Part]]:
        if self._places is None:
            return [[], self._given]
        return [[], [part for parent, name in self._places if (part := getattr(parent, name, None)) is not None]]

    @internals.eager
    def forward(self) -> float:
        if (kept := drawn_branch(self)) is not None:
            return self._scale(kept)
        with Scope(self) as scope:
            scale = self._scale(scope.take(self))
            scope.finish(None)
            return scale


class Value(BaseGate, Generic[T]):
    """A gate that holds no modules: calling it gives one of `values`, such as a width, a kernel size or a depth.

    In training all are equally likely, and all calls within one forward give the same. Eval mode gives the largest:
    of numbers, or of tuples of numbers, the maximum; of any other values, the last. Called after a training
    forward of the model, it gives the value that ran.
    """

    owns_branches = runs_branch = False
    odds: tuple[float, ...] | None = None  # Each value's probability in training, where a search has set them.

    def __init__(self, values: Iterable[T]) -> None:
        super().__init__()
        if isinstance(values, str | Set) or not isinstance(values, Iterable):
            raise TypeError(f"a Value takes a list or tuple of values, not {type(values).__name__}")
        self.values = tuple(values.tolist() if isinstance(values, Tensor) else values)
        if not self.values:
            raise ValueError("a Value needs one or more values")
        for value in self.values:
            if isinstance(value, nn.Module | nn.Parameter):
                raise TypeError("a Value holds no modules or parameters: use router.Choice to choose among layers")
            if isinstance(value, Real) and math.isnan(value):
                raise ValueError("a Value cannot hold NaN, which is neither larger nor smaller than another value")

    @property
    def num_branches(self) -> int:
        return len(self.values)

    def branches(self) -> list[list[Part]]:
        return [[] for _ in self.values]

    def probabilities(self) -> list[float]:
        return list(self.odds or [1 / len(self.values)] * len(self.values))

    def draw(self, uniform: float) -> int:
        return pick(self.probabilities(), uniform)

    def by_size(self) -> list[int]:
        keys = [tuple(value) if isinstance(value, tuple | list) else (value,) for value in self.values]
        numeric = all(isinstance(number, Real) for key in keys for number in key)
        return sorted(range(len(keys)), key=keys.__getitem__) if numeric else super().by_size()

    def likeliest(self) -> int:
        return self.by_size()[-1]

    def extra_repr(self) -> str:
        return re.sub(r" at 0x\w+", "", repr(list(self.values)))  # Ranks compare this, and their addresses differ.

    @internals.eager
    def forward(self) -> T:
        if (index := drawn_branch(self)) is not None:
            return self.values[index]
        with Scope(self) as scope:
            value = self.values[scope.take(self)]
            scope.finish(None)
            return value


class Choice(BaseChoice):
    """Runs one of `candidates`, drawn from the softmax of `logits`; the likeliest in eval mode.

    `costs` gives each candidate's price, such as its latency, for `model.router.expected_cost()`.
    """

    def __init__(self, candidates: Iterable[nn.Module], costs: Iterable[float] | None = None) -> None:
        super().__init__()
        self.candidates = nn.ModuleList(candidates)
        if not self.candidates or any(candidate is None for candidate in self.candidates):
            raise ValueError("a Choice needs one or more candidates, each an nn.Module")
        self.logits = nn.Parameter(torch.zeros(self.num_branches))
        self.costs = costs

    @property
    def costs(self) -> tuple[float, ...] | None:
        """Each candidate's price. It is no buffer: `half()` and weight averaging would round it."""
        return self._costs

    @costs.setter
    def costs(self, values: Iterable[float] | None) -> None:
        count, costs = self.num_branches, None if values is None else tuple(map(float, values))
        if costs is not None and (len(costs) != count or not all(map(math.isfinite, costs))):
            raise ValueError(f"a Choice of {count} candidates needs {count} finite costs, not {costs}")
        self._costs = costs

    def branches(self) -> list[list[Part]]:
        return [[candidate] for candidate in self.candidates]

    def likeliest(self) -> int:
        return int(self.logits.argmax())

    def by_size(self) -> list[int]:
        """By cost, then by number of weights, then in the order given."""
        weights = [sum(p.numel() for p in candidate.parameters()) for candidate in self.candidates]
        return sorted(range(len(weights)), key=lambda index: (self.costs[index] if self.costs else 0, weights[index]))

    def reset_parameters(self) -> None:
        """Makes all candidates equally likely, as after `to_empty`."""
        nn.init.zeros_(self.logits)

    @internals.eager_frame
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with Scope(self) as scope:
            index = scope.take(self, (args, kwargs))
            inputs = keep_inputs(scope, self, (args, kwargs))
            output = call_branch(self, index, self.candidates[index], args, kwargs)
            if inputs is not None:
                output = with_gate_gradient(scope, self, inputs, output)
            return scope.finish(output)
