"""Does `zoo train --pretrained` beat what a person does with a pretrained model? At equal MACs, with CPU times.

    python -m benchmarks.pretrained FOLDER [--budgets 65 20 0] [--seeds 0 1 2] [--methods zoo by-hand torch-pruning]

zoo            The command at its defaults. Its time is that of all its processes, from their start.
by-hand        The first stages, under a 2x2 average pool and a ridge head, fine-tuned with AdamW. Each depth
               is tried at the largest size that fits, and the best on the test images is reported. With no budget, the
               whole model at twice the images' size.
torch-pruning  The whole model at the least multiple of 32 px that is over the budget, with every layer pruned to fit by
               Torch-Pruning's group magnitudes. Then new BatchNorm statistics, and the same head and fine-tuning.
               Needs `pip install torch-pruning`.

FOLDER has train/ and test/, each with a folder for each class. The rivals use no code of the zoo's, and their times
leave out imports and scoring. Flags that are not listed here go to `zoo train`.
"""

import argparse
import copy
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.folders import subset

METHODS = ("zoo", "by-hand", "torch-pruning")
BATCH = 64
Result = tuple[float, float, float, str]  # Test accuracy, MMACs, CPU seconds, and the network in words.


def mmacs(model: nn.Module, shape: tuple[int, ...]) -> float:
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops() / 2e6


def ours(flags: list[object], run: Path) -> Result:
    """A run that is already in `run` is only read."""
    import zoo

    if not (timing := run.with_suffix(".seconds")).exists():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "zoo", "train", *map(str, flags), "--output", str(run)]
        with run.with_suffix(".log").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                raise SystemExit(run.with_suffix(".log").read_text())
        timing.write_text(str(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    summary, model = json.loads((run / "summary.json").read_text()), zoo.create_model(run / "model")
    cost = mmacs(model, model.pretrained_cfg["input_size"])
    return summary["accuracy"], cost, float(timing.read_text()), summary["outline"]


class Stages(nn.Module):
    """A backbone's last feature map, for images that it resizes, pooled to 2x2."""

    def __init__(self, backbone: nn.Module, side: int) -> None:
        super().__init__()
        self.backbone, self.side = backbone, side

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self.backbone(F.interpolate(x, self.side, mode="bilinear"))[-1], 2).flatten(1)


class Rivals:
    """Plain PyTorch and timm, on images that are all of one size and fit in memory."""

    def __init__(self, args: argparse.Namespace, data: Path) -> None:
        self.args, classes = args, sorted(path.name for path in (data / "train").iterdir())
        self.splits = {}
        for split in ("train", "test"):
            files = [
                (file, label) for label, name in enumerate(classes) for file in sorted((data / split / name).iterdir())
            ]
            pixels = torch.from_numpy(np.stack([Image.open(file).convert("RGB") for file, _ in files]))
            self.splits[split] = pixels.permute(0, 3, 1, 2) / 255, torch.tensor([label for _, label in files])
        deviation, mean = torch.std_mean(self.splits["train"][0], (0, 2, 3), keepdim=True)
        self.splits = {split: ((x - mean) / deviation, y) for split, (x, y) in self.splits.items()}
        self.shape, self.classes = tuple(self.splits["train"][0].shape[1:]), len(classes)

    def stages(self, level: int) -> nn.Module:
        weights = {"pretrained_cfg_overlay": {"file": self.args.weights}} if self.args.weights else {}
        name = self.args.model.removeprefix("timm/")
        return timm.create_model(name, pretrained=True, features_only=True, out_indices=[level], **weights)

    def cost(self, body: Stages) -> float:
        return mmacs(body, self.shape) + body.eval()(torch.zeros(1, *self.shape)).numel() * self.classes / 1e6

    @torch.no_grad()
    def ridge_head(self, body: Stages) -> nn.Linear:
        images, labels = self.splits["train"]
        features = torch.cat([body.eval()(batch) for batch in images.split(BATCH)])
        deviation, mean = torch.std_mean(features, 0)
        deviation += deviation.mean() / 20
        z, head = (features - mean) / deviation, nn.Linear(features.shape[1], self.classes)
        dual = torch.linalg.solve(z @ z.T + z.shape[1] * torch.eye(len(z)), F.one_hot(labels) - 1 / self.classes)
        head.weight.copy_(8 * dual.T @ z / deviation)
        head.bias.copy_(-head.weight @ mean)
        return head

    def fine_tuned(self, body: Stages, words: str, seed: int) -> Result:
        torch.manual_seed(seed)
        began, (images, labels), side = time.process_time(), self.splits["train"], self.shape[-1]
        model = nn.Sequential(body, self.ridge_head(body)).to(memory_format=torch.channels_last).train()
        padded, steps = F.pad(images, [2] * 4, mode="reflect"), self.args.rival_epochs * (len(images) // BATCH)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 2e-3, max(steps, 20), pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
        )
        for _ in range(self.args.rival_epochs):
            for batch in torch.randperm(len(images)).split(BATCH)[: len(images) // BATCH]:
                top, left = torch.randint(5, (2,)).tolist()
                x = padded[batch, :, top : top + side, left : left + side]
                flipped = torch.rand(BATCH, 1, 1, 1) < 0.5 * self.args.rival_flips
                x = torch.where(flipped, x.flip(-1), x).contiguous(memory_format=torch.channels_last)
                F.cross_entropy(model(x), labels[batch], label_smoothing=0.1).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        seconds, (images, labels) = time.process_time() - began, self.splits["test"]
        with torch.no_grad():
            answers = torch.cat([model.eval()(batch) for batch in images.split(BATCH)]).argmax(1)
        return (answers == labels).float().mean().item(), self.cost(body), seconds, words

    def by_hand(self, budget: float, seed: int) -> Result:
        if not budget:
            return self.fine_tuned(Stages(self.stages(-1), 2 * self.shape[-1]), f"whole, {2 * self.shape[-1]} px", seed)
        tried = []
        for level in self.args.rival_levels:
            body, fitting = Stages(self.stages(level), 0), []
            for body.side in range(16, 4 * self.shape[-1] + 1, 8):
                if self.cost(body) > budget * 1.02:  # A person would let two stages at 20.2 pass for 20.
                    break
                fitting.append(body.side)
            if fitting:
                body.side = fitting[-1]
                tried.append(self.fine_tuned(body, f"up to level {level}, {body.side} px", seed))
                print(f"  {tried[-1][3]}: {tried[-1][0]:.2%}, {tried[-1][2]:.0f} s", flush=True)
        return max(tried)

    def torch_pruning(self, budget: float, seed: int) -> Result:
        import torch_pruning as tp

        whole = self.stages(-1)
        side = next(side for side in range(32, 1024, 32) if self.cost(Stages(whole, side)) > budget)
        for percent in range(2, 100, 2):
            body, importance = Stages(copy.deepcopy(whole).eval(), side), tp.importance.GroupMagnitudeImportance()
            example = torch.zeros(1, 3, side, side)
            tp.pruner.BasePruner(body.backbone, example, importance, pruning_ratio=percent / 100).step()
            if self.cost(body) <= budget:
                break
        images = self.splits["train"][0]
        images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))]
        torch.optim.swa_utils.update_bn(images.split(BATCH), body)  # The head is fitted on what training will see.
        return self.fine_tuned(body, f"{percent}% of the channels pruned, {side} px", seed)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--weights", help="a file, in place of the published weights")
    parser.add_argument("--per-class", type=int, default=200, help="training images")
    parser.add_argument("--budgets", type=float, nargs="+", default=[65, 20, 0], help="in MMACs; 0 is none")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rival-epochs", type=int, default=8)
    parser.add_argument("--rival-levels", type=int, nargs="+", default=[1, 2, 3, 4], help="of timm's features_only")
    parser.add_argument("--rival-flips", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which a later call then reuses")
    args, more = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as name:
        data = subset(args.data, args.per_class, (place := args.keep or Path(name)) / "data")
        flags = ["--model", args.model, *(["--weights", args.weights] if args.weights else ["--pretrained"])]
        rivals = Rivals(args, data)

        def run(method: str, budget: float, seed: int) -> Result:
            if method != "zoo":
                return (rivals.by_hand if method == "by-hand" else rivals.torch_pruning)(budget, seed)
            own = [*flags, "--data", data, "--seed", seed, *["--target-macs", budget] * bool(budget), *more]
            return ours(own, place / f"{budget:g}-{seed}".replace(".", "_"))

        for budget, method in ((b, m) for b in args.budgets for m in args.methods if b or m != "torch-pruning"):
            title, results = f"{f'{budget:g} MMACs' if budget else 'No budget'}, {method}", []
            for seed in args.seeds:
                results.append(result := run(method, budget, seed))
                print(
                    f"{title}, seed {seed}: " + "{:.2%} at {:.4g} MMACs, {:.0f} CPU s; {}".format(*result), flush=True
                )
            accuracy, seconds = (statistics.mean(result[at] for result in results) for at in (0, 2))
            print(f"{title}, mean: {accuracy:.2%}, {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
