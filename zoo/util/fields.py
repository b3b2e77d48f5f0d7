"""Reads a JSON config as people save it, and its fields with errors that give their path."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from zoo.errors import InputError
from zoo.util.checks import one_line, show

MAX_CONFIG_BYTES = 16 << 20
_REQUIRED: Any = object()
T = TypeVar("T")


def _no_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise InputError(f"{key} is given twice, as {show(values[key])} and as {show(value)}")
        values[key] = value
    return values


def read_json(path: Path) -> dict[str, Any]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Errors leave naming the file to the caller."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    if data[:2] in (b"PK", b"\x80\x02") or (data[8:10] == b'{"' and data[4:8] == bytes(4)):
        raise InputError("it holds weights, not a config; name the model, and give this file as its weights")
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"it is larger than a config may be ({MAX_CONFIG_BYTES >> 20} MiB)")
    if not data.strip():
        raise InputError("it is empty")
    try:
        values = json.loads(data, object_pairs_hook=_no_conflicts)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"it is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {one_line(error)}") from error
    if not isinstance(values, dict):
        raise InputError(f"it must hold a JSON object, not {show(values)}")
    return values


class Fields:
    """A JSON object and its path in the file. A null counts as absent. Keys that nobody asks for are ignored."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{path} must be an object, not {show(values)}")
        self.values: dict[str, Any] = values
        self.path = path

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str, check: Callable[..., T], *limits: Any, default: Any = _REQUIRED) -> T:
        """`check(field name, value, *limits)` of the key's value."""
        if self.values.get(key) is not None:
            return check(self.name(key), self.values[key], *limits)
        if default is _REQUIRED:
            raise InputError(f"{self.name(key)} is missing")
        return default

    def child(self, key: str, required: bool = True) -> "Fields":
        default = _REQUIRED if required else Fields({}, self.name(key))
        return self.get(key, lambda name, value: Fields(value, name), default=default)

    def expect(self, **supported: Any) -> None:
        """Refuses a value that would make a different network from the one we build."""
        for key, value in supported.items():
            if key in self.values and self.values[key] != value:
                raise InputError(f"{self.name(key)} must be {json.dumps(value)}, not {show(self.values[key])}")


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, not {show(value)}")
    return value


def one_of(field: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise InputError(f"{field} must be one of {', '.join(map(json.dumps, choices))}; not {show(value)}")
    return value


def listed(field: str, value: Any, low: int, high: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{field} must be a list, not {show(value)}")
    if not low <= len(value) <= high:
        wanted = f"{low:,}" if low == high else f"{low} to {high:,}"
        raise InputError(f"{field} must have {wanted} entries, not {len(value):,}")
    return list(value)
