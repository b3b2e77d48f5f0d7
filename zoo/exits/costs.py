"""What one image costs when it leaves by each exit, in MACs or in measured ms."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.func import functional_call

from zoo.costs.cuts import blank_images, evaluating
from zoo.costs.measuring import as_trained, placed, private_randomness, random_batch
from zoo.costs.onnx_export import exporting, open_session
from zoo.costs.setups import Setup, usable_device
from zoo.costs.timing import Chain, interleave, summarise
from zoo.errors import InputError
from zoo.exits.graph import ExitGraphs
from zoo.exits.model import NEVER, EarlyExits, Thresholds
from zoo.models.macs import counting_macs

SECONDS = 1.0


class ExitCosts(NamedTuple):
    """An image's cost `by_exit`, with the exits that it has passed, and in the `whole` model with no exit on."""

    by_exit: list[float]
    whole: float
    measured_with: str | None = None


def leaving_at(index: int, exits: Sequence[int]) -> dict[int, float]:
    """Thresholds with which every image passes the earlier of these exits, and leaves at `index`."""
    return {each: 0.0 if each == index else NEVER for each in exits}


def _ways(network: EarlyExits, exits: Sequence[int]) -> list[Thresholds]:
    return [*(leaving_at(index, exits) for index in range(len(network.exits) + 1)), {}]


class _Fixed(nn.Module):
    """A model under other thresholds than its own."""

    def __init__(self, network: EarlyExits, thresholds: Thresholds) -> None:
        super().__init__()
        self.network, self.thresholds = network, thresholds

    def forward(self, x: Tensor) -> Tensor:
        return self.network.forward_early(x, self.thresholds)[0]


def count_exits(network: EarlyExits, input_size: Sequence[int], exits: Sequence[int] | None = None) -> ExitCosts:
    """In MACs. `exits` are those that are on: by default, all."""
    macs: list[float] = []
    for thresholds in _ways(network, range(len(network.exits)) if exits is None else exits):
        fixed = _Fixed(network, thresholds)
        with evaluating(fixed), counting_macs(fixed) as counter:
            weights = {name: weight.detach() for name, weight in fixed.named_parameters()}  # Or its tracker raises.
            functional_call(fixed, weights, blank_images(network, 1, input_size))
        macs.append(counter.get_total_flops() // 2)
    return ExitCosts(macs[:-1], macs[-1])


def _time(network: EarlyExits, input_size: Sequence[int], setup: Setup) -> ExitCosts:
    image, ways = random_batch(1, input_size), _ways(network, range(len(network.exits)))
    twin: Any = copy.deepcopy(network).float().eval()
    given: Any
    with private_randomness(usable_device(setup)):
        if setup.runtime == "torch":
            given, twin = placed(image, usable_device(setup)), as_trained(twin, setup)
            steps = [partial(twin.forward_early, thresholds=way) for way in ways]
        else:
            with exporting(network, "ONNX"):
                graphs, given = ExitGraphs(twin.cpu(), input_size), {"input": image.numpy()}
                steps = [partial(open_session(graphs.graph(way), setup.threads).run, None) for way in ways]
        chains: list[Chain] = [(given, [(index, step)]) for index, step in enumerate(steps)]
        times = summarise(interleave(lambda _: chains, setup, SECONDS))
    ms = [times[index].ms for index in range(len(ways))]
    return ExitCosts(ms[:-1], ms[-1], str(setup))


def time_exits(network: EarlyExits, input_size: Sequence[int], runtime: Any = None) -> ExitCosts:
    """In ms, for one image on one thread of the model's device.

    With no `runtime`, a model on the CPU is timed in ONNX Runtime, if it runs there.
    """
    device = str(next(network.parameters()).device)
    setup = Setup(runtime=runtime or ("onnxruntime" if device == "cpu" else "torch"))
    try:
        return _time(network, input_size, setup if setup.runtime == "onnxruntime" else Setup(device, "torch", 1))
    except InputError:
        if runtime or setup.runtime == "torch":
            raise
    return _time(network, input_size, Setup())
