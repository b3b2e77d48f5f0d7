"""Times whole networks, and any other modules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo.costs.onnx_export import exporting, input_names, onnx_bytes, open_session
from zoo.costs.setups import Setup, usable_device
from zoo.costs.timing import Chain, Step, interleave, summarise
from zoo.errors import InputError
from zoo.extraction.copying import copy_of
from zoo.util.checks import check_int, check_number, short_repr

_SECONDS = 3.0
MAX_SECONDS = 86_400
MAX_INPUT_VALUES = 1 << 31


@contextmanager
def private_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators, and restores them after: the caller's training depends on them."""
    gpus = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(0)
        yield


def keep_scale(module: nn.Module) -> nn.Module:
    """Initialises the convolutions so that activations do not shrink to subnormal numbers, which are slow."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_uniform_(conv.weight)
    return module.eval()


def placed(value: Any, device: torch.device) -> Any:
    """A copy of an input on the device, in the trainer's memory format."""
    if not isinstance(value, Tensor):
        return value
    layout = torch.channels_last if value.dim() == 4 else torch.preserve_format
    return value.detach().to(device, memory_format=layout, copy=True)


def inputs_for(args: Sequence[Any], setup: Setup) -> list[Any]:
    if setup.runtime == "onnxruntime":
        return [arg.detach().cpu().contiguous().numpy() for arg in args if isinstance(arg, Tensor)]
    return [placed(arg, usable_device(setup)) for arg in args]


def runner(module: nn.Module, args: Sequence[Any], setup: Setup, arena: bool = True) -> tuple[Step, list[Any]]:
    """A function that runs the module on a list of inputs in the setup's runtime, and `args` as such a list."""
    if setup.runtime == "torch":
        return lambda inputs: module(*inputs), list(args)
    with exporting(module, "ONNX"):  # The runtime may lack an operation that the exporter has.
        session = open_session(onnx_bytes(module, args), setup.threads, arena)
    used = {given.name for given in session.get_inputs()}
    places = [(name, at) for at, name in enumerate(input_names(args)) if name in used]
    return lambda inputs: session.run(None, {name: inputs[at] for name, at in places})[0], inputs_for(args, setup)


def as_trained(module: nn.Module, setup: Setup) -> nn.Module:
    """Puts the module on the setup's device, in eval mode, with the trainer's memory format."""
    module = module.to(usable_device(setup)).eval()
    for weight in module.parameters():  # Module.to would refuse a module that also has 5-dimensional weights.
        if weight.dim() == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return module


def step_for(module: nn.Module, args: Sequence[Any], setup: Setup) -> Step:
    """A function that runs the module, which it takes over, on `inputs_for(args)`."""
    return runner(as_trained(module, setup), args, setup)[0]


def random_batch(batch_size: int, input_shape: Sequence[int]) -> Tensor:
    if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
        raise InputError(
            f"input_shape must be (channels, height, width), with no batch size; not {short_repr(input_shape)}"
        )
    shape = torch.Size([batch_size, *(check_int("each of input_shape", side, 1, 1 << 20) for side in input_shape)])
    if shape.numel() > MAX_INPUT_VALUES:
        raise InputError(f"a batch of shape {tuple(shape)} holds more than the limit of {MAX_INPUT_VALUES:,} values")
    return torch.randn(shape, generator=torch.Generator().manual_seed(batch_size), device="cpu", dtype=torch.float32)


def measure_modules(
    modules: Sequence[tuple[nn.Module, Tensor | Sequence[Any]]],
    setup: Setup | None = None,
    *,
    seconds: float = _SECONDS,
) -> list[float]:
    """The ms of a copy of each `(module, example_args)`, in float32, interleaved. The arguments set the batch size.

    They run in turn for `seconds` in all, or for up to ten times as long if that gives each fewer than 30 turns.
    """
    setup, seconds = setup or Setup(), check_number("seconds", seconds, 0, MAX_SECONDS)
    for index, pair in enumerate(modules):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], nn.Module):
            raise InputError(f"item {index} must be a module and its example arguments, not {short_repr(pair)}")
        if hasattr(pair[0], "forward_early") and pair[0].thresholds:
            raise InputError("with early exits, latency depends on the images: see zoo evaluate, or time its .model")
    return measure_in_place(((copy_of(module), args) for module, args in modules), setup, seconds)


def measure_in_place(
    modules: Iterable[tuple[nn.Module, Tensor | Sequence[Any]]], setup: Setup, seconds: float
) -> list[float]:
    """As `measure_modules`, but takes the modules over: copying a small network takes longer than timing it."""
    chains: list[Chain] = []
    with private_randomness(usable_device(setup)):
        for index, (module, given) in enumerate(modules):
            args = (given,) if isinstance(given, Tensor) else tuple(given)
            args = tuple(arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)
            chains.append((inputs_for(args, setup), [(index, step_for(module.float(), args, setup))]))
        results = summarise(interleave(lambda _: chains, setup, seconds)) if chains else {}
    return [results[index].ms for index in range(len(chains))]


def measure(
    network: nn.Module, input_shape: Sequence[int], setup: Setup | None = None, *, seconds: float = _SECONDS
) -> float:
    """The ms of a copy of the network, in float32, for one batch. `input_shape` is (channels, height, width)."""
    setup = setup or Setup()
    batch = random_batch(setup.batch_size, input_shape)
    return measure_modules([(network, batch)], setup, seconds=seconds)[0]
