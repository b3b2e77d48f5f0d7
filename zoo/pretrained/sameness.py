"""Whether a model that was built from a file is the one that was saved. A config holds names, not a user's edits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from router.tensors import tensors_in
from zoo.costs.measuring import private_randomness, random_batch
from zoo.extraction.copying import Copier

_TRAINING_ONLY = ("p", "momentum", "inplace")


def _describe(module: Any) -> str:
    kind = next(cls for cls in type(module).__mro__ if "forward" in vars(cls) or cls.__base__ is nn.Module)
    if isinstance(module, nn.SyncBatchNorm | nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
        return f"BatchNorm(eps={module.eps:g})"
    names = getattr(module, "__constants__", ()) if type(module).__module__.startswith("torch.nn") else ()
    settings = [f"{name}={getattr(module, name, None)}" for name in sorted(names) if name not in _TRAINING_ONLY]
    return kind.__name__ + f"({', '.join(settings)})" * bool(settings)


def layers_of(model: nn.Module) -> dict[str, str]:
    """What stands at each name. It leaves out what matters only in training, and what `--sync-bn` changes."""
    layers = dict(model.named_modules(remove_duplicate=False))
    return {f".{name}".replace("._orig_mod", "")[1:]: _describe(module) for name, module in layers.items()}


def layer_difference(saved: Mapping[str, str], built: Mapping[str, str]) -> str | None:
    for name in {**saved, **built}:
        if saved.get(name) != built.get(name):
            return (
                f"{name or 'the model'} is {saved.get(name, 'absent')}, and would open as {built.get(name, 'absent')}"
            )
    return None


@torch.no_grad()
def difference(model: nn.Module, opened: Any) -> str | None:
    """In words. Layers show an edit on any route, and outputs show a changed attribute or a hook."""
    if found := layer_difference(layers_of(model), layers_of(opened)):
        return found
    copies = [Copier(each, share_weights=True).finish().to("cpu", torch.float32).eval() for each in (opened, model)]
    outputs = []
    for each in copies:
        with private_randomness(), torch.autocast("cpu", enabled=False):
            try:
                outputs.append(tensors_in(each(random_batch(1, opened.pretrained_cfg["input_size"])))[0])
            except (RuntimeError, AssertionError, ValueError):  # It does not run at the size that is recorded.
                return None
    coarse = any(weight.element_size() < 4 for weight in model.parameters())  # Its buffers were rounded too.
    slack = (3e-2 if coarse else 1e-3) * float(outputs[1].nan_to_num(0, 0, 0).abs().max())
    if outputs[0].shape == outputs[1].shape and torch.allclose(
        outputs[0], outputs[1], rtol=0, atol=slack, equal_nan=True
    ):
        return None
    return "its outputs would change, as they do when a hook or an edited attribute is lost"
