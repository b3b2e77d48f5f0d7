"""A supernet whose widths and depth are slices of one set of weights: the sandwich rule, with in-place distillation.

torchrun --nproc-per-node 2 examples/sandwich.py
"""

import torch
import torch.nn.functional as F
from common import batch, run, say
from torch import Tensor, nn

import router


class ElasticBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.width = router.Value([4, 8, 16])
        self.expand, self.project = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 8, 1)

    def forward(self, x: Tensor) -> Tensor:
        width = self.width()
        hidden = F.conv2d(x, self.expand.weight[:width], self.expand.bias[:width], padding=1).relu()
        return x + F.conv2d(hidden, self.project.weight[:, :width], self.project.bias)


class Supernet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head, self.depth = nn.Conv2d(3, 8, 1), nn.Linear(8, 3), router.Value([1, 2, 3])
        self.blocks = nn.Sequential(*(ElasticBlock() for _ in range(3)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks[: self.depth()](self.stem(x)).mean((2, 3)))


def train(device: torch.device) -> None:
    model = router.attach(Supernet()).to(device)
    ddp = router.distribute(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step in range(15):
        images, labels = batch(device)
        largest, *smaller = model.router.sandwich(random=2)
        with ddp.no_sync():  # Only the last backward averages, and it sends the gradients of all four.
            with model.router.replay(largest):
                teacher = ddp(images)
            (loss := F.cross_entropy(teacher, labels)).backward()
            targets = teacher.detach().softmax(1)  # The smaller networks learn from the largest.
            for route in smaller[:-1]:
                with model.router.replay(route):
                    F.cross_entropy(ddp(images), targets).backward()
        with model.router.replay(smaller[-1]):
            F.cross_entropy(ddp(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}")
    images, labels = batch(device, 256)
    with torch.no_grad(), model.router.replay({"depth": 0}, partial=True):  # One block; eval mode gives it full width.
        say(f"accuracy with one block: {(model.eval()(images).argmax(1) == labels).float().mean():.0%}")
    router.verify(ddp)
    say("the ranks agree")


run(train)
