"""What the examples share: a job under torchrun, toy data and a small routed network."""

import gc
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP imports it. After `init_process_group`, it would hold the group for ever.
from torch import nn

import router


def run(train: Callable[[torch.device], None]) -> None:
    """One GPU a rank over NCCL if there are enough, else the CPU over gloo. Each rank gets its own seed."""
    cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo")
    torch.manual_seed(dist.get_rank())
    train(device)
    dist.barrier()
    # The group's threads end with its last reference, and one that outlives Python can abort the process. So the
    # wrappers are local to `train`, and are gone by now.
    gc.collect()
    dist.destroy_process_group()


def batch(device: torch.device, size: int = 16) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise images. The label is the brightest channel."""
    images = torch.randn(size, 3, 8, 8, device=device) + torch.randn(size, 3, 1, 1, device=device)
    return images, images.mean((2, 3)).argmax(1)


def small_network() -> nn.Module:
    skip = router.Skip(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()), survival=0.5)
    choice = router.Choice([router.Skip(nn.Conv2d(8, 8, 1), survival=0.8), nn.Identity()])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return router.attach(nn.Sequential(nn.Conv2d(3, 8, 1), skip, choice, *head))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
