"""Compares real skipping, by batch and by sample, with timm's mask and with no stochastic depth. One CPU thread.

python -m benchmarks.stochastic_depth accuracy
python -m benchmarks.stochastic_depth time
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import timm
import torch
from torch import Tensor, nn

import zoo
from zoo.data import Data, eval_batches, load_data, steps_per_epoch, to_device, train_batches

DROP_RATE = 0.5
BATCH = 64
WAYS = ("none", "mask", "per_sample", "skip")
SMALL_RESNET = {"layers": (3, 3, 3, 3), "channels": (24, 32, 48, 64), "num_classes": 10, "in_chans": 1}
# timm's name, its options, and the shape of a batch.
TIMED: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "small ResNet": ("resnet18", SMALL_RESNET, (BATCH, 1, 28, 28)),
    "resnet34": ("resnet34", {}, (16, 3, 64, 64)),
    "convnext_atto": ("convnext_atto", {}, (16, 3, 96, 96)),
    "vit_tiny_patch16_224": ("vit_tiny_patch16_224", {"img_size": 96}, (16, 3, 96, 96)),
}


def create(name: str, options: dict[str, Any], way: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = timm.create_model(name, drop_path_rate=DROP_RATE if way == "mask" else 0.0, **options)
    if way in ("none", "mask"):
        return model
    # timm's own rates, which start at 0, so that all three drop as much.
    blocks = len(zoo.add_stochastic_depth(model, 0, seed=seed).router.sample())
    return zoo.add_stochastic_depth(model, torch.linspace(0, DROP_RATE, blocks), per_sample=way == "per_sample")


def step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=5e-4, nesterov=True)


def accuracy(data: Data, way: str, seed: int, epochs: int) -> float:
    model, cpu = create("resnet18", SMALL_RESNET, way, seed), torch.device("cpu")
    optimizer, steps = sgd(model, 0.1), epochs * steps_per_epoch(data.train, BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps, cycle_momentum=False)
    for batch in itertools.islice(train_batches(data, data.train, batch_size=BATCH, seed=seed), steps):
        step(model, optimizer, *to_device(batch, data, cpu))
        schedule.step()
    assert data.test is not None
    model.eval()
    with torch.no_grad():
        batches = (to_device(batch, data, cpu) for batch in eval_batches(data, data.test, batch_size=500))
        return 100 * sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches) / len(data.test)


def step_times(name: str, options: dict[str, Any], shape: tuple[int, ...], steps: int) -> dict[str, float]:
    """The mean, because skipping makes steps unequal. The ways take turns, so that drift reaches all alike."""
    models = {way: create(name, options, way, 0) for way in WAYS}
    optimizers = {way: sgd(model, 1e-3) for way, model in models.items()}
    images, labels = torch.randn(shape), torch.randint(10, shape[:1])
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for _, way in itertools.product(range(2 + steps), WAYS):
        start = time.perf_counter()
        step(models[way], optimizers[way], images, labels)
        times[way].append(time.perf_counter() - start)
    return {way: 1000 * statistics.mean(seconds[2:]) for way, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "time"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed steps for each way")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.what == "time":
        for label, (name, options, shape) in TIMED.items():
            ms = step_times(name, options, shape, args.steps)
            cells = ", ".join(f"{way} {ms[way]:.1f} ms" for way in WAYS)
            ratios = ", ".join(f"{way} / mask {ms[way] / ms['mask']:.2f}" for way in WAYS if way != "mask")
            print(f"{label} {shape}: {cells}; {ratios}", flush=True)
        return
    data = load_data()
    for way in WAYS:
        scores = [accuracy(data, way, seed, args.epochs) for seed in range(args.seeds)]
        print(f"{way}: {statistics.mean(scores):.2f}% (seeds: {', '.join(f'{s:.2f}' for s in scores)})", flush=True)


if __name__ == "__main__":
    main()
