"""report.html: a run's pictures, in one file that needs no network and no script. The templates lie beside this."""

import os
import re
import shlex
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from zoo.errors import InputError
from zoo.report import curves, network
from zoo.report.history import History
from zoo.runs import accuracy
from zoo.runs.folder import FRONT, METRICS, REPORT
from zoo.runs.front import read_front
from zoo.runs.summary import Summary, cost, is_search, model_name
from zoo.util.console import printable
from zoo.util.files import atomic_write

__all__ = ["write_report"]


def _text(value: Any) -> Any:
    """A name from a user's data is one line of text. Jinja then escapes it."""
    return printable(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("zoo.report", ""), autoescape=True, finalize=_text, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {"figure": curves.figure, "commas": "{:,}".format, "fmt": format, "quote": shlex.quote}
_TEMPLATES.globals |= {"accuracy": accuracy, "cost": cost, "timedelta": timedelta, "zip": zip}


def write_report(folder: str | os.PathLike[str], summary: Summary) -> Path:
    """From the summary, and the folder's metrics.jsonl and front.json where it has them."""
    folder, searched, exports, problem = Path(folder), is_search(summary), [], None
    history = History(folder / METRICS)
    try:
        exports = front.exports if searched and (front := read_front(folder)) else []
    except InputError as error:
        problem = str(error).replace(str(folder / FRONT), FRONT)
    scored = summary["eval_images"] if summary["eval_split"] == "val" else None
    val_images = summary.get("val_images") or scored or next((export.val_images for export in exports), None)
    page = _TEMPLATES.get_template("report.html").render(
        run=summary | {"model": model_name(summary["model"])},
        name=folder.resolve().name,  # Not the whole path: reports are passed around.
        searched=searched,
        val_images=val_images,
        exports=exports,
        front_problem=problem,
        stages=network.stages(folder, summary),
        gates=network.gates(summary, history) if searched else None,
        tradeoffs=curves.tradeoffs(summary, history, exports, val_images) if searched else [],
        exit_chart=curves.exit_chart(summary, val_images),
        curves=curves.over_steps(history, summary.get("metric")),
    )
    return atomic_write(folder / REPORT, re.sub(r"(?<=>)\n\s*(?=<)", "", page))
