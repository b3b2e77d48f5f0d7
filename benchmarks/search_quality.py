"""Does searching beat not searching? The default search against fixed networks of equal cost and equal total steps.

    python -m benchmarks.search_quality --test-data fashion-mnist --epochs 7 6
    python -m benchmarks.search_quality --data CIFAR_FOLDER --per-class 300 --batch-size 64

plain  3x3 blocks only, with the budget spread over the places as the search's prior spreads it.
prior  What the search would pick, of all kernels, if it measured nothing.

Budgets are in MACs, so that the result does not depend on the machine. Each run is one process with one thread.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import zoo
from zoo.cli import main as zoo_main
from zoo.data import load_data, steps_per_epoch
from zoo.models.space import open_space
from zoo.nas.merit import prior_merits

KINDS = ("searched", "plain", "prior")


def command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if code := zoo_main([str(word) for word in words]):
            raise SystemExit(code)
    return printed.getvalue()


def subset(source: Path, per_class: int, folder: Path) -> str:
    """Links to the first training images of each class, and to the whole test split."""
    for images in (source / "train").iterdir():
        (folder / "train" / images.name).mkdir(parents=True)
        for image in sorted(images.iterdir())[:per_class]:
            (folder / "train" / images.name / image.name).symlink_to(image.resolve())
    (folder / "test").symlink_to((source / "test").resolve())
    return str(folder)


def trial(args: argparse.Namespace, kind: str, share: float, seed: int, place: Path) -> dict[str, Any]:
    began, data = time.process_time(), load_data(args.data, seed=seed)
    shape = {"num_classes": len(data.classes), "in_chans": data.channels, "image_size": data.image_size}
    cheapest, costliest = zoo.create_model("proxyless", space=args.space, **shape).cost_range()
    budget = float(f"{cheapest + share * (costliest - cheapest):.3g}")
    flags = ["--nproc", 1, "--workers", 0, "--data", args.data, "--batch-size", args.batch_size, "--seed", seed]
    flags += ["--keep", "last"]  # As a short search does by default.
    if kind == "searched":
        flags += ["--space", args.space, "--target-macs", budget, *args.flags]
        flags += ["--epochs", args.epochs[0], "--finetune-epochs", args.epochs[1]]
    else:
        space = replace(open_space(args.space), kernels=[3]) if kind == "plain" else args.space
        supernet = zoo.create_model("proxyless", space=space, **shape)
        path = supernet.best_path([torch.from_numpy(row) for row in prior_merits(supernet.sizes())], budget)
        zoo.save_model(supernet.subnet(path), place / "model")
        # A search holds more images out, so its epochs are shorter.
        steps = sum(args.epochs) * steps_per_epoch(load_data(args.data, seed=seed, search=True).train, args.batch_size)
        flags += [
            "--model",
            place / "model",
            "--scratch",
            "--epochs",
            steps / steps_per_epoch(data.train, args.batch_size),
        ]
    command("train", *flags, "--output", place / "run")
    summary, seconds = json.loads((place / "run" / "summary.json").read_text()), time.process_time() - began
    accuracy = summary["accuracy"]
    if args.test_data:
        accuracy = json.loads(command("evaluate", place / "run", "--data", args.test_data, "--json"))["top1"]
    figures = f"{accuracy:.2%} after {summary['steps']} steps and {seconds:.0f} CPU-s"
    print(f"{budget} MMACs, {kind}, seed {seed}: {figures}, {summary['architecture']}", flush=True)
    return {"accuracy": 100 * accuracy, "budget": budget}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="sample")
    parser.add_argument("--per-class", type=int, help="train on so many images of each class of an image folder")
    parser.add_argument("--test-data", help="score on this; the sample's own 2,000 test images are few")
    parser.add_argument("--space", default="small")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.4, 0.1], help="budgets, within the space's range")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--epochs", type=float, nargs=2, default=[10, 8], help="of the supernet, and of fine-tuning")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("flags", nargs="*", help="after --, more flags for the searches")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        if args.per_class:
            args.data = subset(Path(args.data), args.per_class, Path(name, "data"))
        for share in args.shares:
            for kind in args.kinds:
                runs = [trial(args, kind, share, seed, Path(name, f"{kind}-{share}-{seed}")) for seed in args.seeds]
                scores = [run["accuracy"] for run in runs]
                spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
                print(f"{runs[0]['budget']} MMACs, {kind}: {statistics.mean(scores):.2f}{spread}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
