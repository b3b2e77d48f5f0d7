"""Times whole networks, and any other modules."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.latency.setups import Setup, usable_device
from zoo.latency.statistic import summarise
from zoo.latency.steps import inputs_for, private_randomness, step_for
from zoo.latency.timing import Chain, interleave
from zoo.util.checks import number, show, whole

_SECONDS = 3.0
MAX_SECONDS = 86_400
MAX_INPUT_VALUES = 1 << 31


def random_batch(batch_size: int, input_shape: Sequence[int]) -> Tensor:
    if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
        raise InputError(f"input_shape must be (channels, height, width), with no batch size; not {show(input_shape)}")
    shape = torch.Size([batch_size, *(whole("each of input_shape", side, 1, 1 << 20) for side in input_shape)])
    if shape.numel() > MAX_INPUT_VALUES:
        raise InputError(f"a batch of shape {tuple(shape)} holds more than the limit of {MAX_INPUT_VALUES:,} values")
    return torch.randn(shape, generator=torch.Generator().manual_seed(batch_size), device="cpu", dtype=torch.float32)


def measure_modules(
    modules: Sequence[tuple[nn.Module, Tensor | Sequence[Any]]],
    setup: Setup | None = None,
    *,
    seconds: float = _SECONDS,
) -> list[float]:
    """The ms of a copy of each `(module, example_args)`, interleaved. The arguments set the batch size."""
    setup, seconds = setup or Setup(), number("seconds", seconds, 0, MAX_SECONDS)
    chains: list[Chain] = []
    with private_randomness(usable_device(setup)):
        for index, pair in enumerate(modules):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], nn.Module):
                raise InputError(f"item {index} must be a module and its example arguments, not {show(pair)}")
            args = (pair[1],) if isinstance(pair[1], Tensor) else tuple(pair[1])
            chains.append((inputs_for(args, setup), [(index, step_for(copy.deepcopy(pair[0]), args, setup))]))
        results = summarise(interleave(lambda _: chains, setup, seconds)) if chains else {}
    return [results[index].ms for index in range(len(chains))]


def measure(
    network: nn.Module, input_shape: Sequence[int], setup: Setup | None = None, *, seconds: float = _SECONDS
) -> float:
    """The ms of a copy of the network, in float32, for one batch. `input_shape` is (channels, height, width)."""
    setup = setup or Setup()
    batch = random_batch(setup.batch_size, input_shape)
    if any(weight.dtype != torch.float32 for weight in network.parameters()):
        network = copy.deepcopy(network).float()
    return measure_modules([(network, batch)], setup, seconds=seconds)[0]
