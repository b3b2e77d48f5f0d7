"""The ProxylessNAS supernet: a choice of MBConv blocks at every layer of a space."""

import copy
import json
import random
import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

import router
from zoo.costs import CostTable, Route, Setup
from zoo.costs.calibration import time_pieces
from zoo.costs.layers import key_of, layer_times
from zoo.costs.measuring import as_trained, keep_scale, placed
from zoo.costs.setups import usable_device
from zoo.errors import InputError
from zoo.extraction.copying import copy_of
from zoo.extraction.fixing import fix_gates
from zoo.models.layers import Layer, label, layers_of
from zoo.models.mbconv import MBConv, build_block
from zoo.models.network import MBConvNetwork, Network
from zoo.models.space import SPACES, Slot, Space
from zoo.supernets.base import Output, Supernet
from zoo.util.checks import MAX_IMAGE_SIZE, check_int

CALIBRATION_NETWORKS = 16


class Proxyless(MBConvNetwork, Supernet):
    """The paper's supernet. Each candidate holds its own shortcut, so the zero candidate is a free identity.

    Its times are kept by layer, so that one table serves every space whose layers it holds.
    """

    registered_as = "proxyless"
    search_defaults = {"optimizer": "adamw"}  # noqa: RUF012

    def __init__(self, space: Space, image_size: int, num_classes: int, in_chans: int, dropout: float = 0.0) -> None:
        outline = space.architecture([0] * len(space.slots))
        blocks: list[nn.Module] = [MBConv(space.stem, outline.blocks[0])] if space.first else []
        blocks += [router.Choice(self._candidates(slot)) for slot in space.slots]
        super().__init__(outline, blocks, num_classes, in_chans, dropout)
        self.space, self.image_size = space, check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self.input_size = self.pretrained_cfg["input_size"] = (self.in_chans, self.image_size, self.image_size)
        if space.candidates:
            self._check_shapes()
            self.price(None)
        else:  # Nothing has been edited yet, so formulas give what counting would take seconds to.
            self._keep(self._by_layer(CostTable("macs"), {layer: layer.macs for layer in self.each_layer()}))

    @staticmethod
    def _candidates(slot: Slot) -> list[nn.Module]:
        return [build_block(slot.in_width, block) if block else nn.Identity() for block in slot.candidates]

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def labels(self) -> dict[str, list[str]]:
        return {slot.name: [label(block) for block in slot.candidates] for slot in self.space.slots}

    def subnet(self, route: Route) -> Network:
        route = self.checked(route)
        with torch.device("meta"):  # Draws no random numbers. Its layers then give way to copies of ours.
            network = Network(self.space.architecture([*route.values()]), self.num_classes, self.in_chans)
        for name, part in fix_gates(self, route).named_children():
            setattr(network, name, part)
        places = network.architecture.places()
        network.blocks = nn.Sequential(*(block for block, place in zip(network.blocks, places, strict=True) if place))
        network.pretrained_cfg = copy.deepcopy(self.pretrained_cfg)
        return network.train(self.training)

    def _rows(self) -> list[list[Layer | None]]:
        return self.space.layers(self.image_size, self.in_chans, self.num_classes)

    def each_layer(self) -> list[Layer]:
        return [layer for row in self._rows() for layer in row if layer]

    def _modules_by_layer(self) -> dict[Layer, nn.Module]:
        """A copy of what stands at each layer."""
        last = nn.Sequential(self.global_pool, self.classifier)
        rows = [getattr(part, "candidates", [part]) for part in (self.stem, *self.blocks, self.head, last)]
        pairs = (pair for row in zip(self._rows(), rows, strict=False) for pair in zip(*row, strict=True))
        parts = {layer: part for layer, part in pairs if layer}
        return {
            layer: part.extracted() if hasattr(part, "extracted") else copy_of(part) for layer, part in parts.items()
        }

    @torch.no_grad()
    def _check_shapes(self) -> None:
        for layer, module in self._modules_by_layer().items():
            wanted = (1, layer.width, layer.size, layer.size)
            if (
                layer.block
                and layer.block.name
                and (made := module.eval()(torch.zeros(1, *layer.in_shape)).shape) != wanted
            ):
                raise InputError(f"the candidate at {layer} must give the shape {wanted}, not {tuple(made)}")

    def _by_layer(self, table: CostTable, costs: dict[Layer, float]) -> CostTable:
        rows = [[costs[layer] if layer else 0.0 for layer in row] for row in self._rows()]
        start, stop = (start := 2 if self.space.first else 1), start + len(self.space.slots)
        choices = dict(zip(self.gates(), rows[start:stop], strict=True))
        fixed = (), sum(cost for (cost,) in rows[:start] + rows[stop:])
        return replace(
            table, options={name: len(row) for name, row in choices.items()}, terms=[fixed, *choices.items()]
        )

    def adopt_costs(self, table: CostTable) -> CostTable:
        if not table.layers:
            return super().adopt_costs(table)
        own = {key.name: value for key in fields(self.space) if (value := getattr(self.space, key.name)) != key.default}
        flags = f"--image-size {self.image_size} --in-chans {self.in_chans} --num-classes {self.num_classes} "
        flags += f"--space {self._space_name() or shlex.quote(json.dumps(own))}"
        times, note = layer_times(table, self.each_layer(), flags)
        return self._by_layer(replace(table, note=note), times)

    def time_costs(self, setup: Setup, seconds: float) -> CostTable:
        def piece(module: nn.Module, shape: Sequence[int]) -> tuple[nn.Module, list[Tensor]]:
            x = placed(torch.randn(setup.batch_size, *shape), usable_device(setup))
            return as_trained(keep_scale(module.float()), setup), [x]

        def paths(order: random.Random) -> list[list[str]]:
            shuffled = [order.sample(row, len(row)) for row in rows]
            return [[row[turn % len(row)] for row in shuffled] for turn in range(max(map(len, rows)))]

        rows = [[key_of(layer) for layer in row if layer] for row in self._rows()]
        pieces = {key_of(layer): piece(module, layer.in_shape) for layer, module in self._modules_by_layer().items()}
        networks = [self.subnet(dict(zip(self.gates(), path, strict=True))) for path in calibration_paths(self.space)]
        layers = [layers_of(net.architecture, self.image_size, self.in_chans, self.num_classes) for net in networks]
        wholes = [(piece(net, self.input_size), [*map(key_of, own)]) for net, own in zip(networks, layers, strict=True)]
        times, table = time_pieces(pieces, paths, wholes, setup, seconds)
        return self.adopt_costs(replace(table, layers=times))

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if hasattr(self, "cost_table") and self.cost_table.unit == "macs":  # A measured table knows only the old one.
            self.price(None)

    def start_search(self, trained: bool) -> None:
        super().start_search(trained)
        if not trained:
            self.init_paths_equal()

    @torch.no_grad()
    def init_paths_equal(self) -> None:
        """Makes all routes of a fresh supernet compute the same function, from which each can then depart.

        Otherwise every step meets unrelated features, and a short search is over before the network has learnt.
        """
        for choice in self.gates().values():
            blocks = [candidate for candidate in choice.modules() if isinstance(candidate, MBConv)]
            for block in blocks:
                if block.residual:
                    block.get_parameter("project.bn.weight").zero_()
                else:
                    alike = [other for other in blocks if type(other.expand) is type(block.expand)]
                    _embed(min(alike, key=lambda other: other.get_parameter("depthwise.conv.weight").numel()), block)

    def _space_name(self) -> str | None:
        return next((name for name, space in SPACES.items() if space == self.space), None)

    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""
        space = self._space_name() or self.space.to_dict()
        return {"space": space, "image_size": self.image_size, "dropout": self.dropout.p}


def calibration_paths(space: Space) -> list[list[int]]:
    """The cheapest and the costliest network, and random ones from shallow to deep, so that no cost extrapolates."""
    draws, count = random.Random("calibration"), CALIBRATION_NETWORKS - 2
    sizes = [[block.weights(slot.in_width) if block else 0 for block in slot.candidates] for slot in space.slots]
    paths = [[row.index(pick(row)) for row in sizes] for pick in (min, max)]
    for index in range(count):
        paths.append(path := [])
        for slot in space.slots:
            zero = None in slot.candidates and draws.random() < index / (count - 1)
            path.append(draws.choice([i for i, block in enumerate(slot.candidates) if (block is None) == zero]))
    return paths


def _embed(small: MBConv, block: MBConv) -> None:
    """Gives a block the function of one with fewer channels or a smaller kernel. The extra weights start at zero."""
    if small is block:
        return
    old, new = dict(small.named_parameters()), dict(block.named_parameters())
    mid, _, kernel, _ = old["depthwise.conv.weight"].shape
    if "expand.conv.weight" in old:
        new["expand.conv.weight"][:mid] = old["expand.conv.weight"]
    margin = (new["depthwise.conv.weight"].shape[-1] - kernel) // 2
    new["depthwise.conv.weight"][:mid] = nn.functional.pad(old["depthwise.conv.weight"], [margin] * 4)
    new["project.conv.weight"].zero_()[:, :mid] = old["project.conv.weight"]
