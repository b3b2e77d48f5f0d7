"""Reads weights without running code, and loads them whole or not at all."""

import argparse
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

import router
from zoo.errors import InputError
from zoo.pretrained.authors_keys import from_authors_keys, published_supernet
from zoo.util.checks import one_line

State = dict[str, Tensor]


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{":
        # Not load_file: its tensors map the file, and this may be a download that is about to be renamed.
        return safetensors.torch.load(path.read_bytes())
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if not start.startswith((b"PK", b"\x80")):
        raise ValueError("it is neither a safetensors file nor a PyTorch one" if start else "it is empty")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            with torch.serialization.safe_globals([argparse.Namespace]):  # timm's trainer stores its flags as one.
                return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # Its own text advises turning the protection off.
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        holds = f"it holds {name[1]}" if name else "it is damaged or holds more than tensors"
        raise ValueError(f"{holds}, and loading that could run code; save the state dict alone") from error


def read_weights(path: Path, label: object = None) -> State:
    """A safetensors or PyTorch file, on the CPU. Of a checkpoint's weights, averaged ones come first, as in timm."""
    try:
        state = _read(path)
    except OSError as error:
        raise InputError(f"cannot read weights from {label or path}: {error.strerror or error}") from error
    except Exception as error:  # A damaged file fails wherever the parser happens to be.
        raise InputError(f"cannot read weights from {label or path}: {one_line(error)}") from error
    for key in ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not state or not all(isinstance(key, str) for key in state):
        raise InputError(f"{label or path} holds no state dict")
    state.pop("n_averaged", None)  # Of torch's AveragedModel.
    while state and all(key.startswith(("module.", "_orig_mod.")) for key in state):  # Saved from DDP or torch.compile.
        state = {key.partition(".")[2]: value for key, value in state.items()}
    state = dict(router.strip(state))
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_quantized:
            raise InputError(f"{label or path} holds no plain state dict: {key} is not a dense tensor")
    return state


def _layers(model: Any, role: str) -> tuple[str, ...]:
    names = model.pretrained_cfg.get(role) or ()
    return (names,) if isinstance(names, str) else tuple(names)


def source_shape(model: nn.Module, state: State) -> tuple[int, int]:
    """The classes and input channels that `state` was made for, judging by its shapes."""
    state = from_authors_keys(state, model)
    head, stem = (
        next((state[f"{name}.weight"] for name in _layers(model, role) if f"{name}.weight" in state), None)
        for role in ("classifier", "first_conv")
    )
    classes = head.shape[0] if head is not None and head.ndim else 0
    return classes, stem.shape[1] if stem is not None and stem.ndim == 4 else 3


def _adapt_conv(weight: Tensor, source: int, target: int) -> Tensor:
    if source == 3:
        return adapt_input_conv(target, weight)
    # The same rule. Not every release of timm can start from another number of channels.
    groups = weight.unflatten(1, (-1, source))
    if target == 1:
        return groups.sum(2)
    if groups.shape[1] > 1:
        raise NotImplementedError
    return weight[:, torch.arange(target) % source] * (source / target)


def _adapt(model: Any, state: State, own: State, num_classes: int, in_chans: int) -> list[str]:
    """As timm does: a fresh classifier, and a summed or repeated first convolution. Returns what does not fit."""
    problems = []
    if num_classes != model.num_classes:
        for name in _layers(model, "classifier"):
            weight = state.pop(f"{name}.weight", None)
            state.pop(f"{name}.bias", None)
            if (rows := weight.shape[0] if weight is not None and weight.ndim else 0) != num_classes:
                problems.append(f"{name}.weight has {rows} classes, not the config's {num_classes}")
            state.update({key: own[key] for key in (f"{name}.weight", f"{name}.bias") if key in own})
    if in_chans != model.in_chans:
        for key in (f"{name}.weight" for name in _layers(model, "first_conv")):
            if key not in state or key not in own:
                continue
            shape = state[key].shape
            if len(shape) != 4 or shape[1] * model.in_chans != own[key].shape[1] * in_chans:
                problems.append(f"{key} has shape {list(shape)}, which is no convolution of {in_chans} channels")
                continue
            try:
                state[key] = _adapt_conv(state[key], in_chans, model.in_chans)
            except NotImplementedError:
                problems.append(f"{key} cannot be adapted from {in_chans} to {model.in_chans} channels")
    return problems


def load_weights(model: nn.Module, state: State, label: object, source: tuple[int, int] | None = None) -> None:
    """`source` is the (classes, channels) that the weights were made for, where they may be adapted from that."""
    given, state, own = state, dict(from_authors_keys(state, model)), dict(router.strip(model.state_dict()))
    problems = _adapt(model, state, own, *source) if source else []
    # Files from before PyTorch 0.4.1 do not count batches.
    state = {key: value for key, value in own.items() if key.endswith(".num_batches_tracked")} | state
    problems += [f"{key} is missing" for key in own if key not in state]
    problems += [f"{key} is not in the model" for key in state if key not in own]
    for key in (key for key in own if key in state):
        if state[key].shape != own[key].shape:
            problems.append(f"{key} has shape {list(state[key].shape)}, not {list(own[key].shape)}")
        elif own[key].is_floating_point() and not state[key].is_floating_point():
            problems.append(f"{key} holds {state[key].dtype}, not floats")
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        hint = f". They look like those of the supernet {name}" if (name := published_supernet(given)) else ""
        raise InputError(f"the weights in {label} do not fit the model: {problems[0]}{more}{hint}")
    model.load_state_dict(state)
