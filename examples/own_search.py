"""Your own ProxylessNAS loop: two optimizers, and a latency loss inside `forward`.

torchrun --nproc-per-node 2 examples/own_search.py [--checkpoint]
"""

import sys

import torch
from common import batch, run, say
from torch import Tensor, nn

import router


class Residual(nn.Sequential):
    def __init__(self, kernel: int) -> None:
        super().__init__(nn.Conv2d(8, 8, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(8), nn.ReLU6())

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Supernet(nn.Module):
    def __init__(self, checkpoint: bool) -> None:
        super().__init__()
        self.stem, self.head, self.checkpoint = nn.Conv2d(3, 8, 1), nn.Linear(8, 3), checkpoint
        self.choices = nn.ModuleList(
            router.Choice([Residual(3), Residual(5), nn.Identity()], costs=[9, 25, 0]) for _ in range(3)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(x)
        for choice in self.choices:
            x = router.checkpoint(choice, x) if self.checkpoint else choice(x)
        return self.head(x.mean((2, 3))), 0.01 * self.router.expected_cost()


def train(device: torch.device) -> None:
    model = router.attach(Supernet("--checkpoint" in sys.argv)).to(device)
    ddp = router.distribute(model)
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith("logits")]
    optimizers = {
        "weights": torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=4e-5),
        "architecture": torch.optim.Adam([choice.logits for choice in model.choices], lr=0.1, betas=(0.0, 0.999)),
    }
    for step in range(15):
        for phase, optimizer in optimizers.items():
            images, labels = batch(device)
            with model.router.phase(phase):
                scores, latency_loss = ddp(images)
            loss = nn.functional.cross_entropy(scores, labels) + latency_loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        say(f"step {step}: expected cost {model.router.expected_cost().item():.1f}, loss {loss.item():.3f}")
    say(f"likeliest candidates: {[int(choice.logits.argmax()) for choice in model.choices]}")
    router.verify(ddp)
    say("the ranks agree")


run(train)
