"""A mixture of experts with no gates, whose ranks use different experts, with checkpointing.

torchrun --nproc-per-node 2 examples/any_network.py
"""

import torch
from common import batch, run, say
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import router


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(3, 8)
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(8))

    def forward(self, images: Tensor) -> Tensor:
        colours = images.mean((2, 3))
        weights, picks = self.router(colours).softmax(1).max(1)
        scores = torch.zeros_like(colours)
        for pick in picks.unique().tolist():  # The other experts do not run on this rank.
            scores[picks == pick] = checkpoint(self.experts[pick], colours[picks == pick], use_reentrant=False)
        return scores * weights[:, None]


def train(device: torch.device) -> None:
    model = router.distribute(Mixture().to(device), reduce_dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for step in range(30):
        images, labels = batch(device)
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        idle = sum(expert.weight.grad is None for expert in model.module.experts)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: {idle} experts idle on all ranks, loss {loss.item():.3f}")
    router.verify(model)
    say("the ranks agree")


run(train)
