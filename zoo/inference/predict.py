"""Labels image files with a trained model, and gives the labels as text, JSON or CSV."""

import csv
import io
import json
import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from zoo.data import Split
from zoo.data.decode import CorruptImage, is_image_name, read_image
from zoo.data.listing import walk
from zoo.data.stores import FileStore, Names, file_size
from zoo.errors import InputError
from zoo.inference.classes import output_names
from zoo.inference.saved import Saved, context_for, warn_of_misfits
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.world import World
from zoo.util.console import printable, warn

VERSION = 1


class Guess(NamedTuple):
    label: str
    output: int
    probability: float


class Prediction(NamedTuple):
    """Guesses, the likeliest first, or else an error."""

    path: str
    guesses: Sequence[Guess] = ()
    error: str | None = None


def _files(given: str) -> list[str]:
    """A file that is named is read whatever its extension."""
    if os.path.isfile(path := os.path.expanduser(given)):
        return [path]
    if not os.path.isdir(path):
        problem = "is neither a file nor a folder" if os.path.exists(path) else "does not exist"
        raise InputError(printable(f"{given} {problem}"))
    try:
        found = [os.path.join(path, name) for name in walk(path) if is_image_name(name)]
    except OSError as error:
        raise InputError(printable(f"cannot read {error.filename or given}: {error.strerror}")) from None
    if not found:
        raise InputError(printable(f"{given} holds no images"))
    return found


def find_images(paths: Sequence[str]) -> FileStore:
    """Each file's label is its place in the list, so that a batch says which files it holds."""
    names, sizes = Names(), array("q")
    for path in (path for given in paths for path in _files(given)):
        names.append(path)
        sizes.append(file_size(path))
    return FileStore("", names, np.frombuffer(sizes, np.int64), np.arange(len(names)))


def _why_unreadable(context: Context, store: FileStore, index: int) -> str:
    """A batch names the files that it lacks, but not the reasons."""
    try:
        read_image(store, index, context.data.channels, context.data.image_size)
    except CorruptImage as error:
        return error.reason
    return "it changed while it was read"


@torch.no_grad()
def predict(saved: Saved, store: FileStore, world: World, top: int, batch_size: int) -> Iterator[Prediction]:
    """One for each file, in order."""
    split, names = Split("given", store, store.labels), output_names(saved)
    context = context_for(saved.model, Settings(batch_size=batch_size, skip_corrupt=True), world, split)
    warn_of_misfits(context.data, warn)
    first = 0
    for batch in context.scoring(split):
        found = {}
        if len(batch.labels):
            shares = saved.model(context.tensors(batch)[0]).float().softmax(1)
            values, outputs = (part[:, :top].tolist() for part in shares.sort(dim=1, descending=True, stable=True))
            found = dict(zip(batch.labels.tolist(), zip(outputs, values, strict=True), strict=True))
        for index in range(first, first := first + len(batch.labels) + len(batch.skipped)):
            if index not in found:
                yield Prediction(store.path(index), error=_why_unreadable(context, store, index))
            elif np.isnan(found[index][1]).any():
                yield Prediction(store.path(index), error="the model's output for it is not finite")
            else:
                yield Prediction(
                    store.path(index), [Guess(names[at], at, p) for at, p in zip(*found[index], strict=True)]
                )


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
