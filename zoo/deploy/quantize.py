"""Post-training quantization to 8 bits, by ONNX Runtime."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from zoo.deploy.metadata import with_metadata
from zoo.deploy.runtime import OnnxModel
from zoo.latency.onnx_export import exporting, import_extra


class _Batches:
    """ONNX Runtime's CalibrationDataReader."""

    def __init__(self, name: str, batches: Iterable[Tensor]) -> None:
        self._inputs = ({name: batch.cpu().contiguous().numpy()} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantize(model: OnnxModel, batches: Iterable[Tensor]) -> OnnxModel:
    """Weights get a scale for each channel, and activations the range that they span on `batches`.

    The graph is in the QDQ form, of standard operators only, and still takes and gives float32.
    """
    tools = import_extra("onnxruntime.quantization")
    with exporting(model, "int8 ONNX"), tempfile.TemporaryDirectory() as folder:
        given, prepared, result = (Path(folder, f"{name}.onnx") for name in ("float", "prepared", "int8"))
        given.write_bytes(model.content)
        tools.quant_pre_process(given, prepared, skip_symbolic_shape=True)
        tools.quantize_static(
            prepared,
            result,
            _Batches(model.input_name, batches),
            quant_format=tools.QuantFormat.QDQ,
            per_channel=True,
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
        )
        return OnnxModel(with_metadata(result.read_bytes(), model.metadata))
