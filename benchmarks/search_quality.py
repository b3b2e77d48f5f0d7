"""Does the default search beat the best network written by hand, at that network's measured latency?

    python -m benchmarks.search_quality CIFAR_FOLDER --per-class 300 --rivals "24p 48p 96p max"
    python -m benchmarks.search_quality sample --rivals "16p 32p 64 flat" --latency 2
    python -m benchmarks.search_quality boards

DATA is as for --data, or a name from benchmarks/generated.py. Each rival is trained by benchmarks/by_hand.py, with and
without flips, and the one with the best test accuracy sets the budget. The contenders:

adamw    That rival, as it was trained.
search   The command, with no flag but the data, the budget and the seed.
recipe   The rival under our recipe, from zoo.search([network]).
outline  The outline that the search chose, trained alone: what the search would give without its second stage.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import zoo
from benchmarks import by_hand, generated
from benchmarks.folders import subset
from zoo.costs import Setup, measure_modules
from zoo.data import eval_batches, load_data, to_device

KINDS = ("adamw", "search", "recipe", "outline")
RIVALS = ("24p 48p 96p max", "16p 32p 64p flat", "16p 32 32p 64 64p avg")


def tensors(data, *splits):
    batches = [
        to_device(b, data, "cpu") for split in splits for b in eval_batches(data, split, batch_size=500, workers=0)
    ]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


class Contest:
    """One data set, its best hand-made network, and the budget that follows."""

    def __init__(self, args, folder):
        self.args, self.folder, self.data = args, folder, load_data(args.data)
        self.shape = self.data.channels, self.data.image_size, len(self.data.classes)
        self.train, self.test = tensors(self.data, self.data.train, self.data.val), tensors(self.data, self.data.test)
        self.times = {text: [] for text in args.rivals}
        tried = {
            (text, flip): self.by_hand(text, flip, args.seeds[0]) for text in args.rivals for flip in (True, False)
        }
        self.rival, self.flip = max(tried, key=tried.get)
        self.budget = float(f"{args.latency * min(self.times[self.rival]):.3g}")
        print(f"Rival: {self.rival}, {'with' if self.flip else 'without'} flips. Budget: {self.budget} ms.", flush=True)
        self.outlines = {}

    def ms(self, *networks):
        return measure_modules([(net, self.test[0][:1]) for net in networks], Setup(runtime="onnxruntime"), seconds=1)

    def by_hand(self, text, flip, seed):
        torch.manual_seed(seed)
        model = by_hand.convnet(text, *self.shape)
        # Timed again and again, since a slow spell of the machine would hand the search a larger budget.
        self.times[text] += self.ms(model)
        self.times[text] += self.ms(by_hand.train(model, *self.train, self.args.rival_epochs, flip))
        return by_hand.accuracy(model, *self.test)

    def alone(self, network, name, seed, **settings):
        settings |= {"seed": seed, "output": self.folder / f"{name}{seed}", "quiet": True}
        return zoo.search([network], self.args.data, **settings).summary["accuracy"], ""

    def adamw(self, seed):
        return self.by_hand(self.rival, self.flip, seed), ""

    def recipe(self, seed):
        torch.manual_seed(seed)
        return self.alone(by_hand.convnet(self.rival, *self.shape), "recipe", seed)

    def search(self, seed):
        run = self.folder / f"search{seed}"
        flags = [
            "--data",
            self.args.data,
            "--target-ms",
            self.budget,
            "--seed",
            seed,
            "--output",
            run,
            *self.args.flags,
        ]
        subprocess.run([sys.executable, "-m", "zoo", "train", *map(str, flags)], check=True, stdout=subprocess.DEVNULL)
        self.outlines[seed] = summary = json.loads((run / "summary.json").read_text())
        ours, theirs = self.ms(zoo.create_model(run / "model"), by_hand.convnet(self.rival, *self.shape))
        chosen = ", ".join(f"{key} {summary[key]}" for key in ("outline_network", "decided_by", "flip", "turn"))
        found = f"; {summary['architecture']} at {ours / theirs:.2f} of the rival's latency; {chosen}"
        return summary["accuracy"], found

    def outline(self, seed):
        (channels, side, classes), summary = self.shape, self.outlines[seed]
        torch.manual_seed(seed)
        network = zoo.create_model(
            "convnet", False, classes, channels, layout=summary["outline_network"], image_size=side
        )
        torch.nn.init.zeros_(network.classifier.weight)  # As in the search.
        return self.alone(network, "outline", seed, flip=summary["flip"], turn=summary["turn"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--per-class", type=int, help="train on so many images of each class of an image folder")
    parser.add_argument("--rivals", nargs="+", default=RIVALS)
    parser.add_argument("--rival-epochs", type=int, default=15)
    parser.add_argument("--latency", type=float, default=1.0, help="the budget, in latencies of the best rival")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="more flags for the searches")
    args = parser.parse_args(argv)
    if "outline" in args.kinds and "search" not in args.kinds:
        parser.error("the outline is the one that the search chose, so --kinds needs search too")
    with tempfile.TemporaryDirectory() as name:
        if args.data in generated.SETS:
            args.data = str(generated.write(args.data, Path(name, "data")))
        elif args.per_class:
            args.data = str(subset(Path(args.data), args.per_class, Path(name, "data")))
        contest = Contest(args, Path(name))
        for kind in sorted(args.kinds, key=KINDS.index):
            scores = []
            for seed in args.seeds:
                cpu, wall = cpu_seconds(), time.monotonic()
                score, found = getattr(contest, kind)(seed)
                took = f"{cpu_seconds() - cpu:.0f} CPU s and {time.monotonic() - wall:.0f} s"
                print(f"{kind}, seed {seed}: {score:.2%} in {took}{found}", flush=True)
                scores.append(score)
            print(f"{kind}: {statistics.mean(scores):.2%}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
