"""Reads text, JSON and YAML files. Errors leave naming the file to the caller: see `naming`."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from zoo.errors import InputError
from zoo.util.checks import one_line, short_repr

MAX_BYTES = 16 << 20
MAX_ALIASES = 24
T = TypeVar("T")


def decode(data: bytes) -> str:
    """UTF-8, with or without a byte-order mark."""
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode("utf-8-sig")):
            return text
    raise InputError("it cannot be decoded as text; save it as UTF-8")


def read_text(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20} MiB")
    return decode(data)


def unique_keys(pairs: Iterable[tuple[Any, T]]) -> dict[Any, T]:
    """The pairs as a dict. Raises if a key has two different values, of which a parser would keep the last."""
    values: dict[Any, T] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise InputError(f"{key!s:.120} is given twice, as {short_repr(values[key])} and as {short_repr(value)}")
        values[key] = value
    return values


def snake_case(key: object) -> str:
    """A key as people type it, such as `--batch-size` or `Batch size`, as a field's name."""
    return re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower())


class _Loader(yaml.SafeLoader):
    """YAML with a limit on aliases, a check for repeated keys, and numbers as people mean them."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:  # Aliases of aliases grow exponentially once something compares them.
            raise InputError(f"it has more than {MAX_ALIASES} aliases")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        plain = ((key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode))
        unique_keys((key, self.construct_object(value, deep=True)) for key, value in plain)
        return super().construct_mapping(node, deep)


def _decimal(loader: _Loader, node: Any) -> Any:
    """YAML 1.1 reads 010 as 8 and 1:30 as 90."""
    return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # A folder named by its date.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^0\d+$"), ["0"])


def _parse(text: str, language: str, load: Callable[[str], object]) -> dict[Any, Any]:
    try:
        values = load(text) if text.strip() else None
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"it is not valid {language}: {one_line(error)}") from None
    if not isinstance(values, dict):
        raise InputError(
            "it is empty" if values is None else f"it must hold a {language} object, not {short_repr(values)}"
        )
    return values


def parse_json(text: str) -> dict[str, Any]:
    return _parse(text, "JSON", lambda text: json.loads(text, object_pairs_hook=unique_keys))


def parse_yaml(text: str) -> dict[Any, Any]:
    """A YAML or JSON object. Tabs may indent, `1e-3` is a number, and no tag builds an object."""
    # Editors indent with tabs, and pasted text has no-break spaces. Only what stands before a value is touched.
    text = re.sub(r"(?m)^[ \t\xa0]*([\w-]+:[ \t\xa0]+)?", lambda lead: lead[0].replace("\xa0", " ").expandtabs(4), text)
    return _parse(text, "YAML", lambda text: yaml.load(text, _Loader))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_json(read_text(path))


def read_yaml(path: str | os.PathLike[str]) -> dict[Any, Any]:
    return parse_yaml(read_text(path, 1 << 20))  # The parser needs seconds for each megabyte.
