"""How far below the best network within its budget does a search end? Judged by NAS-Bench-Macro's true accuracies.

    python -m benchmarks.nas_bench_macro nas-bench-macro_cifar10.json CIFAR_FOLDER

The table is that of Su et al., "Prioritized Architecture Sampling with Monto-Carlo Tree Search" (CVPR 2021), in
github.com/xiusu/NAS-Bench-Macro. The space is rebuilt from `router.Choice`s with separate weights, as a user would
write it, and given to `zoo.search`, which never sees the table. Each search is one process with one thread.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import router
import zoo
from zoo.job.launch import keep_freed_memory
from zoo.models.depthwise import with_fast_depthwise
from zoo.models.knapsack import best_within
from zoo.nas.merit import prior_merits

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


def macs(module: nn.Module, in_width: int, side: int) -> float:
    """In millions."""
    counts = []
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [
        each.register_forward_hook(lambda m, _, y: counts.append(y.numel() * m.weight[0].numel())) for each in layers
    ]
    with torch.no_grad():
        module.eval()(torch.zeros(1, in_width, side, side))
    for hook in hooks:
        hook.remove()
    module.train()
    return sum(counts) / 1e6


def build(seed: int) -> tuple[nn.Module, list[list[float]], float]:
    """The supernet, its candidates' costs, and the cost of the stem and the head."""
    torch.manual_seed(seed)
    stem, in_width, side = nn.Sequential(*conv(3, STEM, 3), nn.ReLU(True)), STEM, SIDE
    choices, costs = [], []
    for width, depth in STAGES:
        for stride in [2] + [1] * (depth - 1):
            identity = nn.Identity() if stride == 1 else nn.Sequential(*conv(in_width, width, 1, stride))
            candidates = [identity, *(Bottleneck(in_width, width, stride, *kind) for kind in ((3, 3), (5, 6)))]
            costs.append([macs(candidate, in_width, side) for candidate in candidates])
            choices.append(router.Choice(candidates, costs[-1]))
            in_width, side = width, side // stride
    pooling = nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    head = nn.Sequential(*conv(in_width, HEAD), *pooling, nn.Linear(HEAD, CLASSES))
    return nn.Sequential(stem, *choices, head), costs, macs(stem, 3, SIDE) + macs(head, in_width, side)


def key(path: list[int] | None) -> str:
    return "".join(map(str, path or ()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("data", help="CIFAR-10 as an image folder")
    parser.add_argument("--budgets", type=float, nargs="+", default=[30, 40, 50, 60], help="in millions of MACs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--estimator")
    args = parser.parse_args(argv)
    table, gaps = json.loads(args.table.read_text()), []
    for seed in args.seeds:
        for budget in args.budgets:
            model, costs, fixed = build(seed)
            for name, row in table.items():
                if (
                    abs(fixed + sum(c[int(pick)] for c, pick in zip(costs, name, strict=True)) - row["flops"] / 1e6)
                    > 1e-6
                ):
                    raise SystemExit(f"the rebuilt network {name} does not have the table's MACs")
            within = {name: row["mean_acc"] for name, row in table.items() if row["flops"] <= budget * 1e6}
            best = max(within.values())
            full = [best - score for name, score in within.items() if table[name]["flops"] >= NEARLY * budget * 1e6]
            of_ten = statistics.mean(min(random.Random(draw).choices(full, k=10)) for draw in range(2000))
            prior = key(best_within([row.tolist() for row in prior_merits(costs)], costs, fixed, budget))
            settings = {"epochs": args.epochs, "finetune_epochs": 0, "batch_size": 64, "estimator": args.estimator}
            began = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                settings |= {"target_ms": budget - fixed, "seed": seed, "workers": 0, "output": folder}
                found = key(zoo.search(model, args.data, quiet=True, **settings).summary["path"])
            gaps.append(best - within[found])
            print(
                f"{budget:g} MMACs, seed {seed}: {found} is {gaps[-1]:.2f} below the best, after "
                f"{time.process_time() - began:.0f} CPU-s. The prior alone: {prior}, {best - within[prior]:.2f}; "
                f"a random network {statistics.mean(full):.2f}; the best of ten {of_ten:.2f}",
                flush=True,
            )
    print(f"mean {statistics.mean(gaps):.2f}, worst {max(gaps):.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    main()
