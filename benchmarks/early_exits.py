"""What early exits save at batch 1, beside the whole network and a shallower one of the same mean cost. One CPU thread.

python -m benchmarks.early_exits train runs/exits --data cifar10
python -m benchmarks.early_exits time runs/exits
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import zoo
from zoo.cli import main as command
from zoo.costs.measuring import as_trained, inputs_for
from zoo.costs.onnx_export import open_session
from zoo.costs.setups import Setup, hardware
from zoo.costs.timing import timing_conditions
from zoo.data import eval_batches, to_device
from zoo.deploy.writers import to_onnx
from zoo.inference.evaluate import run_data
from zoo.models.macs import count_macs
from zoo.runs.summary import Run

MODEL, EXITS, POINTS, SAVING = "sd_resnet56", 2, 0.5, 0.3
BATCH = 64
TURN = 20  # Images that one model takes before the next has its turn, so that drift reaches all alike.


def size_of(model: Any) -> tuple[int, int, int]:
    return model.pretrained_cfg["input_size"]


def train(folder: Path, data: str, epochs: float, seed: int, more: list[str]) -> None:
    """Both networks get the same flags. The threshold is set on validation images, and the test images see it once."""

    def run(name: str, *flags: Any) -> Run:
        shared = ["--data", data, "--epochs", epochs, "--batch-size", BATCH, "--seed", seed]
        shared += ["--nproc", 1, "--workers", 0, "--resume", *more]
        if code := command([*map(str, ["train", *flags, *shared, "--output", folder / name])]):
            raise SystemExit(code)
        return Run.open(folder / name)

    macs = run("exits", "--model", MODEL, "--early-exits", EXITS, "--exit-loss", POINTS).summary["exits"]["mean_macs"]
    early = zoo.create_model(folder / "exits" / "model")
    shape = {"num_classes": early.num_classes, "in_chans": early.in_chans, "image_size": size_of(early)[1:]}
    rivals = [zoo.create_model(MODEL, blocks=count + 1, **shape) for count in range(len(early.model.blocks) // 3)]
    zoo.save_model(min(rivals, key=lambda rival: abs(count_macs(rival, size_of(rival)) - macs)), folder / "untrained")
    run("shallower", "--model", folder / "untrained", "--scratch")


def runner(model: nn.Module, setup: Setup) -> Callable[[Any], Any]:
    if setup.runtime == "torch":
        return as_trained(model, setup)
    session = open_session(to_onnx(model, size_of(model)))
    return lambda image: session.run(None, {"input": image})


def mean_ms(models: dict[str, nn.Module], images: Tensor, setup: Setup) -> dict[str, float]:
    """The wall time of real images, one at a time."""
    runs, seconds = {name: runner(model, setup) for name, model in models.items()}, dict.fromkeys(models, 0.0)
    with timing_conditions(setup):
        for number, part in enumerate([images[:TURN], *images.split(TURN)]):  # The first turn only warms up.
            inputs = inputs_for(part.split(1), setup)
            for name, run in runs.items():
                start = time.perf_counter()
                for image in inputs:
                    run(image)
                seconds[name] += (time.perf_counter() - start) * (number > 0)
    return {name: 1000 * total / len(images) for name, total in seconds.items()}


@torch.no_grad()
def compare(folder: Path, timed: int) -> None:
    run, early = Run.open(folder / "exits"), zoo.create_model(folder / "exits" / "model").eval()
    shallower = zoo.create_model(folder / "shallower" / "model").eval()
    data, exits, cpu = run_data(run, early.pretrained_cfg, None, print), run.summary["exits"], torch.device("cpu")
    batches = [to_device(batch, data, cpu) for batch in eval_batches(data, data.test, batch_size=100, workers=0)]
    images = torch.cat([images for images, _ in batches])
    models = {"whole": early.model, "early exits": early, f"ResNet-{2 * len(shallower.blocks) + 2}": shallower}
    right = {name: torch.cat([model(x).argmax(1) == y for x, y in batches]).double() for name, model in models.items()}
    macs = dict(
        zip(models, (exits["whole_macs"], exits["mean_macs"], count_macs(shallower, size_of(early))), strict=True)
    )
    sample = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:timed]]
    times = {runtime: mean_ms(models, sample, Setup(runtime=runtime)) for runtime in ("torch", "onnxruntime")}

    print(f"{len(images):,} test images, {len(sample):,} timed. {hardware(Setup())}")
    print(f"Threshold {exits['threshold']:g}. Shares by exit: {', '.join(f'{s:.1%}' for s in exits['shares'])}")
    print("| Network | Accuracy | Against the whole (95% interval) | MMACs | PyTorch | ONNX Runtime |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in models:
        change = 100 * (right[name] - right["whole"])
        gap = f"{change.mean():+.2f} ± {1.96 * change.std() / math.sqrt(len(change)):.2f}"
        cells = " | ".join(f"{ms[name]:.2f} ms ({ms[name] / ms['whole'] - 1:+.0%})" for ms in times.values())
        print(f"| {name} | {right[name].mean():.2%} | {gap} | {macs[name] / 1e6:.1f} | {cells} |")
    lost = 100 * float((right["whole"] - right["early exits"]).mean())
    for runtime, ms in times.items():
        met = lost <= POINTS and ms["early exits"] <= (1 - SAVING) * ms["whole"]
        print(f"{runtime}: {SAVING:.0%} less latency for at most {POINTS} points is {'met' if met else 'missed'}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["train", "time"])
    parser.add_argument("folder", type=Path, help="where the two runs go, or lie")
    parser.add_argument("--data", default="cifar10", help="as for zoo train, with a test split")
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=2000, help="test images to time")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="for both runs of the trainer")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    if args.what == "train":
        train(args.folder, args.data, args.epochs, args.seed, args.flags)
    else:
        compare(args.folder, args.images)


if __name__ == "__main__":
    main()
