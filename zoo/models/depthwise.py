"""A faster backward pass for depthwise convolutions wider than 3 on the CPU.

oneDNN's fast weight gradient refuses such kernels, and its fallback takes 7 to 60 times as long as the forward pass.
The same sums can be had from operations that are fast. All of them are differentiable, so higher derivatives hold.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_STRIP = 3  # The widest kernel on oneDNN's fast path.
_LARGEST_STRIDED = 16  # The side of an input. On larger ones with a stride, PyTorch's own gradient is faster.


def _stock(grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, wanted: int) -> Tensor:
    """PyTorch's gradient of the input (`wanted` 0) or of the weight (1)."""
    mask = [wanted == 0, wanted == 1, False]
    geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], len(weight)
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, mask)[wanted]


def _weight_gradient_in_strips(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """For stride 1: a few columns of the kernel at a time, each from an input that is shifted to suit them."""
    margin, strips = weight.shape[-1] // 2, []
    for index, strip in enumerate(weight.split(_STRIP, -1)):
        left = margin - index * _STRIP
        right = strip.shape[-1] - 1 - left
        if min(left, right) <= -x.shape[-1]:  # These columns meet only padding.
            strips.append(torch.zeros_like(strip))
        else:
            strips.append(_stock(grad, F.pad(x, (left, right, margin, margin)), strip, 1, 0, wanted=1))
    return torch.cat(strips, -1)


def _weight_gradient_as_convolution(grad: Tensor, x: Tensor, kernel: int, stride: int) -> Tensor:
    """Each image's each channel is convolved with its own output's gradient, dilated by the stride."""
    images, channels, height, width = x.shape
    planes = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
    taps = F.conv2d(planes, grad.reshape(-1, 1, *grad.shape[2:]), None, 1, kernel // 2, stride, images * channels)
    return taps[0, :, :kernel, :kernel].reshape(images, channels, 1, kernel, kernel).sum(0)


def _forward(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return F.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))


class _Depthwise(torch.autograd.Function):
    """PyTorch's forward pass, with our backward pass."""

    generate_vmap_rule = True
    forward = staticmethod(_forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.stride = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stride = ctx.saved_tensors, ctx.stride
        kernel, of_input = weight.shape[-1], None
        if stride == 1:
            if ctx.needs_input_grad[0]:
                of_input = _forward(grad, weight.flip(2, 3), 1)
            of_weight = _weight_gradient_in_strips(grad, x, weight)
        else:
            if ctx.needs_input_grad[0]:
                of_input = _stock(grad, x, weight, stride, kernel // 2, wanted=0)
            of_weight = _weight_gradient_as_convolution(grad, x, kernel, stride)
        # Stock DDP compares even the stride of the axis of length 1 with the weight's, and warns if they differ.
        if weight.stride(1) == 1:
            return of_input, of_weight.reshape(-1, kernel, kernel, 1).permute(0, 3, 1, 2), None
        return of_input, of_weight.flatten().view_as(weight), None

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, weight_tangent: Tensor, _: None) -> Tensor:
        x, weight = ctx.saved_tensors
        return _forward(x_tangent, weight, ctx.stride) + _forward(x, weight_tangent, ctx.stride)


def _gains(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """Whether this call of `conv2d` is one that `_Depthwise` computes, and computes faster."""
    kernel = weight.shape[-1]
    return (
        weight.requires_grad
        and (x.ndim == 4 and x.stride(1) == 1 and x.numel() > 0)
        and kernel > _STRIP
        and kernel % 2 == 1
        and bias is None
        and (x.shape[1], *weight.shape) == (groups, groups, 1, kernel, kernel)
        and (padding, dilation) == ((kernel // 2,) * 2, (1, 1))
        and (stride == (1, 1) or (stride == (2, 2) and max(x.shape[2:]) <= _LARGEST_STRIDED))
    )


class _FastDepthwise(TorchFunctionMode):
    """A mode and not a subclass of `nn.Conv2d`, so that hooks, pruning and quantization find the modules they know."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7 and _gains(*args):
            return _Depthwise.apply(args[0], args[1], args[3][0])
        return func(*args, **kwargs or {})


def with_fast_depthwise(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)`, whose depthwise convolutions get the faster backward pass in float32, channels-last, on the CPU.

    Tracers and compilers see PyTorch's own convolution.
    """
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch.jit.is_tracing() or not torch.is_grad_enabled():
        return layer(x)
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return layer(x)
    with _FastDepthwise():
        return layer(x)
