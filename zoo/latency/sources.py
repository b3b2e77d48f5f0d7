"""From whatever the user gave as a latency table to a `Table`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import InputError, naming
from zoo.latency import published
from zoo.latency.sheet import read_times_sheet
from zoo.latency.table import Table, read_stored
from zoo.util.checks import short_repr, suggest
from zoo.util.text import parse_json, parse_yaml, read_text

MAX_YAML_BYTES = 1 << 19  # The parser needs seconds for each megabyte.
NAMES = ("macs", *published.PUBLISHED_NAMES)


def _from_mapping(values: Mapping[Any, Any]) -> Table:
    theirs = any(published.is_authors(str(key)) for key in values)
    return published.read_authors(values) if theirs else read_stored(values)


def _from_file(path: Path) -> Table:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("it is a workbook; save its sheet as CSV")
    if path.is_dir():
        found = [path / name for name in ("latency.json", "latency.csv") if (path / name).is_file()]
        raise InputError("it is a folder" + (f"; did you mean {found[0]}?" if found else ""))
    if table := read_times_sheet(path):
        return table
    text = read_text(path)
    if text.lstrip()[:1] in "{":  # An empty file too.
        return _from_mapping(parse_json(text))
    if not published.is_authors(text):
        raise InputError(
            "it is not the JSON that `zoo profile` writes, nor the ProxylessNAS authors' YAML, "
            "nor a CSV file with a header row that names the columns layer and ms"
        )
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"it is larger than the limit for YAML of {MAX_YAML_BYTES >> 10} KiB")
    return published.read_authors(parse_yaml(text))


def open_table(source: Table | Mapping[str, Any] | str | os.PathLike[str]) -> Table:
    """A table from its `to_dict()`, a JSON, YAML or CSV file, "mobile" (the authors', a download) or "macs"."""
    if isinstance(source, Table):
        return source
    if isinstance(source, Mapping):
        with naming("latency table"):
            return _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a latency table must be a name, a file or a mapping, not {short_repr(source)}")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name.lower() == "macs":
        return Table("macs", name="macs")
    if name.lower() in published.PUBLISHED_NAMES:
        path = published.fetch_published()
    elif not name or not os.path.exists(path):
        raise InputError(
            f"latency table {name!r} is neither a file nor one of {', '.join(NAMES)}{suggest(name, NAMES)}"
        )
    with naming(f"latency table {name}"):
        return replace(_from_file(path), name=name)
