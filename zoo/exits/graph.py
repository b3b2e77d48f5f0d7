"""A model with early exits as one ONNX graph: the layers after each exit lie in an `If`, and take only the rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import Tensor, nn

from router.gate_base import named_gates
from zoo.costs.onnx_export import MAX_ONNX_BYTES, own_onnx, traced_onnx
from zoo.errors import InputError
from zoo.exits.model import EarlyExits, Thresholds
from zoo.exits.taps import Stop, run_visiting
from zoo.extraction.fixing import fix_gates

EXIT = "exit"  # The graph's value that holds each image's exit. It is no output, so that the file has only one.


class _Stretch(nn.Module):
    """The model's layers from after `start` up to `stop`, where None is its own start or end.

    Only the model's forward knows their order. So that runs on zeros up to `start`, which no exporter keeps.
    """

    def __init__(self, model: nn.Module, input_size: Sequence[int], start: str | None, stop: str | None) -> None:
        super().__init__()
        self.model, self.input_size, self.start, self.stop = model, tuple(input_size), start, stop

    def forward(self, x: Tensor) -> Tensor:
        found: list[Tensor] = []

        def end(features: Tensor) -> None:
            found.append(features.clone())
            if not torch.compiler.is_exporting():  # Its tracer must return from each module, and drops the rest itself.
                raise Stop

        visits = {name: visit for name, visit in ((self.start, lambda _: x.clone()), (self.stop, end)) if name}
        output = run_visiting(self.model, torch.zeros(x.shape[0], *self.input_size) if self.start else x, visits)
        return found[0] if found else output


class _Scope:
    """The nodes and weights of one graph. Names are unique across all, by `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.nodes, self.weights = prefix, list[onnx.NodeProto](), list[TensorProto]()

    def node(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        name = f"{self.prefix}{operator}_{len(self.nodes)}"
        names = [f"{name}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value: float, kind: int = TensorProto.INT64, shape: Sequence[int] = (1,)) -> str:
        self.weights.append(helper.make_tensor(name := f"{self.prefix}{len(self.weights)}", kind, shape, [value]))
        return name

    def call(self, part: onnx.ModelProto, x: str) -> str:
        graph = compose.add_prefix_graph(part.graph, f"{self.prefix}{len(self.nodes)}.")
        self.nodes += [helper.make_node("Identity", [x], [graph.input[0].name]), *graph.node]
        self.weights += graph.initializer
        return graph.output[0].name

    def exit_of_each(self, logits: str, index: int) -> str:
        return self.node("Expand", self.constant(index), self.node("Shape", logits, end=1))

    def branch(self, logits: str, exits: str) -> onnx.GraphProto:
        kinds = (logits, TensorProto.FLOAT), (exits, TensorProto.INT64)
        outputs = [helper.make_tensor_value_info(self.node("Identity", name), kind, None) for name, kind in kinds]
        return helper.make_graph(self.nodes, self.prefix, [], outputs, self.weights)


class ExitGraphs:
    """Writes a model's graph for any thresholds. Each stretch of layers is exported once.

    The model is in float32, on the CPU and in eval mode. With `traced`, PyTorch's exporter writes every part.
    """

    def __init__(self, network: EarlyExits, input_size: Sequence[int], traced: bool = False) -> None:
        if (size := 4 * sum(weight.numel() for weight in network.parameters())) > MAX_ONNX_BYTES:
            raise InputError(
                f"the weights take {size >> 20:,} MiB, and one ONNX file holds {MAX_ONNX_BYTES >> 20:,} MiB"
            )
        self._network = fix_gates(network, {name: gate.likeliest() for name, gate in named_gates(network).items()})
        self._input_size, self._traced, self._parts = tuple(input_size), traced, dict[Any, onnx.ModelProto]()
        self._shapes: dict[int | None, tuple[int, ...]] = {None: self._input_size}
        visits = {head.design.after: partial(self._note, index) for index, head in enumerate(network.exits)}
        with torch.no_grad():
            self._classes = run_visiting(self._network.model, torch.zeros(1, *input_size), visits).shape[1]

    def _note(self, index: int, features: Tensor) -> None:
        self._shapes[index] = tuple(features.shape[1:])

    def _exported(self, key: Any, module: nn.Module, after: int | None) -> onnx.ModelProto:
        if key not in self._parts:
            shape, module = self._shapes[after], module.eval()
            content = None if self._traced else own_onnx(module, ["batch", *shape])
            content = content or traced_onnx(module, [torch.zeros(2, *shape)], any_batch=True)
            self._parts[key] = onnx.load_from_string(content)
        return self._parts[key]

    def _stretch(self, start: int | None, stop: int | None) -> onnx.ModelProto:
        ends = [None if index is None else self._network.exits[index].design.after for index in (start, stop)]
        return self._exported((start, stop), _Stretch(self._network.model, self._input_size, *ends), start)

    def _onwards(self, scope: _Scope, x: str, start: int | None, ahead: list[tuple[int, float]]) -> tuple[str, str]:
        """The logits and the exits of the images `x`, which have passed the exit `start`."""
        if not ahead:
            logits = scope.call(self._stretch(start, None), x)
            return logits, scope.exit_of_each(logits, len(self._network.exits))
        (index, threshold), node = ahead[0], scope.node
        features = scope.call(self._stretch(start, index), x)
        logits = scope.call(self._exported(index, self._network.exits[index], index), features)
        exits = scope.exit_of_each(logits, index)
        top, _ = node("TopK", node("Softmax", logits, axis=1), scope.constant(1), outputs=2, axis=1)
        leaves = node("GreaterOrEqual", top, scope.constant(threshold, TensorProto.FLOAT))
        staying = node("NonZero", node("Not", node("Reshape", leaves, scope.constant(-1))))
        rest = _Scope(f"after{index}/")
        rows = rest.node("Transpose", staying, perm=[1, 0])
        later = self._onwards(rest, rest.node("GatherND", features, rows), index, ahead[1:])
        merged = [rest.node("ScatterND", old, rows, new) for old, new in zip((logits, exits), later, strict=True)]
        branches = {"then_branch": rest.branch(*merged), "else_branch": _Scope(f"left{index}/").branch(logits, exits)}
        anyone = node("Greater", node("Size", staying), scope.constant(0, shape=()))
        return node("If", anyone, outputs=2, **branches)

    def graph(self, thresholds: Thresholds) -> bytes:
        """It takes `input`, of any batch size, and gives `output`."""
        scope = _Scope("first/")
        results = self._onwards(scope, "input", None, sorted(thresholds.items()))
        scope.nodes += [helper.make_node("Identity", [x], [y]) for x, y in zip(results, ("output", EXIT), strict=True)]
        given = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *self._input_size])
        output = helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", self._classes])
        versions: dict[str, int] = {}
        for opset in (opset for part in self._parts.values() for opset in part.opset_import):
            versions[opset.domain] = max(opset.version, versions.get(opset.domain, 0))
        model = helper.make_model(
            helper.make_graph(scope.nodes, "EarlyExits", [given], [output], scope.weights),
            opset_imports=[helper.make_opsetid(*each) for each in versions.items()],
            ir_version=max(part.ir_version for part in self._parts.values()),
            producer_name="dynamic-zoo",
        )
        return bytes(model.SerializeToString())


def showing_exits(content: bytes) -> bytes:
    """The same file with a second output: the index of the exit that each image took."""
    model = onnx.load_from_string(content)
    if EXIT not in (output.name for output in model.graph.output):
        model.graph.output.append(helper.make_tensor_value_info(EXIT, TensorProto.INT64, ["batch"]))
    return bytes(model.SerializeToString())
