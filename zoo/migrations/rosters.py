"""Upgrades a run's roster of images."""

from collections.abc import Callable
from typing import Any

import numpy as np


def upgrade(
    rows: dict[str, np.ndarray], facts: dict[str, Any], draw: Callable[[np.ndarray, list[str]], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Version 1 had no split for an image, and drew them from the run's seed each time.

    `draw(labels, wanted)` gives the positions that this seed holds out for each wanted split.
    """
    if facts["version"] > 1:
        return rows
    codes, upgraded = {"train": 0, "arch": 1, "val": 2, "test": 3}, {}
    for name, old in rows.items():
        upgraded[name] = np.full(len(old), codes[name], [*old.dtype.descr, ("split", "i1")])
        for column in ("key", "size", "label"):
            upgraded[name][column] = old[column]
    wanted = ["val"] * ("val" not in rows) + ["arch"] * bool(facts["identity"]["arch_images"])
    for name, positions in draw(rows["train"]["label"].astype(np.int64), wanted).items():
        upgraded["train"]["split"][positions] = codes[name]
    return upgraded
