"""Reads what a user gives Once-for-All: its options, its stages, and the lists that name one of its networks."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from zoo.errors import InputError
from zoo.models.architecture import Architecture, Block
from zoo.util.checks import short_repr
from zoo.util.schema import ONE_OR_MORE, entries, validate

_MOST_OPTIONS = 8


def rising(name: str, kind: Any, values: Any) -> tuple[Any, ...]:
    options = Annotated[tuple[kind, ...], entries(1, _MOST_OPTIONS), ONE_OR_MORE, AfterValidator(frozenset)]
    return tuple(sorted(validate(options, values, name)))


def stages_of(architecture: Architecture) -> tuple[list[Block], list[list[Block]]]:
    """The leading blocks of expansion 1, which are fixed, and then each block with the residual ones that follow it."""
    fixed, stages = list[Block](), list[list[Block]]()
    for in_width, block in architecture.with_inputs():
        if block.name or block.mid or (block.expansion == 1 and stages):
            raise InputError(f"{block} cannot be elastic: it must be an MBConv block with an expansion ratio above 1")
        if block.expansion == 1:
            fixed.append(block)
        elif stages and block.residual and block.keeps_shape(in_width):
            stages[-1].append(block)
        else:
            stages.append([block])
    if not stages:
        raise InputError("it has no block with an expansion ratio above 1, so nothing can be elastic")
    return fixed, stages


def one_for_each(name: str, given: Any, count: int, what: str) -> list[Any]:
    """One value for each block or stage, from a list or from one value for all."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given] * count
    if len(values := list(given)) != count:
        raise InputError(f"{name} must be one value, or one for each of the {count} {what}; not {len(values)} values")
    return values


def index_of(name: str, value: Any, options: Sequence[Any]) -> int:
    if isinstance(value, bool) or value not in options:
        raise InputError(f"{name} is {short_repr(value)}, and must be one of {', '.join(map(str, options))}")
    return options.index(value)
