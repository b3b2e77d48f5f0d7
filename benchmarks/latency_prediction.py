"""Predicted against measured latency, over fresh networks: random ones, the cheapest, and ones found for a budget.

    python -m benchmarks.latency_prediction --space small --image-size 28 --in-chans 1 --num-classes 10

The table is finished before the networks are drawn, and nothing is refitted to them. A few of the calibration's
networks are timed again among them, to show how far the machine's own speed has moved since; the targets make no
allowance for that. A found network is the best within a budget for random merits, by the search's own allocator, so it
leans on the entries that noise flatters. Each is also timed alone, as a search times its result. Exits with 1 if a
target is missed.
"""

import argparse
import random
import sys
import time
from typing import Any

import numpy as np
import torch

import zoo
from zoo.costs import CostTable, Setup, measure, measure_modules
from zoo.models.network import Network
from zoo.supernets.proxyless import calibration_paths

MAX_MEAN_ERROR = 0.05
MIN_RANK_CORRELATION = 0.95


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    return (values[:, None] > values).sum(1) + (values[:, None] == values).sum(1) / 2


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


def draw_paths(table: CostTable, count: int, seed: int) -> dict[str, list[Any]]:
    """`count` random paths, a fifth as many of the cheapest, and a third as many found for budgets over the range."""
    draws, costs, (least, most) = random.Random(seed), table.marginals(), table.range()

    def found(share: float) -> list[int]:
        merits = {gate: [draws.random() + cost / max(row) for cost in row] for gate, row in costs.items()}
        return list(table.best(merits, least + share * (most - least)).values())

    return {
        "random": [[draws.randrange(len(row)) for row in costs.values()] for _ in range(count)],
        "cheapest": [found(share) for share in np.linspace(0, 0.05, max(1, count // 5))],
        "found": [found(share) for share in np.linspace(0.1, 0.9, max(1, count // 3))],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--space", default="imagenet")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--in-chans", type=int, default=3)
    parser.add_argument("--num-classes", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runtime", default="torch")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--networks", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=6, help="least time for the table, and again for the networks")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    setup, channels, classes = (
        Setup(args.device, args.runtime, args.batch_size, args.threads),
        args.in_chans,
        args.num_classes,
    )
    supernet = zoo.create_model("proxyless", False, classes, channels, space=args.space, image_size=args.image_size)
    space, size, macs_table = supernet.space, supernet.image_size, supernet.cost_table

    start = time.perf_counter()
    supernet.price(setup, seconds=args.seconds)
    table = supernet.cost_table
    print(f"{args.space} at {size} px; {setup}; {table.hardware}")
    print(f"table in {time.perf_counter() - start:.1f} s; spread {table.spread:.1%}; error {table.error:.1%}")

    paths = draw_paths(table, args.networks, args.seed)
    groups = paths | {"again": calibration_paths(space)[::3]}
    kinds = np.array([name for name, group in groups.items() for _ in group])
    routes = [supernet.checked(path) for group in groups.values() for path in group]
    predicted, macs = (np.array([costs(route) for route in routes]) for costs in (table, macs_table))
    batch = torch.randn(setup.batch_size, channels, size, size)
    networks = [Network(space.architecture([*route.values()]), classes, channels) for route in routes]
    measured = np.array(measure_modules([(network, batch) for network in networks], setup, seconds=args.seconds))
    errors, drift = predicted / measured - 1, np.median((measured / predicted)[kinds == "again"])

    print(f"the machine drifted by {drift - 1:+.2%}")
    for name in paths:
        own, times = errors[kinds == name], measured[kinds == name]
        print(f"{name}: {len(own)} networks, measured at {times.min():.4g} to {times.max():.4g} ms")
        print(f"  mean error {abs(own).mean():.2%}; worst {abs(own).max():.2%}; bias {own.mean():+.2%}", end="")
        print(f"; mean error without drift {abs(drift * (own + 1) - 1).mean():.2%}")
    chosen, seconds = np.flatnonzero(kinds == "found"), args.seconds / len(paths["found"])
    alone = np.array([measure(networks[i], (channels, size, size), setup, seconds=seconds) for i in chosen])
    print(f"found, each timed alone: bias {np.median(predicted[chosen] / alone) - 1:+.2%}")
    mean_error = abs(errors[drawn := kinds == "random"]).mean()
    correlation = rank_correlation(predicted[drawn], measured[drawn])
    print(f"random networks: mean error {mean_error:.2%} (target: at most {MAX_MEAN_ERROR:.0%})")
    print(f"rank correlation {correlation:.3f} (target: at least {MIN_RANK_CORRELATION})")
    print(f"rank correlation of MACs, for comparison: {rank_correlation(macs[drawn], measured[drawn]):.3f}")
    return int(not (mean_error <= MAX_MEAN_ERROR and correlation >= MIN_RANK_CORRELATION))


if __name__ == "__main__":
    sys.exit(main())
