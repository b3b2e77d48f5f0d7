"""The network that a run ended with, and how its choices came to be."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.models.architecture import Architecture
from zoo.pretrained.config import CONFIG_NAME
from zoo.pretrained.sources import read_config
from zoo.report.charts import Axis
from zoo.report.history import History
from zoo.runs.folder import MODEL
from zoo.runs.summary import Summary

_ALL_POINTS = 10_000  # In all the gates' pictures together.


def stages(folder: Path, summary: Summary) -> dict[str, list[Any]] | None:
    """An MBConv network's parts by the size of their output: each a block, None if left out, or a name and a width."""
    try:
        net, side = Architecture.parse(summary.get("architecture") or ""), None
    except InputError:  # The user's own modules, or another kind of model.
        return None
    with suppress(InputError):
        side = read_config(folder / MODEL / CONFIG_NAME).pretrained_cfg["input_size"][-1]
    stride, found = net.stem_stride, dict[str, list[Any]]()
    for part in [("stem", f"c{net.stem}"), *net.places(), *[("head", f"c{net.head}")] * bool(net.head)]:
        stride *= getattr(part, "stride", 1)
        found.setdefault(f"{-(-side // stride)} px" if side else f"stride {stride}", []).append(part)
    return found | {"pooled": [("linear", f"{len(summary['classes']):,}")]}


def gates(summary: Summary, history: History) -> dict[str, Any] | None:
    """The first and last step recorded, and for each gate each candidate's probabilities at positions `across`."""
    count = sum(map(len, summary["candidates"].values()))
    if not (rows := history.probabilities(count)):
        return None
    first, last = rows[0][0], rows[-1][0]
    rows = rows[: -1 : -(-len(rows) * count // _ALL_POINTS)] + rows[-1:]
    across = [Axis(first, last).at(step) for step, _ in rows] if first < last else [0.0, 100.0]
    columns = zip(*[values for _, values in rows] * (1 if first < last else 2), strict=True)
    shares = {name: [(label, next(columns)) for label in labels] for name, labels in summary["candidates"].items()}
    return {"first": first, "last": last, "across": across, "shares": shares}
