"""Line and point charts as data, which charts.html draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zoo.report.history import Point


@dataclass(frozen=True)
class Series:
    """One line, or one set of points."""

    name: str
    pieces: Sequence[Sequence[Point]]  # No line is drawn from one piece to the next.
    style: str = "first"
    line: bool = True
    marks: bool = False
    meaning: str = ""  # For the legend.
    intervals: Mapping[Point, tuple[float, float]] = field(default_factory=dict)  # Drawn as a bar through the point.


@dataclass(frozen=True)
class Axis:
    """A range of values, which positions are percentages of."""

    low: float
    high: float
    percent: bool = False

    @classmethod
    def around(cls, values: Sequence[float], margin: float) -> "Axis":
        low, high = min(values), max(values)
        room = (high - low) * margin if high - low > 1e-6 * abs(high) + 1e-30 else 0.1 * abs(high) or 1.0
        return cls(max(low - room, 0) if low >= 0 else low - room, high + room)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1)

    def down(self, value: float) -> float:
        return round(100 - self.at(value), 1)

    def show(self, value: float) -> str:
        if self.percent:
            return f"{100 * value:.4g}%"
        size, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k")
        return f"{value / size:.5g}{suffix}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"

    def ticks(self, least_gap: float = 0) -> list[float]:
        rough = max((self.high - self.low) / 5, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(size * power for size in (1, 2, 5, 10) if size * power >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


class Chart(NamedTuple):
    title: str
    series: list[Series]
    x_name: str
    phases: Mapping[str, tuple[int, int]]
    x: Axis
    y: Axis


def chart(
    title: str,
    series: Sequence[Series],
    x_name: str = "step",
    phases: Mapping[str, tuple[int, int]] | None = None,
    percent: bool = False,
) -> Chart | None:
    """None if there is nothing to draw. With `phases`, the x axis counts steps."""
    series = [each for each in series if any(each.pieces)]
    if not (points := [point for each in series for piece in each.pieces for point in piece]):
        return None
    across = [a for a, _ in points] + [step for steps in (phases or {}).values() for step in steps]
    heights = [b for _, b in points] + [end for each in series for ends in each.intervals.values() for end in ends]
    x, y = Axis.around(across, 0 if phases else 0.08), Axis.around(heights, 0.1)
    y = Axis(y.low, 1.0 if percent and y.low < 1 < y.high else y.high, percent)
    return Chart(title, series, x_name, phases or {}, x, y)
