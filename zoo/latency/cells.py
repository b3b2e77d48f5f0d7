"""Reads a column of times as spreadsheets in any country write them."""

import re
import unicodedata
import warnings
from collections.abc import Mapping

from zoo.errors import InputError
from zoo.latency.stored import milliseconds
from zoo.util.checks import show

_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}")
_PLAIN = re.compile(r"[-+]?(\d+|(?=[.,]\d))(?:(?P<mark>[.,])\d*)?(e[-+]?\d+)?|[-+]?(nan|inf|infinity)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<group>[.,' ])\d{3}((?P=group)\d{3})*(?:(?!(?P=group))(?P<mark>[.,])\d+)?")


def clean(cell: str) -> str:
    """Without what spreadsheets and pasting add: odd spaces and dashes, a text marker, quotes, letter case."""
    text = unicodedata.normalize("NFKC", cell).lower().replace("\u2019", "'")
    text = re.sub("[\u2010-\u2015\u2212]", "-", re.sub("[\u200b-\u200f\u2060\ufeff]", "", text))
    return " ".join(re.sub(r'^="(.*)"$', r"\1", text.strip()).strip("'\"").split())


def _read(entry: str, text: str) -> tuple[float, str | None]:
    """The number, and its decimal mark. An ambiguous number is read as a decimal."""
    if match := _PLAIN.fullmatch(text):
        return float(text.replace(",", ".")), match["mark"]
    if match := _GROUPED.fullmatch(text):
        return float(text.replace(match["group"], "").replace(",", ".")), match["mark"]
    if not text:
        raise InputError(f"{entry} has no time; fill in its ms cell")
    raise InputError(f"the time of {entry} must be a number of milliseconds, not {show(text)}")


def read_times(cells: Mapping[str, str], delimiter: str) -> list[float]:
    """`cells` maps what to call an entry in an error to its cleaned cell.

    1,234 and 1.234 can each be a decimal or a thousand. The column's other numbers must say which.
    """
    texts = {entry: text.removesuffix("ms").strip() for entry, text in cells.items()}
    read = {entry: _read(entry, text) for entry, text in texts.items()}
    times = [milliseconds(entry, value) for entry, (value, _) in read.items()]
    doubts = {entry: match[1] for entry, text in texts.items() if (match := _AMBIGUOUS.fullmatch(text))}
    marks = {mark for entry, (_, mark) in read.items() if mark and entry not in doubts}
    if not marks and delimiter != ";" and "," not in doubts.values():
        marks = {"."}  # A plain CSV file.
    for entry, mark in doubts.items():
        if marks == {mark}:
            continue
        text = texts[entry]
        if len(doubts) == len(texts) > 2 and len(set(doubts.values())) == 1:  # Or every layer takes over a second.
            warnings.warn(f"every time is written like {text}: read as {read[entry][0]:g} ms", stacklevel=2)
            break
        raise InputError(
            f"the time of {entry}, {text}, is ambiguous, and the other rows do not settle it. "
            f"Write {text}0 for a decimal, or {text.replace(mark, '')} for a whole number"
        )
    return times
