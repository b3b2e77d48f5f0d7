"""From whatever the user gave as a latency table to a `Table`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.latency import published
from zoo.latency.sheet import parse_sheet, read_sheet
from zoo.latency.stored import read_stored
from zoo.latency.table import Table
from zoo.util.checks import one_line, show, suggest
from zoo.util.text import parse_yaml, read_text

MAX_BYTES = 16 << 20
MAX_YAML_BYTES = 1 << 19  # The parser needs seconds for each megabyte.
NAMES = ("macs", *published.PUBLISHED_NAMES)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"{key[:120]!r} is given twice")
        values[key] = value
    return values


def _from_mapping(values: Mapping[Any, Any]) -> Table:
    theirs = any(published.is_authors(str(key)) for key in values)
    return published.read_authors(values) if theirs else read_stored(values)


def _from_text(text: str) -> Table:
    if text.lstrip().startswith("{"):
        try:
            values = json.loads(text.replace("\xa0", " "), object_pairs_hook=_once_each)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON: {one_line(error)}") from None
        return _from_mapping(values)
    if sheet := parse_sheet(text):
        return read_sheet(sheet)
    if published.is_authors(text):
        if len(text) > MAX_YAML_BYTES:
            raise InputError(f"it is larger than the limit for YAML of {MAX_YAML_BYTES >> 10} KiB")
        return published.read_authors(parse_yaml(text))
    if not re.search(r"\S", text):
        raise InputError("it is empty")
    raise InputError(
        "it is not the JSON that `zoo profile` writes, nor the ProxylessNAS authors' YAML, "
        "nor a CSV file with a header row that names the columns layer and ms"
    )


def _from_file(path: Path) -> Table:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("it is a workbook; save its sheet as CSV")
    if path.is_dir():
        found = [path / name for name in ("latency.json", "latency.csv") if (path / name).is_file()]
        raise InputError("it is a folder" + (f"; did you mean {found[0]}?" if found else ""))
    return _from_text(read_text(path, MAX_BYTES))


def open_table(source: Table | Mapping[str, Any] | str | os.PathLike[str]) -> Table:
    """A table from its `to_dict()`, a JSON, YAML or CSV file, "mobile" (the authors', a download) or "macs"."""
    if isinstance(source, Table):
        return source
    if isinstance(source, Mapping):
        try:
            return _from_mapping(source)
        except InputError as error:
            raise InputError(f"latency table: {error}") from None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a latency table must be a name, a file or a mapping, not {show(source)}")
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
    try:
        return replace(_from_file(path), name=name)
    except InputError as error:
        raise InputError(f"latency table {name}: {error}") from None
