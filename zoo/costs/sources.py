"""From whatever the user gave as a latency table to a `CostTable`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.costs import authors
from zoo.costs.sheet import read_sheet
from zoo.costs.table import CostTable
from zoo.errors import InputError, naming
from zoo.util.checks import short_repr, suggest
from zoo.util.text import parse_json, parse_yaml, read_text

MAX_YAML_BYTES = 1 << 19  # The parser needs seconds for each megabyte.
NAMES = ("macs", *authors.PUBLISHED_NAMES)


def _from_mapping(values: Mapping[Any, Any]) -> CostTable:
    theirs = any(authors.is_authors(str(key)) for key in values)
    return authors.read_authors(values) if theirs else CostTable.from_dict(values)


def _from_file(path: Path) -> CostTable:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("it is a workbook; save its sheet as CSV")
    if path.is_dir():
        found = [path / name for name in ("latency.json", "latency.csv") if (path / name).is_file()]
        raise InputError("it is a folder" + (f"; did you mean {found[0]}?" if found else ""))
    if table := read_sheet(text := read_text(path)):
        return table
    if text.lstrip()[:1] in "{":  # An empty file too.
        return _from_mapping(parse_json(text))
    if not authors.is_authors(text):
        raise InputError(
            "it is not the JSON that `zoo profile` writes, nor the ProxylessNAS authors' YAML, "
            "nor a CSV file with a header row that names the columns layer and ms"
        )
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"it is larger than the limit for YAML of {MAX_YAML_BYTES >> 10} KiB")
    return authors.read_authors(parse_yaml(text))


def title_of(source: object) -> str:
    """What a message calls the table."""
    return f"latency table {os.fspath(source)}" if isinstance(source, str | os.PathLike) else "latency table"


def open_table(source: CostTable | Mapping[str, Any] | str | os.PathLike[str]) -> CostTable:
    """A table from its `to_dict()`, a JSON, YAML or CSV file, or "mobile" (the authors', a download).

    "macs" gives an empty table in that unit, for which a supernet counts its own.
    """
    if isinstance(source, CostTable):
        return source
    if isinstance(source, Mapping):
        with naming(title_of(source)):
            return _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a latency table must be a name, a file or a mapping, not {short_repr(source)}")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name.lower() == "macs":
        return CostTable("macs")
    if name.lower() in authors.PUBLISHED_NAMES:
        path = authors.fetch_published()
    elif not name or not os.path.exists(path):
        raise InputError(
            f"latency table {name!r} is neither a file nor one of {', '.join(NAMES)}{suggest(name, NAMES)}"
        )
    with naming(title_of(source)):
        return _from_file(path)
