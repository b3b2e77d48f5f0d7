"""Small classifiers with exits that are sure of some images, and what they should give."""

import timm
import torch
import torchvision.models as tv
from torch import nn

import zoo
from zoo.models.network import Network

TINY_VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 5}
TINY_MBCONV = "stem8s1 k3e1c8s1 k3e2c8s2 k3e2c8s1 k3e2c8s1 head16"
FAMILIES = {
    "sd_resnet": lambda: zoo.create_model("sd_resnet20", num_classes=5, blocks=2, image_size=16, seed=0),
    "mbconv": lambda: sized(Network(TINY_MBCONV, 5), 16),
    "timm resnet with gates": lambda: zoo.create_model("timm/test_resnet", num_classes=5, drop_rate=0.5, image_size=32),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", **TINY_VIT),
    "timm convnext": lambda: zoo.create_model("timm/test_convnext", num_classes=5, image_size=32),
    "own, with a fixed batch": lambda: sized(ReadsBatchFirst(), 8),
    "torchvision resnet": lambda: sized(tv.ResNet(tv.resnet.Bottleneck, [1] * 4, num_classes=5, width_per_group=4), 16),
    "torchvision densenet": lambda: sized(tv.DenseNet(8, (2, 2, 2), 4, num_classes=5), 32),
    "torchvision vit": lambda: tv.VisionTransformer(16, 4, 3, 2, 16, 16, num_classes=5),
    "torchvision swin": lambda: sized(tv.SwinTransformer([4, 4], 12, [2, 2], [1, 2], [2, 2], num_classes=5), 16),
}


class ReadsBatchFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, 32, 3, padding=1) for width in (3, 32, 32, 32))
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        count = len(x)
        for layer in self.layers:
            x = layer(x).relu()
        return self.head(x.view(count, 32, 64).mean(2))


def sized(model, side):
    model.image_size = side
    return model


def images_for(model, count=12):
    """They differ in brightness and contrast, so that the exits' confidences do."""
    generator, size = torch.Generator().manual_seed(count), model.pretrained_cfg["input_size"]
    scale, shift = torch.randn(2, count, size[0], 1, 1, generator=generator)
    return torch.randn(count, *size, generator=generator) * scale + shift


def between(values):
    """Near the lowest of the top third, and as far as it can be from the values beside it."""
    ordered = values.sort().values
    at = 2 * len(ordered) // 3
    return float(ordered[at - 1 : at + 1].mean())


@torch.no_grad()
def stirred(model):
    """In eval mode, with thresholds at which some of `images_for(model)` leave by each exit."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == model.num_classes:
            layer.weight.normal_(std=layer.in_features**-0.5)
    model.eval()
    thresholds, staying = [], torch.ones(12, dtype=torch.bool)
    for logits in model.forward_all(images_for(model))[:-1]:
        sure = logits.softmax(1).amax(1)
        thresholds.append(between(sure[staying]))
        staying &= sure < thresholds[-1]
    model.threshold = thresholds
    return model


def with_exits(family, exits=2):
    torch.manual_seed(0)
    return stirred(zoo.add_early_exits(FAMILIES[family](), exits))


@torch.no_grad()
def by_hand(model, images):
    """Each image's logits and exit, chosen from every exit's logits."""
    every, exits = model.forward_all(images), []
    limits = model.threshold if isinstance(model.threshold, list) else [model.threshold] * (len(every) - 1)
    for row in range(len(images)):
        sure = [float(logits[row].softmax(0).max()) >= limit for logits, limit in zip(every, limits, strict=False)]
        exits.append([*sure, True].index(True))
    return torch.stack([every[at][row] for row, at in enumerate(exits)]), exits
