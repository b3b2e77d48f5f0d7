"""The Once-for-All supernet (Cai et al., 2020): one set of weights for every kernel size, expansion ratio and depth."""

import copy
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from torch import nn

import router
from zoo.costs import Budget, CostTable, Route, Setup
from zoo.errors import InputError, naming
from zoo.extraction.copying import copy_of
from zoo.models.architecture import MAX_BLOCKS, Architecture, Block, Expansion, Kernel
from zoo.models.layers import Layer, label, layers_of
from zoo.models.mbconv import MBConv
from zoo.models.network import Network
from zoo.models.published_ofa import MBV3_W10, SUPERNETS
from zoo.supernets import shrinking
from zoo.supernets.elastic_mbconv import Depth, ElasticMBConv
from zoo.supernets.layered import CALIBRATION_NETWORKS, Layered
from zoo.supernets.mbconv_slicing import sort_channels, start_as
from zoo.supernets.ofa_options import index_of, one_for_each, rising, stages_of
from zoo.util.checks import check_number
from zoo.util.schema import Int, within

_BLOCK_ITSELF = 0.5  # The prior of a block that may be left out, beside that of its options. As in `prior_merits`.


class OnceForAll(Layered):
    """A supernet with a `Value` for each block's kernel size and expansion ratio, and for each stage's depth.

    `largest` is the architecture of its largest network, which eval mode runs.
    """

    registered_as = "once_for_all"
    # A few hundred scores cannot rank all its options, and networks for other budgets would then be arbitrary.
    search_defaults = Layered.search_defaults | {"prior": True}
    keeps_order = False  # Of its channels, when it is shrunk. Smaller networks that have been trained depend on it.

    def __init__(
        self,
        architecture: Architecture,
        kernels: Sequence[int],
        expansions: Sequence[float],
        depths: Sequence[int],
        image_size: int,
        num_classes: int,
        in_chans: int,
        dropout: float,
        bn_eps: float,
    ) -> None:
        with naming("architecture"):
            fixed, stages = stages_of(architecture)
        stages = [[replace(b, kernel=kernels[-1], expansion=expansions[-1]) for b in s[: depths[-1]]] for s in stages]
        largest = replace(architecture, blocks=(*fixed, *(block for stage in stages for block in stage)), zeros=())
        inputs = largest.with_inputs()
        blocks: list[nn.Module] = [MBConv(*next(inputs)) for _ in fixed]
        for stage in stages:
            options = sorted({min(depth, len(stage)) for depth in depths})
            depth = Depth(options) if len(options) > 1 else None
            blocks += [ElasticMBConv(*next(inputs), kernels, expansions, depth, place) for place in range(len(stage))]
        super().__init__(largest, blocks, num_classes, in_chans, dropout)
        self.largest, self.kernels, self.expansions, self.depths = largest, kernels, expansions, depths
        self.bn_eps = bn_eps
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = bn_eps
        self._take_size(image_size)
        self._keep(self.count_costs())

    def _elastic(self) -> dict[str, ElasticMBConv]:
        return {f"blocks.{at}": block for at, block in enumerate(self.blocks) if isinstance(block, ElasticMBConv)}

    def _gate_names(self) -> dict[nn.Module | None, str]:
        return {gate: name for name, gate in self.gates().items()}

    def route(self, kernels: Any = None, expansions: Any = None, depths: Any = None) -> dict[str, int]:
        """The route of one network, for `router.replay` or `zoo.extract`. What is left out is the largest.

        Args:
            kernels, expansions: one value for all, or one for each elastic block, whether it runs or not.
            depths: one value for all, or one for each stage. A stage with fewer blocks than that runs them all.
        """
        blocks, route = self._elastic(), {}
        for gate, given, options in (("kernel", kernels, self.kernels), ("expansion", expansions, self.expansions)):
            values = one_for_each(f"{gate}s", options[-1] if given is None else given, len(blocks), "blocks")
            for at, (name, value) in enumerate(zip(blocks, values, strict=True)):
                route[f"{name}.{gate}"] = index_of(f"{gate}s[{at}]", value, options)
        starts = [at for at, block in enumerate(blocks.values()) if block.place == 0]
        values = one_for_each("depths", self.depths[-1] if depths is None else depths, len(starts), "stages")
        for at, ((start, end), value) in enumerate(zip(pairwise([*starts, len(blocks)]), values, strict=True)):
            own = sorted({min(depth, end - start) for depth in self.depths})
            index_of(f"depths[{at}]", value, sorted({*own, *self.depths}))
            route[f"{list(blocks)[start]}.depth"] = own.index(min(value, end - start))
        return {name: route[name] for name in self.gates()}

    def _running(self, route: Route) -> list[tuple[Any, Block]]:
        """The modules that run on the route, each with the block that it runs as."""
        route, running = self.checked(route), list[tuple[Any, Block]]()
        value: Any = {gate: gate.values[route[name]] for name, gate in self.gates().items()}  # type: ignore[index]
        for module, block in zip(self.blocks, self.largest.blocks, strict=True):
            if not isinstance(module, ElasticMBConv):
                running.append((module, block))
            elif module.depth is None or module.place < value[module.depth]:
                running.append((module, module.sized[value[module.kernel], value[module.expansion]]))
        return running

    def subnet(self, route: Route) -> Network:
        running = self._running(route)
        parts = {name: copy_of(part) for name, part in self.named_children() if name != "blocks"}
        parts["blocks"] = nn.Sequential(*(_copy_as(module, block) for module, block in running))
        architecture = replace(self.largest, blocks=tuple(block for _, block in running))
        return self._network(architecture, parts, bn_eps=self.bn_eps)

    def _places(self) -> list[tuple[Any, Layer]]:
        """Each layer of the largest network, after its module."""
        ends = [self.head] * bool(self.largest.head) + ([self.mix] if self.largest.mix else [])
        modules = [self.stem, *self.blocks, *ends, nn.Sequential(self.global_pool, self.classifier)]
        layers = layers_of(self.largest, self.image_size, self.in_chans, self.num_classes)
        return list(zip(modules, layers, strict=False))

    def _rows(self) -> list[list[Layer | None]]:
        return [[*_sizes_of(module, layer)] for module, layer in self._places()]

    def _modules_by_layer(self) -> dict[Layer, nn.Module]:
        modules = {each: module for module, layer in self._places() for each in _sizes_of(module, layer)}
        return {layer: _copy_as(module, layer.block) for layer, module in modules.items()}

    def _by_layer(self, table: CostTable, costs: dict[Layer, float]) -> CostTable:
        names, terms, fixed = self._gate_names(), list[Any](), 0.0
        for module, layer in self._places():
            if not isinstance(module, ElasticMBConv):
                fixed += costs[layer]
                continue
            gates = [names[module.kernel], names[module.expansion]]
            grid = np.array([costs[each] for each in _sizes_of(module, layer)]).reshape(len(self.kernels), -1)
            if module.depth is not None and module.optional:
                gates, grid = (
                    [names[module.depth], *gates],
                    np.stack([grid * (module.place < d) for d in module.depth.values]),
                )
            terms.append((gates, grid))
        options = {name: gate.num_branches for name, gate in self.gates().items()}
        return replace(table, options=options, terms=[((), fixed), *terms])

    def count_costs(self) -> CostTable:
        """The MACs of its networks. The supernet also spends a few on transforming kernels."""
        return self._macs_by_formula()

    def costs_for(self, shape: tuple[int, ...], unit: str, setup: Setup, seconds: float) -> CostTable | None:
        """For `zoo.price`: by layer, for any square images. Trying routes would take minutes with so many gates."""
        if unit == "parameters":
            counts = {layer: sum(map(torch.numel, m.parameters())) for layer, m in self._modules_by_layer().items()}
            return self._by_layer(CostTable("parameters"), counts)  # type: ignore[arg-type]
        if len(shape) != 4 or shape[1:] != (self.in_chans, shape[2], shape[2]):
            return None
        resized = copy.copy(self)  # It shares the modules.
        resized.image_size, resized.input_size = shape[2], shape[1:]
        if unit == "ms":
            return resized.time_costs(setup, seconds)
        return resized._by_layer(CostTable("macs"), {layer: shape[0] * layer.macs for layer in resized.each_layer()})

    def _calibration_routes(self) -> list[dict[str, int]]:
        """Each gate's option is binomial, so the routes grow evenly from the smallest to the largest."""
        draws, sizes = random.Random("calibration"), np.linspace(0, 1, CALIBRATION_NETWORKS).tolist()
        counts = {name: gate.num_branches for name, gate in self.gates().items()}
        return [
            {name: sum(draws.random() < size for _ in range(n - 1)) for name, n in counts.items()} for size in sizes
        ]

    def _profile_flags(self) -> tuple[str, str]:
        named = (name for name, net in SUPERNETS.items() if Architecture.parse(net.architecture) == self.largest)
        return next(named, "SAVED_FOLDER"), ""

    def sizes(self) -> dict[str, list[float]]:
        """An idle block gets its best options for nothing, so a depth's prior must be that of its blocks at their best.

        Otherwise a search would add a block only after making all others their largest.
        """
        sizes, names, worth = super().sizes(), self._gate_names(), 0.0
        for block in self._elastic().values():
            if block.depth is not None and block.optional:
                rows = sizes[names[block.kernel]], sizes[names[block.expansion]]
                worth += sum(np.ptp(row) ** 0.5 for row in rows) + _BLOCK_ITSELF * min(rows[0]) ** 0.5
            worth *= block.place > 0
            if block.depth is not None and block.place + 1 in block.depth.values:  # A prior is the root of a size.
                sizes[names[block.depth]][block.depth.values.index(block.place + 1)] = 1 + worth**2
        return sizes

    def best_route(self, budget: Budget | float | None = None) -> dict[str, int]:
        """Before any search, as with the authors' weights, the prior of a search shares out the budget."""
        if budget is None or self.merit_offsets:
            return super().best_route(budget)
        prior = {name: np.sqrt(np.array(row) - min(row)) for name, row in self.sizes().items()}
        return self.cost_table.best(prior, self._budget(budget))

    def start_search(self, trained: bool) -> None:
        """Fresh weights start as those of the smallest network, from which the larger ones depart."""
        super().start_search(trained)
        self.keeps_order = trained
        for block in () if trained else self._elastic().values():
            start_as(block.largest, block.part(self.kernels[0], self.expansions[0]))

    def shrinking_routes(self, done: float) -> list[dict[str, int]]:
        """The routes for one step of progressive shrinking, when the share `done` of the training is over.

        The first is the largest, which teaches the others. They are random, among the options that have joined.
        """
        least = self.route(
            shrinking.smallest("kernel", self.kernels, done),
            shrinking.smallest("expansion", self.expansions, done),
            shrinking.smallest("depth", self.depths, done),
        )
        drawn = [self.router.sample() for _ in range(shrinking.students(done))]
        return [self.route(), *({name: max(route[name], least[name]) for name in least} for route in drawn)]

    def before_shrinking_step(self, previous_done: float, done: float, optimizer: torch.optim.Optimizer) -> None:
        """As a smaller expansion ratio joins, gives it the most important channels of the next larger one."""
        before, now = (shrinking.smallest("expansion", self.expansions, share) for share in (previous_done, done))
        if now < before and not self.keeps_order:
            for block in self._elastic().values():
                sort_channels(block.largest, block.part(self.kernels[-1], before), optimizer)

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        elastic = {name: list(getattr(self, name)) for name in ("kernels", "expansions", "depths")}
        fixed = {"image_size": self.image_size, "dropout": self.dropout.p, "bn_eps": self.bn_eps}
        return {"architecture": str(self.largest)} | elastic | fixed


def _sizes_of(module: nn.Module, layer: Layer) -> list[Layer]:
    """The layers that a module can run as, by kernel size and then by expansion ratio."""
    if not isinstance(module, ElasticMBConv):
        return [layer]
    place = layer.place.partition(",")[0]
    return [Layer.of_block(b, layer.in_size, layer.in_width, f"{place}, {label(b)}") for b in module.sized.values()]


def _copy_as(module: nn.Module, block: Any) -> nn.Module:
    return module.narrowed(block) if isinstance(module, ElasticMBConv) else copy_of(module)


def once_for_all(
    architecture: str = MBV3_W10,
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    kernels: Sequence[int] = (3, 5, 7),
    expansions: Sequence[float] = (3, 4, 6),
    depths: Sequence[int] = (2, 3, 4),
    image_size: int = 224,
    dropout: float = 0.0,
    bn_eps: float = 1e-5,
    seed: int | None = None,
) -> OnceForAll:
    """The supernet with the widths, strides and activations of `architecture`, which is in its text form."""
    with naming("architecture"):
        parsed = Architecture.parse(architecture)
    kernels, expansions = rising("kernels", Kernel, kernels), rising("expansions", Expansion, expansions)
    depths = rising("depths", Annotated[Int, within(1, MAX_BLOCKS)], depths)
    if expansions[0] == 1:
        raise InputError("expansions must be above 1: a block with expansion 1 has no expanding layer to share")
    sizes = image_size, num_classes, in_chans, dropout, check_number("bn_eps", bn_eps, 1e-12, 1)
    return router.attach(OnceForAll(parsed, kernels, expansions, depths, *sizes), seed)
