"""Validation with pydantic, with errors of one line that name the field and, for a misspelt key, the nearest one."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Strict,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from zoo.errors import InputError
from zoo.util.checks import short_repr, suggest

T = TypeVar("T")


def within(low: float, high: float) -> Any:
    """The limits of a number, both included."""
    return Field(ge=low, le=high)


def entries(low: int, high: int) -> Any:
    """The limits of a list's length."""
    return Field(min_length=low, max_length=high)


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError(f"must go from a lower value to a higher, not {ends}")
    return ends


# Neither takes text or a truth value. 3.0 is an integer, because some JSON writers know only floats.
Int = Annotated[int, Strict(), BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
Float = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Rate = Annotated[Float, Field(ge=0, lt=1)]
Count = Annotated[Int, within(0, 10**15)]
Amount = Annotated[Float, within(0, 1e15)]
Range = Annotated[tuple[Float, Float], AfterValidator(_rising)]
# For a list that may be given as its one entry.
ONE_OR_MORE = BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])


class Schema(BaseModel, defer_build=True, protected_namespaces=()):
    """An object in a file. A null counts as absent. Unknown keys are ignored, unless a subclass forbids them."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return {key: x for key, x in values.items() if x is not None} if isinstance(values, dict) else values


_adapter: Any = cache(TypeAdapter)
_hints: Any = cache(lambda cls: get_type_hints(cls, include_extras=True))
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


def _explain(fault: Any, name: str, schema: Any) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in fault["loc"])
    name = (name + path).lstrip(".")
    kind, given, details = fault["type"], fault["input"], fault.get("ctx", {})
    if kind in _UNKNOWN_KEY:
        root = _adapter(schema).json_schema()
        known = [key for part in (root, *root.get("$defs", {}).values()) for key in part.get("properties", ())]
        return f"there is no key {name}{suggest(str(fault['loc'][-1]), known)}"
    if kind == "missing":
        return f"{name} is missing"
    if kind == "value_error":  # Ours, which may read on from the field's name.
        return f"{name}{' ' if str(details['error']).startswith('must') else ': '}{details['error']}".lstrip(": ")
    if kind in ("too_short", "too_long"):
        limit = f"least {details['min_length']:,}" if kind == "too_short" else f"most {details['max_length']:,}"
        return f"{name} must have at {limit} entries, not {len(given):,}"
    wanted = "be an object" if kind in ("model_type", "dataclass_type") else fault["msg"].partition(" should ")[2]
    return f"{name or 'it'} must {wanted.partition(', unable')[0] or 'be valid'}, not {short_repr(given)}"


def validate(schema: type[T] | Any, values: object, name: str = "") -> T | Any:
    """`values` as the type `schema`. `name` is what an error calls them."""
    try:
        return _adapter(schema).validate_python(values)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and says more.
        fault = min(error.errors(), key=lambda fault: fault["type"] not in _UNKNOWN_KEY)
        raise InputError(_explain(fault, name, schema)) from None


def validate_fields(instance: Any) -> None:
    """Checks and converts a frozen dataclass's fields by their annotations, for its `__post_init__`."""
    hints = _hints(type(instance))
    for name in (field.name for field in fields(instance)):
        vars(instance)[name] = validate(hints[name], getattr(instance, name), name)


def check_version(found: object, newest: int) -> None:
    """Refuses a format from a later release. Comes before the schema, which such a file need not fit."""
    if found is None:
        raise InputError("version is missing")
    if (version := validate(int, found, "version")) > newest:
        raise InputError(f"version is {version}, but this release reads up to {newest}; upgrade dynamic-zoo")
    if version < 1:
        raise InputError(f"version must be at least 1, not {version}")
