"""An elastic model's pieces in ONNX Runtime.

PyTorch's exporter takes seconds for each module. So each distinct candidate is exported once, all in one call, and
whole networks are stitched together from those graphs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from zoo.costs.measuring import inputs_for
from zoo.costs.onnx_export import import_extra, open_session, traced_onnx
from zoo.costs.setups import Setup
from zoo.costs.timing import Step
from zoo.elastic.pieces import Piece, Pieces


class _SideBySide(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(module(x) for module, x in zip(self, inputs, strict=True))


class OnnxPieces:
    """The frame, the candidates and whole networks, as steps to time."""

    def __init__(self, pieces: Pieces, setup: Setup) -> None:
        self._onnx, self._pieces, self._setup = import_extra("onnx"), pieces, setup
        distinct = {piece.key: piece for row in pieces.rows.values() for piece in row.values() if not piece.is_empty}
        together = self._export(
            _SideBySide(p.module for p in distinct.values()), [p.example for p in distinct.values()]
        )
        extractor, graph = self._onnx.utils.Extractor(together), together.graph
        self._candidates = {
            key: extractor.extract_model([given.name], [made.name])
            for key, given, made in zip(distinct, graph.input, graph.output, strict=True)
        }
        self._frame = self._export(pieces.frame, [pieces.images, *pieces.outputs])

    def _export(self, module: nn.Module, args: Sequence[Tensor]) -> Any:
        return self._onnx.load_from_string(traced_onnx(module, args))

    def _step(self, model: Any, args: Sequence[Tensor], arena: bool = False) -> Step:
        session = open_session(model.SerializeToString(), self._setup.threads, arena)
        feed = dict(zip((given.name for given in model.graph.input), inputs_for(args, self._setup), strict=True))
        return lambda _: session.run(None, feed)

    def frame(self) -> Step:
        return self._step(self._frame, [self._pieces.images, *self._pieces.outputs])

    def candidate(self, piece: Piece) -> Step:
        return self._step(self._candidates[piece.key], [piece.example])

    def network(self, path: Sequence[Piece]) -> Step:
        """The frame, with each gap closed by a candidate. ONNX Runtime sorts the nodes and removes the identities."""
        model = self._onnx.ModelProto()
        model.CopyFrom(self._frame)
        graph = model.graph
        for index, (piece, start, end) in enumerate(zip(path, graph.output[1:], graph.input[1:], strict=True)):
            links = [(start.name, end.name)]
            if not piece.is_empty:
                part = self._onnx.compose.add_prefix_graph(self._candidates[piece.key].graph, f"block{index}/")
                links = [(start.name, part.input[0].name), (part.output[0].name, end.name)]
                graph.node.extend(part.node)
                graph.initializer.extend(part.initializer)
            graph.node.extend(self._onnx.helper.make_node("Identity", [source], [sink]) for source, sink in links)
        del graph.input[1:], graph.output[1:]
        return self._step(model, [self._pieces.images], arena=True)
