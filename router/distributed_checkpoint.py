"""Resuming through `torch.distributed.checkpoint`: the stream, and the optimizer state that idle branches lack."""

import os
from typing import Any

import torch.distributed as dist
from torch import nn

from . import fsdp_internals
from .gate_base import ROUTER_NAMES


def follow_set_state_dict() -> None:
    """Makes `set_state_dict` load streams through any wrapper. Only a distributed job pays for importing it."""
    fsdp_internals.before_loading(_place_streams, may_import=dist.is_available() and dist.is_initialized())


def _place_streams(model: nn.Module, state_dict: dict[str, Any], broadcasts: bool) -> None:
    """Does for the streams what `set_state_dict` does for buffers: adds the wrappers' prefixes, and sends rank 0's."""
    paths = [
        f"{path}.{name}.stream".lstrip(".")
        for path, module in model.named_modules()
        for name in ROUTER_NAMES
        if getattr(vars(module).get(name), "_owns_stream", False)
    ]
    streams = [state_dict.pop(fsdp_internals.key_in_checkpoint(model, path), None) for path in paths]
    if streams and broadcasts:
        streams = [None if stream is None else stream.cpu() for stream in streams]
        dist.broadcast_object_list(streams, 0)
    for path, stream in zip(paths, streams, strict=True):
        if stream is not None:
            state_dict[fsdp_internals.key_in_state_dict(model, path)] = stream


def drop_unsaved_state(optimizer_state: dict[str, Any], checkpoint: str | os.PathLike[str]) -> None:
    """Empties the entries of `optimizer_state` that the checkpoint's folder lacks. Call it before `dcp.load`.

    A branch that had never run has no optimizer state, but `get_state_dict` makes some up for every parameter.
    `dcp.load` then refuses the checkpoint or, with `allow_partial_load`, keeps what was made up.
    """
    from torch.distributed.checkpoint import FileSystemReader

    if not isinstance(state := optimizer_state.get("state"), dict):
        raise ValueError("expected an optimizer's state from get_state_dict, without flatten_optimizer_state_dict")
    paths = FileSystemReader(checkpoint).read_metadata().planner_data.values()
    saved = {path[place + 1] for path in paths for place, key in enumerate(path[:-2]) if key == "state"}
    for name in state.keys() - saved:
        state[name] = {}
