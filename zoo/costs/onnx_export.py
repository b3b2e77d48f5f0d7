"""Modules as ONNX, and ONNX Runtime's sessions."""

import importlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from router.gate_base import named_gates
from router.tensors import tensors_in
from zoo.errors import InputError
from zoo.util.checks import one_line

MAX_ONNX_BYTES = 2000 << 20  # Protocol buffers end at 2 GiB.
_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir")


@contextmanager
def exporting(module: nn.Module, form: str) -> Iterator[None]:
    """Silences PyTorch's exporters, and cuts their pages of errors down to the first cause."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except InputError:
        raise
    except Exception as error:  # They share no base class.
        reason = one_line(error.__cause__ or error)
        raise InputError(f"cannot write {type(module).__name__} as {form}: {reason}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def traceable(module: nn.Module, args: Sequence[Any]) -> nn.Module:
    """torch.export refuses the gates' code, which is hidden from the compiler. So record the operations it runs."""
    if not named_gates(module):
        return module
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        return make_fx(lambda *inputs: module(*inputs), pre_dispatch=True)(*args).eval()


def free_batch() -> tuple[dict[int, Any]]:
    return ({0: torch.export.Dim("batch")},)


def input_names(args: Sequence[Any]) -> list[str]:
    return [f"input{index or ''}" for index in range(len(tensors_in(args)))]


def _check_size(module: nn.Module) -> None:
    if (size := 4 * sum(weight.numel() for weight in module.parameters())) > MAX_ONNX_BYTES:
        raise InputError(f"the weights take {size >> 20:,} MiB, and one ONNX file holds {MAX_ONNX_BYTES >> 20:,} MiB")


def own_onnx(module: nn.Module, shape: Sequence[int | str]) -> bytes | None:
    """Of a module in eval mode; None unless `direct_onnx` knows all its calls. A name for the batch leaves it free."""
    from zoo.costs.onnx_graph import direct_onnx

    _check_size(module)
    free = isinstance(shape[0], str)
    sizes: Any = [(2, *shape[1:]), (3, *shape[1:])] if free else [shape]
    written = {direct_onnx(module, [torch.zeros(size)], free) for size in sizes}
    return written.pop() if len(written) == 1 else None  # Or the graph holds a batch size.


def traced_onnx(module: nn.Module, args: Sequence[Any], any_batch: bool = False) -> bytes:
    """By PyTorch's exporter. Moves the module to the CPU and into eval mode."""
    _check_size(module)
    args = tuple(torch.zeros_like(arg, device="cpu") if isinstance(arg, Tensor) else arg for arg in args)
    options: dict[str, Any] = {"output_names": ["output"], "dynamic_shapes": free_batch()} if any_batch else {}
    with exporting(module, "ONNX"):
        program = torch.onnx.export(
            traceable(module.cpu().eval(), args), args, verbose=False, input_names=input_names(args), **options
        )
        assert program is not None
        model = program.model_proto
    for node in model.graph.node:  # Stack traces, with this machine's paths.
        del node.metadata_props[:]
    return bytes(model.SerializeToString())


def onnx_bytes(module: nn.Module, args: Sequence[Any]) -> bytes:
    """To be timed: for exactly these shapes, by the quickest way. Moves the module to the CPU and into eval mode."""
    from zoo.costs.onnx_graph import direct_onnx

    _check_size(module)
    args = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
    if written := direct_onnx(module.cpu().eval(), args):
        return written
    # PyTorch's older exporter knows fewer operations, but takes a thirtieth of the time.
    with suppress(InputError), exporting(module, "ONNX"), torch.no_grad():
        file: Any = io.BytesIO()
        hidden = nn.Sequential(module) if len(args) == 1 else module  # It would make inputs of default arguments.
        torch.onnx.export(hidden, tuple(args), file, input_names=input_names(args), dynamo=False, opset_version=20)
        return file.getvalue()
    return traced_onnx(module, args)


def open_session(model: bytes, threads: int = 1, arena: bool = True) -> Any:
    runtime = importlib.import_module("onnxruntime")  # Late: only timing and deployment need it.
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.enable_cpu_mem_arena, options.log_severity_level = arena, 3
    # Or the threads of the session that ran last keep spinning, on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
