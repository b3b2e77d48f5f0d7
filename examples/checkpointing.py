"""A deep dynamic network with activation checkpointing. For a zoo model: `model.set_grad_checkpointing()`.

torchrun --nproc-per-node 2 examples/checkpointing.py [--reentrant]
"""

import sys

import torch
from common import batch, run, say
from torch import Tensor, nn

import router


class Deep(nn.Module):
    def __init__(self, depth: int, reentrant: bool) -> None:
        super().__init__()
        self.stem, self.head, self.reentrant = nn.Conv2d(3, 8, 1), nn.Linear(8, 3), reentrant
        self.blocks = nn.ModuleList(
            router.Skip(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1)), survival=0.7)
            for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            # torch.utils.checkpoint works here too, but updates BatchNorm twice.
            x = router.checkpoint(block, x, reentrant=self.reentrant)
        return self.head(x.mean((2, 3)))


def train(device: torch.device) -> None:
    model = router.attach(Deep(12, "--reentrant" in sys.argv)).to(device)
    ddp = router.distribute(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.01)
    kept = 0
    for step in range(20):
        images, labels = batch(device)
        loss = nn.functional.cross_entropy(ddp(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        kept += model.router.route["blocks.0"]
        say(f"step {step}: loss {loss.item():.3f}")
    updates = int(model.blocks[0].branch[0].num_batches_tracked)
    assert updates == kept
    say(f"the first block was kept {kept} times, and its BatchNorm updated {updates} times")
    router.verify(ddp)
    say("the ranks agree")


run(train)
