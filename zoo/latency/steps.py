"""Turns modules and their inputs into something that can be timed in a runtime."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo.latency.onnx_export import onnx_bytes, open_session
from zoo.latency.setups import Setup, usable_device
from zoo.latency.timing import Step


@contextmanager
def private_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Modules draw their first weights from the global generators, which the caller's training depends on."""
    gpus = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(0)
        yield


def keep_scale(module: nn.Module) -> nn.Module:
    """Untrained BatchNorm lets activations shrink layer by layer, and subnormal numbers are slow to compute with."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_uniform_(conv.weight)
    return module.eval()


def _placed(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    layout = torch.channels_last if value.dim() == 4 else torch.preserve_format
    return value.detach().to(device, memory_format=layout, copy=True)


def inputs_for(args: Sequence[Any], setup: Setup) -> list[Any]:
    if setup.runtime == "onnxruntime":
        return [arg.detach().cpu().contiguous().numpy() for arg in args if isinstance(arg, Tensor)]
    return [_placed(arg, usable_device(setup)) for arg in args]


def step_for(module: nn.Module, args: Sequence[Any], setup: Setup, chained: bool = False) -> Step:
    """Takes the module over. A `chained` step takes and gives one tensor; any other takes `inputs_for(args)`."""
    if setup.runtime == "onnxruntime":
        # With an arena of its own, each layer would write to memory that is in no cache.
        session = open_session(onnx_bytes(module, args), setup.threads, arena=not chained)
        names = [given.name for given in session.get_inputs()]
        if chained:
            return lambda x: session.run(None, {names[0]: x})[0]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    module = module.to(usable_device(setup)).eval()
    for weight in module.parameters():  # Module.to would refuse a module that also has 5-dimensional weights.
        if weight.dim() == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return module if chained else lambda inputs: module(*inputs)
