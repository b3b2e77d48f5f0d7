"""Writes a network as ONNX or for torch.export. A file is run and compared with the network before it is kept."""

import copy
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.latency.measuring import private_randomness, random_batch
from zoo.latency.onnx_export import exporting, free_batch, import_extra, open_session, own_onnx, traceable, traced_onnx
from zoo.models.searchable import Searchable
from zoo.util.checks import one_line
from zoo.util.files import atomic_write

__all__ = ["write_exported", "write_onnx"]

_TRACED_BATCH = 2  # A size of 1 would be taken for a constant.
_CHECKED_BATCHES = (1, 3)
_TOLERANCE = 1e-3  # Of the largest output. An absolute one would pass anything for an untrained network's tiny logits.

_Cases = list[tuple[Tensor, Tensor]]


def _prepare(network: nn.Module, input_shape: Sequence[int]) -> tuple[nn.Module, _Cases]:
    """A copy to export, and inputs with what it gives for them."""
    if isinstance(network, Searchable):
        raise InputError("a supernet is many networks; write the one that its export() gives")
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


def write_onnx(network: nn.Module, input_shape: Sequence[int], path: str | os.PathLike[str]) -> Path:
    """One file, with float32 `input` and `output` and a free batch size. `input_shape` is (channels, height, width)."""
    import_extra("onnxruntime")
    with private_randomness(), torch.autocast("cpu", enabled=False), exporting(network, "ONNX"):
        network, cases = _prepare(network, input_shape)
        model = own_onnx(network, ["batch", *map(int, input_shape)])
        if model is None or _onnx_difference(model, cases):  # Our own writer does not see hooks.
            model = traced_onnx(network, [random_batch(_TRACED_BATCH, input_shape)], any_batch=True)
            if problem := _onnx_difference(model, cases):
                raise InputError(f"{path} was not written, because ONNX Runtime disagrees with PyTorch: {problem}")
    return atomic_write(path, model)


def write_exported(network: nn.Module, input_shape: Sequence[int], path: str | os.PathLike[str]) -> Path:
    """A file for `torch.export.load`, which wants its name to end in .pt2. Float32, with a free batch size."""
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
