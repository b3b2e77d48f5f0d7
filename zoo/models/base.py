"""What our own networks share: a stem, a chain of blocks, a head and a classifier, behind timm's interface."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn

import router
from zoo.errors import InputError
from zoo.models.published import IMAGENET_MEAN, IMAGENET_STD, per_channel
from zoo.util.checks import channel_count, check_rate, class_count, parameter_count, short_repr


def _feature_info(stem_stride: int, shapes: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    """The last block at each resolution."""
    reduction, last = stem_stride, {}
    for index, (width, stride) in enumerate(shapes):
        reduction *= stride
        last[reduction] = {"num_chs": width, "reduction": reduction, "module": f"blocks.{index}"}
    return list(last.values())


class BlockNetwork(nn.Module):
    """A stem, blocks, a head, pooling and a classifier. `shapes` holds each block's (width, stride).

    `width` is that of the head's output. `mix` is a layer after the pooling, with the width of its own output.
    """

    def __init__(
        self,
        stem: nn.Module,
        blocks: Sequence[nn.Module],
        head: nn.Module,
        *,
        shapes: Sequence[tuple[int, int]],
        stem_stride: int,
        width: int,
        num_classes: int,
        in_chans: int,
        dropout: float = 0.0,
        mix: tuple[nn.Module, int] | None = None,
    ) -> None:
        super().__init__()
        self.in_chans = channel_count(in_chans)
        self.num_features = self.head_hidden_size = width
        self.feature_info = _feature_info(stem_stride, shapes)
        self.grad_checkpointing = self.reentrant = False
        self.stem = stem
        self.blocks = nn.Sequential(*blocks)
        self.head = head
        self.global_pool = SelectAdaptivePool2d(pool_type="avg", flatten=True)
        if mix:
            self.mix, self.head_hidden_size = mix
        self.dropout = nn.Dropout(check_rate("dropout", dropout))
        self.reset_classifier(num_classes)
        self.pretrained_cfg: dict[str, Any] = {
            "input_size": (self.in_chans, 224, 224),
            "mean": per_channel(IMAGENET_MEAN, self.in_chans),
            "std": per_channel(IMAGENET_STD, self.in_chans),
            "interpolation": "bilinear",
            "crop_pct": 0.875,
            "num_classes": self.num_classes,
            "first_conv": "stem.conv",
            "classifier": "classifier",
        }

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """A fresh classifier on the model's device; none for 0 classes. `global_pool=""` also removes the pooling."""
        num_classes = class_count(num_classes)
        parameter_count(f"num_classes={num_classes}", num_classes * self.head_hidden_size)
        if global_pool is not None:
            if global_pool not in ("avg", "max", "avgmax", "") or (num_classes and not global_pool):
                raise InputError(
                    f"global_pool must be avg, max, avgmax or, with no classes, ''; not {short_repr(global_pool)}"
                )
            self.global_pool = SelectAdaptivePool2d(pool_type=global_pool, flatten=bool(global_pool))
        self.num_classes = num_classes
        self.classifier: nn.Module = nn.Identity()
        if num_classes:
            like = next(self.stem.parameters())
            linear = nn.Linear(self.head_hidden_size, num_classes, device=like.device, dtype=like.dtype)
            nn.init.zeros_(linear.bias)
            self.classifier = linear

    def set_grad_checkpointing(self, enable: bool = True, reentrant: bool = False) -> None:
        """Recompute each block in backward. BatchNorm statistics still move once a step."""
        self.grad_checkpointing, self.reentrant = enable, reentrant

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            if not torch.jit.is_scripting() and self.grad_checkpointing and self.training:
                x = router.checkpoint(block, x, reentrant=self.reentrant)
            else:
                x = block(x)
        return self.head(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.global_pool(x)
        x = self.dropout(self.mix(x) if hasattr(self, "mix") else x)
        return x if pre_logits else self.classifier(x)

    def forward(self, x: Tensor) -> Any:  # The supernet returns its latency as well.
        return self.forward_head(self.forward_features(x))
