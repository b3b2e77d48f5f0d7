"""The report's charts: curves over the steps, and a search's costs against its budget and its accuracy."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from zoo.errors import InputError
from zoo.report.charts import Series, chart, percent
from zoo.report.history import History, Point
from zoo.report.markup import Html, figure, join, section, tag
from zoo.runs.folder import FRONT
from zoo.runs.front import Export, read_front, unbeaten
from zoo.runs.summary import Summary, cost, is_search


def budget_chart(summary: Summary, history: History) -> Html | None:
    curves, unit = history.curves("expected_cost"), summary["cost_unit"]
    if selecting := history.selecting():  # Those few steps would vanish beside the ones in which nothing moves.
        curves = {phase: points for phase, points in curves.items() if phase in selecting}
    if not (phases := {name: history.phases[name] for name in curves}):
        return None
    first, last = min(min(phases.values())), max(max(phases.values()))
    target = cost(summary, "target")
    series = [
        Series("best so far" if selecting else "expected", [[p for points in curves.values() for p in points]]),
        Series(f"budget, {figure(target)}", [[(first, target), (last, target)]], "plain"),
        Series("network found", [[(last, cost(summary, "predicted"))]], "second", line=False, marks=True),
    ]
    return chart(f"Expected {'latency' if unit == 'ms' else 'cost'} against the budget ({unit})", series, phases=phases)


def curves(history: History) -> Html:
    def training(key: str) -> Series:
        # A generation's loss is its best network's on held-out images, which is no training loss.
        return Series(
            "training", [points for phase, points in history.curves(key).items() if phase not in history.selecting()]
        )

    def held_out(what: str) -> list[Series]:
        return [
            Series("validation", [history.curve(f"val_{what}")], "second", marks=True),
            Series("validation, averaged weights", [history.curve(f"ema_{what}")], "third", marks=True),
        ]

    phases = history.phases
    sampled = Series("sampled networks", [history.curve("arch_accuracy")])
    charts = [
        chart("Loss", [training("loss"), *held_out("loss")], phases=phases),
        chart("Held-out accuracy", [sampled, *held_out("accuracy")], phases=phases, show=percent),
        chart("Learning rate", [training("lr")], phases=phases),
        chart("Architecture loss", [Series("loss", [history.curve("arch_loss")])], phases=phases),
        chart("Reward", [Series("reward", [history.curve("reward")])], phases=phases),
    ]
    if not any(charts):
        return section("Curves", "No training steps were recorded.")
    return section("Curves", "In a long run, each point is the mean of neighbouring steps.", tag("div.charts", charts))


def _front_chart(title: str, x_name: str, points: Sequence[Point], own: Point | None) -> Html | None:
    best = unbeaten(points)
    series = [
        Series("beaten", [[point for point in points if point not in best]], "plain", line=False, marks=True),
        Series("front, inherited weights", [best], marks=True),
        Series("this run's model", [[own] if own else []], "second", line=False, marks=True),
    ]
    return chart(title, series, x_name, show=percent)


def _table(summary: Summary, exports: Sequence[Export]) -> Html:
    unit, setup = summary["cost_unit"], summary["measured_with"]
    own = cost(summary, "target"), cost(summary, "predicted"), summary["measured_ms"], setup
    rows = [
        (e.folder, e.target, e.predicted, e.measured_ms, e.measured_with, e.val_accuracy, e.parameters) for e in exports
    ]
    heads = ["Folder", f"Budget ({unit})", f"Predicted ({unit})", "Measured (ms)", "Validation", "Parameters"]
    lines = [tag("tr", (tag("th", head) for head in heads))]
    for folder, target, predicted, ms, how, accuracy, parameters in [
        *rows,
        ("model", *own, summary["val_accuracy"], summary["parameters"]),
    ]:
        measured = figure(ms) + (f" ({how})" if how != setup else "")
        cells = [folder, f"{target:.6g}", figure(predicted), measured, f"{accuracy:.2%}", f"{parameters:,}"]
        lines.append(tag("tr", (tag("td", cell) for cell in cells)))
    return tag("div.card.scrolls", tag("table.rows", lines), tabindex=0)


def _exports(folder: Path, summary: Summary) -> tuple[list[Export], object]:
    """The front, and a sentence about it."""
    try:
        front = read_front(folder)
    except InputError as error:
        return [], f"The front cannot be drawn. {str(error).replace(str(folder / FRONT), FRONT)}."
    if front and front.exports:
        return front.exports, "Exports inherit the supernet's weights. This run's model was then fine-tuned."
    if summary.get("architecture") is None:
        return [], "A search over your own modules has one point: its result."
    name = folder.resolve().name  # Not the whole path: reports are passed around.
    command = shlex.join(["zoo", "export", f"./{name}" if name.startswith("-") else name])
    return [], join("For the whole front, run ", tag("code", command), " beside this run's folder.")


def tradeoff(folder: Path, summary: Summary, history: History) -> Html | None:
    if not is_search(summary):
        return None
    exports, lead = _exports(folder, summary)
    unit, accuracy, setup = summary["cost_unit"], summary["val_accuracy"], summary["measured_with"]
    predicted = [(export.predicted, export.val_accuracy) for export in exports]
    # Times from another runtime or device do not belong on one axis. The table still has them.
    setups = [export.measured_with for export in exports]
    usual = max(setups, key=setups.count, default=setup)
    measured = [(export.measured_ms, export.val_accuracy) for export in exports if export.measured_with == usual]
    own = (summary["measured_ms"], accuracy) if usual == setup else None
    charts = [
        budget_chart(summary, history),
        _front_chart(
            f"Validation accuracy against {'predicted latency' if unit == 'ms' else 'cost'}",
            unit,
            predicted,
            (cost(summary, "predicted"), accuracy),
        ),
        _front_chart("Against measured latency", f"ms ({usual})", measured, own) if exports else None,
    ]
    table = _table(summary, exports) if exports else None
    return section("The budget and the front", lead, tag("div.charts", charts), table)
