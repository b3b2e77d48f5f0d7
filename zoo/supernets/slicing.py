"""Weight sharing: a smaller layer is the first channels of a larger one, and the centre of its kernel.

The `sliced_` functions run such a part in place, and `narrowed` copies it out as a layer of its own.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.extraction.copying import Copier

_Changes = Mapping[str, Any]  # New tensors and attributes, by their paths in a module.


def centre(weight: Tensor, kernel: int) -> Tensor:
    """The middle `kernel` x `kernel` taps of a convolution's weight."""
    if kernel == weight.shape[-1]:
        return weight
    taps = slice(margin := (weight.shape[-1] - kernel) // 2, margin + kernel)
    return weight[..., taps, taps]


def _first(tensor: Any, count: int, dim: int = 0) -> Any:
    return tensor if tensor is None or tensor.shape[dim] == count else tensor.narrow(dim, 0, count)


def _conv_slice(conv: Any, inputs: int, outputs: int | None, kernel: int | None, weight: Any) -> dict[str, Any]:
    depthwise = conv.groups > 1 and conv.weight.shape[1] == 1
    outputs, kernel = inputs if depthwise else outputs or conv.out_channels, kernel or conv.kernel_size[-1]
    weight = _first(conv.weight if weight is None else weight, outputs)
    margin = (conv.kernel_size[-1] - kernel) // 2
    return {
        "weight": centre(weight if depthwise else _first(weight, inputs // conv.groups, 1), kernel),
        "bias": _first(conv.bias, outputs),
        "padding": tuple(side - margin * step for side, step in zip(conv.padding, conv.dilation, strict=True)),
        "groups": inputs if depthwise else conv.groups,
    }


def sliced_conv(
    conv: nn.Conv2d, x: Tensor, outputs: int | None = None, kernel: int | None = None, weight: Tensor | None = None
) -> Tensor:
    """The convolution on as many channels as `x` has. A depthwise one gives as many, and any other `outputs`.

    A `weight` that was computed from the convolution's own is sliced in its place.
    """
    part = _conv_slice(conv, x.shape[1], outputs, kernel, weight)
    return F.conv2d(x, part["weight"], part["bias"], conv.stride, part["padding"], conv.dilation, part["groups"])


def sliced_linear(linear: nn.Linear, x: Tensor, outputs: int | None = None) -> Tensor:
    outputs = outputs or linear.out_features
    return F.linear(x, _first(_first(linear.weight, outputs), x.shape[-1], 1), _first(linear.bias, outputs))


def _norm_slice(norm: Any, width: int) -> dict[str, Any]:
    return {name: _first(getattr(norm, name), width) for name in ("running_mean", "running_var", "weight", "bias")}


def sliced_norm(norm: Any, x: Tensor) -> Tensor:
    """A BatchNorm or SyncBatchNorm on as many channels as `x` has. The others' statistics stay as they are."""
    if x.shape[1] == norm.num_features:
        return norm(x)
    part = _norm_slice(norm, x.shape[1])
    if type(norm) is nn.BatchNorm2d and norm.momentum is not None and norm.track_running_stats:  # Compiles whole.
        return F.batch_norm(x, **part, training=norm.training, momentum=norm.momentum, eps=norm.eps)
    with changed(norm, part):
        return norm(x)


def owner(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The layer that holds a tensor or an attribute, and its name there."""
    layer, _, name = path.rpartition(".")
    return module.get_submodule(layer), name


@contextmanager
def changed(module: nn.Module, changes: _Changes) -> Iterator[None]:
    """Within this block the module's code sees these tensors and attributes in place of its own."""
    before = []
    try:
        for path, value in changes.items():
            layer, name = owner(module, path)
            # A parameter is found only where no plain attribute has its name, so this hides it and moves nothing.
            before.append((vars(layer), name, {name: vars(layer)[name]} if name in vars(layer) else {}))
            vars(layer)[name] = value
        yield
    finally:
        for attributes, name, old in before:
            attributes.pop(name, None)
            attributes.update(old)


@torch.no_grad()
def copy_with(module: nn.Module, changes: _Changes) -> Any:
    """A copy of the module that has these attributes, and copies of these tensors."""
    copier = Copier(module)
    for path, value in changes.items():
        if isinstance(value, Tensor):
            old, new = getattr(*owner(module, path)), value.clone()
            copier.replace(old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    module = copier.finish()
    for path, value in changes.items():
        if not isinstance(value, Tensor):
            setattr(*owner(module, path), value)
    return module


def narrowed(
    layer: Any, inputs: int, outputs: int | None = None, kernel: int | None = None, weight: Tensor | None = None
) -> Any:
    """A Conv2d, Linear or BatchNorm of its own that computes what `sliced_conv`, `_linear` or `_norm` does."""
    if isinstance(layer, nn.Conv2d):
        part = _conv_slice(layer, inputs, outputs, kernel, weight)
        sizes = {
            "in_channels": inputs,
            "out_channels": len(part["weight"]),
            "kernel_size": (*part["weight"].shape[2:],),
        }
        return copy_with(layer, part | sizes)
    if isinstance(layer, nn.Linear):
        outputs = outputs or layer.out_features
        part = {"weight": layer.weight[:outputs, :inputs], "bias": _first(layer.bias, outputs)}
        return copy_with(layer, part | {"in_features": inputs, "out_features": outputs})
    return copy_with(layer, _norm_slice(layer, inputs) | {"num_features": inputs})


def lend(candidate: nn.Module) -> None:
    """Leaves a candidate's `shared` weights out of state dicts, because another candidate lists them."""
    candidate.register_state_dict_post_hook(_leave_out)
    candidate.register_load_state_dict_pre_hook(_keep_loaded)


def _leave_out(_: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]


def _keep_loaded(candidate: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.update(candidate.shared.state_dict(prefix=f"{prefix}shared.", keep_vars=True))
