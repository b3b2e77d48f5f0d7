"""The private names of PyTorch that the router needs. A release that lacks one is refused at once, by name."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from types import ModuleType

import torch

TESTED = "2.11 to 2.14"
# By owner. `torch_internals.py` and `fsdp_internals.py` say what each is for.
# `owner.*` means that the owner's code uses the name, as for an attribute of an instance. `a|b` means either.
_REQUIRED = {
    "core": {
        "torch": "_C _foreach_copy_",
        "torch._C": "_current_autograd_node _current_graph_task_id _dynamo _is_fwd_grad_enabled "
        "_storage_Use_Count _will_engine_execute_node",
        "torch:_C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy get_eval_frame_callback set_code_exec_strategy "
        "set_eval_frame",
        "torch.autograd": "_get_sequence_nr _is_checkpoint_valid",
        "torch.autograd:Variable": "_execution_engine",
        "torch.autograd.function:BackwardCFunction": "_sequence_nr _set_sequence_nr",
        "torch.fx": "_symbolic_trace",
        "torch.fx._symbolic_trace": "is_fx_symbolic_tracing",
        "torch:Tensor": "_cdata _post_accumulate_grad_hooks _version",
        "torch.nn:Module.*": "_buffers _modules _parameters",
        "torch.distributed:ProcessGroup": "_get_backend",
        "torch:_C._distributed_c10d.Backend.Options": "_timeout",
        "torch.distributed:Reducer": "_delay_all_reduce _get_zeros_like_grad_buckets",
        "torch.nn.parallel:DistributedDataParallel": "_check_reducer_finalized _ddp_init_helper "
        "_get_active_ddp_module _inside_ddp_forward _sync_final_model",
        "torch.nn.parallel:DistributedDataParallel.*": "_authoritative_rank _comm_hooks _join_config "
        "_static_graph_delay_allreduce_enqueued",
    },
    "FSDP2": {
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
        "torch.distributed.fsdp.*": "_is_fsdp_managed_module _state_ctx _unsharded_param "
        "accumulate_unsharded_grad_if_needed all_reduce_grads all_states fsdp_params mesh_info reduce_grads "
        "replicate_mesh_dim shard_mesh_dim to_accumulated_grad_if_needed unsharded_accumulated_grad "
        "_fsdp_param_groups|_fsdp_param_group",
    },
    "distributed checkpoints": {"torch.distributed.checkpoint.state_dict": "_get_fqns _load_model_state_dict"},
}


def _used_by(owner: object) -> Iterator[str]:
    """The attributes that the code of a class or module reads, sets or declares."""
    for member in list(vars(owner).values()):
        if isinstance(owner, ModuleType) and getattr(member, "__module__", None) != owner.__name__:
            continue
        if isinstance(member, type) and isinstance(owner, ModuleType):
            yield from _used_by(member)
        elif inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
            yield from inner.__code__.co_names
    yield from getattr(owner, "__annotations__", ())


def _lacking(path: str, names: list[str]) -> list[str]:
    try:
        owner = pkgutil.resolve_name(stem := path.removesuffix(".*"))
    except (AttributeError, ImportError):
        return names
    if path == stem:
        return [name for name in names if not hasattr(owner, name)]
    inside = [module for name, module in list(sys.modules.items()) if name.startswith(f"{stem}.")]
    used = {name for each in [owner, *inside] for name in _used_by(each)}
    return [name for name in names if used.isdisjoint(name.split("|"))]


def _all_lacking(required: Mapping[str, str]) -> list[str]:
    """The full name of each that this PyTorch lacks."""
    found = ((path, name) for path, names in required.items() for name in _lacking(path, names.split()))
    return [f"{path.removesuffix('.*').replace(':', '.')}.{name}" for path, name in found]


@cache
def require(part: str) -> None:
    """Raises unless PyTorch has all that this part of the router needs."""
    if names := _all_lacking(_REQUIRED[part]):
        raise ImportError(
            f"torch {torch.__version__} lacks {', '.join(names)}, which the router needs"
            f"{'' if part == 'core' else f' for {part}'}. Upgrade dynamic-zoo, or install torch {TESTED}."
        )
