"""Reads the text and YAML files that people write by hand."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

import yaml

from zoo.errors import InputError
from zoo.util.checks import one_line, show

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: str | os.PathLike[str], limit: int = 1 << 20) -> str:
    """Unicode with or without a byte-order mark, or Windows-1252. Errors leave naming the file to the caller."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20} MiB")
    try:
        text = data.decode(next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError("it is not a text file; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # Aliases of aliases grow exponentially once something prints or compares them.
        if self.check_event(yaml.AliasEvent):
            self.aliases = getattr(self, "aliases", 0) + 1
            if self.aliases > 24:
                raise InputError("it has more than 24 aliases")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise InputError(f"{show(key.value)} is given twice (line {key.start_mark.line + 1})")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _decimal(loader: _Loader, node: Any) -> Any:
    """YAML 1.1 reads 010 as 8 and 1:30 as 90."""
    return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # A folder named by its date.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^0\d+$"), ["0"])


def parse_yaml(text: str) -> dict[Any, Any]:
    """A YAML or JSON mapping. `1e-3` is a number, a repeated key is an error, and no tag builds an object."""
    # Editors indent with tabs, and text pasted from a page has no-break spaces.
    text = re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(4), text.replace("\xa0", " ")).replace("\t", " ")
    try:
        values = yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"it is not valid YAML: {one_line(error)}") from None
    if not isinstance(values, dict):
        raise InputError("it is empty" if values is None else f"it must hold 'key: value' lines, not {show(values)}")
    return values
