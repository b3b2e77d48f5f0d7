"""Predictions as text, JSON or CSV. Names come from users' files, and must stay text in a spreadsheet."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable, Iterator

from zoo.inference.predict import Prediction
from zoo.util.console import printable

VERSION = 1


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
