"""Predicted against measured latency, over fresh networks: random ones, the cheapest, and ones found for a budget.

    python -m benchmarks.latency_prediction --space small --image-size 28 --in-chans 1 --num-classes 10

The table is finished before the networks are drawn, and nothing is refitted to them. A few of the calibration's
networks are timed again among them, to show how far the machine's own speed has moved since; the targets make no
allowance for that. A found network is the best within a budget for random merits, by the search's own knapsack, so it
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

from zoo.latency import Setup, Table, measure, measure_modules, profile
from zoo.latency.profiling import calibration_networks
from zoo.models.knapsack import best_within
from zoo.models.layers import layers_of
from zoo.models.network import Network
from zoo.models.space import Space, open_space

MAX_MEAN_ERROR = 0.05
MIN_RANK_CORRELATION = 0.95


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    return (values[:, None] > values).sum(1) + (values[:, None] == values).sum(1) / 2


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


def draw_paths(table: Table, space: Space, sizes: tuple[int, int, int], count: int, seed: int) -> dict[str, list[Any]]:
    """`count` random paths, a fifth as many of the cheapest, and a third as many found for budgets over the range."""
    draws = random.Random(seed)
    costs = [[table.price(layer) if layer else 0.0 for layer in row] for row in space.layers(*sizes)[1]]
    least, most = (sum(map(pick, costs)) for pick in (min, max))

    def found(share: float) -> Any:
        merits = [[draws.random() + cost / max(row) for cost in row] for row in costs]
        return best_within(merits, costs, 0.0, least + share * (most - least) + 1e-9)

    return {
        "random": [[draws.randrange(len(row)) for row in costs] for _ in range(count)],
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
    space, setup = open_space(args.space), Setup(args.device, args.runtime, args.batch_size, args.threads)
    size, channels, classes = args.image_size or space.image_size, args.in_chans, args.num_classes

    start = time.perf_counter()
    table = profile(space, size, channels, classes, setup, seconds=args.seconds)
    print(f"{args.space} at {size} px; {setup}; {table.hardware}")
    print(f"table in {time.perf_counter() - start:.1f} s; spread {table.spread:.1%}; {table.calibration}")

    paths = draw_paths(table, space, (size, channels, classes), args.networks, args.seed)
    groups = {name: [space.architecture(path) for path in group] for name, group in paths.items()}
    groups["again"] = calibration_networks(space)[::3]
    kinds = np.array([name for name, group in groups.items() for _ in group])
    architectures = [architecture for group in groups.values() for architecture in group]
    layers = [layers_of(architecture, size, channels, classes) for architecture in architectures]
    predicted = np.array([table.predict(network) for network in layers])
    macs = np.array([sum(layer.macs for layer in network) for network in layers])
    batch = torch.randn(setup.batch_size, channels, size, size)
    networks = [Network(architecture, classes, channels) for architecture in architectures]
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
