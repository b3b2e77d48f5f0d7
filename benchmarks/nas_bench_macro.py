"""How far below the best network within its budget does each estimator end? By NAS-Bench-Macro's true accuracies.

    python -m benchmarks.nas_bench_macro nas-bench-macro_cifar10.json CIFAR_FOLDER [--jobs 8]

The table is that of Su et al., "Prioritized Architecture Sampling with Monto-Carlo Tree Search" (CVPR 2021), in
github.com/xiusu/NAS-Bench-Macro. The space is rebuilt from `router.Choice`s with separate weights, as a user would
write it, and given to `zoo.search`, which never sees the table. The prior is off, since it was shaped on this table.
Each search is one process with one thread, on a GPU if there is one, and has the same number of weight steps.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import router
import zoo
from zoo.job.launch import keep_freed_memory
from zoo.models.depthwise import with_fast_depthwise
from zoo.searching import ESTIMATORS
from zoo.searching.merit import prior_merits

STAGES = ((64, 2), (128, 3), (256, 3))
SIDE, STEM, HEAD, CLASSES = 32, 32, 1280, 10
NEARLY = 0.9  # A random network uses at least this share of the budget.


def conv(in_width: int, width: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(in_width, width, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]


class Bottleneck(nn.Module):
    def __init__(self, in_width: int, width: int, stride: int, kernel: int, expansion: int) -> None:
        super().__init__()
        mid, self.residual = in_width * expansion, stride == 1
        layers = [*conv(in_width, mid), nn.ReLU(True), *conv(mid, mid, kernel, stride, mid), nn.ReLU(True)]
        self.branch = nn.Sequential(*layers, *conv(mid, width))

    def forward(self, x: Tensor) -> Tensor:
        y = with_fast_depthwise(self.branch, x)
        return x + y if self.residual else y


def build(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    stem, in_width, choices = nn.Sequential(*conv(3, STEM, 3), nn.ReLU(True)), STEM, []
    for width, depth in STAGES:
        for stride in [2] + [1] * (depth - 1):
            identity = nn.Identity() if stride == 1 else nn.Sequential(*conv(in_width, width, 1, stride))
            blocks = [Bottleneck(in_width, width, stride, *kind) for kind in ((3, 3), (5, 6))]
            choices.append(router.Choice([identity, *blocks]))
            in_width = width
    pooling = nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(stem, *choices, nn.Sequential(*conv(in_width, HEAD), *pooling, nn.Linear(HEAD, CLASSES)))


def search(args: argparse.Namespace, case: tuple[int, float, str]) -> tuple[str, float]:
    """The network found, as the table names it, and the seconds taken."""
    torch.set_num_threads(1)
    keep_freed_memory()
    (seed, budget, estimator), began = case, time.monotonic()
    settings = {"epochs": args.epochs, "finetune_epochs": 0, "batch_size": args.batch_size, "prior": args.prior}
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"estimator": estimator, "target_macs": budget, "seed": seed, "workers": 0, "output": folder}
        path = zoo.search(build(seed), args.data, quiet=True, **settings).summary["path"]
    return "".join(map(str, path)), time.monotonic() - began


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("data", help="CIFAR-10 as an image folder")
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    parser.add_argument("--budgets", type=float, nargs="+", default=[30, 40, 50, 60], help="in millions of MACs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--prior", action="store_true", help="turn the prior on")
    parser.add_argument("--jobs", type=int, default=1, help="searches to run at once")
    args = parser.parse_args(argv)
    table, costs = json.loads(args.table.read_text()), zoo.price(build(0), torch.zeros(1, 3, SIDE, SIDE))
    for name, row in table.items():
        if costs(dict(zip(costs.options, map(int, name), strict=True))) != row["flops"]:
            raise SystemExit(f"the rebuilt network {name} does not have the table's MACs")

    below: dict[float, dict[str, float]] = {}  # For each budget, how far each network within it is below the best.
    gaps: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for budget in args.budgets:
        within = {name: row["mean_acc"] for name, row in table.items() if row["flops"] <= budget * 1e6}
        best = max(within.values())
        below[budget] = {name: best - accuracy for name, accuracy in within.items()}
        full = [gap for name, gap in below[budget].items() if table[name]["flops"] >= NEARLY * budget * 1e6]
        prior = "".join(map(str, costs.best(prior_merits(costs.marginals()), budget * 1e6).values()))
        gaps["a random network"][budget] = full
        gaps["best of ten, fully trained"][budget] = [min(random.Random(n).choices(full, k=10)) for n in range(2000)]
        gaps["the prior alone"][budget] = [below[budget][prior]]

    cases = list(itertools.product(args.seeds, args.budgets, args.estimators))
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawning) if args.jobs > 1 else nullcontext() as pool:
        results = (pool.map if pool else map)(partial(search, args), cases)
        for (seed, budget, estimator), (found, seconds) in zip(cases, results, strict=True):
            gaps[estimator][budget].append(gap := below[budget][found])
            print(f"{estimator}, {budget:g} MMACs, seed {seed}: {found}, {gap:.2f} below, {seconds:.0f} s", flush=True)
    print("\nPoints below the best", *(f"{budget:g} MMACs" for budget in args.budgets), "Mean", sep=" | ")
    for name, row in gaps.items():
        means = [statistics.mean(row[budget]) for budget in args.budgets]
        print(name, *(f"{mean:.2f}" for mean in [*means, statistics.mean(means)]), sep=" | ")


if __name__ == "__main__":
    main()
