"""Counts the multiply-adds of any module."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_macs(model: nn.Module, input_shape: Sequence[int]) -> int:
    """Of the convolutions and matrix products for one image. Puts the model in eval mode."""
    device = next((weight.device for weight in model.parameters()), None)
    fused = torch.backends.mha.get_fastpath_enabled()
    try:  # The counter cannot see into the fused kernels of attention.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            weights = {name: weight.detach() for name, weight in model.named_parameters()}  # Or its tracker raises.
            torch.func.functional_call(model.eval(), weights, torch.zeros(1, *input_shape, device=device))
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return counter.get_total_flops() // 2
