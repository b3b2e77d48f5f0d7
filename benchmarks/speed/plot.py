"""Draws the README's plot from runs of the speed benchmark that were saved with --json. Needs matplotlib.

python -m benchmarks.speed.plot docs/speed.png Loopback=loopback.json "1 Gbit link=slow.json"
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("runs", nargs="+", metavar="TITLE=FILE")
    args = parser.parse_args()
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    panels = figure.subplots(1, len(args.runs), sharex=True, sharey=True, squeeze=False)[0]
    for axes, run in zip(panels, args.runs, strict=True):
        title, _, path = run.partition("=")
        _, *rows = json.loads(Path(path).read_text())["weights"].items()
        names, medians = [name for name, _ in rows], [middle for _, (_, middle, _) in rows]
        errors = [[middle - low for _, (low, middle, _) in rows], [high - middle for _, (_, middle, high) in rows]]
        colours = ["#2a78d6" if name == "distribute" else "#b5b8bd" for name in names]
        axes.bar_label(axes.barh(names, medians, 0.6, xerr=errors, color=colours), fmt="%.2f", padding=3)
        axes.axvline(1, color="#555", linewidth=0.8, linestyle=":")
        axes.set(title=title, xlabel="Step time / time with no communication")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12)
    panels[0].invert_yaxis()
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
