"""Writes a network as ONNX or for torch.export. A file is run and compared with the network before it is kept."""

import copy
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.costs.measuring import private_randomness, random_batch
from zoo.costs.onnx_export import exporting, free_batch, open_session, own_onnx, traceable, traced_onnx
from zoo.data.augment import Framing
from zoo.deploy.metadata import Metadata, with_metadata
from zoo.errors import InputError
from zoo.exits import NEVER, EarlyExits
from zoo.exits.costs import count_exits, leaving_at
from zoo.exits.graph import ExitGraphs
from zoo.models.macs import count_macs
from zoo.supernets import Supernet
from zoo.util.checks import one_line
from zoo.util.files import atomic_write
from zoo.util.schema import validate

_TRACED_BATCH = 2  # A size of 1 would be taken for a constant.
_CHECKED_BATCHES = (1, 3)
_TOLERANCE = 1e-3  # Of the largest output. An absolute one would pass anything for an untrained network's tiny logits.

_Cases = list[tuple[Tensor, Tensor]]


def _prepare(network: nn.Module, input_shape: Sequence[int]) -> tuple[nn.Module, _Cases]:
    """A copy to export, and inputs with what it gives for them."""
    if isinstance(network, Supernet):
        raise InputError("a supernet is many networks; write the one that its export() gives")
    if any(isinstance(module, EarlyExits) for module in network.modules() if module is not network):
        raise InputError("a model with early exits is written as itself, and not inside another module")
    batches = [random_batch(size, input_shape) for size in _CHECKED_BATCHES]
    network = copy.deepcopy(network).cpu().float().eval().requires_grad_(False)
    for weight in network.parameters():
        weight.data = weight.data.contiguous()
    try:
        cases = [(batch, network(batch.clone())) for batch in batches]
    except RuntimeError as error:
        raise InputError(
            f"the network does not run on images of shape {tuple(input_shape)}: {one_line(error)}"
        ) from error
    for _, output in cases:
        if not isinstance(output, Tensor):
            raise InputError(f"the network must return one tensor, not a {type(output).__name__}")
        if not output.isfinite().all():
            raise InputError("the network's output is not finite, so no file can be checked against it")
    return network, cases


def _difference(run: Callable[[Tensor], Tensor], cases: _Cases) -> str | None:
    for batch, expected in cases:
        actual = run(batch.clone())
        if actual.shape != expected.shape:
            return f"at batch size {len(batch)} it gives shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        gap, largest = (actual.double() - expected.double()).abs().max(), expected.double().abs().max()
        if not gap <= _TOLERANCE * largest:
            return f"at batch size {len(batch)} it is off by {gap:.3g}, where the largest output is {largest:.3g}"
    return None


def _onnx_difference(model: bytes, cases: _Cases) -> str | None:
    session = open_session(model)
    return _difference(lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0]), cases)


def _for_each(channels: int, values: Any) -> list[Any]:
    listed = np.ravel(values).tolist()
    return listed * channels if len(listed) == 1 else listed


def _describe(network: nn.Module, shape: Sequence[int], output: Tensor, given: dict[str, Any]) -> Metadata:
    """What is `given`, and else what the network's `pretrained_cfg` says, where that fits it."""
    cfg = getattr(network, "pretrained_cfg", None)
    cfg = cfg if isinstance(cfg, Mapping) else {"crop_pct": 1.0, "interpolation": "bilinear"}
    channels, height, width = map(int, shape)
    framing, count = Framing.of_config(cfg, height, width), output.shape[1] if output.ndim == 2 else 0
    values: dict[str, Any] = {
        "input_size": (channels, height, width),
        "crop_pct": given.get("crop_pct", framing.share),
        "crop_mode": framing.mode,
        "interpolation": framing.interpolation,
        "macs": count_macs(network, shape),
    }
    own = {key: _for_each(channels, cfg[key]) for key in ("mean", "std") if cfg.get(key) is not None}
    values |= own if [*map(len, own.values())] == [channels] * 2 else {}
    values |= {key: _for_each(channels, given[key]) for key in ("mean", "std") if key in given}
    if pixel_range := given.get("pixel_range", cfg.get("pixel_range")):
        values |= {"version": 2, "pixel_range": tuple(pixel_range)}
    if isinstance(network, EarlyExits) and (on := network.thresholds):
        macs = count_exits(network, shape, list(on)).by_exit
        values |= {"version": 3, "macs": macs[-1], "exit_macs": macs}
        values["exit_thresholds"] = [on.get(index, NEVER) for index in range(len(network.exits))]
    names: Any = given.get("classes", cfg.get("label_names") or ())
    if "classes" in given and len(names) != count:
        raise InputError(f"classes has {len(names):,} names, but the network's output has shape {tuple(output.shape)}")
    values["labels"] = [str(names[index] if len(names) == count else index) for index in range(count)]
    return validate(Metadata, values)


def _plain_onnx(network: nn.Module, shape: Sequence[int], cases: _Cases) -> tuple[bytes, str | None]:
    """With how it differs from the network, if it does."""
    model = own_onnx(network, ["batch", *map(int, shape)])
    if model is not None and not _onnx_difference(model, cases):
        return model, None
    model = traced_onnx(network, [random_batch(_TRACED_BATCH, shape)], any_batch=True)
    return model, _onnx_difference(model, cases)


def _branching_onnx(network: EarlyExits, shape: Sequence[int], cases: _Cases) -> tuple[bytes, str | None]:
    """The same, with early exits. The cases may all leave by one, so they are also sent to each in turn."""
    on = list(network.thresholds)
    ways = [network.thresholds, *(leaving_at(index, on) for index in [*on, len(network.exits)] if on)]
    expected = [[(batch, network.forward_early(batch.clone(), way)[0]) for batch, _ in cases] for way in ways]
    for traced in (False, True):
        graphs = ExitGraphs(network, shape, traced)
        problems = (_onnx_difference(graphs.graph(way), each) for way, each in zip(ways, expected, strict=True))
        if not (problem := next(filter(None, problems), None)):
            break
    return graphs.graph(network.thresholds), problem


def to_onnx(network: nn.Module, input_shape: Sequence[int], **given: Any) -> bytes:
    """The content of `write_onnx`'s file, for its keywords."""
    with private_randomness(), torch.autocast("cpu", enabled=False), exporting(network, "ONNX"):
        network, cases = _prepare(network, input_shape)
        metadata = _describe(network, input_shape, cases[0][1], {k: v for k, v in given.items() if v is not None})
        write: Any = _branching_onnx if isinstance(network, EarlyExits) else _plain_onnx
        model, problem = write(network, input_shape, cases)
        if problem:
            raise InputError(f"no file was written, because ONNX Runtime disagrees with PyTorch: {problem}")
        return with_metadata(model, metadata)


def write_onnx(
    network: nn.Module,
    input_shape: Sequence[int],
    path: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    crop_pct: float | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> Path:
    """Writes any module as one ONNX file, with float32 `input` and `output` and a free batch size.

    The keywords go into the file's metadata. Each defaults to what the network's `pretrained_cfg` says, and the
    model that `zoo.search` returns has one. `zoo evaluate` and `zoo predict` need a `mean` and a `std`.

    Args:
        input_shape: (channels, height, width).
        classes: a name for each output.
        mean, std: the normalisation that the network expects, of pixels from 0 to 1.
        crop_pct: the central share of an image's shorter side that it sees. With no `pretrained_cfg`, all of it.
        pixel_range: the values that are black and white in images deeper than 8 bits.
    """
    names = None if classes is None else list(classes)
    given = {"classes": names, "mean": mean, "std": std, "crop_pct": crop_pct, "pixel_range": pixel_range}
    return atomic_write(path, to_onnx(network, input_shape, **given))


def write_exported(network: nn.Module, input_shape: Sequence[int], path: str | os.PathLike[str]) -> Path:
    """A file for `torch.export.load`, which wants its name to end in .pt2. Float32, with a free batch size."""
    if isinstance(network, EarlyExits):
        raise InputError("only ONNX files hold early exits. Write one, or give network.model, which has none")
    saved = io.BytesIO()
    with private_randomness(), torch.autocast("cpu", enabled=False), exporting(network, "an exported program"):
        network, cases = _prepare(network, input_shape)
        example = random_batch(_TRACED_BATCH, input_shape)
        program = torch.export.export(traceable(network, [example]), (example,), dynamic_shapes=free_batch())
        for node in program.graph.nodes:  # They hold this machine's paths.
            node.meta.pop("stack_trace", None)
        torch.export.save(program, saved)
        if problem := _difference(torch.export.load(io.BytesIO(saved.getvalue())).module(), cases):
            raise InputError(f"{path} was not written, because the program disagrees with the network: {problem}")
    return atomic_write(path, saved.getvalue())
