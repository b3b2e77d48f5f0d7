"""report.html: a run's pictures, in one file that needs no network and no script."""

import os
from datetime import timedelta
from pathlib import Path

from zoo.errors import InputError
from zoo.pretrained.sources import read_config
from zoo.report.classes import confusion
from zoo.report.curves import curves, tradeoff
from zoo.report.history import History
from zoo.report.markup import Html, figure, join, span_of, tag
from zoo.report.network import diagram, gates
from zoo.report.style import STYLE
from zoo.runs.accuracy import balanced_interval, majority_warning
from zoo.runs.folder import METRICS, MODEL, REPORT
from zoo.runs.summary import Summary, cost, is_search, model_name
from zoo.util.files import atomic_write

__all__ = ["write_report"]

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_CLASSES = 100
_INTERVALS = (
    "An interval shows how far an accuracy could move on other images of the same kind. Another training seed "
    "moves it further, and an accuracy on val is a little high, because the model was selected on those images."
)


def _sample(accuracy: float, images: int | None, split: str) -> str:
    return f"95% interval {span_of(accuracy, images)}, on {images:,} {split} images" if images else f"on {split} images"


def _balanced(summary: Summary) -> str:
    return "95% interval {:.1%} to {:.1%}; the mean of the classes' recall".format(*balanced_interval(summary))


def _headlines(summary: Summary) -> Html:
    accuracy, validation = summary["accuracy"], summary["val_accuracy"]
    tiles = [("Accuracy", f"{accuracy:.2%}", _sample(accuracy, summary["eval_images"], summary["eval_split"]))]
    if "balanced_accuracy" in summary:
        tiles.append(("Balanced accuracy", f"{summary['balanced_accuracy']:.2%}", _balanced(summary)))
    if is_search(summary):
        unit = summary["cost_unit"]
        budget = f"of a budget of {cost(summary, 'target'):.6g} {unit}"
        name = "Predicted latency" if unit == "ms" else "Cost"
        tiles.append((name, f"{figure(cost(summary, 'predicted'))} {unit}", budget))
        name = "Measured latency" if summary.get("measured_checks_budget", True) else "On the training machine"
        tiles.append((name, f"{figure(summary['measured_ms'])} ms", summary["measured_with"]))
    elif summary["eval_split"] != "val":
        sample = _sample(validation, summary.get("val_images"), "val")
        tiles.append(("Validation", f"{validation:.2%}", f"{sample}; the best, at step {summary['best_step']:,}"))
    tiles.append(("Parameters", f"{summary['parameters']:,}", f"{len(summary['classes']):,} classes"))
    ranks = f"{summary['world_size']} rank{'s' * (summary['world_size'] > 1)}"
    tiles.append(("Time", str(timedelta(seconds=round(summary["seconds"]))), f"{summary['steps']:,} steps on {ranks}"))
    return tag("dl.tiles", (tag("div.card", tag("dt", a), tag("dd.big", b), tag("dd", c)) for a, b, c in tiles))


def _warnings(summary: Summary) -> list[Html]:
    kinds = {"skipped_files": "Unreadable images", "skipped_steps": "Steps whose loss or gradient was not finite"}
    texts = [f"{what}: {summary[key]:,} skipped." for key, what in kinds.items() if summary.get(key)]
    majority = majority_warning(summary["accuracy"], summary, summary.get("balance_classes", False))
    return [tag("p.warning", text) for text in (majority, *texts) if text]


def _classes(names: list[str]) -> Html:
    more = f"and {len(names) - _MOST_CLASSES:,} more" if len(names) > _MOST_CLASSES else None
    return tag("details", tag("summary", "Classes"), tag("ul", (tag("li", n) for n in names[:_MOST_CLASSES])), more)


def _image_side(folder: Path) -> int | None:
    try:
        return int(read_config(folder / MODEL / "config.json").pretrained_cfg["input_size"][-1])
    except InputError:
        return None


def write_report(folder: str | os.PathLike[str], summary: Summary) -> Path:
    """From the summary, and the folder's metrics.jsonl and front.json where it has them."""
    folder = Path(folder)
    history = History(folder / METRICS)
    title = f"{model_name(summary['model'])} on {summary['data']}"
    kind = "Search" if is_search(summary) else "Training run"
    body = tag(
        "main",
        tag("header", tag("p", f"{kind}: {folder.resolve().name}"), tag("h1", title)),
        _headlines(summary),
        tag("p.lead.after", _INTERVALS),
        _warnings(summary),
        diagram(summary, _image_side(folder)),
        tradeoff(folder, summary, history),
        gates(summary, history),
        curves(history),
        confusion(summary),
        _classes(summary["classes"]),
    )
    head = tag("head", _HEAD, tag("title", title), tag("style", Html(STYLE)))
    atomic_write(
        path := folder / REPORT, join(Html("<!doctype html>\n"), tag("html", head, tag("body", body), lang="en"))
    )
    return path
