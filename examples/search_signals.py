"""Searches a 1-D network on signals with `zoo.search`: your own data set, loss and metric, and the trainer's loop.

torchrun --nproc-per-node 2 examples/search_signals.py [FOLDER]
"""

import sys

import torch
from common import run, say
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import router
import zoo


def signals(count: int, seed: int) -> TensorDataset:
    """Slow waves under noise. The target is the wave without the noise."""
    draws = torch.Generator().manual_seed(seed)
    speed, phase = torch.rand(2, count, 1, 1, generator=draws)
    waves = torch.sin((0.05 + 0.1 * speed) * torch.arange(64) + 7 * phase)
    return TensorDataset(waves + 0.7 * torch.randn(waves.shape, generator=draws), waves)


def conv(kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(8, 8, kernel, padding="same", bias=False), nn.BatchNorm1d(8), nn.ReLU())


def denoiser() -> nn.Module:
    choices = (router.Choice([nn.Identity(), conv(3), conv(7), conv(15)]) for _ in range(3))
    return nn.Sequential(nn.Conv1d(1, 8, 1), *choices, nn.Conv1d(8, 1, 1))


def decibels(outputs: Tensor, waves: Tensor) -> Tensor:
    """The mean signal-to-noise ratio. The inputs have about 0 dB."""
    return 10 * torch.log10(waves.square().mean((1, 2)) / (outputs - waves).square().mean((1, 2))).mean()


def search(device: torch.device) -> None:
    result = zoo.search(
        denoiser(),
        data=(signals(1000, 0), signals(100, 1)),
        loss=nn.functional.mse_loss,
        metric=decibels,
        target_macs=0.1,  # In millions.
        epochs=4,
        finetune_epochs=2,
        batch_size=32,
        lr=0.02,
        device=device.type,
        output=sys.argv[1] if sys.argv[1:] else None,
        quiet=True,
    )
    found = result.summary
    say(f"route {dict(zip(found['candidates'], found['path'], strict=True))}")
    say(f"cost {1e6 * found['predicted_macs']:.0f} of 100000 MACs, chosen by the {found['decided_by']}")
    if torch.distributed.get_rank() == 0:  # The rank that has the run's folder.
        network = zoo.create_model(result.folder / "model", model=denoiser()).eval()
        noisy, waves = signals(100, 2).tensors
        say(f"signal-to-noise ratio in dB {decibels(network(noisy), waves):.1f}")


run(search)
