"""Trains a slimmable network, and each of its widths as a plain network, for equal epochs with the same flags.

python -m benchmarks.slimmable CIFAR_FOLDER --flags --image-size 16 --epochs 6 --nproc 1
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zoo
import zoo.cli


def train(folder: Path, *flags: object) -> dict[str, Any]:
    if code := zoo.cli.main(["train", "--output", str(folder), "--resume", *map(str, flags)]):
        raise SystemExit(code)
    return json.loads((folder / "summary.json").read_text())


def compare(name: str, folder: Path, flags: Sequence[object]) -> dict[float, tuple[float, float]]:
    """Each width's accuracy in percent: in the slimmable network, and trained apart."""
    model, found = zoo.create_model(name), {}
    for row in train(folder / "slimmable", "--model", name, *flags)["widths"]:
        plain = zoo.save_model(zoo.extract(model, model.route(width := row["width"])), folder / f"plain-{width}")
        apart = train(folder / f"apart-{width}", "--model", plain, "--scratch", *flags)
        found[width] = 100 * row["accuracy"], 100 * apart["accuracy"]
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="slim_resnet20")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, help="where to keep the runs, so that they can be resumed")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="for every run of the trainer")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        folder, flags = args.output or Path(scratch), ["--data", args.data, *args.flags]
        seeds = [compare(args.model, folder / f"seed{seed}", [*flags, "--seed", seed]) for seed in args.seeds]
    rows = {f"{w:g}": [statistics.mean(seed[w][side] for seed in seeds) for side in (0, 1)] for w in seeds[0]}
    rows["Mean"] = [*map(statistics.mean, zip(*rows.values(), strict=True))]
    print("| Width | Slimmable | Trained apart | Difference |\n|---|---:|---:|---:|")
    for label, (slimmable, apart) in rows.items():
        print(f"| {label} | {slimmable:.2f}% | {apart:.2f}% | {slimmable - apart:+.2f} |")


if __name__ == "__main__":
    main()
