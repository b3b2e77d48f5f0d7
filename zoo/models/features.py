"""`features_only=True`: a backbone that returns one feature map for each resolution."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models import FeatureListNet
from torch import Tensor, nn

import router
from router.gate_base import named_gates
from zoo.depth.forward import offer_checkpointing
from zoo.errors import InputError
from zoo.models.base import BlockNetwork
from zoo.util.checks import check_int, short_repr


class BlockFeatures(FeatureListNet):
    """timm's wrapper over the stem and blocks, with checkpointing that moves BatchNorm statistics once."""

    def __init__(self, model: BlockNetwork, out_indices: Sequence[int]) -> None:
        super().__init__(model, out_indices=out_indices, flatten_sequential=True)
        self.reentrant = False

    def set_grad_checkpointing(self, enable: bool = True, reentrant: bool = False) -> None:
        self.grad_checkpointing, self.reentrant = enable, reentrant

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for name, module in self.items():
            if not torch.jit.is_scripting() and self.grad_checkpointing and self.training and name.startswith("blocks"):
                x = router.checkpoint(module, x, reentrant=self.reentrant)
            else:
                x = module(x)
            if name in self.return_layers:
                maps.append(x)
        return maps


def _indices(out_indices: Any, count: int) -> tuple[int, ...]:
    if out_indices is None:
        return tuple(range(count))
    if isinstance(out_indices, int):  # timm's shorthand for the last few.
        return tuple(range(count - check_int("out_indices", out_indices, 1, count), count))
    if not isinstance(out_indices, list | tuple) or not out_indices:
        raise InputError(f"out_indices must list feature levels from 0 to {count - 1}, not {short_repr(out_indices)}")
    indices = tuple(check_int("each of out_indices", index, -count, count - 1) % count for index in out_indices)
    if list(indices) != sorted(set(indices)):
        raise InputError(
            f"out_indices must rise, as the maps are returned in that order; not {short_repr(out_indices)}"
        )
    return indices


def as_features(model: Any, out_indices: Any = None, seed: int | None = None) -> nn.Module:
    """The model's layers up to the last level asked for. The wrapper takes over their gates."""
    indices = _indices(out_indices, len(model.feature_info))
    cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in ("classifier", "label_names")}
    if isinstance(model, BlockNetwork):
        features = BlockFeatures(model, indices)
        cfg["first_conv"] = "stem_conv"
    else:
        features = FeatureListNet(model, out_indices=indices)
        offer_checkpointing(features)
    features.num_classes, features.in_chans, features.pretrained_cfg = 0, model.in_chans, cfg
    if named_gates(features):
        router.attach(features, seed=seed)
    return features
