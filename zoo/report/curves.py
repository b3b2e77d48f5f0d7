"""The report's charts: curves over the steps, and a search's costs against its budget and its accuracy."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from zoo.errors import InputError
from zoo.report.charts import Series, chart, percent
from zoo.report.history import History, Point
from zoo.report.markup import Html, figure, join, section, tag, with_interval
from zoo.runs.accuracy import interval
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
    name, meaning = ("expected", "the mean cost of the networks that the gates draw")
    if selecting:
        name, meaning = "best so far", "the cost of the most accurate network tried"
    found = [[(last, cost(summary, "predicted"))]]
    series = [
        Series(name, [[p for points in curves.values() for p in points]], meaning=meaning),
        Series("budget", [[(first, target), (last, target)]], "plain", meaning=f"{figure(target)} {unit}"),
        Series("network found", found, "second", line=False, marks=True, meaning="the one that was then fine-tuned"),
    ]
    return chart(f"Expected {'latency' if unit == 'ms' else 'cost'} against the budget ({unit})", series, phases=phases)


def curves(history: History) -> Html:
    def training(key: str, meaning: str = "") -> Series:
        # A generation's loss is its best network's on held-out images, which is no training loss.
        pieces = [points for phase, points in history.curves(key).items() if phase not in history.selecting()]
        return Series("training", pieces, meaning=meaning)

    def held_out(what: str) -> list[Series]:
        val, ema = ([history.curve(f"{name}_{what}")] for name in ("val", "ema"))
        return [
            Series("validation", val, "second", marks=True, meaning="on the held-out val images, after each epoch"),
            Series("averaged weights", ema, "third", marks=True, meaning="the same for the weights' moving average"),
        ]

    phases = history.phases
    drawn = "those that the search drew, with shared weights, on a batch of held-out images"
    sampled = Series("sampled networks", [history.curve("arch_accuracy")], meaning=drawn)
    charts = [
        chart(
            "Loss",
            [training("loss", "on augmented batches, so it can lie above validation"), *held_out("loss")],
            phases=phases,
        ),
        chart("Held-out accuracy", [sampled, *held_out("accuracy")], phases=phases, show=percent),
        chart("Learning rate", [training("lr")], phases=phases),
        chart("Architecture loss", [Series("loss", [history.curve("arch_loss")])], phases=phases),
        chart("Reward", [Series("reward", [history.curve("reward")])], phases=phases),
    ]
    if not any(charts):
        return section("Curves", "No training steps were recorded.")
    return section("Curves", "In a long run, each point is the mean of neighbouring steps.", tag("div.charts", charts))


def _val_images(summary: Summary, exports: Sequence[Export]) -> int | None:
    """A summary of release 0.1.0 counts them only if the data has no test split."""
    scored = summary["eval_images"] if summary["eval_split"] == "val" else None
    return summary.get("val_images") or scored or next((export.val_images for export in exports), None)


def _front_chart(
    title: str, x_name: str, points: Sequence[Point], own: Point | None, images: int | None
) -> Html | None:
    def dots(name: str, shown: Sequence[Point], style: str, meaning: str) -> Series:
        bars = {point: interval(point[1], images) for point in shown} if images else {}
        return Series(name, [shown], style, style == "first", True, meaning, bars)

    best = unbeaten(points)
    beaten = [point for point in points if point not in best]
    series = [
        dots("this run's model", [own] if own else [], "second", "the network found, after fine-tuning"),
        dots("front", best, "first", "exports that no cheaper export matches, before any fine-tuning"),
        dots("beaten", beaten, "plain", "exports that another matches at no more cost"),
    ]
    return chart(title, series, x_name, show=percent)


def _table(summary: Summary, exports: Sequence[Export]) -> Html:
    unit, setup = summary["cost_unit"], summary["measured_with"]
    own = cost(summary, "target"), cost(summary, "predicted"), summary["measured_ms"], setup
    rows = [
        (e.folder, e.target, e.predicted, e.measured_ms, e.measured_with, e.val_accuracy, e.parameters) for e in exports
    ]
    heads = [
        "Folder",
        f"Budget ({unit})",
        f"Predicted ({unit})",
        "Measured (ms)",
        "Validation (95% interval)",
        "Parameters",
    ]
    lines = [tag("tr", (tag("th", head) for head in heads))]
    for folder, target, predicted, ms, how, accuracy, parameters in [
        ("model", *own, summary["val_accuracy"], summary["parameters"]),
        *rows,
    ]:
        measured = figure(ms) + (f" ({how})" if how != setup else "")
        scored = with_interval(accuracy, _val_images(summary, exports))
        cells = [folder, f"{target:.6g}", figure(predicted), measured, scored, f"{parameters:,}"]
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
    if images := _val_images(summary, exports):
        lead = join(lead, f" A bar through a point is its 95% interval, on {images:,} val images.")
    charts = [
        budget_chart(summary, history),
        _front_chart(
            f"Validation accuracy against {'predicted latency' if unit == 'ms' else 'cost'}",
            unit,
            predicted,
            (cost(summary, "predicted"), accuracy),
            images,
        ),
        _front_chart("Against measured latency", f"ms ({usual})", measured, own, images) if exports else None,
    ]
    table = _table(summary, exports) if exports else None
    return section("The budget and the front", lead, tag("div.charts", charts), table)
