"""Does searching help? The searched network against random ones and a uniformly scaled one, at one budget.

    python -m benchmarks.search_quality

Each network is trained from fresh weights with one recipe, and its last weights are scored on the test split. The
budget is in MACs, so that the result does not depend on the machine, and a network of any width can be priced.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import zoo
from zoo.data import Data, load_data
from zoo.models.architecture import Architecture
from zoo.models.layers import layers_of
from zoo.models.network import Network
from zoo.models.space import Space, open_space
from zoo.runs.checkpoints import load_newest

KINDS = ("searched", "random", "uniform")
NEARLY = 0.9  # A random network must use this share of the budget: a small one would be too easy to beat.


def macs(architecture: Architecture, data: Data) -> float:
    return sum(layer.macs for layer in layers_of(architecture, data.image_size, data.channels, len(data.classes))) / 1e6


def random_network(space: Space, data: Data, budget: float, seed: int) -> Architecture:
    draws = random.Random(seed)
    for _ in range(100_000):
        found = space.architecture([draws.randrange(len(slot.candidates)) for slot in space.slots])
        if NEARLY * budget <= macs(found, data) <= budget:
            return found
    raise SystemExit(f"no random network costs {NEARLY * budget:g} to {budget:g} MMACs")


def uniform_network(space: Space, data: Data, budget: float) -> Architecture:
    """MobileNetV2's way: k3e6 at every place, and the largest width multiplier that fits. The head keeps its width."""
    for percent in range(400, 0, -1):
        stem, first, *widths = (round(width * percent / 100) for width in (space.stem, space.first, *space.widths))
        scaled = replace(space, kernels=[3], expansions=[6], zero=False, stem=stem, first=first, widths=widths)
        if macs(found := scaled.architecture([0] * len(scaled.slots)), data) <= budget:
            return found
    raise SystemExit(f"no uniform network costs {budget:g} MMACs or less")


def command(*words: object) -> bytes:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, "-m", "zoo", *map(str, words)], env=environment)


def train(args: argparse.Namespace, folder: Path, seed: int, *flags: object) -> dict[str, Any]:
    words = ["--nproc", 1, "--data", args.data, "--epochs", args.epochs, "--seed", seed, "--output", folder]
    command("train", *words, *flags, *args.flags)
    return json.loads((folder / "summary.json").read_text())


def score_last(run: Path, data: str) -> dict[str, float]:
    """Not the run's best weights: picking an epoch by a few hundred images adds more noise than the networks differ."""
    model, checkpoint = zoo.create_model(run / "model"), load_newest(run, print)
    assert checkpoint is not None
    model.load_state_dict(checkpoint["model"])
    zoo.save_model(model, run.with_name("last"))
    found = json.loads(command("evaluate", run.with_name("last"), "--data", data, "--json"))
    return {"accuracy": 100 * found["top1"], "loss": found["loss"]}


def mean_and_spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values) if len(values) > 1 else float('nan'):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="sample")
    parser.add_argument("--test-data", default="fashion-mnist", help="the sample's own 2,000 images are too few")
    parser.add_argument("--space", default="small")
    parser.add_argument("--target-macs", type=float, default=2.2, help="the small space's networks cost 0.8 to 9.8")
    parser.add_argument("--epochs", type=float, default=10, help="of each training")
    parser.add_argument("--search-epochs", type=float, default=10)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("flags", nargs="*", help="after --, more flags for every run")
    args = parser.parse_args()
    space, data, budget, seeds = open_space(args.space), load_data(args.data), args.target_macs, range(args.seeds)

    def trial(kind: str, seed: int) -> dict[str, float]:
        place = Path(folder) / f"{kind}-{seed}"
        if kind == "searched":
            flags = ["--space", args.space, "--target-macs", budget, "--finetune-epochs", 0]
            flags += ["--epochs", args.search_epochs]
            found = Architecture.parse(train(args, place / "search", seed, *flags)["architecture"])
        elif kind == "random":
            found = random_network(space, data, budget, seed)
        else:
            found = uniform_network(space, data, budget)
        zoo.save_model(Network(found, len(data.classes), data.channels), place / "model", input_size=data.image_size)
        train(args, place / "run", seed, "--model", place / "model", "--scratch")
        score = score_last(place / "run", args.test_data)
        figures = f"{score['accuracy']:.2f}%, loss {score['loss']:.4f}"
        print(f"{kind}, seed {seed}: {figures} at {macs(found, data):.3g} MMACs, {found}", flush=True)
        return score

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        runs = {kind: [pool.submit(trial, kind, seed) for seed in seeds] for kind in args.kinds}
        scores = {kind: [run.result() for run in each] for kind, each in runs.items()}
    for kind, values in scores.items():
        print(f"{kind}:", ", ".join(f"{name} {mean_and_spread([v[name] for v in values])}" for name in values[0]))


if __name__ == "__main__":
    main()
