"""Checks of single values, and the size limits of a model. Every error names the field."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any

from zoo.errors import InputError

MAX_CLASSES = 1_000_000
MAX_IN_CHANS = 1024
MAX_IMAGE_SIZE = 8192
MAX_PARAMETERS = 2_000_000_000


def short_repr(value: object) -> str:
    """A value from a file, short enough for a one-line error."""
    return reprlib.repr(value)


def one_line(error: BaseException) -> str:
    """Another library's error as a clause of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def check_int(field: str, value: Any, low: int, high: int) -> int:
    """`value` as an int. 3.0 passes, because some JSON writers know only floats."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high or value % 1:
        raise InputError(f"{field} must be a whole number from {low} to {high:,}, not {short_repr(value)}")
    return int(value)


def check_number(field: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InputError(f"{field} must be a number from {low:g} to {high:g}, not {short_repr(value)}")
    return value


def check_rate(field: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise InputError(f"{field} must be at least 0 and below 1, not {short_repr(value)}")
    return float(value)


def class_count(value: Any) -> int:
    """0 means no classifier, as in timm."""
    return check_int("num_classes", value, 0, MAX_CLASSES)


def channel_count(value: Any) -> int:
    return check_int("in_chans", value, 1, MAX_IN_CHANS)


def parameter_count(what: str, count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(f"{what} would need {count:,} or more parameters; the limit is {MAX_PARAMETERS:,}")


def suggest(word: str, known: Iterable[str]) -> str:
    """' (did you mean X?)', or nothing when no known word is near."""
    near = difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.6)
    return f" (did you mean {near[0]}?)" if near else ""


def survivals(drop_rate: float, blocks: int) -> list[float]:
    """The paper's linear rule: block l of L, from 1, survives with probability 1 - drop_rate * l / L."""
    drop_rate = check_rate("drop_rate", drop_rate)
    return [1 - drop_rate * block / blocks for block in range(1, blocks + 1)]


def some(items: Iterable[str], limit: int = 5) -> str:
    """The first few, and how many more there are."""
    listed = list(items)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
