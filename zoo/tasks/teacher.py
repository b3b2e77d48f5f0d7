"""Distillation (Hinton, Vinyals and Dean, 2015): a student also learns a trained model's softened predictions."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.data import Data
from zoo.tasks.classification import cross_entropy

TEMPERATURE = 2.0


def _per_channel(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(-1, 1, 1)


class Teacher(torch.nn.Module):
    """A frozen classifier that takes the student's images, and gives a logit for each of the data's classes.

    `outputs` has the model's output for each of those classes. The model sees its own size, channels and scale.
    """

    def __init__(self, model: Any, data: Data, outputs: Sequence[int]) -> None:
        super().__init__()
        cfg = model.pretrained_cfg
        self.model, self.input_size = model.eval().requires_grad_(False), tuple(cfg["input_size"])
        scales = {"given_mean": data.mean, "given_std": data.std, "mean": cfg["mean"], "std": cfg["std"]}
        for name, values in scales.items():
            self.register_buffer(name, _per_channel(values), persistent=False)
        ours, theirs = data.pixel_range, cfg.get("pixel_range")
        self.ranges = (*ours, *theirs) if ours and theirs else None  # Of images deeper than 8 bits.
        self.register_buffer("outputs", torch.tensor(outputs), persistent=False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        own = dict(self.named_buffers(recurse=False))
        pixels = images * own["given_std"] + own["given_mean"]
        if self.ranges:
            low, high, own_low, own_high = self.ranges
            pixels = ((pixels * (high - low) + low - own_low) / (own_high - own_low)).clamp(0, 1)
        if pixels.shape[1] != self.input_size[0]:
            pixels = pixels.mean(1, keepdim=True).expand(-1, self.input_size[0], -1, -1)
        if pixels.shape[2:] != self.input_size[1:]:
            pixels = F.interpolate(pixels, self.input_size[1:], mode="bilinear", antialias=True)
        images = ((pixels - own["mean"]) / own["std"]).contiguous(memory_format=torch.channels_last)
        return self.model(images).float().index_select(1, own["outputs"])

    def digest(self) -> str:
        """Changes with the weights, so that a resumed run can tell that it has another teacher."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.float().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:12]


def with_lessons(targets: Tensor, taught: Tensor) -> Tensor:
    """One tensor to split into micro-batches: for each image, its label as probabilities, and the teacher's logits."""
    if targets.ndim == 1:
        targets = torch.zeros_like(taught).scatter_(1, targets[:, None], 1.0)
    return torch.stack([targets, taught], 1)


def _divergence(logits: Tensor, taught: Tensor) -> Tensor:
    """The mean over the samples, and over any pixels or positions."""
    ours, theirs = (F.log_softmax(each.float() / TEMPERATURE, 1) for each in (logits, taught))
    return F.kl_div(ours, theirs, reduction="sum", log_target=True) / logits[:, 0].numel() * TEMPERATURE**2


def distillation_loss(logits: Tensor, lessons: Tensor, weight: float, label_smoothing: float) -> Tensor:
    """The labels' cross-entropy, of which a share `weight` is replaced by the divergence from the teacher."""
    targets, taught = lessons.unbind(1)
    return torch.lerp(cross_entropy(logits, targets, label_smoothing), _divergence(logits, taught), weight)


def in_place_loss(
    loss: Callable[[Any, Any], Tensor], weight: float, outputs: Any, targets: Any, taught: Any = None
) -> Tensor:
    """In-place distillation (Yu and Huang, 2019): a model's largest part teaches its smaller ones as they all train.

    `outputs` are logits, or a tuple of them from early exits. Their losses add up, and the last teaches the others.
    `taught` is what a larger route made of the same batch, if this one learns from that.
    """

    def learning(logits: Tensor, teacher: Tensor | None) -> Tensor:
        own = loss(logits, targets)
        return own if teacher is None or not weight else torch.lerp(own, _divergence(logits, teacher.detach()), weight)

    *early, last = outputs if type(outputs) is tuple else (outputs,)
    total = learning(last, taught[-1] if type(taught) is tuple else taught)
    return sum((learning(logits, last) for logits in early), total)
