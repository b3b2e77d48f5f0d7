"""`add_layerdrop`: LayerDrop (Fan et al., 2020) for transformers models, drawn by the router."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from router.references import BoundMethod
from zoo.depth.calls import further_arguments, input_first
from zoo.depth.gating import attach_once, set_gate, unwrapped
from zoo.depth.layer_outputs import forward_source, outputs_of
from zoo.depth.rules import type_name
from zoo.errors import InputError
from zoo.util.checks import check_rate

Model = TypeVar("Model", bound=nn.Module)


class ConfigWithoutLayerDrop:
    """A live view of a config in which the LayerDrop rates are zero. The config itself, which is saved, keeps them."""

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # The config's own way to copy itself would lose the view.
            raise AttributeError(name)
        return 0.0 if name.endswith("layerdrop") else getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigWithoutLayerDrop, (self._config,)


@dataclass
class _Stack:
    """The layers that can be dropped from one module list, and the module whose forward runs that list."""

    holder: Any
    layers: list[Any]


def _config_field(holder: Any) -> str | None:
    """The field of the config from which the module's forward reads its own LayerDrop rate, if it does."""
    found = hasattr(holder, "config") and re.search(r"self\.config\.(\w*layerdrop)", forward_source(holder.__class__))
    return found[1] if found else None


def _own_rate(holder: Any) -> float | None:
    """The rate at which the module dropped its layers before it was converted. None if it has no LayerDrop."""
    if hasattr(holder, "stock_layerdrop"):
        return holder.stock_layerdrop
    field = _config_field(holder)
    return getattr(holder.config, field) if field else getattr(holder, "layerdrop", None)


def _stop_own_draw(holder: Any) -> None:
    if hasattr(holder, "stock_layerdrop"):
        return
    holder.stock_layerdrop = _own_rate(holder)
    if _config_field(holder):
        holder.config = ConfigWithoutLayerDrop(holder.config)
    if hasattr(holder, "layerdrop"):
        holder.layerdrop = 0.0


def _is_stage(layer: nn.Module, layer_base: type) -> bool:
    """Whether the module is a stage of a hierarchical model: it holds a list of attention layers, or downsamples."""
    if any(name.startswith("downsampl") for name in dir(layer)):
        return True
    if sum(isinstance(part, layer_base) for part in layer.modules()) > 1:
        return True
    lists = [child for child in layer.children() if isinstance(child, nn.ModuleList) and len({*map(type, child)}) == 1]
    return any("Attention" in type(part).__name__ for members in lists for part in members[0].children())


def _is_droppable(layer: nn.Module, layer_base: type) -> bool:
    """Whether this is a layer that keeps its input's shape, and that later layers can do without."""
    if not isinstance(layer, layer_base) or _is_stage(layer, layer_base):
        return False
    if hasattr(layer, "dim_out") and layer.dim_out != getattr(layer, "dim", None):
        return False
    if any(getattr(part, "store_full_length_kv", False) for part in layer.modules()):  # Others read its keys.
        return False
    return any(weight.ndim == 2 for weight in layer.parameters())  # A speech model's strided convolutions have none.


def _stacks(model: nn.Module, layer_base: type) -> Iterator[_Stack]:
    for holder in model.modules():
        if isinstance(holder, nn.ModuleList | nn.ModuleDict):
            continue
        lists = [child for child in holder.children() if isinstance(child, nn.ModuleList) and len(child)]
        layers = []
        for members in lists:
            droppable: list[Any] = [layer for layer in members if _is_droppable(layer, layer_base)]
            # The first layer makes the state that the others hand on, such as the relative position bias.
            layers += [
                layer for layer in droppable if not (outputs_of(layer.__class__).carries_state and layer is members[0])
            ]
        if layers:
            yield _Stack(holder, layers)


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The class's forward holds the model's own checkpointing, so the gate stays outside it."""
    (hidden_states, *further), keywords = input_first(layer, args, kwargs)
    if not layer.skip_gate():
        return layer.layer_outputs.of_dropped(hidden_states, further_arguments(layer, (None, *further), keywords))
    output = type(layer).forward(layer, *args, **kwargs)
    if layer.skip_gate.training:
        result = output if layer.layer_outputs.extras is None else output[0]
        if not isinstance(result, Tensor) or result.shape != hidden_states.shape:
            raise InputError(f"a {type_name(layer)} does not keep the shape of its input, so it cannot be dropped")
    return output


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Generates with every layer, even in training mode: a layer dropped for one token leaves a gap in the cache."""
    gates = [layer.skip_gate for layer in model.modules() if hasattr(layer, "skip_gate") and layer.skip_gate.training]
    try:
        for gate in gates:
            gate.eval()
        return type(model).generate(model, *args, **kwargs)
    finally:
        for gate in gates:
            gate.train()


def _find(model: nn.Module) -> tuple[Any, list[_Stack]]:
    """The transformers model, which may be inside peft's wrapper, and its stacks. Changes nothing."""
    try:
        from transformers import PreTrainedModel
        from transformers.modeling_layers import GradientCheckpointingLayer
    except ImportError as error:
        raise InputError("add_layerdrop needs transformers: pip install 'dynamic-zoo[transformers]'") from error
    root: Any = unwrapped(model, "add_layerdrop")
    root = root.get_base_model() if hasattr(root, "get_base_model") else root
    if not isinstance(root, PreTrainedModel):
        raise InputError(
            f"add_layerdrop takes a transformers model, not a {type_name(root)}; see zoo.add_stochastic_depth"
        )
    if not (stacks := list(_stacks(root, GradientCheckpointingLayer))):
        raise InputError(
            f"a {type_name(root)} has no list of transformer layers (GradientCheckpointingLayer) that could be dropped"
        )
    for layer in (layer for stack in stacks for layer in stack.layers):
        if "forward" in vars(layer) and not hasattr(layer, "skip_gate"):
            raise InputError(
                f"something else, such as a device_map, has replaced the forward of a {type_name(layer)}; "
                "convert the model first"
            )
    return root, stacks


def _rates(root: nn.Module, stacks: list[_Stack], rate: float | None) -> list[float]:
    if rate is not None:
        return [check_rate("rate", rate)] * len(stacks)
    own = [_own_rate(stack.holder) for stack in stacks]
    if all(each is None for each in own):
        raise InputError(f"the config of a {type_name(root)} has no LayerDrop rate; give one, such as rate=0.1")
    if not any(own):
        warnings.warn("the config's LayerDrop rate is 0, so no layer will be dropped; give a rate", stacklevel=3)
    return [check_rate("the config's LayerDrop rate", each or 0) for each in own]


def add_layerdrop(model: Model, rate: float | None = None, *, seed: int | None = None) -> Model:
    """Makes the router drop the layers of a transformers model, in place. Returns the model.

    In training, each layer is skipped with probability `rate`, on every rank at once, and nothing is rescaled. This
    replaces the model's own LayerDrop. Eval outputs, `generate` and what `save_pretrained` writes do not change.
    A second call sets a new rate and keeps the stream of routes.

    Args:
        rate: by default the config's, which may differ between the encoder and the decoder.
        seed: the router's.
    """
    root, stacks = _find(model)
    for stack, stack_rate in zip(stacks, _rates(root, stacks, rate), strict=True):
        _stop_own_draw(stack.holder)
        for layer in stack.layers:
            if not hasattr(layer, "skip_gate"):
                layer.layer_outputs, layer.forward = outputs_of(layer.__class__), BoundMethod(_forward, layer)
            set_gate(layer, 1 - stack_rate)
    if left := [name for name, part in root.named_modules() if getattr(part, "layerdrop", 0)]:
        warnings.warn(
            f"{left[0]} keeps its own LayerDrop, which each rank draws for itself. router.distribute is exact with "
            "that; for stock DDP, set its layerdrop attribute to 0",
            stacklevel=2,
        )
    if hasattr(type(root), "generate"):
        root.generate = BoundMethod(_generate, root)
    root._keys_to_ignore_on_save = {*(root._keys_to_ignore_on_save or ()), "router.stream"}
    attach_once(root, (layer for stack in stacks for layer in stack.layers), seed)
    return model
