"""A block's inner widths, or axes: which tensors each runs through, how to sort its channels, and how to prune it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.layers import BlurPool2d, ConvNormAct, GlobalResponseNormMlp, Mlp
from timm.layers.grn import GlobalResponseNorm
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

from zoo.supernets.elastic.rules import attention_of, elastic_rule
from zoo.supernets.slicing import owner

_SQUEEZES = {SqueezeExcite: ("conv_reduce", "conv_expand"), SqueezeExcitation: ("fc1", "fc2")}
_INPUTS, _OUTPUTS = ("in_channels", "in_features"), ("out_channels", "out_features")


@dataclass
class Axis:
    """`size` channels inside a block, which are kept or pruned in groups of `unit`, such as a head.

    `tensors` has the path of each tensor that they run through, the dimension, and how many times the axis repeats
    along it, as in a fused qkv. `attributes` has the paths of the numbers that shrink with the axis. `producer`,
    `norm`, `consumer` and `next_norm` are the paths of the layers from which the channels' importance is judged.
    """

    size: int
    producer: str
    unit: int = 1
    tensors: list[tuple[str, int, int]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    norm: str = ""
    consumer: str = ""
    next_norm: str = ""

    def add_outputs(self, path: str, layer: nn.Module, attributes: Sequence[str] = _OUTPUTS, repeats: int = 1) -> None:
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        self.tensors += [(f"{path}.{name}", 0, repeats) for name, tensor in tensors if tensor.ndim]
        self.attributes += [f"{path}.{name}" for name in attributes if hasattr(layer, name)]

    def add_inputs(self, path: str, layer: nn.Module) -> None:
        self.tensors.append((f"{path}.weight", 1, 1))
        self.attributes += [f"{path}.{name}" for name in _INPUTS if hasattr(layer, name)]


def _leaves(block: nn.Module, paths: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """The layers that hold tensors, with containers opened."""
    for path in paths:
        layer = block.get_submodule(path)
        if isinstance(layer, nn.Sequential | ConvNormAct | Mlp | GlobalResponseNormMlp):
            yield from _leaves(block, [f"{path}.{name}" for name, _ in layer.named_children()])
        elif [*layer.parameters(), *layer.buffers()]:
            yield path, layer


def _is_plain(layer: nn.Module) -> bool:
    """Whether all of its parameters are its own: none in an activation, an adapter or a parametrization."""
    return len(list(layer.parameters())) == len(list(layer.parameters(recurse=False)))


def _pass_through(axis: Axis, path: str, layer: Any) -> bool:
    """Adds a layer that keeps the channels apart to the axis. False for a layer that is not known to."""
    if names := _SQUEEZES.get(type(layer)):
        axis.add_inputs(f"{path}.{names[0]}", getattr(layer, names[0]))
        axis.add_outputs(f"{path}.{names[1]}", getattr(layer, names[1]))
    elif not _is_plain(layer):
        return False
    elif isinstance(layer, nn.Conv2d) and layer.in_channels == layer.out_channels:
        axis.unit = math.lcm(axis.unit, axis.size // layer.groups)
        axis.add_outputs(path, layer, (*_INPUTS, *_OUTPUTS, "groups"))
    elif getattr(layer, "running_var", None) is not None:
        axis.norm = path
        axis.add_outputs(path, layer, ["num_features"])
    elif isinstance(layer, nn.LayerNorm | GlobalResponseNorm | BlurPool2d):
        axis.add_outputs(path, layer, ["normalized_shape", "channels"])
    else:
        return False
    return True


def _chain_axes(block: nn.Module, paths: Sequence[str]) -> list[Axis]:
    """An axis runs from the outputs of one dense layer to the inputs of the next."""
    axes: list[Axis] = []
    axis = None
    for path, layer in _leaves(block, paths):
        if isinstance(layer, nn.Conv2d | nn.Linear) and getattr(layer, "groups", 1) == 1 and _is_plain(layer):
            if axis:
                axis.add_inputs(path, layer)
                axis.consumer = path
                axes.append(axis)
            axis = Axis(len(layer.weight), path)
            axis.add_outputs(path, layer)
        elif axis and not _pass_through(axis, path, layer):
            axis = None
        elif axis and axes and axes[-1].consumer == axis.producer:
            axes[-1].next_norm = axes[-1].next_norm or axis.norm
    return axes


def _heads_axis(block: nn.Module, path: str) -> list[Axis]:
    attention: Any = block.get_submodule(path)
    axis = Axis(attention.attn_dim, f"{path}.qkv", attention.head_dim, consumer=f"{path}.proj")
    axis.attributes += [f"{path}.num_heads", f"{path}.attn_dim"]
    axis.add_outputs(axis.producer, attention.qkv, repeats=3)
    axis.add_inputs(axis.consumer, attention.proj)
    if getattr(attention, "gate", None) is not None:
        axis.add_outputs(f"{path}.gate", attention.gate)
    passes = all(_pass_through(axis, *leaf) for leaf in _leaves(block, [f"{path}.norm"]))
    return [axis] if passes and _is_plain(attention.qkv) and _is_plain(attention.proj) else []


def axes_of(block: nn.Module) -> list[Axis]:
    """The block's axes: its heads first, if it has any. Those that pass through an unknown layer are left out."""
    if (rule := elastic_rule(block)) is None:
        return []
    heads = _heads_axis(block, path) if (path := attention_of(block)) else []
    return heads + _chain_axes(block, [name for name in rule.chain.split() if getattr(block, name, None) is not None])


def _gain(norm: Any) -> Tensor:
    """The factor by which a BatchNorm multiplies each channel in eval mode."""
    return (1 if norm.weight is None else norm.weight.float()) * (norm.running_var.float() + norm.eps).rsqrt()


def _importance(block: nn.Module, axis: Axis) -> Tensor:
    """How much each channel moves the next layer's output: its standard deviation, times the weights that read it.

    BatchNorm records a channel's distribution, which is taken as normal and then rectified. Without one, the norm of
    the weights that make the channel stands in.
    """
    layer: Any = block.get_submodule
    if axis.norm:
        norm = layer(axis.norm)
        quantiles = torch.special.ndtri(torch.linspace(0.005, 0.995, 100, device=norm.running_var.device))
        values = quantiles[:, None] * _gain(norm) * norm.running_var.float().sqrt()
        deviation = (values if norm.bias is None else values + norm.bias.float()).relu().std(0)
    else:
        deviation = layer(axis.producer).weight[-axis.size :].float().flatten(1).norm(dim=1)  # Of a qkv, the values.
    readers = layer(axis.consumer).weight.float().transpose(0, 1)
    if axis.next_norm:
        readers = readers.movedim(1, -1) * _gain(layer(axis.next_norm))
    return deviation * readers.flatten(1).norm(dim=1)


@torch.no_grad()
def sort_channels(block: nn.Module, axes: Sequence[Axis]) -> None:
    """Puts each axis's most important units first, in place. The block computes what it did."""
    for axis in axes:
        scores = _importance(block, axis).square().view(-1, axis.unit).sum(1)
        units = scores.argsort(descending=True, stable=True)
        order = (units[:, None] * axis.unit + torch.arange(axis.unit, device=units.device)).flatten()
        for path, dim, repeats in axis.tensors:
            tensor = getattr(*owner(block, path))
            tensor.copy_(tensor.unflatten(dim, (repeats, -1)).index_select(dim + 1, order).flatten(dim, dim + 1))


def sliced(block: nn.Module, axes: Sequence[Axis], widths: Sequence[int]) -> dict[str, Any]:
    """The tensors and the attributes that change when each axis keeps its first channels, by path."""
    tensors: dict[str, Tensor] = {}
    attributes: dict[str, Any] = {}
    for axis, width in zip(axes, widths, strict=True):
        if width == axis.size:
            continue
        for path, dim, repeats in axis.tensors:
            tensor = tensors[path] if path in tensors else getattr(*owner(block, path))
            if repeats == 1:
                tensors[path] = tensor.narrow(dim, 0, width)
            else:
                tensors[path] = tensor.unflatten(dim, (repeats, -1)).narrow(dim + 1, 0, width).flatten(dim, dim + 1)
        for path in axis.attributes:
            value = getattr(*owner(block, path))
            attributes[path] = (width,) if isinstance(value, tuple) else value and value * width // axis.size
    return tensors | attributes


def rounded_width(axis: Axis, share: float) -> int:
    """The nearest whole number of units that is a multiple of 16, or of 8 on a narrow axis: vector units want these."""
    step = math.lcm(axis.unit, 16 if axis.size >= 64 else 8)
    return axis.size if share == 1 else min(axis.size, step * max(1, int(axis.size * share / step + 0.5)))
