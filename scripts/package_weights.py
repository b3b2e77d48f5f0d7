"""Puts the model of a finished run on Fashion-MNIST into the package, and prints the figures for its card.

python -m scripts.package_weights RUN [RUN ...]

The runs must have the same seed, and so the same held-out images: one record of what they have seen serves all.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import zoo
from zoo.data import eval_batches, load_data, to_device
from zoo.models.macs import count_macs
from zoo.pretrained.catalog import packaged_folder
from zoo.runs import seen
from zoo.runs.folder import MODEL, SUPERNET
from zoo.runs.summary import Run
from zoo.supernets import Supernet

BUDGETS = (0.6, 1, 2, 4, 8, 12)  # In millions of MACs.


def package(run: Run) -> None:
    model = zoo.create_model(run.folder / (SUPERNET if run.searched else MODEL))
    model.pretrained_cfg["license"] = "mit"
    if isinstance(model, Supernet):
        model.steer(None)
        model.price(None)  # Times are measured on the user's machine.
    shared, record = packaged_folder(run.settings.model).with_name(seen.NAME), seen.recorded(run.folder / MODEL)
    if shared.exists() and not np.array_equal(seen.recorded(shared), record):
        raise SystemExit(f"{run.folder} has seen other images than {shared} records")
    zoo.save_model(model, packaged_folder(run.settings.model))
    np.savez_compressed(shared, version=seen.VERSION, images=record)


def networks_of(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, Supernet):
        return {f"{budget:g}": model.export(budget) for budget in BUDGETS}
    return {f"{w:g}": zoo.extract(model, model.route(w)) for w in getattr(model, "widths", ())} or {"": model}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    data = load_data("fashion-mnist")
    assert data.test is not None
    batches = list(eval_batches(data, data.test, batch_size=100))
    for run in map(Run.open, parser.parse_args().runs):
        package(run)
        print(run.settings.model)
        model = zoo.create_model(packaged_folder(run.settings.model)).eval()
        own = replace(data, mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"])
        tensors = [to_device(batch, own, torch.device("cpu")) for batch in batches]
        for label, network in networks_of(model).items():
            right = sum(int((network(images).argmax(1) == labels).sum()) for images, labels in tensors)
            size = f"{count_macs(network, (1, 28, 28)) / 1e6:.2f} | {sum(map(torch.numel, network.parameters())):,}"
            print(f"| {label} " * bool(label) + f"| `{network.architecture}` | {size} | {right / len(data.test):.2%} |")


if __name__ == "__main__":
    main()
