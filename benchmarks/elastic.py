"""Is searching a trained model down to a budget better than other ways to prune it? At equal cost and equal steps.

    python -m benchmarks.elastic CIFAR_FOLDER

searched    `zoo train --pretrained --target-macs`, at its defaults.
even        The same share of every block's inner channels, the most important first.
resolution  The whole model, on the largest images that fit the budget.
fastnas     NVIDIA ModelOpt's FastNAS, which needs `pip install nvidia-modelopt torchprofile==0.0.4`.

Each rival starts from the search's own fine-tuned whole model, and gets all the steps that the search took after that,
with the same trainer and that model as its teacher throughout. Each run is one process with one thread.
Flags that are not listed here go to the searches.
"""

import argparse
import copy
import io
import json
import tempfile
import time
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import zoo
from zoo.cli import main as zoo_main
from zoo.data import load_data
from zoo.job.teaching import whole_teacher
from zoo.models.macs import count_macs
from zoo.runs.summary import Run
from zoo.training.context import Context
from zoo.training.phase import Phase, steps_in
from zoo.training.scoring import recalibrate, recalibration_batches, score
from zoo.training.trainer import PhaseTrainer
from zoo.training.world import World

RIVALS = ("even", "resolution", "fastnas")


def command(*words: object) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        if code := zoo_main([str(word) for word in words]):
            raise SystemExit(code)
    return printed.getvalue()


def subset(source: Path, per_class: int, folder: Path) -> None:
    """Links to the first training images of each class, and to the whole test split."""
    for images in (source / "train").iterdir():
        (folder / "train" / images.name).mkdir(parents=True)
        for image in sorted(images.iterdir())[:per_class]:
            (folder / "train" / images.name / image.name).symlink_to(image.resolve())
    (folder / "test").symlink_to((source / "test").resolve())


def mmacs(model: Any, side: int) -> float:
    return count_macs(model, (model.in_chans, side, side)) / 1e6


def context_at(run: Run, whole: Any, side: int) -> Context:
    data = load_data(run.settings.data, image_size=side, seed=run.settings.seed, search=True)
    data = replace(data, mean=tuple(whole.pretrained_cfg["mean"]), std=tuple(whole.pretrained_cfg["std"]))
    teacher = whole_teacher(run.folder, data).to(memory_format=torch.channels_last)
    return Context(replace(run.settings, workers=0), World(), data, teacher=teacher)


def even(whole: nn.Module, side: int, budget: float) -> nn.Module:
    low, high, best = 0.0, 1.0, whole
    for _ in range(7):
        supernet = zoo.make_elastic(whole, image_size=side, widths=[share := (low + high) / 2])
        path = [int(row[0] == "drop") for row in supernet.labels().values()]
        if supernet.cost_table(supernet.checked(path)) <= budget * 1e6:
            low, best = share, supernet.subnet(path)
        else:
            high = share
    return best


def fastnas(whole: nn.Module, context: Context, budget: float) -> nn.Module:
    from modelopt.torch import prune

    space = prune.fastnas.FastNASConfig()
    space["nn.Conv2d"]["*"]["channel_divisor"] = space["nn.BatchNorm2d"]["*"]["feature_divisor"] = 16  # As ours.
    # With fewer than 50 batches it scores its candidates without recalibrating BatchNorm.
    images, labels = map(torch.cat, zip(*map(context.tensors, recalibration_batches(context, 800)), strict=True))
    batches = list(zip(images.tensor_split(50), labels.tensor_split(50), strict=True))
    options = {"data_loader": batches, "score_func": lambda model: score(context, model, context.data.arch).accuracy}
    limit = {"flops": 2e6 * budget}  # It counts a MAC as two.
    return prune.prune(whole, [("fastnas", space)], limit, images[:1], options | {"verbose": False})[0]


def fine_tune(context: Context, model: nn.Module, steps: int) -> float:
    """The test accuracy of the weights that validate best."""
    recalibrate(context, model.to(memory_format=torch.channels_last))
    phase, best, weights = Phase("finetune", steps, context.settings.lr, all_images=True, final=True), None, None
    with closing(PhaseTrainer(context, model, phase, 0, None)) as trainer:
        for step in range(steps):
            trainer.fetch(step)
            trainer.step(step)
            if (steps - 1 - step) % context.per_epoch == 0:
                result = score(context, model, context.data.val)
                if best is None or result.beats(best):
                    best, weights = result, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return score(context, model, context.data.test).accuracy


def rival(kind: str, run: Run) -> str:
    whole, side, budget = zoo.create_model(run.folder / "whole"), run.settings.image_size, run.settings.target_macs
    if kind == "resolution":
        side = next(smaller for smaller in range(side, 0, -1) if mmacs(whole, smaller) <= budget)
    context = context_at(run, whole, side)
    torch.manual_seed(run.settings.seed)
    if kind == "even":
        whole = even(whole, side, budget)
    elif kind == "fastnas":
        whole = fastnas(whole, context, budget)
    steps = run.summary["steps"] - steps_in(run.settings.warmup_epochs, context.per_epoch)
    return f"{fine_tune(context, whole, steps):.2%} at {mmacs(whole, side):.4g} MMACs and {side} px"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="an image folder with train and test")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--per-class", type=int, default=200)
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--budget", type=float, default=65, help="in millions of MACs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument("--keep", type=Path, help="a folder for the searches, which a later call then reuses")
    args, more = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as name:
        place = args.keep or Path(name)
        if not (place / "data").exists():
            subset(args.data, args.per_class, place / "data")
        flags = ["--model", args.model, "--pretrained", "--data", place / "data", "--image-size", args.image_size]
        flags += ["--target-macs", args.budget, "--nproc", 1, "--workers", 0, *more]
        for seed in args.seeds:
            command("train", *flags, "--seed", seed, "--resume", "--output", folder := place / f"seed-{seed}")
            found = (run := Run.open(folder)).summary
            whole = json.loads(command("evaluate", folder / "whole", "--json"))["top1"]
            figures = f"{found['accuracy']:.2%} at {found['predicted_macs']:.4g} MMACs, {found['seconds']:.0f} s"
            print(f"seed {seed}, searched: {figures}, {found['architecture']}. Whole: {whole:.2%}", flush=True)
            for kind in args.rivals:
                began = time.monotonic()
                print(f"seed {seed}, {kind}: {rival(kind, run)}, {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
