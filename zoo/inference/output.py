"""Prints results. Names come from users' files, and must stay text on a terminal and in a spreadsheet."""

import csv
import io
import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator

from zoo.data.stores import printable
from zoo.errors import InputError
from zoo.inference.predict import Prediction

VERSION = 1
_BROKEN_PIPE = 141  # As a shell reports a command that SIGPIPE ended.


def say(line: str) -> None:
    """Unlike a run's log, this is the result: failing to write it is an error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail again as it exits.
        if isinstance(error, BrokenPipeError):
            raise SystemExit(_BROKEN_PIPE) from None
        raise InputError(f"cannot write the output: {error.strerror}") from None


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def as_text(predictions: Iterable[Prediction]) -> Iterator[str]:
    for path, guesses, _ in predictions:
        if guesses:
            yield f"{path}: " + ", ".join(f"{guess.label} {guess.probability:.1%}" for guess in guesses)


def as_json(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One document, written an image at a time."""
    line = f'{{"version": {VERSION}, "images": ['
    for place, (path, guesses, error) in enumerate(predictions):
        yield line + "," * (place > 0)
        top = [{"label": label, "index": index, "probability": round(share, 6)} for label, index, share in guesses]
        line = json.dumps({"path": path} | ({"top": top} if top else {"error": error}))
    yield line
    yield "]}"


def _cell(text: str) -> str:
    """A spreadsheet runs what begins like a formula, quoted or not."""
    text = printable(text)
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(predictions: Iterable[Prediction]) -> Iterator[str]:
    yield "path,rank,label,index,probability"
    for path, guesses, _ in predictions:
        for rank, (label, index, share) in enumerate(guesses, 1):
            writer = csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
            writer.writerow([_cell(path), rank, _cell(label), index, round(share, 6)])
            yield line.getvalue()
