"""A trained model, and its outlines: the stages that are kept, the image size and the pooling."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.data import Data
from zoo.extraction.copying import Copier
from zoo.factory import truncated
from zoo.models.truncated import POOLINGS, Kind, Truncation, levels_of
from zoo.searching.merit import prior_merits
from zoo.supernets import Supernet
from zoo.supernets.elastic import Elastic, make_elastic

SIDES = (*range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_TYPICAL = 0.4  # Of the way from a supernet's cheapest network to its costliest.


@dataclass(frozen=True)
class Outline:
    """`last` is the last level that is kept, or None for the whole model with its own head. `path` prunes it."""

    side: int
    last: int | None = None
    pooling: Kind = "avg"
    path: tuple[int, ...] | None = None

    @property
    def unpruned(self) -> "Outline":
        return replace(self, path=None)

    @property
    def truncation(self) -> Truncation | None:
        return None if self.last is None else Truncation(self.last, self.pooling)


class Viewed(nn.Module):
    """A network behind the change from the data's size and normalisation to its own, so that all share batches."""

    def __init__(self, model: Any, side: int, scale: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.model, self.side, self.pretrained_cfg = model, side, model.pretrained_cfg
        self.scale, self.offset = nn.Buffer(scale), nn.Buffer(offset)

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in getattr(self.model, "no_weight_decay", set)()}

    def set_grad_checkpointing(self) -> None:
        self.model.set_grad_checkpointing()

    def forward(self, x: Tensor) -> Any:
        if x.shape[-1] != self.side:
            x = F.interpolate(x, self.side, mode="bilinear", antialias=x.shape[-1] > self.side)
        return self.model(x * self.scale + self.offset)


class Backbone:
    """`create(side)` builds the model with its weights, and `side` is the size to try it at first, or None for its own.

    `own_scale` says that it expects its `pretrained_cfg`'s normalisation, and not the data's.
    """

    def __init__(self, name: str, create: Callable[[int | None], Any], side: int | None, own_scale: bool) -> None:
        self.name, self._own_scale, self._create = name, own_scale, lru_cache(1)(create)
        self.model = self._create(side)
        self.side: int = self.model.pretrained_cfg["input_size"][-1]
        self.is_supernet = isinstance(self.model, Supernet)
        # From the shallowest. A supernet has its own way to be smaller.
        self.depths: list[int | None] = [*([] if self.is_supernet else levels_of(self.model)), None]

    def sides(self, least: int, most: int, *also: int) -> list[int]:
        """The sizes to try within these limits."""
        return self.patched({side for side in (*SIDES, *also, most) if least <= side <= most})

    def patched(self, sides: Iterable[int]) -> list[int]:
        """The nearest sizes of whole patches: a transformer would drop the rest of the image."""
        patch = getattr(getattr(self.model, "patch_embed", None), "patch_size", 1)
        step = max(patch) if isinstance(patch, tuple) else patch
        return sorted({max(1, round(side / step)) * step for side in sides})

    def _at(self, side: int) -> Any:
        by_timm = type(self.model).__module__.startswith("timm.")
        any_size = by_timm and not self.model.pretrained_cfg.get("fixed_input_size")
        model = self.model if side == self.side or any_size else self._create(side)
        if not self.is_supernet:
            return model
        least, most = (table := model.count_costs()).range()
        return model.subnet(table.best(prior_merits(model.sizes()), least + _TYPICAL * (most - least)))

    def supernet(self, outline: Outline, network: nn.Module | None = None) -> Elastic:
        """Of the unpruned outline, or of its `network` if that is at hand. Raises if it has nothing to prune."""
        with warnings.catch_warnings():  # The run says once which blocks stay fixed, for the outline that it keeps.
            warnings.simplefilter("ignore")
            return make_elastic(self.network(outline.unpruned) if network is None else network, image_size=outline.side)

    def network(self, outline: Outline) -> Any:
        """In eval mode, with frozen weights that may be the model's own memory. A supernet gives a typical network."""
        if outline.path is not None:
            return self.supernet(outline).subnet([*outline.path])  # type: ignore[arg-type]
        return truncated(Copier(self._at(outline.side), share_weights=True).finish(), outline.truncation).eval()

    def viewed(self, model: Any, side: int, data: Data) -> Viewed:
        cfg = self.model.pretrained_cfg if self._own_scale else vars(data)
        mean, std, own_mean, own_std = (
            torch.tensor(values).view(-1, 1, 1) for values in (data.mean, data.std, cfg["mean"], cfg["std"])
        )
        return Viewed(model, side, std / own_std, (mean - own_mean) / own_std).train(model.training)

    def describe(self, outline: Outline) -> str:
        """A short text for people, such as "timm/resnet18 up to layer3, 2x2 average pooling, 48 px"."""
        kept = self.name
        if outline.last is not None:
            kept += f" up to {self.model.feature_info[outline.last]['module']}, {POOLINGS[outline.pooling]}"
        return f"{kept}, {outline.side} px" + ", pruned" * (outline.path is not None)
