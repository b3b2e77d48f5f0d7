"""Counts the multiply-adds of any module."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def counting_macs(model: nn.Module) -> Iterator[FlopCounterMode]:
    """PyTorch's counter, without the fused kernels of attention and recurrence, which it cannot see into."""
    with ExitStack() as stack, torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        with FlopCounterMode(display=False) as counter:
            yield counter


def count_macs(model: nn.Module, input_shape: Sequence[int]) -> int:
    """Of the convolutions and matrix products for one image. Puts the model in eval mode."""
    device = next((weight.device for weight in model.parameters()), None)
    with counting_macs(model) as counter:
        weights = {name: weight.detach() for name, weight in model.named_parameters()}  # Or its tracker raises.
        torch.func.functional_call(model.eval(), weights, torch.zeros(1, *input_shape, device=device))
    return counter.get_total_flops() // 2
