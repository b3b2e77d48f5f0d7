"""Searches a segmentation network within a budget of MACs: which blocks of a zoo backbone to keep, and its decoder.

torchrun --nproc-per-node 2 examples/search_segmentation.py
"""

import torch
from common import run, say
from torch import Tensor, nn
from torch.nn import functional as F

import router
import zoo

STEPS = 40


def batch(device: torch.device, size: int = 8) -> tuple[Tensor, Tensor]:
    """Noisy patches of colour. Each pixel's label is its patch's colour."""
    masks = torch.randint(3, (size, 2, 2), device=device).repeat_interleave(8, 1).repeat_interleave(8, 2)
    return F.one_hot(masks, 3).permute(0, 3, 1, 2) + torch.randn(size, 3, 16, 16, device=device), masks


def block(kernel: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(16, 16, kernel, padding="same", dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(16), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Its residual blocks are `router.Skip`s, so the search also decides the backbone's depth.
        self.backbone = zoo.create_model("sd_resnet20", features_only=True, out_indices=(0, 1), drop_rate=0.2)
        self.lateral = nn.ModuleList(nn.Conv2d(width, 16, 1) for width in self.backbone.feature_info.channels())
        choices = (router.Choice([nn.Identity(), block(3), block(5), block(3, dilation=2)]) for _ in range(2))
        self.decoder = nn.Sequential(*choices, nn.Conv2d(16, 3, 1))

    def forward(self, images: Tensor) -> Tensor:
        maps = [lateral(x) for lateral, x in zip(self.lateral, self.backbone(images), strict=True)]
        return self.decoder(maps[0] + F.interpolate(maps[1], scale_factor=2.0))


def search(device: torch.device) -> None:
    model = router.attach(Segmenter()).to(device)
    costs = zoo.price(model, torch.zeros(1, 3, 16, 16, device=device), unit="macs")
    ddp = router.distribute(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.01)  # The searcher leaves the logits no gradient.
    searcher = zoo.Searcher(ddp, costs, budget=sum(costs.range()) / 2, steps=STEPS // 2)
    for step in range(STEPS):
        images, masks = batch(device)
        F.cross_entropy(ddp(images), masks).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2:
            held_out, labels = batch(device)
            searcher.step(lambda: F.cross_entropy(ddp(held_out), labels))  # noqa: B023
    router.verify(ddp)

    network = zoo.extract(model, route := searcher.best())
    zoo.recalibrate(network, (batch(device)[0] for _ in range(8)))
    images, masks = batch(device, 64)
    say(f"route {route}")
    say(f"cost {costs(route):.0f} of {searcher.budget:.0f} MACs, chosen by the {searcher.decided_by()}")
    say(f"pixel accuracy {(network.eval()(images).argmax(1) == masks).float().mean():.3f}")


run(search)
