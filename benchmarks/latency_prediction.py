"""Predicted against measured latency, over fresh random networks.

    python -m benchmarks.latency_prediction --space small --image-size 28 --in-chans 1 --num-classes 10

The table is finished before the networks are drawn, and nothing is refitted to them. A few of the calibration's
networks are timed again among them, to show how far the machine's own speed has moved since; the targets make no
allowance for that. Exits with 1 if a target is missed.
"""

import argparse
import random
import sys
import time

import numpy as np
import torch

from zoo.latency import Setup, measure_modules, profile
from zoo.latency.profiling import calibration_networks
from zoo.models.layers import layers_of
from zoo.models.network import Network
from zoo.models.space import open_space

MAX_MEAN_ERROR = 0.05
MIN_RANK_CORRELATION = 0.95


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    return (values[:, None] > values).sum(1) + (values[:, None] == values).sum(1) / 2


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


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

    draws = random.Random(args.seed)
    paths = [[draws.randrange(len(slot.candidates)) for slot in space.slots] for _ in range(args.networks)]
    architectures = [space.architecture(path) for path in paths] + calibration_networks(space)[::3]
    layers = [layers_of(architecture, size, channels, classes) for architecture in architectures]
    predicted = np.array([table.predict(network) for network in layers])
    macs = np.array([sum(layer.macs for layer in network) for network in layers[: args.networks]])
    batch = torch.randn(setup.batch_size, channels, size, size)
    networks = [(Network(architecture, classes, channels), batch) for architecture in architectures]
    measured = np.array(measure_modules(networks, setup, seconds=args.seconds))
    drift = np.median((measured / predicted)[args.networks :])
    predicted, measured = predicted[: args.networks], measured[: args.networks]

    errors, correlation = predicted / measured - 1, rank_correlation(predicted, measured)
    print(f"{len(measured)} networks, measured at {measured.min():.4g} to {measured.max():.4g} ms")
    print(f"mean error {abs(errors).mean():.2%} (target: at most {MAX_MEAN_ERROR:.0%})")
    print(f"worst error {abs(errors).max():.2%}; bias {errors.mean():+.2%}")
    print(
        f"the machine drifted by {drift - 1:+.2%}; mean error without that {abs(drift * (errors + 1) - 1).mean():.2%}"
    )
    print(f"rank correlation {correlation:.3f} (target: at least {MIN_RANK_CORRELATION})")
    print(f"rank correlation of MACs, for comparison: {rank_correlation(macs, measured):.3f}")
    return int(not (abs(errors).mean() <= MAX_MEAN_ERROR and correlation >= MIN_RANK_CORRELATION))


if __name__ == "__main__":
    sys.exit(main())
