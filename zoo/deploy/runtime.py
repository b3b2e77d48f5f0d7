"""An ONNX file as a classifier that the commands can score, label with and time."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.costs.onnx_export import open_session
from zoo.deploy.metadata import read_metadata
from zoo.errors import InputError, naming
from zoo.exits.graph import showing_exits
from zoo.util.checks import one_line

_MAX_BYTES = 2 << 30  # The most that a protocol buffer holds.


def _opened(content: bytes) -> Any:
    try:
        return open_session(content, torch.get_num_threads())
    except Exception as error:  # ONNX Runtime's share no base class.
        raise InputError(f"ONNX Runtime cannot open it: {one_line(error)}") from None


class OnnxModel(nn.Module):
    """Runs in ONNX Runtime on the CPU. Its `pretrained_cfg` and `num_classes` come from the file's metadata."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._session = _opened(content)
        metadata = read_metadata(self._session.get_modelmeta().custom_metadata_map)
        if metadata is None or metadata.mean is None:
            raise InputError(
                "it does not say how to prepare its images. Write it again with zoo export MODEL --onnx --force, "
                "or from Python with zoo.deploy.write_onnx(network, input_shape, path, mean=..., std=...)."
            )
        if metadata.exit_macs:
            self._session = _opened(showing_exits(content))
        self.content, self.metadata, self.num_classes = content, metadata, len(metadata.labels)
        self.pretrained_cfg = metadata.model_dump(exclude={"version", "labels", "macs", "exit_thresholds", "exit_macs"})
        if metadata.labels != [str(index) for index in range(self.num_classes)]:
            self.pretrained_cfg["label_names"] = metadata.labels
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].shape[1:] != list(metadata.input_size):
            raise InputError(f"its metadata gives the input as {metadata.input_size}, which its graph does not take")
        self.input_name = inputs[0].name
        if self.num_classes and (shape := self(torch.zeros(2, *metadata.input_size)).shape) != (2, self.num_classes):
            raise InputError(f"its metadata has {self.num_classes:,} labels, and its output the shape {tuple(shape)}")

    @classmethod
    def open(cls, path: Path) -> "OnnxModel":
        with naming(path):
            try:
                if os.path.getsize(path) > _MAX_BYTES:
                    raise InputError(f"it is larger than the limit of {_MAX_BYTES >> 30} GiB")
                return cls(path.read_bytes())
            except OSError as error:
                raise InputError(f"cannot read it: {error.strerror}") from None

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_early(images)[0]

    def forward_early(self, images: Tensor) -> list[Tensor]:
        """The logits and, if the file has early exits, the index of the one that each image took."""
        try:
            outputs = self._session.run(None, {self.input_name: images.cpu().contiguous().numpy()})
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {one_line(error)}") from None
        return [torch.from_numpy(output).to(images.device) for output in outputs[:2]]
