"""What an ONNX file says of itself: its labels, its preprocessing and its cost, as one JSON metadata entry."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import onnx
from pydantic import Field, model_validator

from zoo.errors import InputError, naming
from zoo.util.schema import Amount, Count, Float, Int, Range, Schema, check_version, validate, within
from zoo.util.text import parse_json

KEY = "dynamic-zoo"
VERSION = 3  # 2 added pixel_range, and 3 the exits. A file is written in the oldest version that holds it.
_Side = Annotated[Int, within(1, 1 << 20)]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]


class Metadata(Schema):
    """The fields have timm's names and meanings. Without `mean` and `std`, the preprocessing is unknown."""

    version: Int = 1
    input_size: tuple[_Side, _Side, _Side]
    mean: tuple[Annotated[Float, within(-1e6, 1e6)], ...] | None = Field(None, fail_fast=True)
    std: tuple[Annotated[Float, within(1e-12, 1e6)], ...] | None = Field(None, fail_fast=True)
    pixel_range: Range | None = None
    crop_pct: Annotated[Float, within(0.01, 2)]
    crop_mode: Literal["center", "squash", "border"]
    interpolation: Interpolation
    labels: list[str] = Field(fail_fast=True)  # One for each output, or none if those are no classes.
    macs: Count  # With early exits, of an image that takes none.
    exit_thresholds: list[Amount] | None = Field(None, fail_fast=True)
    exit_macs: list[Count] | None = Field(None, fail_fast=True)  # Of an image that leaves by each, and last by none.

    @model_validator(mode="after")
    def _fits_channels(self) -> "Metadata":
        if (self.mean is None) != (self.std is None):
            raise InputError("give both mean and std, or neither")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) != self.input_size[0]:
                raise InputError(f"{name} needs a value for each of {self.input_size[0]} channels, not {len(values)}")
        return self


def with_metadata(model: bytes, metadata: Metadata) -> bytes:
    proto = onnx.load_from_string(model)
    onnx.helper.set_model_props(proto, {KEY: json.dumps(metadata.model_dump(exclude_none=True))})
    return bytes(proto.SerializeToString())


def read_metadata(entries: Mapping[str, Any]) -> Metadata | None:
    """From a file's metadata entries. None if ours is not among them."""
    if KEY not in entries:
        return None
    with naming("its metadata"):
        check_version((values := parse_json(entries[KEY])).get("version"), VERSION)
        return validate(Metadata, values)
