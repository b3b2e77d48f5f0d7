"""A budget with its unit, and the millions in which people state MACs."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from zoo.errors import InputError
from zoo.util.checks import short_repr

Unit = Literal["macs", "parameters", "ms"]
# What flags, files and messages call each unit, and how many of it they take as one.
SHOWN = {"macs": ("MMACs", 1e6), "parameters": ("parameters", 1.0), "ms": ("ms", 1.0)}


def check_unit(unit: Any) -> Unit:
    if unit not in get_args(Unit):
        raise InputError(f"unit must be one of {', '.join(get_args(Unit))}; not {short_repr(unit)}")
    return unit


def shown(cost: Any, unit: Unit) -> Any:
    """A cost as people state it: MACs in millions."""
    return cost / SHOWN[unit][1]


def _positive(amount: Any) -> float:
    amount = amount.item() if getattr(amount, "shape", None) in ((), (1,)) else amount
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 0 < float(amount) < math.inf:
        raise InputError(f"a budget must be a positive number, not {short_repr(amount)}")
    return float(amount)


@dataclass(frozen=True)
class Budget:
    """The most that a network may cost. MACs are counted singly."""

    amount: float
    unit: Unit

    def __post_init__(self) -> None:
        vars(self).update(amount=_positive(self.amount), unit=check_unit(self.unit))

    @classmethod
    def from_shown(cls, amount: Any, unit: Unit) -> "Budget":
        """From a flag or a file, where MACs are in millions."""
        scale = SHOWN[check_unit(unit)][1]
        # 4.1 * 1e6 falls short of 4,100,000, which would put a network of just that cost over the budget.
        return cls(_positive(amount) if scale == 1 else float(f"{_positive(amount) * scale:.15g}"), unit)

    @property
    def shown(self) -> float:
        return shown(self.amount, self.unit)

    def __str__(self) -> str:
        return f"{self.shown:.6g} {SHOWN[self.unit][0]}"
