"""The charts that have steps on their x axis."""

from zoo.report.charts import Series, chart, percent
from zoo.report.history import History
from zoo.report.markup import Html, figure, section, tag
from zoo.runs.summary import Summary, cost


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
