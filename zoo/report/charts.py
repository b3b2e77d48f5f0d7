"""Line and point charts. Positions are percentages, so a chart takes any width while its text keeps its size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from zoo.report.history import Point
from zoo.report.markup import Html, figure, join, tag

# The stylesheet gives each style a dash pattern too, so that no two differ by colour alone.
_MARKS = {
    "first": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "second": "M-6 0L0-6L6 0L0 6z",
    "third": "M-3.5-3.5h7v7h-7z",
    "plain": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
}
_MOST_MARKS = 24


@dataclass(frozen=True)
class Series:
    name: str
    pieces: Sequence[Sequence[Point]]  # No line is drawn from one piece to the next.
    style: str = "first"
    line: bool = True
    marks: bool = False
    meaning: str = ""  # For the legend.
    intervals: Mapping[Point, tuple[float, float]] = field(default_factory=dict)  # Drawn as a bar through the point.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float], margin: float) -> "Axis":
        low, high = min(values), max(values)
        room = (high - low) * margin if high - low > 1e-6 * abs(high) + 1e-30 else 0.1 * abs(high) or 1.0
        return cls(max(low - room, 0) if low >= 0 else low - room, high + room)

    def at(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)

    def ticks(self, least_gap: float = 0) -> list[float]:
        rough = max((self.high - self.low) / 5, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(size * power for size in (1, 2, 5, 10) if size * power >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def percent(value: float) -> str:
    return f"{100 * value:.4g}%"


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e4, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / (1e6 if suffix == 'M' else 1e3):.5g}{suffix}"
    return f"{value:.5g}"


def _share(value: float) -> str:
    return f"{value:.1f}%"


def stretched(*children: object, height: int = 100) -> Html:
    return tag("svg", *children, viewBox=f"0 0 100 {height}", preserveAspectRatio="none")


def _key(series: Series) -> Html:
    line = tag(f"path.line.{series.style}", d="M-12 0h24") if series.line else None
    mark = tag(f"path.mark.{series.style}", d=_MARKS[series.style]) if series.marks else None
    meaning = f": {series.meaning}" if series.meaning else None
    return tag(
        "span", tag("svg", line, mark, viewBox="-12 -7 24 14", width=24, height=14), tag("b", series.name), meaning
    )


def _drawn(series: Series, x: Axis, y: Axis, show: Callable[[float], str]) -> Html:
    lines, marks = [], []
    for (a, _), (low, high) in series.intervals.items():
        lines.append(tag(f"path.bar.{series.style}", d=f"M{x.at(a):.1f},{100 - y.at(low):.1f}V{100 - y.at(high):.1f}"))
    for piece in series.pieces:
        if series.line and len(piece) > 1:
            path = "M" + " ".join(f"{x.at(a):.1f},{100 - y.at(b):.1f}" for a, b in piece)
            lines.append(tag(f"path.line.{series.style}", d=path))
        if len(piece) == 1 or not series.line or (series.marks and len(piece) <= _MOST_MARKS):
            for a, b in piece:
                tip = tag("title", f"{series.name}: {show(b)} at {figure(a)}")
                shape = tag(f"path.mark.{series.style}", tip, d=_MARKS[series.style])
                marks.append(tag("svg", shape, x=_share(x.at(a)), y=_share(100 - y.at(b))))
    return join(stretched(lines) if lines else None, marks)


def _bands(phases: Mapping[str, tuple[int, int]], x: Axis) -> list[Html]:
    parts = []
    for place, (name, steps) in enumerate(phases.items()):
        left, right = (min(100, max(0, x.at(step))) for step in steps)
        if place % 2 and right > left:
            parts.append(tag("rect.band", x=_share(left), width=_share(right - left), height="100%"))
        if right - left >= 2 * len(name):  # Else the name would run into its neighbour's on a phone.
            parts.append(tag("text", name, x=_share((left + right) / 2), y=-6, text_anchor="middle"))
    return parts


def chart(
    title: str,
    series: Sequence[Series],
    x_name: str = "step",
    phases: Mapping[str, tuple[int, int]] | None = None,
    show: Callable[[float], str] = _short,
) -> Html | None:
    """None if there is nothing to draw. With `phases`, the x axis counts steps."""
    series = [each for each in series if any(each.pieces)]
    if not (points := [point for each in series for piece in each.pieces for point in piece]):
        return None
    across = [a for a, _ in points] + [step for steps in (phases or {}).values() for step in steps]
    heights = [b for _, b in points] + [end for each in series for ends in each.intervals.values() for end in ends]
    x, y = Axis.around(across, 0 if phases else 0.08), Axis.around(heights, 0.1)
    if show is percent and y.low < 1 < y.high:
        y = Axis(y.low, 1.0)
    parts = _bands(phases, x) if phases and len(phases) > 1 else []
    for tick in y.ticks():
        at = _share(100 - y.at(tick))
        parts += [
            tag("line.grid", x2="100%", y1=at, y2=at),
            tag("text", show(tick), x=-6, y=at, dy=4, text_anchor="end"),
        ]
    for tick in x.ticks(1 if phases else 0):
        parts.append(tag("text", _short(tick), x=_share(x.at(tick)), y="100%", dy=16, text_anchor="middle"))
    parts.append(tag("line.axis", x2="100%", y1="100%", y2="100%"))
    parts.append(tag("text", x_name, x="50%", y="100%", dy=33, text_anchor="middle"))
    parts += [_drawn(each, x, y, show) for each in series]
    plot = tag("svg.plot", parts, role="img", aria_label=f"{title}, against {x_name}")
    legend = tag("div.legend", map(_key, series)) if len(series) > 1 or series[0].meaning else None
    return tag("figure.card", tag("figcaption", title), plot, legend)
