"""What the supernets of MBConv layers share: their times are kept by layer, under each layer's shape."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zoo.costs import CostTable, Setup
from zoo.costs.calibration import time_pieces
from zoo.costs.layers import key_of, layer_times
from zoo.costs.measuring import as_trained, keep_scale, placed
from zoo.costs.setups import usable_device
from zoo.models.architecture import Architecture
from zoo.models.layers import Layer, layers_of
from zoo.models.network import MBConvNetwork, Network
from zoo.supernets.base import Output, Supernet
from zoo.util.checks import MAX_IMAGE_SIZE, check_int

CALIBRATION_NETWORKS = 16


class Layered(MBConvNetwork, Supernet, ABC):
    """A supernet whose routes are `Network`s. A table from `zoo profile` serves any whose layers it holds."""

    registered_as: str
    search_defaults = {"optimizer": "adamw"}  # noqa: RUF012

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The JSON-able keywords that build this supernet again."""

    @abstractmethod
    def _rows(self) -> list[list[Layer | None]]:
        """For each place from the stem to the classifier, the layers that can stand there."""

    @abstractmethod
    def _modules_by_layer(self) -> dict[Layer, nn.Module]:
        """A copy of what stands at each layer."""

    @abstractmethod
    def _by_layer(self, table: CostTable, costs: dict[Layer, float]) -> CostTable:
        """The table, with the terms that follow from these costs."""

    @abstractmethod
    def _calibration_routes(self) -> list[dict[str, int]]:
        """`CALIBRATION_NETWORKS` routes, from the cheapest to the costliest."""

    @abstractmethod
    def _profile_flags(self) -> tuple[str, str]:
        """The `--model` by which `zoo profile` knows it, and any flags beside those for the images and classes."""

    def _take_size(self, image_size: int) -> None:
        self.image_size = check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self.input_size = self.pretrained_cfg["input_size"] = (self.in_chans, self.image_size, self.image_size)

    def _network(self, architecture: Architecture, parts: dict[str, nn.Module], **options: Any) -> Network:
        """A network whose stem, blocks and other children are `parts`."""
        with torch.device("meta"):  # Draws no random numbers.
            network = Network(architecture, self.num_classes, self.in_chans, **options)
        for name, part in parts.items():
            setattr(network, name, part)
        network.pretrained_cfg = copy.deepcopy(self.pretrained_cfg)
        if hasattr(self, "zoo_recipe"):  # So that inherited weights are saved with their credit.
            network.zoo_recipe = self.zoo_recipe
        return network.train(self.training)

    def forward(self, x: Tensor) -> Output:
        return self.priced(super().forward(x))

    def each_layer(self) -> list[Layer]:
        return [layer for row in self._rows() for layer in row if layer]

    def _macs_by_formula(self) -> CostTable:
        return self._by_layer(CostTable("macs"), {layer: layer.macs for layer in self.each_layer()})

    def adopt_costs(self, table: CostTable) -> CostTable:
        if not table.layers:
            return super().adopt_costs(table)
        name, more = self._profile_flags()
        sizes = f"--image-size {self.image_size} --in-chans {self.in_chans} --num-classes {self.num_classes}"
        times, note = layer_times(table, self.each_layer(), f"--model {name} {sizes} {more}".rstrip())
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
        networks = [self.subnet(route) for route in self._calibration_routes()]
        layers = [layers_of(net.architecture, self.image_size, self.in_chans, self.num_classes) for net in networks]
        wholes = [(piece(net, self.input_size), [*map(key_of, own)]) for net, own in zip(networks, layers, strict=True)]
        times, table = time_pieces(pieces, paths, wholes, setup, seconds)
        return self.adopt_costs(replace(table, layers=times))

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if hasattr(self, "cost_table") and self.cost_table.unit == "macs":  # A measured table knows only the old one.
            self.price(None)
