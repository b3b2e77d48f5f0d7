"""Reads a CSV file however a spreadsheet saved it: with any delimiter, title rows above the header, or empty rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from zoo.errors import InputError
from zoo.util.checks import one_line

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 100


class Sheet(NamedTuple):
    """A table: the `heading` of each column, each row that is not empty after its line number, and the header's
    cells as they were written.
    """

    delimiter: str
    header: list[str]
    rows: list[tuple[int, list[str]]]
    titles: list[str]


def trim(cell: str) -> str:
    """A name as it was meant: without the space and invisible marks around it, or Excel's ="..." for text."""
    return re.sub(r'^="(.*)"$', r"\1", cell.strip().strip("\u200b\u200e\u200f\u2060\ufeff")).strip()


def clean(cell: str) -> str:
    """A cell without what spreadsheets and pasting add: odd spaces and dashes, a text marker, quotes, letter case."""
    text = unicodedata.normalize("NFKC", cell).lower().replace("\u2019", "'")
    text = re.sub("[\u2010-\u2015\u2212]", "-", re.sub("[\u200b-\u200f\u2060\ufeff]", "", text))
    return " ".join(re.sub(r'^="(.*)"$', r"\1", text.strip()).strip("'\"").split())


def heading(cell: str) -> str:
    """A column's name as lower-case words: `Latency (ms)` is `latency ms`."""
    return " ".join(re.sub(r"[\W_]", " ", clean(cell[:100])).split())


def parse_sheet(text: str, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The table under the first line whose headings `is_header` accepts. None if there is no such line."""
    lines = io.StringIO(text.rstrip("\x1a"), newline=None)
    for number, line in enumerate(islice(lines, MAX_TITLE_ROWS), 1):  # So that a title's stray quote swallows nothing.
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(header := [heading(cell) for cell in cells[:1000]]):
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                try:
                    rows = [(number + reader.line_num, row) for row in reader if any(row)]
                    return Sheet(delimiter, header, rows, cells[:1000])
                except csv.Error as error:
                    raise InputError(f"line {number + reader.line_num} is not CSV: {one_line(error)}") from None
    return None
