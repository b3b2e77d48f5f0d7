"""Moves a trained model's BatchNorm statistics to new data, and keeps what the model computes.

Training normalises by each batch. On data unlike the old, that is another function than the one that was trained: a
ResNet-18 on enlarged CIFAR-10 images loses a quarter of its probe's accuracy before the first step.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def adopt_statistics(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Gives each BatchNorm of a model in eval mode its inputs' statistics, and the scale and bias that undo that.

    It assigns new tensors, so the model may share its weights' memory with another.
    """
    moments: dict[Any, list[Tensor]] = defaultdict(list)

    def record(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].float()
        others = [0, *range(2, x.ndim)]
        mean = x.mean(others, keepdim=True)
        moments[norm].append(torch.stack([mean.flatten(), (x - mean).square_().mean(others)]))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.affine and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(record))
        for images in batches:
            model(images)
    for norm, rows in moments.items():
        means, variances = torch.stack(rows).unbind(1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        if variance.shape != norm.running_var.shape or not variance.isfinite().all():  # A supernet ran a slice of it.
            continue
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias.data = norm.bias + gain * (mean - norm.running_mean)
        norm.weight.data = gain * (variance + norm.eps).sqrt()
        norm.running_mean, norm.running_var = mean, variance
