"""Post-training quantization to 8 bits, by ONNX Runtime, with the settings that keep the most accuracy."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from zoo.costs.onnx_export import exporting
from zoo.deploy.metadata import with_metadata
from zoo.deploy.runtime import OnnxModel

Batches = Callable[[], Iterable[tuple[Tensor, Tensor]]]  # Gives the same images and labels on each call.
GOOD_ENOUGH = 0.01  # A loss of validation accuracy at which no more layers are kept in float.
_NOISE = 0.005
_FLOAT_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MOST_GROUPS = 48  # Each costs one quantization, so a deeper network's neighbouring layers are judged together.
_PROBED_BATCHES = 2
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Recipe:
    """`reduce_range` gives weights 7 bits: x86 CPUs without VNNI overflow on 8. `averaged` clips rare activations."""

    reduce_range: bool = True
    averaged: bool = False
    in_float: frozenset[int] = frozenset()  # Layers, by their place.


class Quantized(NamedTuple):
    """`lost` is validation accuracy, and `doubt` the probability that the right class lost, which is less noisy."""

    model: OnnxModel
    recipe: Recipe
    layers: int
    lost: float
    doubt: float

    @property
    def good_enough(self) -> bool:
        return max(self.lost, self.doubt) <= GOOD_ENOUGH

    @property
    def harm(self) -> float:
        # Weights of 7 bits give the same answers on every CPU, so 8 must be clearly better.
        return max(self.lost, self.doubt) + _NOISE * (not self.recipe.reduce_range)


class _Reader:
    """ONNX Runtime's CalibrationDataReader."""

    def __init__(self, name: str, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._inputs = ({name: images.cpu().contiguous().numpy()} for images, _ in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


class _Quantizer:
    """Makes int8 forms of one model. A layer is a convolution or a matrix product, with the nodes that follow it."""

    def __init__(self, model: OnnxModel, folder: Path) -> None:
        from onnxruntime import quantization  # A second, which no other command needs.

        self._tools, self._model, self._folder = quantization, model, folder
        (given := folder / "float.onnx").write_bytes(model.content)
        quantization.quant_pre_process(given, given, skip_symbolic_shape=True)
        proto = onnx.load(given)
        self.layers: list[list[str]] = [[]]
        weighted = 0
        for number, node in enumerate(proto.graph.node):
            node.name, weighted = f"{node.op_type}_{number}", weighted + (node.op_type in _WEIGHTED)
            self.layers += [[]] if weighted > len(self.layers) else []
            self.layers[-1].append(node.name)
        onnx.save(proto, given)

    def __call__(self, recipe: Recipe, batches: Iterable[tuple[Tensor, Tensor]]) -> OnnxModel:
        """The graph is in the QDQ form, of standard operators only, and still takes and gives float32."""
        tools: Any = self._tools
        tools.quantize_static(
            self._folder / "float.onnx",
            result := self._folder / "int8.onnx",
            _Reader(self._model.input_name, batches),
            quant_format=tools.QuantFormat.QDQ,
            per_channel=True,
            reduce_range=recipe.reduce_range,
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
            nodes_to_exclude=[name for layer in recipe.in_float for name in self.layers[layer]],
            extra_options={"CalibMovingAverage": recipe.averaged},
        )
        return OnnxModel(with_metadata(result.read_bytes(), self._model.metadata))


@contextmanager
def _quantizer(model: OnnxModel) -> Iterator[_Quantizer]:
    root, level = logging.getLogger(), logging.getLogger().level  # ONNX Runtime's tools log there.
    root.setLevel(logging.ERROR)
    try:
        with exporting(model, "int8 ONNX"), tempfile.TemporaryDirectory() as folder:
            yield _Quantizer(model, Path(folder))
    finally:
        root.setLevel(level)


def _score(model: OnnxModel, validation: Batches) -> np.ndarray:
    """Accuracy, and the mean probability of the right class."""
    found = []
    for images, labels in validation():
        shares = model(images).softmax(1).nan_to_num()
        found.append(torch.stack([shares.argmax(1) == labels, shares.gather(1, labels[:, None])[:, 0]]))
    return torch.cat(found, 1).double().mean(1).numpy()


def _by_suffering(model: OnnxModel, make: _Quantizer, recipe: Recipe, calibration: Batches) -> Sequence[list[int]]:
    """Groups of layers, first the one that moves the output most when it alone is quantized."""
    batches, count = list(islice(calibration(), _PROBED_BATCHES)), len(make.layers)
    images = torch.cat([images for images, _ in batches])
    expected = model(images)

    def error(group: list[int]) -> float:
        alone = make(replace(recipe, in_float=frozenset(range(count)).difference(group)), batches)
        return float((alone(images) - expected).var(1, correction=0).mean().nan_to_num(math.inf))

    groups = [group.tolist() for group in np.array_split(np.arange(count), min(count, _MOST_GROUPS))]
    return sorted(groups, key=error, reverse=True)


def quantize(model: OnnxModel, calibration: Batches, validation: Batches) -> Quantized:
    """The int8 form that loses the least accuracy, among those tried until one is good enough.

    Weights get a scale for each channel, and activations the range that they span on `calibration`. First the settings
    vary. Then more and more of the layers that suffer most stay in float.
    """
    before = _score(model, validation)
    with _quantizer(model) as make:

        def tried(recipe: Recipe) -> Quantized:
            result = make(recipe, calibration())
            return Quantized(result, recipe, len(make.layers), *(before - _score(result, validation)).tolist())

        def better(*results: Quantized) -> Quantized:
            return min(results, key=lambda result: result.harm)

        best = better(tried(Recipe()), tried(Recipe(reduce_range=False)))
        if not best.good_enough:
            best = better(best, tried(replace(best.recipe, averaged=True)))
        if not best.good_enough:
            recipe = best.recipe
            groups = _by_suffering(model, make, recipe, calibration)
            for count in sorted({math.ceil(share * len(groups)) for share in _FLOAT_SHARES} - {len(groups)}):
                recipe = replace(recipe, in_float=frozenset(layer for group in groups[:count] for layer in group))
                best = better(best, tried(recipe), tried(replace(recipe, reduce_range=not recipe.reduce_range)))
                if best.good_enough:
                    break
    return best
