"""Writes our own layers and networks straight to ONNX: milliseconds each, where PyTorch's exporter takes seconds.

Needs the onnx package, so import it late.
"""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn

from zoo.models.mbconv import MBConv
from zoo.models.network import Network

OPSET = 17
IR_VERSION = 8  # The oldest with that opset: the runtimes of devices lag behind the onnx package.


class _Unknown(Exception):
    """A module that only PyTorch's exporter can write."""


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def node(self, operator: str, *inputs: str | Tensor, **attributes: Any) -> str:
        name, names = f"{operator}_{len(self.nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if isinstance(value, Tensor):
                self.weights.append(numpy_helper.from_array(value.detach().float().cpu().numpy(), names[-1]))
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def conv_bn(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, x: str) -> str:
        usual = conv.padding_mode == "zeros" and not isinstance(conv.padding, str) and norm.affine
        if not usual or norm.running_mean is None or norm.running_var is None:
            raise _Unknown
        weight, bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        shape = {"kernel_shape": conv.kernel_size, "strides": conv.stride, "dilations": conv.dilation}
        return self.node("Conv", x, weight, bias, pads=[*conv.padding] * 2, group=conv.groups, **shape)

    def chain(self, modules: Sequence[nn.Module], x: str) -> str:
        if len(modules) > 1 and type(modules[0]) is nn.Conv2d and type(modules[1]) is nn.BatchNorm2d:
            x, modules = self.conv_bn(modules[0], modules[1], x), modules[2:]
        for module in modules:
            x = self.add(module, x)
        return x

    def add(self, module: Any, x: str) -> str:
        kind = type(module)  # Not isinstance: a subclass may have another forward.
        if kind in (nn.Identity, nn.Dropout):
            return x
        if kind is nn.Sequential:
            return self.chain(list(module), x)
        if kind is Network:
            names = ("stem", "blocks", "head", "global_pool", "mix", "dropout", "classifier")
            return self.chain([getattr(module, name) for name in names if hasattr(module, name)], x)
        if kind is MBConv:
            y = self.chain([module.expand, module.depthwise, module.project], x)
            return self.node("Add", x, y) if module.residual else y
        if kind is SelectAdaptivePool2d:
            return self.chain([module.pool, module.flatten], x)
        if kind is nn.ReLU6:
            return self.node("Clip", x, torch.tensor(0.0), torch.tensor(6.0))
        if kind is nn.AdaptiveAvgPool2d and module.output_size == 1:
            return self.node("GlobalAveragePool", x)
        if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            return self.node("Flatten", x, axis=1)
        if kind is nn.Linear and module.bias is not None and self.nodes and self.nodes[-1].op_type == "Flatten":
            return self.node("Gemm", x, module.weight, module.bias, transB=1)
        raise _Unknown


def direct_onnx(module: nn.Module, shape: Sequence[int | str]) -> bytes | None:
    """The module as in eval mode, with BatchNorm folded in. None if it holds anything but our own layers."""
    graph = _Graph()
    try:
        graph.add(module, "input")
    except _Unknown:
        return None
    if not graph.nodes or len(shape) != 4:
        return None
    graph.nodes[-1].output[0] = "output"
    given = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph(graph.nodes, type(module).__name__, [given], [result], graph.weights),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="dynamic-zoo",
    )
    return onnx.shape_inference.infer_shapes(model).SerializeToString()
