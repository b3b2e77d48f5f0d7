"""Measures BatchNorm statistics again. Those of a supernet mix all its routes, and fit none."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from router.tensors import map_tensors, tensors_in
from zoo.errors import InputError
from zoo.extraction.copying import unwrapped
from zoo.util.checks import short_repr


def arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is a call's arguments, a mapping its keywords, and anything else its one argument."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, tuple) else (example,)), {}


def _takes(model: nn.Module, values: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*values)
    except TypeError:
        return False
    return True


def _without_labels(model: nn.Module, batch: Any) -> Any:
    """Of a loader's `[inputs, labels]`, or a tuple that is too long, as much as the forward needs."""
    if not isinstance(batch, list | tuple) or (isinstance(batch, tuple) and _takes(model, batch)):
        return batch
    return tuple(batch[: next((count for count in range(1, len(batch)) if _takes(model, batch[:count])), len(batch))])


@torch.no_grad()
def recalibrate(model: nn.Module, inputs: Any) -> None:
    """Measures the model's BatchNorm statistics again, in place, with everything else as in eval mode.

    Each sample counts alike. A layer that does not run keeps its statistics, so this works under `replay` too.
    Not a collective: ranks that give the same inputs get the same statistics.

    Args:
        inputs: one batch, or any iterable of batches, such as a `DataLoader`. A batch is a tensor, a tuple of
            arguments or a dict of keywords. Labels after the arguments that the model needs are ignored.
    """
    model = unwrapped(model)
    is_one = isinstance(inputs, tuple) and inputs and isinstance(inputs[0], Tensor) and _takes(model, inputs)
    batches = [inputs] if is_one or isinstance(inputs, Tensor | Mapping) else inputs
    if not hasattr(batches, "__iter__"):
        raise InputError(f"inputs must be a batch or an iterable of batches, not {short_repr(inputs)}")
    norms: list[Any] = [
        m for m in model.modules() if hasattr(m, "momentum") and getattr(m, "track_running_stats", False)
    ]
    modes = {module: module.training for module in model.modules()}
    before = {norm: (norm.momentum, copy.deepcopy(norm.state_dict())) for norm in norms}
    done, device = 0, norms[0].running_mean.device if norms else None
    try:
        model.eval()
        for norm in norms:
            norm.training = True
        for batch in batches if norms else ():
            args, kwargs = map_tensors(lambda x: x.to(device), arguments(_without_labels(model, batch)))
            size = next((len(x) for x in tensors_in((args, kwargs)) if x.ndim), 1)
            for norm in norms:
                norm.momentum = size / max(1, done + size)
            getattr(model, "forward_all", model)(*args, **kwargs)  # With early exits, no sample may leave.
            done += size
        if norms and not done:
            raise InputError("inputs holds no batches, so there is nothing to measure the statistics on")
    except BaseException:
        for norm, (_, state) in before.items():
            norm.load_state_dict(state)
        raise
    finally:
        for norm, (momentum, _) in before.items():
            norm.momentum = momentum
        for module, mode in modes.items():
            module.training = mode
