"""The supernet around one ConvNet: each of its stages may be narrower, wider, shallower or deeper.

A stage's candidates are slices of one set of weights, and the ConvNet's own stage is the first of them.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import router
from zoo.costs import CostTable, Route, Setup, measure_modules
from zoo.costs.setups import hardware
from zoo.extraction.copying import copy_of
from zoo.models.convnet import Block, ConvBlock, ConvNet, HeadedNetwork, Layout, checked_layout
from zoo.supernets.base import Output, Supernet
from zoo.supernets.slicing import centre, lend, narrowed, sliced_conv, sliced_norm

Stage = tuple[Block, ...]  # A block that changes the width or the size, and the residual blocks after it.
_LEAD = 0.05  # The merit of the ConvNet's own stage: enough to settle ties, but less than a wider stage's prior.


def stages_of(layout: Layout) -> list[Stage]:
    starts = [at for at, block in enumerate(layout.blocks) if block.mode != "r"]
    return [layout.blocks[start:end] for start, end in pairwise([*starts, len(layout.blocks)])]


def width_step(width: float) -> int:
    """Runtimes pad channels to their vectors, so widths between these steps cost as much as the next."""
    return 8 if width < 48 else 16 if width < 192 else 32


def variants(stage: Stage) -> list[Stage]:
    """The stage itself, and those that differ from it in what matters for its family."""
    first, width, depth = stage[0], stage[0].width, len(stage) - 1

    def variant(width: int, depth: int, kernel: int = first.kernel) -> Stage:
        blocks = (*stage, Block(first.family, width, mode="r"))[: depth + 1]
        sized = [replace(block, width=width) for block in blocks]
        return replace(sized[0], kernel=kernel), *sized[1:]

    narrower, wider = width - width_step(width - 1), width + width_step(width)
    sizes = [(width, depth), (narrower, depth), (wider, depth)]
    if first.kernel > 1:  # A 1x1 stage only mixes channels for the head.
        sizes += [(width, depth + 1), (narrower, depth + 1), (width, depth - 1), (wider, depth - 1)]
    found = [variant(*size) for size in sizes if size[0] > 0 and size[1] >= 0]
    # A larger kernel is cheap only where it is depthwise.
    return found + [variant(width, depth, first.kernel + 2)] * (first.family in "dm" and first.kernel < 7)


class StageSlice(nn.Module):
    """A candidate that runs `stage` on part of the `shared` blocks' weights.

    Its output is padded with zeros to the widest candidate's, so that all of a choice's outputs have one shape.
    """

    def __init__(self, stage: Stage, shared: Sequence[ConvBlock], widest: int) -> None:
        super().__init__()
        self.stage, self.widest, self.shared = stage, widest, nn.ModuleList(shared[: len(stage)])

    def forward(self, x: Tensor) -> Tensor:
        module: Any
        for block, module in zip(self.stage, self.shared, strict=True):
            y, convs = x, iter(block.convs(x.shape[1]))
            for layer in module.layers:
                if isinstance(layer, nn.Conv2d):
                    y = sliced_conv(layer, y, (conv := next(convs)).outputs, conv.kernel)
                else:
                    y = sliced_norm(layer, y) if hasattr(layer, "running_var") else layer(y)
            x = module.act(x + y if module.residual else y)
        return F.pad(x, (0, 0, 0, 0, 0, self.widest - x.shape[1])) if x.shape[1] < self.widest else x

    def blocks(self, inputs: int) -> list[ConvBlock]:
        """Blocks of their own that compute the same from the first `inputs` channels, with no padding."""
        modules: list[Any] = [copy_of(module) for module in self.shared]
        for block, module in zip(self.stage, modules, strict=True):
            convs = iter(block.convs(inputs))
            for name, layer in list(module.layers.named_children()):
                if isinstance(layer, nn.Conv2d):
                    conv = next(convs)
                    setattr(module.layers, name, narrowed(layer, conv.inputs, inputs := conv.outputs, conv.kernel))
                elif hasattr(layer, "running_var"):
                    setattr(module.layers, name, narrowed(layer, inputs))
        return modules

    def extra_repr(self) -> str:
        return " ".join(map(str, self.stage))


class ConvSupernet(HeadedNetwork, Supernet):
    """A choice for each stage of `layout`."""

    registered_as = "convnet_supernet"
    measured_ms: float | None = None  # Of the ConvNet itself, if its budget was set by an earlier timing.
    pricing_seconds = 0.5  # It times a few whole networks, and not each layer.

    def __init__(self, layout: Layout, size: tuple[int, int, int], num_classes: int, dropout: float) -> None:
        rows, inputs = [variants(stage) for stage in stages_of(layout)], size[0]
        choices: list[nn.Module] = []
        for row in rows:
            deepest, widest = max(row, key=len), max(stage[0].width for stage in row)
            blocks = [replace(block, width=widest) for block in deepest]
            blocks[0] = replace(blocks[0], kernel=max(stage[0].kernel for stage in row))
            shared = [ConvBlock(block, widest if at else inputs) for at, block in enumerate(blocks)]
            candidates = [StageSlice(stage, shared, widest) for stage in row]
            for candidate in candidates:
                if candidate.stage is not deepest:
                    lend(candidate)
            choices.append(router.Choice(candidates))
            inputs = widest
        shapes = [(max(stage[0].width for stage in row), row[0][0].stride) for row in rows]
        last = replace(layout, blocks=(*layout.blocks, Block("c", inputs)))  # The head reads the padded map.
        super().__init__(last, choices, shapes, size, num_classes, dropout)
        self.layout, self.rows, self.input_size = layout, rows, size
        self.price(None)

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def labels(self) -> dict[str, list[str]]:
        return {f"stage {at}": [" ".join(map(str, stage)) for stage in row] for at, row in enumerate(self.rows, 1)}

    def shortlist(self) -> list[dict[str, int]]:
        return [dict.fromkeys(self.gates(), 0)]

    def layout_of(self, picks: Sequence[int]) -> Layout:
        blocks = (block for row, pick in zip(self.rows, picks, strict=True) for block in row[pick])
        return replace(self.layout, blocks=tuple(blocks))

    def _fresh(self, picks: Sequence[int]) -> ConvNet:
        return ConvNet(self.num_classes, self.in_chans, layout=self.layout_of(picks), image_size=self.image_size)

    def subnet(self, route: Route) -> ConvNet:
        route, modules, inputs = self.checked(route), list[ConvBlock](), self.in_chans
        for name, pick in route.items():
            candidate: Any = self.get_submodule(f"{name}.candidates.{pick}")
            modules, inputs = modules + candidate.blocks(inputs), candidate.stage[0].width
        with torch.device("meta"):  # Draws no random numbers. Its layers then give way to copies of ours.
            network = self._fresh([*route.values()])
        network.stem, network.blocks = modules[0], nn.Sequential(*modules[1:])
        network.dropout, network.classifier = copy_of(self.dropout), narrowed(self.classifier, network.head_hidden_size)
        network.pretrained_cfg = copy.deepcopy(self.pretrained_cfg)
        return network.train(self.training)

    def _picks(self, changes: dict[int, int]) -> list[int]:
        return [changes.get(at, 0) for at in range(len(self.rows))]

    def _macs(self, changes: dict[int, int]) -> int:
        return self.layout_of(self._picks(changes)).macs(self.in_chans, self.image_size, self.num_classes)

    def _table(self, own: float, alone: Sequence[np.ndarray], per_mac: float, **about: Any) -> CostTable:
        """The ConvNet's `own` cost, what each stage's variants add `alone`, and what two neighbours add together."""
        names, terms = list(self.gates()), list[Any]()
        for at, (before, after) in enumerate(pairwise(self.rows)):
            both = np.array([[self._macs({at: a, at + 1: b}) for b in range(len(after))] for a in range(len(before))])
            terms.append((names[at : at + 2], per_mac * (both - both[:, :1] - both[:1] + both[0, 0])))
        options = {name: len(row) for name, row in zip(names, self.rows, strict=True)}
        return CostTable(options=options, terms=[*zip(names, alone, strict=True), *terms], fixed=own, **about)

    def count_costs(self) -> CostTable:
        own = self._macs({})
        alone = [np.array([self._macs({at: i}) - own for i in range(len(row))]) for at, row in enumerate(self.rows)]
        return self._table(own, alone, 1, unit="macs")

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        """Times whole networks that differ in one stage. A stage on its own would pay for reordering its input."""
        changes = [{}, *({at: pick} for at, row in enumerate(self.rows) for pick in range(1, len(row)))]
        example = self.example(setup.batch_size)
        own, *others = measure_modules(
            [(self._fresh(self._picks(c)), example) for c in changes], setup, seconds=seconds
        )
        scale = (self.measured_ms or own) / own
        own, times = scale * own, (scale * ms for ms in others)
        alone = [np.array([0, *(next(times) - own for _ in row[1:])]) for row in self.rows]
        about = {"unit": "ms", "origin": "measured", "setup": setup, "hardware": hardware(setup)}
        return self._table(own, alone, own / self._macs({}), **about)

    @torch.no_grad()
    def start_search(self, trained: bool) -> None:
        """Fresh weights start as the ConvNet's: the classifier, and what only larger candidates have, start at zero."""
        super().start_search(trained)
        if trained:
            return
        inputs = self.in_chans
        choice: Any
        for choice, (own, *_) in zip(self.gates().values(), self.rows, strict=True):
            choice.logits[0] = _LEAD
            shared = max((candidate.shared for candidate in choice.candidates), key=len)
            for block, module in zip(own, shared, strict=False):
                layers = [layer for layer in module.layers if isinstance(layer, nn.Conv2d)]
                for conv, layer in zip(block.convs(inputs), layers, strict=True):
                    kept = centre(layer.weight, conv.kernel)[:, : conv.inputs]
                    values = kept.clone()
                    layer.weight.zero_()
                    kept.copy_(values)
                inputs = block.width
            for module in shared[len(own) :]:
                module.layers[-1].weight.zero_()
        self.get_parameter("classifier.weight").zero_()

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        return {"layout": str(self.layout), "image_size": self.image_size, "dropout": self.dropout.p}


def convnet_supernet(
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    layout: Layout | str = "c16p c48p c64p c64r max",
    image_size: int = 32,
    dropout: float = 0.0,
    seed: int | None = None,
) -> ConvSupernet:
    return router.attach(ConvSupernet(*checked_layout(layout, in_chans, image_size), num_classes, dropout), seed)
