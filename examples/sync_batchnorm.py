"""Checkpointed blocks that take and return lists, with SyncBatchNorm, beside the same run without checkpoints.

torchrun --nproc-per-node 2 examples/sync_batchnorm.py

SyncBatchNorm needs GPUs. On the CPU this keeps plain BatchNorm.
"""

import copy

import torch
from common import batch, run, say
from torch import Tensor, nn

import router


class TwoScales(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.skips = nn.ModuleList(
            router.Skip(nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)), survival=0.6)
            for _ in range(2)
        )

    def forward(self, scales: list[Tensor]) -> list[Tensor]:
        fine, coarse = (skip(x).tanh() for skip, x in zip(self.skips, scales, strict=True))
        return [fine, coarse + nn.functional.avg_pool2d(fine, 2)]


class Pyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks, self.head, self.checkpoint = nn.ModuleList(TwoScales() for _ in range(3)), nn.Linear(3, 3), False

    def forward(self, x: Tensor) -> Tensor:
        scales = [x, nn.functional.avg_pool2d(x, 2)]
        for block in self.blocks:
            scales = router.checkpoint(block, scales, reentrant=True) if self.checkpoint else block(scales)
        return self.head(scales[1].mean((2, 3)))


def train(device: torch.device) -> None:
    plain = router.attach(Pyramid()).to(device, torch.float64)
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(plain)
    checkpointed = copy.deepcopy(plain)
    checkpointed.checkpoint = True
    runs = [(router.distribute(model), torch.optim.SGD(model.parameters(), lr=0.3)) for model in (plain, checkpointed)]
    for step in range(20):
        images, labels = batch(device)
        for ddp, optimizer in runs:
            loss = nn.functional.cross_entropy(ddp(images.double()), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        say(f"step {step}: loss {loss.item():.3f}")
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    say("checkpointing changed no weight and no statistic")
    router.verify(checkpointed)
    say("the ranks agree")


run(train)
