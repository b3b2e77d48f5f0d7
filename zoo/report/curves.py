"""The report's charts: curves over the steps, and a search's costs against its budget and its accuracy."""

from collections.abc import Sequence

from zoo.report.charts import Chart, Series, chart
from zoo.report.history import History, Point
from zoo.runs.accuracy import interval
from zoo.runs.front import Export, unbeaten
from zoo.runs.summary import Summary, cost


def figure(value: float) -> str:
    """Three digits or more, and no exponent for anything that a person would write without one."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{4 if abs(value) >= 100 else 3}g}"


def _budget_chart(summary: Summary, history: History) -> Chart | None:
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


def over_steps(history: History, metric: str | None) -> list[Chart]:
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
        chart("Held-out accuracy", [sampled, *held_out("accuracy")], phases=phases, percent=True),
        chart(f"Held-out {metric}", held_out("metric"), phases=phases) if metric else None,
        chart("Learning rate", [training("lr")], phases=phases),
        chart("Architecture loss", [Series("loss", [history.curve("arch_loss")])], phases=phases),
        chart("Reward", [Series("reward", [history.curve("reward")])], phases=phases),
    ]
    return list(filter(None, charts))


def _front_chart(
    title: str, x_name: str, points: Sequence[Point], own: Point | None, images: int | None
) -> Chart | None:
    def dots(name: str, shown: Sequence[Point], style: str, meaning: str) -> Series:
        bars = {point: interval(point[1], images) for point in shown} if images else {}
        return Series(name, [shown], style, style == "first", True, meaning, bars)

    best = unbeaten(points)
    beaten = [point for point in points if point not in best]
    series = [
        dots("this run's model", [own] if own else [], "second", "the network found, after fine-tuning"),
        dots("Pareto front", best, "first", "exports that no cheaper export matches, before any fine-tuning"),
        dots("beaten", beaten, "plain", "exports that another matches at no more cost"),
    ]
    return chart(title, series, x_name, percent=True)


def exit_chart(summary: Summary, images: int | None) -> Chart | None:
    """What each threshold of a model's early exits gives."""
    if not (exits := summary.get("exits")):
        return None

    def dot(name: str, point: Point, style: str, meaning: str) -> Series:
        return Series(
            name, [[point]], style, False, True, meaning, {point: interval(point[1], images)} if images else {}
        )

    curve = [(ms, accuracy) for _, ms, accuracy in exits["val_tradeoff"]]
    series = [
        Series("thresholds", [curve], meaning="from 0, where all images leave at the first exit, upwards"),
        dot("exits off", (exits["whole_ms"], exits["val_whole_accuracy"]), "third", "the whole model, for every image"),
        dot("this run's model", (exits["val_mean_ms"], summary["val_accuracy"]), "second", "the threshold that it has"),
    ]
    return chart("Validation accuracy against mean latency", series, "mean ms for one image", percent=True)


def tradeoffs(summary: Summary, history: History, exports: Sequence[Export], images: int | None) -> list[Chart]:
    if summary["val_accuracy"] is None:  # The user's own metric.
        return list(filter(None, [_budget_chart(summary, history)]))
    unit, accuracy, setup = summary["cost_unit"], summary["val_accuracy"], summary["measured_with"]
    predicted = [(export.predicted, export.val_accuracy) for export in exports]
    # Times from another runtime or device do not belong on one axis. The table still has them.
    setups = [export.measured_with for export in exports]
    usual = max(setups, key=setups.count, default=setup)
    measured = [(export.measured_ms, export.val_accuracy) for export in exports if export.measured_with == usual]
    own = (summary["measured_ms"], accuracy) if usual == setup else None
    charts = [
        _budget_chart(summary, history),
        _front_chart(
            f"Validation accuracy against {'predicted latency' if unit == 'ms' else 'cost'}",
            unit,
            predicted,
            (cost(summary, "predicted"), accuracy),
            images,
        ),
        _front_chart("Against measured latency", f"ms ({usual})", measured, own, images) if exports else None,
    ]
    return list(filter(None, charts))
