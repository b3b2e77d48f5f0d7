"""Does a race pick the network that is truly best? Random small ConvNets are raced, and then each is trained in full.

python -m benchmarks.race cells --networks 40
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch

import zoo
from benchmarks import by_hand, generated
from zoo.data import load_data


def layouts(count):
    draw, found = random.Random(0), {}
    while len(found) < count:
        width, words = draw.choice([4, 8, 12, 16]), []
        for stage in range(draw.choice([2, 3, 3])):
            words += [f"{width}{draw.choice('pps')}", *[str(width)] * (stage and draw.choice([0, 0, 1]))]
            width = int(width * draw.choice([1, 1.5, 2]))
        found[" ".join([*words, draw.choice(["max", "avg", "flat"])])] = None
    return list(found)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="as for --data, or a name from benchmarks/generated.py")
    parser.add_argument("--networks", type=int, default=40)
    parser.add_argument("--epochs", type=float, help="of a full training [as zoo.search plans it]")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        source = str(generated.write(args.data, Path(name, "data"))) if args.data in generated.SETS else args.data
        data, texts = load_data(source), layouts(args.networks)
        torch.manual_seed(0)
        networks = [by_hand.convnet(text, data.channels, data.image_size, len(data.classes)) for text in texts]

        def search(entrants, folder, **settings):
            return zoo.search(entrants, source, epochs=args.epochs, output=Path(name, folder), quiet=True, **settings)

        start = time.process_time()
        raced = search(networks, "race").summary
        middle = time.process_time()
        found = {name: raced[name] for name in ("flip", "turn")}
        truth = [search([net], str(at), **found).summary["accuracy"] for at, net in enumerate(networks)]
    largest = max(range(len(networks)), key=lambda at: sum(weight.numel() for weight in networks[at].parameters()))
    for title, at in {
        "The race's pick": raced["winner"],
        "The best": truth.index(max(truth)),
        "The largest": largest,
    }.items():
        print(f"{title}: {texts[at]}, {truth[at]:.2%}")
    print(f"The median: {sorted(truth)[len(truth) // 2]:.2%}")
    print(f"The race took {middle - start:.0f} CPU s, and training them all {time.process_time() - middle:.0f}.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
