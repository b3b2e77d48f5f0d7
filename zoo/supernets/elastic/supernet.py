"""`make_elastic`, and the supernet that it returns."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import router
from router.gate_base import named_gates
from zoo.costs import CostTable, Route, Setup
from zoo.depth.rules import likely_blocks, split_blocks, type_name
from zoo.errors import InputError
from zoo.extraction.copying import copy_of
from zoo.extraction.fixing import fix_gates
from zoo.models.from_torchvision import add_timm_attributes
from zoo.models.input_size import input_size_of
from zoo.models.published import per_channel
from zoo.supernets.base import Output, Supernet
from zoo.supernets.elastic.axes import axes_of, sort_channels
from zoo.supernets.elastic.blocks import ElasticBlock, candidate_widths
from zoo.supernets.elastic.rules import elastic_rule
from zoo.util.checks import check_number, one_line, short_repr

WIDTHS = (0.25, 0.5, 0.75, 1.0)
MAX_CANDIDATES = 64


class Elastic(Supernet):
    """A trained model whose blocks are `ElasticBlock`s. `fresh` says that no search has trained it yet."""

    # People prune a trained model when they have few images, and then steps are what is short.
    search_defaults: Mapping[str, Any] = {"batch_size": 64, "keep": "best", "warmup_epochs": 0.0}
    start_merits: Mapping[str, list[float]] | None = None
    _planned: Sequence[dict[str, int]] = ()

    def __init__(self, model: Any, input_size: Sequence[int], seed: int | None = None, fresh: bool = False) -> None:
        super().__init__()
        self.model, self.input_size, self.training, self.fresh = model, tuple(input_size), model.training, fresh
        self.price(None)
        router.attach(self, seed)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        return self.model.pretrained_cfg

    @pretrained_cfg.setter
    def pretrained_cfg(self, cfg: dict[str, Any]) -> None:
        self.model.pretrained_cfg = cfg

    @property
    def num_classes(self) -> int:
        return self.model.num_classes

    @property
    def in_chans(self) -> int:
        return self.input_size[0]

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in getattr(self.model, "no_weight_decay", set)()}

    def blocks(self) -> dict[str, ElasticBlock]:
        """The choices, by their names in the original model."""
        return {name: module for name, module in self.model.named_modules() if isinstance(module, ElasticBlock)}

    def labels(self) -> dict[str, list[str]]:
        return {name: [each.extra_repr() for each in block.candidates] for name, block in self.blocks().items()}

    def largest(self) -> dict[str, int]:
        """The route that prunes nothing."""
        return {name: gate.num_branches - 1 for name, gate in self.gates().items()}

    def start_from(self, merits: Mapping[str, list[float]], path: Sequence[int] | None) -> None:
        """Has a search start from these merits, and shortlists that path, or with None the largest."""
        self.start_merits, self._planned = merits, [self.largest() if path is None else self.checked(list(path))]

    def shortlist(self) -> list[dict[str, int]]:
        return list(self._planned)

    def whole(self) -> nn.Module | None:
        return self.subnet(self.largest()) if self.fresh else None

    @torch.no_grad()
    def inherit(self, whole: nn.Module) -> None:
        """Takes the weights of its largest network, which was trained apart, and sorts the channels again."""
        blocks, own = self.blocks(), self.model.state_dict()
        for key, value in whole.state_dict().items():
            name = next((name for name in blocks if key.startswith(f"{name}.")), None)
            own[key if name is None else f"{name}.block{key.removeprefix(name)}"].copy_(value)
        self.sort()

    def sort(self) -> None:
        """Puts each block's most important channels first, as its weights now are."""
        for block in self.blocks().values():
            sort_channels(block.block, block.shared.axes)

    def forward(self, x: Tensor) -> Output:
        return self.priced(self.model(x))

    def set_grad_checkpointing(self, enable: bool = True, reentrant: bool = False) -> None:
        """Recomputes each elastic block in backward. BatchNorm statistics still move once a step."""
        for block in self.blocks().values():
            block.shared.checkpointing = ("reentrant" if reentrant else "default") if enable else None

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        table = super().time_costs(setup, seconds)
        # A wider slice does all that a narrower one does, so a lower time for it is noise.
        rising = [(gates, np.maximum.accumulate(costs) if len(gates) == 1 else costs) for gates, costs in table.terms]
        return replace(table, terms=rising)

    def subnet(self, route: Route) -> nn.Module:
        """A model of the original's class, with smaller blocks and no router. `architecture` lists their widths."""
        picks = dict(zip(blocks := self.blocks(), self.checked(route).values(), strict=True))
        network, labels = fix_gates(self.model, picks), self.labels()
        widths = {name: blocks[name].widths[pick] for name, pick in picks.items()}
        network.zoo_widths = getattr(network, "zoo_widths", {}) | widths
        network.architecture = " ".join(labels[name][pick] for name, pick in picks.items())
        return network


@torch.no_grad()
def _check_classifier(model: nn.Module, input_size: tuple[int, int, int]) -> None:
    training, size = model.training, "x".join(map(str, input_size))
    try:
        output = model.eval()(next(model.parameters()).new_zeros(1, *input_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"the model cannot take {size} images ({one_line(error)}); give an image_size") from error
    if not isinstance(output, Tensor):
        raise InputError("make_elastic takes a classifier, which returns one tensor")
    model.train(training)


def _shares(widths: Any) -> list[float]:
    if not isinstance(widths, list | tuple) or not 0 < len(widths) < MAX_CANDIDATES - 1:
        raise InputError(f"widths must list 1 to {MAX_CANDIDATES - 2} shares of a block, not {short_repr(widths)}")
    return [check_number("each of widths", share, 0.001, 1) for share in widths]


def _names(blocks: Sequence[nn.Module]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(map(type_name, blocks)).items())


def _convert(model: nn.Module, shares: Sequence[float]) -> None:
    """Replaces the blocks that have several candidates, and names the others in a warning."""
    ruled = {name: module for name, module in model.named_modules() if name and elastic_rule(module)}
    candidates = {name: widths for name in ruled if len(widths := candidate_widths(ruled[name], shares)) > 1}
    elastic = [ruled[name] for name in candidates]
    known, unknown = split_blocks(model)
    others = dict.fromkeys([*ruled.values(), *known, *unknown, *([] if ruled else likely_blocks(model))])
    fixed = [block for block in others if block not in elastic]
    if not elastic:
        raise InputError(
            f"this {type(model).__name__} has nothing to search: none of its blocks ({_names(fixed) or 'none found'}) "
            "can be narrowed or dropped. make_elastic covers ResNet, MobileNet, EfficientNet, ConvNeXt and ViT"
        )
    if fixed:
        warnings.warn(f"these blocks cannot be narrowed or dropped, and stay fixed: {_names(fixed)}", stacklevel=3)
    if whole := [block for block in elastic if getattr(elastic_rule(block), "chain", "") and not axes_of(block)]:
        warnings.warn(f"these blocks can be dropped, but not narrowed: {_names(whole)}", stacklevel=3)
    for name, widths in candidates.items():
        sort_channels(ruled[name], axes_of(ruled[name]))
        model.set_submodule(name, ElasticBlock(ruled[name], widths))


def make_elastic(
    model: nn.Module,
    *,
    image_size: int | tuple[int, int] | None = None,
    widths: Sequence[float] = WIDTHS,
    seed: int | None = None,
) -> Elastic:
    """A supernet made from a copy of a trained timm or torchvision model. Its largest route computes what that does.

    Each block's inner channels are sorted by importance, and their number becomes a choice, down to dropping the block
    where it has a shortcut. The widths between blocks stay. Costs start as MACs; `price` measures ms.

    Args:
        image_size: the side, or (height, width), that the costs are for. By default the model's own.
        widths: the shares of its channels that a block may keep. The whole block is always a candidate.
        seed: the router's.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise InputError(f"make_elastic takes a model that is not wrapped, not a {type(model).__name__}")
    if named_gates(model):
        raise InputError(
            "make_elastic takes a model that has no gates, and this one has: create it without a drop_rate, "
            "as timm/resnet18 and not sd_resnet18"
        )
    shares, input_size = _shares(widths), input_size_of(model, image_size)
    own: Any = copy_of(model)
    if not hasattr(own, "pretrained_cfg"):
        add_timm_attributes(own)
    if hasattr(own, "set_grad_checkpointing"):  # A recompute inside a block would run it at its whole width.
        own.set_grad_checkpointing(False)
    with torch.no_grad():
        _convert(own, shares)
    _check_classifier(own, input_size)
    same_size = tuple(own.pretrained_cfg["input_size"]) == input_size
    stale = ("top1",) if same_size else ("top1", "test_input_size", "test_crop_pct", "pool_size")
    cfg = {key: value for key, value in own.pretrained_cfg.items() if key not in stale} | {"input_size": input_size}
    cfg |= {key: per_channel(cfg[key], input_size[0]) for key in ("mean", "std")}
    own.in_chans, own.pretrained_cfg, own.default_cfg = input_size[0], cfg, cfg
    return Elastic(own, input_size, seed, fresh=True)
