"""Writes a convolutional network straight to ONNX: in milliseconds, where PyTorch's exporter takes seconds."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from router.tensors import tensors_in
from zoo.costs.tape import Call, Tape

OPSET = 17
IR_VERSION = 8  # The oldest with that opset: the runtimes of devices lag behind the onnx package.
_UNARY = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "hardswish": "HardSwish"}
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def _require(known: object) -> None:
    if not known:
        raise NotImplementedError


def _pair(value: Any) -> list[int]:
    _require(not isinstance(value, str))
    return [value] * 2 if isinstance(value, int) else [*value] * (2 // len(value))


class _Graph:
    """A method `on_NAME` writes the PyTorch function of that name, and has its parameters."""

    def __init__(self, names: dict[int, str]) -> None:
        self.names = names  # Of the tensors that depend on the inputs, by id.
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Tensor] = {}
        self.convolutions: dict[str, tuple[str, Tensor, Tensor | None, dict[str, Any]]] = {}

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        name, names = f"{operator}_{len(self.nodes)}", []
        for index, value in enumerate(value for value in inputs if value is not None):
            names.append(value if isinstance(value, str) else self.names.get(id(value), f"{name}.{index}"))
            if names[-1] == f"{name}.{index}":
                self.weights[names[-1]] = torch.as_tensor(
                    value, dtype=torch.int64 if type(value) is list else torch.float32
                )
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def write(self, call: Call) -> str:
        (x, *rest), kind, y = call.args, call.name.strip("_"), call.result
        _require(isinstance(y, Tensor) and y.dtype == torch.float32)
        if kind in _UNARY:
            return self.node(_UNARY[kind], x)
        if kind in _BINARY and len(rest) == 1 and not call.kwargs:
            return self.node(_BINARY[kind], x, *rest)
        if kind == "add" and len(rest) == 1 and call.kwargs.keys() == {"alpha"}:
            return self.node("Add", x, self.node("Mul", *rest, float(call.kwargs["alpha"])))
        if kind in ("clone", "contiguous", "detach") or (kind.startswith("dropout") and y is x):
            return self.names[id(x)]
        if kind in ("flatten", "view", "reshape", "squeeze") and y.shape[:1] == x.shape[:1]:
            return self.node("Flatten", x, axis=1) if y.ndim == 2 else self.node("Reshape", x, [0, *y.shape[1:]])
        if kind in ("adaptive_avg_pool2d", "adaptive_max_pool2d") and y.shape[2:] == (1, 1):
            return self.node("GlobalAveragePool" if "avg" in kind else "GlobalMaxPool", x)
        if kind in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
            window, left = zip(*map(divmod, x.shape[2:], y.shape[2:]), strict=True)
            _require(not any(left))
            return self.node("AveragePool" if "avg" in kind else "MaxPool", x, kernel_shape=window, strides=window)
        _require(hasattr(self, f"on_{kind}"))
        return getattr(self, f"on_{kind}")(*call.args, **call.kwargs)

    def on_conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> str:
        _require(x.ndim == 4 and id(weight) not in self.names and id(bias) not in self.names)
        shape: dict[str, Any] = {
            "kernel_shape": weight.shape[2:],
            "strides": _pair(stride),
            "dilations": _pair(dilation),
        }
        shape |= {"pads": _pair(padding) * 2, "group": groups}
        name = self.node("Conv", x, weight, bias, **shape)
        self.convolutions[name] = self.names[id(x)], weight, bias, shape
        return name

    def on_batch_norm(
        self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
    ) -> str:
        _require(not training)
        weight, bias = torch.ones_like(mean) if weight is None else weight, mean * 0 if bias is None else bias
        if (before := self.convolutions.get(self.names[id(x)])) is None:
            return self.node("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)
        folded = nn.utils.fuse_conv_bn_weights(before[1], before[2], mean, variance, eps, weight, bias)
        return self.node("Conv", before[0], *folded, **before[3])

    def on_linear(self, x: Tensor, weight: Tensor, bias: Any = None) -> str:
        _require(x.ndim == 2)
        return self.node("Gemm", x, weight, bias, transB=1)

    def on_hardtanh(self, x: Tensor, min_val: float = 0.0, max_val: float = 6.0, inplace: bool = False) -> str:
        return self.node("Clip", x, min_val, max_val)

    on_relu6 = on_hardtanh

    def on_hardsigmoid(self, x: Tensor, inplace: bool = False) -> str:
        return self.node("HardSigmoid", x, alpha=1 / 6)

    def on_silu(self, x: Tensor, inplace: bool = False) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def on_max_pool2d(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> str:
        shape = {
            "kernel_shape": _pair(kernel_size),
            "strides": _pair(stride or kernel_size),
            "pads": _pair(padding) * 2,
        }
        return self.node("MaxPool", x, dilations=_pair(dilation), ceil_mode=int(ceil_mode), **shape)

    def on_avg_pool2d(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> str:
        _require(divisor_override is None)
        shape = {
            "kernel_shape": _pair(kernel_size),
            "strides": _pair(stride or kernel_size),
            "pads": _pair(padding) * 2,
        }
        padded = count_include_pad and any(_pair(padding))
        return self.node("AveragePool", x, ceil_mode=int(ceil_mode), count_include_pad=int(padded), **shape)

    def _reduce(self, x: Tensor, dim: Any, keepdim: bool, kind: str) -> str:
        _require(x.ndim == 4 and isinstance(dim, tuple | list) and sorted(axis % 4 for axis in dim) == [2, 3])
        return self.node(kind, x) if keepdim else self.node("Flatten", self.node(kind, x), axis=1)

    def on_mean(self, x: Tensor, dim: Any, keepdim: bool = False) -> str:
        return self._reduce(x, dim, keepdim, "GlobalAveragePool")

    def on_amax(self, x: Tensor, dim: Any, keepdim: bool = False) -> str:
        return self._reduce(x, dim, keepdim, "GlobalMaxPool")

    def on_pad(self, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> str:
        _require(mode == "constant" and not value)
        ends = [*pad, *[0] * (2 * x.ndim - len(pad))]  # PyTorch's go from the last dimension to the first.
        return self.node("Pad", x, [*ends[-2::-2], *ends[::-2]])

    def on_cat(self, tensors: Sequence[Tensor], dim: int = 0) -> str:
        return self.node("Concat", *tensors, axis=dim)


@torch.no_grad()
def direct_onnx(module: nn.Module, args: Sequence[Any], any_batch: bool = False) -> bytes | None:
    """What the module computes on inputs like these, with BatchNorm folded in. None if a call is unknown here."""
    inputs = tensors_in(args)
    names = [f"input{index or ''}" for index in range(len(inputs))]
    graph = _Graph(dict(zip(map(id, inputs), names, strict=True)))
    with Tape(args) as tape:
        output = module(*args)
    try:
        _require(not tape.branches and all(tensor.dtype == torch.float32 for tensor in inputs))
        for call in tape.calls:
            graph.names[id(call.result)] = graph.write(call)
        _require(id(output) in graph.names)
    except (NotImplementedError, TypeError, ValueError):  # The last two: arguments that the method does not have.
        return None
    if not graph.nodes or graph.names[id(output)] != graph.nodes[-1].name:
        graph.node("Identity", output)
    graph.nodes[-1].output[0], needed, nodes = "output", {"output"}, []
    for node in reversed(graph.nodes):  # A convolution that was written again with its BatchNorm is left out.
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)
    shapes = [["batch", *tensor.shape[1:]] if any_batch else tensor.shape for tensor in inputs]
    given = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in zip(names, shapes, strict=True)]
    result = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)
    weights = [numpy_helper.from_array(w.detach().cpu().numpy(), n) for n, w in graph.weights.items() if n in needed]
    model = helper.make_model(
        helper.make_graph(nodes[::-1], type(module).__name__, given, [result], weights),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="dynamic-zoo",
    )
    return onnx.shape_inference.infer_shapes(model).SerializeToString()
