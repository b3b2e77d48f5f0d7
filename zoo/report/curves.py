"""The charts that have steps on their x axis."""

from typing import Any

from zoo.report.charts import Series, chart, percent
from zoo.report.history import History
from zoo.report.markup import Html, figure, section, tag


def cost(summary: dict[str, Any], name: str) -> float:
    """A search's `target`, `predicted` or `expected`, in its `cost_unit`."""
    return summary[f"{name}_{'ms' if summary['cost_unit'] == 'ms' else 'macs'}"]


def budget_chart(summary: dict[str, Any], history: History) -> Html | None:
    curves, unit = history.curves("expected_cost"), summary["cost_unit"]
    evolved = "evolve" in curves
    if evolved:  # Its few generations would vanish beside the steps before them, in which nothing moves.
        curves = {"evolve": curves["evolve"]}
    if not (phases := {name: history.phases[name] for name in curves}):
        return None
    first, last = min(min(phases.values())), max(max(phases.values()))
    target = cost(summary, "target")
    series = [
        Series("best so far" if evolved else "expected", [[p for points in curves.values() for p in points]]),
        Series(f"budget, {figure(target)}", [[(first, target), (last, target)]], "plain"),
        Series("network found", [[(last, cost(summary, "predicted"))]], "second", line=False, marks=True),
    ]
    return chart(f"Expected {'latency' if unit == 'ms' else 'cost'} against the budget ({unit})", series, phases=phases)


def curves(history: History) -> Html:
    def training(key: str) -> Series:
        # A generation's loss is its best network's on held-out images, which is no training loss.
        return Series("training", [points for phase, points in history.curves(key).items() if phase != "evolve"])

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
