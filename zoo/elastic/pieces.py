"""An elastic model taken apart for pricing: each candidate as a plain module, and the layers around the blocks."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo.costs.measuring import random_batch
from zoo.elastic.blocks import ElasticBlock, cut
from zoo.errors import InputError
from zoo.util.checks import one_line

# What `router.attach` stores on a module that holds a gate.
_ROUTER_ATTRIBUTES = ("forward", "_router_entries")


def with_blocks(model: nn.Module, blocks: Mapping[str, nn.Module]) -> Any:
    """A copy of the model in which these modules themselves stand where the elastic blocks did."""
    memo: dict[int, Any] = {id(model.get_submodule(name)): block for name, block in blocks.items()}
    routed = {name: vars(module) for name, module in model.named_modules() if "_router_entries" in vars(module)}
    memo |= {id(own[key]): None for own in routed.values() for key in _ROUTER_ATTRIBUTES}
    network = copy.deepcopy(model, memo)
    for name in routed:
        for key in _ROUTER_ATTRIBUTES:
            del vars(network.get_submodule(name))[key]
    return network


class _Gap(nn.Module):
    """Stands where a block did. It keeps its input, and returns the `output` that it was given."""

    input: Tensor
    output: Tensor

    def forward(self, x: Tensor) -> Tensor:
        self.input = x
        return self.output


class Frame(nn.Module):
    """The layers around the blocks. From the images and each block's output, it gives the logits and their inputs."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.gaps = [_Gap() for _ in names]
        self.model = with_blocks(model, dict(zip(names, self.gaps, strict=True)))

    def forward(self, images: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        for gap, output in zip(self.gaps, outputs, strict=True):
            gap.output = output
        return self.model(images), *(vars(gap).pop("input") for gap in self.gaps)


@dataclass
class Piece:
    """A candidate and an input for it. Pieces with the same `key` differ only in their weights."""

    module: nn.Module
    example: Tensor
    key: str

    @property
    def is_empty(self) -> bool:
        return isinstance(self.module, nn.Sequential) and not len(self.module)


def _plain(module: nn.Module) -> Any:
    return module.to("cpu", torch.float32).eval().requires_grad_(False)


class Pieces:
    """Copies in float32 on the CPU: `rows` has each block's candidates by label, and `frame` the rest of the model."""

    def __init__(self, model: nn.Module, input_size: Sequence[int], batch_size: int = 1) -> None:
        blocks = {name: block for name, block in model.named_modules() if isinstance(block, ElasticBlock)}
        modules = {name: [_plain(cut(block.block, each)) for each in block.widths] for name, block in blocks.items()}
        self.input_size, self.images = tuple(input_size), random_batch(batch_size, input_size)
        self.frame = _plain(Frame(model, list(blocks)))
        self.names = list(blocks)
        calls = self._trace({name: row[0] for name, row in modules.items()})
        self.outputs = [calls[name][1] for name in blocks]
        self.rows = {
            name: {
                candidate.extra_repr(): Piece(module, calls[name][0], f"{calls[name][0].shape} {module}")
                for candidate, module in zip(block.candidates, modules[name], strict=True)
            }
            for name, block in blocks.items()
        }

    def network(self, modules: Sequence[nn.Module]) -> nn.Module:
        """A whole network around these candidates, which it shares."""
        return with_blocks(self.frame.model, dict(zip(self.names, modules, strict=True)))

    def _trace(self, modules: Mapping[str, nn.Module]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each block's input and output."""
        calls: dict[str, tuple[Tensor, Tensor]] = {}
        hooks = [
            module.register_forward_hook(lambda _, args, y, name=name: calls.update({name: (args[0], y.clone())}))
            for name, module in modules.items()
        ]
        try:
            with torch.no_grad():
                output = self.network(list(modules.values()))(self.images)
        except (RuntimeError, AssertionError, ValueError) as error:
            size = "x".join(map(str, self.input_size))
            raise InputError(f"the model cannot take {size} images ({one_line(error)}); give an image_size") from error
        for hook in hooks:
            hook.remove()
        if not isinstance(output, Tensor) or len(calls) < len(modules):
            raise InputError("make_elastic takes a classifier that runs all its blocks, and returns one tensor")
        return calls
