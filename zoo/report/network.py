"""The network that a run ended with as a diagram, and how its choices came to be."""

from collections.abc import Sequence
from itertools import groupby

from zoo.errors import InputError
from zoo.models.architecture import Architecture, Block
from zoo.report.charts import Axis, stretched
from zoo.report.history import History
from zoo.report.markup import Html, join, section, tag
from zoo.runs.summary import Summary, is_search

_ALL_POINTS = 10_000  # In all the gates' pictures together.
_ROW = 20


def _box(kind: str, title: str, *lines: str, height: float | None = None) -> Html:
    style = None if height is None else f"min-height:{height:.0f}px"
    return tag(f"li.{kind}", tag("b", title), (tag("span", line) for line in lines), style=style)


def _block(block: Block | None) -> Html:
    if block is None:
        return tag("li.zero", tag("span", "zero"))
    shade = f"block.k{min(max(block.kernel, 3), 7)}"
    height = 46 + 9 * min(block.expansion, 8)
    return _box(shade, f"k{block.kernel}", f"e{block.expansion}", f"c{block.width}", height=height)


def _stages(net: Architecture, side: int | None, classes: int) -> list[Html]:
    """Boxes, grouped by the side of their output."""
    stride = net.stem_stride
    boxes = [(stride, _box("fixed", "stem", f"c{net.stem}"))]
    for block in net.places():
        stride *= block.stride if block else 1
        boxes.append((stride, _block(block)))
    boxes += [(stride, _box("fixed", "head", f"c{net.head}"))] * bool(net.head)
    groups = [
        (f"{-(-side // stride)} px" if side else f"stride {stride}", [box for _, box in group])
        for stride, group in groupby(boxes, key=lambda pair: pair[0])
    ]
    groups.append(("pooled", [_box("fixed", "linear", f"{classes:,}")]))
    return [tag("div.stage", tag("ol", group), tag("p", name)) for name, group in groups]


def diagram(summary: Summary, side: int | None) -> Html | None:
    title = "The network found" if is_search(summary) else "The network"
    try:
        net = Architecture.parse(summary.get("architecture") or "")
    except InputError:  # The user's own modules, or a model that is no chain of MBConv blocks.
        if not is_search(summary):
            return None
        picks = zip(summary["candidates"].items(), summary["path"], strict=True)
        boxes = [
            tag("div.stage", tag("ol", _box("block.own", row[pick])), tag("p", name)) for (name, row), pick in picks
        ]
        return section(title, "The candidate kept at each choice.", tag("div.card.network", boxes))
    lead = "MBConv blocks by output size. Darker has a larger kernel (k), taller a larger expansion (e); c is channels."
    stages = _stages(net, side, len(summary["classes"]))
    return section(title, lead, tag("div.card", tag("div.network", stages), tag("code", summary["architecture"])))


def _candidate(label: str, across: Sequence[float], values: Sequence[float], kept: bool) -> Html:
    outline = " ".join(f"{x:.3g},{_ROW * (1 - min(max(p, 0), 1)):.3g}" for x, p in zip(across, values, strict=True))
    area = stretched(tag("path", d=f"M0,{_ROW} {outline} 100,{_ROW}z"), height=_ROW)
    return tag(
        "tr.kept" if kept else "tr", tag("th", label, scope="row"), tag("td", area), tag("td", f"{values[-1]:.0%}")
    )


def gates(summary: Summary, history: History) -> Html | None:
    if not is_search(summary):
        return None
    title, count = "Each gate's probabilities", sum(map(len, summary["candidates"].values()))
    if not (rows := history.probabilities(count)):
        return section(title, "The search recorded none.")
    first, last = rows[0][0], rows[-1][0]
    rows = rows[: -1 : -(-len(rows) * count // _ALL_POINTS)] + rows[-1:]
    across = [Axis(first, last).at(step) for step, _ in rows] if first < last else [0.0, 100.0]
    columns = iter(zip(*[values for _, values in rows] * (1 if first < last else 2), strict=True))
    cards = []
    for (name, labels), kept in zip(summary["candidates"].items(), summary["path"], strict=True):
        table = [_candidate(label, across, next(columns), pick == kept) for pick, label in enumerate(labels)]
        cards.append(tag("figure.card", tag("figcaption", name), tag("table", table)))
    lead = join(
        f"From step {first:,} on the left to step {last:,} on the right; a full row is 100%. The candidate in ",
        tag("b", "bold"),
        " was kept. It is not the likeliest where the budget needed a cheaper one.",
    )
    return section(title, lead, tag("div.gates", cards))
