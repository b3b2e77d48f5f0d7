"""Your own ResNet drops bottleneck blocks at random under stock DDP, although the ranks' seeds differ.

torchrun --nproc-per-node 2 examples/own_resnet.py
"""

import torch
from common import batch, run, say
from torch import Tensor, nn

import router


def conv(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, width: int, survival: float) -> None:
        super().__init__()
        self.reduce, self.mix, self.expand = conv(width, 4, 1), conv(4, 4, 3), conv(4, width, 1)
        self.gate = router.Gate(survival, owns=[self.reduce, self.mix, self.expand])

    def forward(self, x: Tensor) -> Tensor:
        if scale := self.gate():
            x = x + scale * self.expand(self.mix(self.reduce(x).relu()).relu())
        return x.relu()


def train(device: torch.device) -> None:
    blocks = [Bottleneck(16, survival=1 - 0.5 * depth / 4) for depth in range(1, 5)]
    model = nn.Sequential(conv(3, 16, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    ddp = nn.parallel.DistributedDataParallel(router.attach(model).to(device), static_graph=True)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    for step in range(30):
        images, labels = batch(device)
        loss = nn.functional.cross_entropy(ddp(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        say(f"step {step}: kept {list(model.router.route.values())}, loss {loss.item():.3f}")
    router.verify(ddp)
    say("the ranks agree")


run(train)
