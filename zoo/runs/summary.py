"""summary.json, and the finished run that it describes."""

import json
import operator
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from zoo.errors import InputError, naming
from zoo.runs import config
from zoo.runs.folder import CONFIG, MODEL, SUMMARY, run_around
from zoo.settings import Settings
from zoo.util.checks import MAX_CLASSES
from zoo.util.download import is_url
from zoo.util.files import atomic_write
from zoo.util.schema import Amount, Count, Float, Int, Schema, check_version, entries, validate, within
from zoo.util.text import parse_json, read_text

VERSION = 1
Summary = dict[str, Any]
_MAX_BYTES = 256 << 20  # It names each class three times.
_Share = Annotated[Float, within(0, 1)]


def is_search(summary: Summary) -> bool:
    return "path" in summary


def cost(summary: Summary, name: str) -> float:
    """A search's `target`, `predicted` or `expected` cost, in its `cost_unit`."""
    return summary[cost_key(name, summary["cost_unit"])]


def cost_key(name: str, unit: str) -> str:
    return f"{name}_{'ms' if unit == 'ms' else 'macs'}"


def model_name(name: str) -> str:
    """A saved model by the end of its path, and a URL without a password or a token."""
    if is_url(name):
        return re.sub(r"//[^/]*@", "//", re.split("[?#]", name)[0], count=1)
    if name.startswith(("timm/", "hf-hub:", "hf_hub:")) or "/" not in name:
        return name
    path = Path(os.path.expanduser(name.removeprefix("local-dir:")))
    if not (path.is_absolute() or ".." in path.parts or name.startswith("local-dir:")):
        return name
    run = run_around(path)
    return path.name if run is None else Path(os.path.abspath(path)).relative_to(run.parent).as_posix()


def _file_name(path: str, data: str) -> str:
    """An image from its data's folder on. `data` is that folder, or a table or a pattern in it."""
    root = data if os.path.isdir(data) else os.path.dirname(re.split(r"[*?\[{]", data)[0])
    return os.path.relpath(path, root) if root and path.startswith(root + os.sep) else os.path.basename(path)


def shareable(run: Path, summary: Summary) -> Summary:
    """Without this machine's paths, which hold the user's name: people pass summaries and reports on."""
    names: Summary = {"model": model_name(summary["model"])}
    if any(map(os.path.isabs, skipped := summary.get("skipped_file_names", ()))):
        data = config.open_config(run / CONFIG).data or ""
        names["skipped_file_names"] = [_file_name(path, data) for path in skipped]
    return summary | names


def write_summary(run: Path, summary: Summary) -> None:
    """To be written last: it marks the run finished."""
    atomic_write(run / SUMMARY, json.dumps(shareable(run, summary), indent=2) + "\n")


def summary_at(run: Path, step: int) -> Summary | None:
    """The run's summary, if it had already finished at this step."""
    try:
        summary = parse_json(read_text(run / SUMMARY, _MAX_BYTES))
    except InputError:
        return None
    return summary if summary.get("steps") == step and (run / MODEL).is_dir() else None


class _Trained(Schema):
    """All that is read from a summary, so that a damaged one is found before any work and not by the report after."""

    model: str
    data: str
    eval_split: Literal["val", "test"]
    world_size: Annotated[Int, within(1, 10**6)]
    classes: Annotated[list[Any], entries(0, MAX_CLASSES)]
    eval_images: Count
    parameters: Count
    steps: Count
    best_step: Count
    seconds: Amount


class _Accuracy(Schema):
    accuracy: Amount
    val_accuracy: Amount


class _OwnMetric(Schema):
    """What a run with the user's own metric has instead."""

    metric: str
    score: Float
    val_score: Float


class _ByClass(Schema):
    """What the summaries of release 0.1.0 lack."""

    val_images: Count
    balanced_accuracy: _Share
    recall: dict[str, _Share] = Field(min_length=1)
    class_images: dict[str, Annotated[Int, within(1, 10**15)]]
    confusions: list[tuple[str, str, Count]]


class _Searched(_Trained):
    cost_unit: Literal["ms", "MMACs"]
    measured_ms: Amount
    measured_with: str
    candidates: dict[str, list[Any]]
    path: list[Count]


def _check_summary(summary: Summary) -> None:
    check_version(summary.get("version"), VERSION)
    validate(_OwnMetric if summary.get("accuracy") is None and "metric" in summary else _Accuracy, summary)
    if any(summary.get(key) is not None for key in _ByClass.model_fields.keys() - {"val_images"}):
        classes = validate(_ByClass, summary)
        if classes.recall.keys() != classes.class_images.keys():
            raise InputError("recall and class_images must name the same classes")
    if isinstance(found := validate(_Searched if is_search(summary) else _Trained, summary), _Searched):
        for key in (cost_key(name, found.cost_unit) for name in ("target", "predicted")):
            validate(Amount, summary.get(key), key)
        sizes = [len(row) for row in found.candidates.values()]
        if len(sizes) != len(found.path) or any(map(operator.ge, found.path, sizes)):
            raise InputError("path must hold the index of one candidate for each of candidates")


@dataclass(frozen=True)
class Run:
    """A finished run, opened for export or scoring."""

    folder: Path
    settings: Settings
    summary: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (path := folder / SUMMARY).exists():
            raise InputError(
                f"{folder} has not finished. Wait for it, or continue it: "
                f"zoo train --resume --output {shlex.quote(str(folder))}"
            )
        with naming(path):
            _check_summary(summary := parse_json(read_text(path, _MAX_BYTES)))
        settings = config.open_config(folder / CONFIG)
        # One process takes every rank's micro-batches in turn: they are known to fit, and BatchNorm sees the same.
        parts = min(settings.batch_size, settings.accumulate * int(summary["world_size"]))
        return cls(folder, replace(settings, accumulate=parts), summary)

    @property
    def searched(self) -> bool:
        return is_search(self.summary)
