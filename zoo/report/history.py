"""metrics.jsonl, read a line at a time into a size that does not depend on the run's length."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

Point = tuple[float, float]
_KEYS = (
    *("loss", "lr", "expected_cost", "arch_loss", "arch_accuracy", "reward"),
    *("val_accuracy", "val_loss", "ema_accuracy", "ema_loss", "val_metric", "ema_metric"),
)
_MOST_POINTS = 160
_MOST_SNAPSHOTS = 96


def finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


class Curve:
    """Means of equally many neighbours. Whenever there are too many, each two become one."""

    def __init__(self) -> None:
        self._sums: list[list[float]] = []  # Count, steps, values.
        self._each = 1

    def add(self, step: int, value: float) -> None:
        if self._sums and (last := self._sums[-1])[0] < self._each:
            last[:] = last[0] + 1, last[1] + step, last[2] + value
            return
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums, self._each = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs], 2 * self._each
        self._sums.append([1, step, value])

    def points(self) -> list[Point]:
        return [(steps / count, values / count) for count, steps, values in self._sums]


class History:
    """A line that is cut short or is no row is passed over: a picture must not cost a run its summary."""

    def __init__(self, path: Path) -> None:
        self.phases: dict[str, tuple[int, int]] = {}  # The step before each one's first, and its last.
        self._curves: dict[tuple[str, str], Curve] = defaultdict(Curve)
        self._snapshots: list[tuple[int, list[Any]]] = []
        self._newest: list[tuple[int, list[Any]]] = []
        self._seen, self._stride = 0, 1
        with suppress(OSError), path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(row, dict) and finite(row.get("step")) and isinstance(row.get("phase"), str):
                    self._add(row["step"], row["phase"], row)

    def _add(self, step: int, phase: str, row: dict[str, Any]) -> None:
        self.phases[phase] = self.phases[phase][0] if phase in self.phases else max(0, step - 1), step
        for key in _KEYS:
            if key in row and finite(row[key]):
                self._curves[key, phase].add(step, row[key])
        if isinstance(values := row.get("probabilities"), list):
            self._newest = [(step, values)]
            if self._seen % self._stride == 0:
                self._snapshots += self._newest
                if len(self._snapshots) > _MOST_SNAPSHOTS:
                    self._snapshots, self._stride = self._snapshots[::2], 2 * self._stride
            self._seen += 1

    def curves(self, key: str) -> dict[str, list[Point]]:
        """One for each phase that has the key."""
        return {phase: self._curves[key, phase].points() for phase in self.phases if (key, phase) in self._curves}

    def selecting(self) -> list[str]:
        """The phases that train nothing, and score networks to select one."""
        return list(self.curves("arch_accuracy"))

    def curve(self, key: str) -> list[Point]:
        return [point for points in self.curves(key).values() for point in points]

    def probabilities(self, count: int) -> list[tuple[int, list[float]]]:
        """Evenly spaced steps with the first and the last, each with its `count` probabilities."""
        kept = dict(self._snapshots + self._newest)
        return [(step, row) for step, row in kept.items() if len(row) == count and all(map(finite, row))]
