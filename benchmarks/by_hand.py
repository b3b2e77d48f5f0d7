"""What a practitioner does in place of a search: writes a small ConvNet, and trains it with AdamW. Plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

BATCH, LR, SHIFT = 64, 5e-3, 2
_HEADS = {"max": nn.AdaptiveMaxPool2d(1), "avg": nn.AdaptiveAvgPool2d(1), "flat": nn.Identity()}


def convnet(text, channels, side, classes):
    """In "24p 48s 96 max", a number is a 3x3 convolution, p max pooling, s stride 2, and the last word the head."""
    *words, head = text.split()
    layers = []
    for word in words:
        width, pools, strides = int(word.rstrip("ps")), word.endswith("p"), word.endswith("s")
        layers.append(nn.Conv2d(channels, width, 3, 1 + strides, 1, bias=False))
        layers += [*[nn.MaxPool2d(2)] * pools, nn.BatchNorm2d(width), nn.ReLU()]
        channels, side = width, (side + strides) // (1 + (pools or strides))
    return nn.Sequential(
        *layers, _HEADS[head], nn.Flatten(), nn.Linear(channels * (side**2 if head == "flat" else 1), classes)
    )


def train(model, images, labels, epochs, flip):
    """On all the training images, with a short warm-up, a linear decay, small shifts and label smoothing."""
    model.to(memory_format=torch.channels_last).train()
    per_epoch, side = len(images) // BATCH, images.shape[-1]
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LR, epochs * per_epoch, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    padded = F.pad(images, [SHIFT] * 4, mode="reflect")
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH)[:per_epoch]:
            row, column = torch.randint(2 * SHIFT + 1, (2,)).tolist()
            x = padded[batch, :, row : row + side, column : column + side]
            x[: flip * BATCH // 2] = x[: flip * BATCH // 2].flip(-1)
            optimizer.zero_grad()
            logits = model(x.contiguous(memory_format=torch.channels_last))
            F.cross_entropy(logits, labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, images, labels):
    return (torch.cat([model(batch).argmax(1) for batch in images.split(500)]) == labels).float().mean().item()
