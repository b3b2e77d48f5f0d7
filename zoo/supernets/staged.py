"""A supernet of ConvNets in which each stage has a width and a depth, and whose networks need no recalibration.

The input of a stage depends on the width and depth of the stage before it. So its first BatchNorm has statistics for
each of those, where other supernets have one set that mixes all routes and fits none.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import router
from zoo.costs import CostTable, Route, Setup, measure_modules
from zoo.costs.setups import hardware
from zoo.errors import InputError
from zoo.models.convnet import ConvBlock, ConvNet, HeadedNetwork, Layout, checked_layout
from zoo.supernets.base import Output, Supernet
from zoo.supernets.convnet import Stage, stages_of
from zoo.supernets.switchable import WIDTHS, SwitchableHead, make_switchable, plain_copy, scaled_layout, take_head

FASHION = "c32p c32r c64p c64r c96p c96r flat"
_RIDGE = 0.01  # On a time's relative error. It settles what the networks that were timed leave open.


class ElasticStage(nn.Module):
    """A block, and as many of the residual blocks after it as `depth` says. `rows` has the stage at each width."""

    def __init__(self, rows: Sequence[Stage], inputs: int, upstream: Sequence[router.Value[Any]]) -> None:
        super().__init__()
        self.width, self.depth = router.Value(WIDTHS), router.Value(range(1, len(rows[0]) + 1))
        self.blocks = nn.ModuleList()
        for at, blocks in enumerate(zip(*rows, strict=True)):
            with torch.device("meta"):
                twins = [ConvBlock(block, block.width if at else inputs) for block in blocks]
            self.blocks.append(widest := ConvBlock(blocks[-1], blocks[-1].width if at else inputs))
            make_switchable(widest, twins, self.width, () if at else upstream)

    def forward(self, x: Tensor) -> Tensor:
        for block in itertools.islice(self.blocks, self.depth()):
            x = block(x)
        return x


class StagedSupernet(SwitchableHead, HeadedNetwork, Supernet):
    """Every network that `layout` holds, with each stage at one of four widths and without some of its last blocks."""

    registered_as = "proxyless_fashion_supernet"
    pricing_seconds = 1.0

    def __init__(self, size: tuple[int, int, int], num_classes: int, dropout: float) -> None:
        layout = Layout.parse(FASHION)
        rows = [*zip(*(stages_of(scaled_layout(layout, width)) for width in WIDTHS), strict=True)]
        stages, inputs = list[ElasticStage](), size[0]
        for row in rows:
            stages.append(ElasticStage(row, inputs, [stages[-1].width, stages[-1].depth] if stages else []))
            inputs = row[-1][0].width
        shapes = [(row[-1][0].width, row[-1][0].stride) for row in rows]
        super().__init__(layout, [*stages], shapes, size, num_classes, dropout)
        self.layout, self.rows, self.input_size = layout, rows, size
        self.pretrained_cfg["first_conv"] = "stem.blocks.0.layers.conv0"
        self.price(None)

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def labels(self) -> dict[str, list[str]]:
        labels = {}
        for at, row in enumerate(self.rows, 1):
            labels[f"stage {at}, width"] = [f"c{stage[0].width}" for stage in row]
            labels[f"stage {at}, depth"] = [f"depth {depth + 1}" for depth in range(len(row[0]))]
        return labels

    def _layout(self, picks: Sequence[int]) -> Layout:
        """`picks` has each stage's option of width, and then of depth."""
        stages = zip(self.rows, picks[::2], picks[1::2], strict=True)
        return replace(self.layout, blocks=tuple(b for row, width, depth in stages for b in row[width][: depth + 1]))

    def _fresh(self, picks: Sequence[int]) -> ConvNet:
        return ConvNet(self.num_classes, self.in_chans, layout=self._layout(picks), image_size=self.image_size)

    def subnet(self, route: Route) -> ConvNet:
        picks: Any = {self.get_submodule(name): pick for name, pick in self.checked(route).items()}
        with torch.device("meta"):  # Draws no random numbers. Its layers then give way to copies of ours.
            network = self._fresh([*picks.values()])
        stages: list[Any] = [self.stem, *self.blocks]
        ours = [block for stage in stages for block in stage.blocks[: picks[stage.depth] + 1]]
        modules = [plain_copy(*pair, picks) for pair in zip(ours, [network.stem, *network.blocks], strict=True)]
        network.stem, network.blocks = modules[0], nn.Sequential(*modules[1:])
        take_head(network, self)
        return network

    def _covering(self, seed: int) -> list[list[int]]:
        """Few routes that, between them, put each option of a stage after each of the stage before it."""
        options, draw = [*itertools.product(range(len(WIDTHS)), range(len(self.rows[0][0])))], random.Random(seed)
        orders, count = [draw.sample(options, len(options)) for _ in self.rows], len(options)
        return [
            [pick for at, order in enumerate(orders) for pick in order[(first + at * step) % count]]
            for first, step in itertools.product(range(count), repeat=2)
        ]

    @torch.no_grad()
    def calibrate(self, inputs: Iterable[Any]) -> None:
        """Measures every set of BatchNorm statistics again. In training each gets few steps, and lags the weights.

        It runs 128 batches, each on another route, and repeats `inputs` if they are fewer. They are batches of images,
        or a loader's `[images, labels]`.
        """
        batches = itertools.cycle([inputs] if isinstance(inputs, Tensor) else inputs)
        if (first := next(batches, None)) is None:
            raise InputError("inputs holds no batches, so there is nothing to measure the statistics on")
        norms: list[Any] = [module for module in self.modules() if hasattr(module, "running_var")]
        routes = self._covering(0) + self._covering(1)
        momenta, training = [norm.momentum for norm in norms], self.training
        self.eval()
        try:
            for norm in norms:
                norm.num_batches_tracked.zero_()
                norm.training, norm.momentum = True, None  # A plain mean, in which the old values have no part.
            for picks, batch in zip(routes, itertools.chain([first], batches), strict=False):
                with self.router.replay(self.checked(picks)):
                    self((batch if isinstance(batch, Tensor) else batch[0]).to(norms[0].running_var.device))
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
            self.train(training)

    def _stage_sizes(self, at: int, before: int, width: int, depth: int) -> np.ndarray:
        """The MACs and channels of each of the layout's blocks, and the classifier's MACs. Zero outside the stage."""
        sizes, first = np.zeros(2 * len(self.layout.blocks) + 1), sum(len(row[0]) for row in self.rows[:at])
        picks = [pick for row in self.rows for pick in (before, len(row[0]) - 1)]
        picks[2 * at] = width
        blocks = [*(layout := self._layout(picks)).with_inputs(self.in_chans, self.image_size)]
        for index in range(first, first + depth + 1):
            block, inputs, side = blocks[index]
            sizes[2 * index : 2 * index + 2] = block.macs(inputs, side), block.width
        sizes[-1] = layout.features(self.image_size) * self.num_classes * (at == len(self.rows) - 1)
        return sizes

    def _table(self, cost_of: Callable[[np.ndarray], float], **about: Any) -> CostTable:
        """A term for each stage, over the width before it and its own width and depth."""
        options, terms = {name: gate.num_branches for name, gate in self.gates().items()}, []
        for at in range(len(self.rows)):
            names = [*options][max(0, 2 * at - 2) : 2 * at : 2] + [*options][2 * at : 2 * at + 2]
            cells = itertools.product(*(range(options[name]) for name in names))
            terms.append((names, [cost_of(self._stage_sizes(at, *(0, *cell)[-3:])) for cell in cells]))
        return CostTable(options=options, terms=terms, **about)

    def count_costs(self) -> CostTable:
        return self._table(lambda sizes: sizes[::2].sum(), unit="macs")

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        """Times whole networks, and fits their times to their blocks' sizes. A lone block would pay for reordering."""
        largest = [gate.num_branches - 1 for gate in self.gates().values()]
        routes, example = [[0] * len(largest), largest, *self._covering(0)[::2]], self.example(setup.batch_size)
        times = np.array(measure_modules([(self._fresh(picks), example) for picks in routes], setup, seconds=seconds))
        stages = [
            [(at, picks[max(0, 2 * at - 2)], *picks[2 * at : 2 * at + 2]) for at in range(len(self.rows))]
            for picks in routes
        ]
        sizes = np.array([[*sum(self._stage_sizes(*stage) for stage in each), 1] for each in stages])  # type: ignore[misc]
        weights = _fit(sizes, times)
        others = ~np.eye(len(times), dtype=bool)
        predicted = np.array([row @ _fit(sizes[rest], times[rest]) for row, rest in zip(sizes, others, strict=True)])
        about = {"unit": "ms", "origin": "measured", "setup": setup, "hardware": hardware(setup)}
        error = round(float(np.mean(abs(predicted / times - 1))), 4)
        return self._table(lambda sizes: sizes @ weights[:-1], fixed=float(weights[-1]), error=error, **about)

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        return {"image_size": self.image_size, "dropout": self.dropout.p}


def _fit(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The weights of least relative error. None is negative, so that a larger network is never priced lower."""
    relative = sizes / times[:, None]
    scale, free = relative.mean(0), relative.any(0)
    while True:
        rows, weights = relative[:, free] / scale[free], np.zeros(len(free))
        weights[free] = np.linalg.solve(rows.T @ rows + _RIDGE * np.eye(free.sum()), rows.sum(0))
        if weights.min() >= 0:
            return np.divide(weights, scale, out=weights, where=free)
        free[weights.argmin()] = False


def fashion_supernet(
    num_classes: int = 10, in_chans: int = 1, *, image_size: int = 28, dropout: float = 0.0, seed: int | None = None
) -> StagedSupernet:
    return router.attach(StagedSupernet(checked_layout(FASHION, in_chans, image_size)[1], num_classes, dropout), seed)
