"""Every use of a private name of FSDP2 and of its checkpoints, with its reason. `test_shard.py` runs each.

Nothing here imports them before a program does: that takes as long as importing torch.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from .requirements import require
from .torch_internals import after_backward

_STATE_DICT = "torch.distributed.checkpoint.state_dict"


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on the module."""
    return hasattr(type(module), "_get_fsdp_state")


def groups_of(units: Iterable[Any]) -> list[Any]:
    """The parameter groups of the units and of all others under the same root. They hold FSDP's settings."""
    require("FSDP2")
    states = [unit._get_fsdp_state() for unit in units]
    contexts = {id(state._state_ctx): state._state_ctx for state in states}
    states += [state for context in contexts.values() for state in context.all_states]
    groups = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in dict.fromkeys(states))
    return [group for each in groups for group in each if group is not None]


def shards(groups: Iterable[Any], tensor: Tensor) -> bool:
    """Whether FSDP manages this parameter. During a forward it looks like any other."""
    gathered = (getattr(parameter, "_unsharded_param", None) for group in groups for parameter in group.fsdp_params)
    return hasattr(tensor, "placements") or any(tensor is each for each in gathered)


def defers_all_reduce(group: Any) -> bool:
    is_hybrid = None not in (group.mesh_info.shard_mesh_dim, group.mesh_info.replicate_mesh_dim)
    return is_hybrid and group.reduce_grads and not group.all_reduce_grads


def allow_idle_while_accumulating(group: Any) -> None:
    """Call as a backward begins. With a `reduce_dtype`, FSDP expects each parameter to get a gradient in each batch."""
    parameters = group.fsdp_params
    if not group.reduce_grads:
        if not all(hasattr(parameter, "_unsharded_param") for parameter in parameters):
            group.reduce_grads = True  # Only that path copes with a unit that was never gathered. It sends nothing.
            after_backward(partial(setattr, group, "reduce_grads", False))
    elif any(parameter.unsharded_accumulated_grad is not None for parameter in parameters):
        for parameter in parameters:  # A first gradient must get the type of those that have been accumulated.
            if parameter.unsharded_accumulated_grad is None and parameter._unsharded_param.requires_grad:
                hook = partial(_accumulate, parameter)
                after_backward(parameter._unsharded_param.register_post_accumulate_grad_hook(hook).remove)


def _accumulate(parameter: Any, _: object) -> None:
    parameter.accumulate_unsharded_grad_if_needed()
    parameter.to_accumulated_grad_if_needed()


def before_loading(prepare: Callable[[nn.Module, dict[str, Any], bool], None], may_import: bool) -> None:
    """Has `set_state_dict` call `prepare(model, state_dict, broadcasts)` first. It offers no hook.

    It renames and broadcasts only the entries of parameters and buffers.
    """
    module: Any = import_module(_STATE_DICT) if may_import else sys.modules.get(_STATE_DICT)
    if module is None:
        return
    require("distributed checkpoints")
    if hasattr(load := module._load_model_state_dict, "prepare"):
        return

    def prepare_and_load(model: nn.Module, state_dict: dict[str, Any], info: Any) -> Any:
        if info.handle_model:
            prepare(model, state_dict, info.broadcast_from_rank0)
        return load(model, state_dict, info)

    vars(prepare_and_load)["prepare"] = prepare
    module._load_model_state_dict = prepare_and_load


def key_in_checkpoint(model: nn.Module, key: str) -> str:
    """A state-dict key without the prefixes of DDP, `torch.compile` and checkpoint wrappers."""
    (name,) = sys.modules[_STATE_DICT]._get_fqns(model, key)
    return name


def key_in_state_dict(model: nn.Module, key: str) -> str:
    """A module path as `load_state_dict` wants it: without the prefixes of checkpoint wrappers only."""
    (name,) = sys.modules[_STATE_DICT]._get_fqns(model, key, skip_ddp_prefix=False, skip_compiler_prefix=False)
    return name
