"""config.json. It is timm's hub layout plus a version, so one reader serves our repositories and timm's."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from zoo.errors import InputError
from zoo.models.timm_terms import from_timm_terms, to_timm_terms
from zoo.util.checks import MAX_CLASSES, MAX_IMAGE_SIZE, MAX_IN_CHANS, short_repr
from zoo.util.schema import Float, Int, Rate, Schema, check_version, validate, within

VERSION = 1
CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
DATA_KEYS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode", "test_input_size", "test_crop_pct")

Channels = Annotated[Int, within(1, MAX_IN_CHANS)]
Side = Annotated[Int, within(1, MAX_IMAGE_SIZE)]
_Crop = Annotated[Float, within(0.01, 2)]
# timm also allows {"0": name, ...}.
_BY_INDEX = BeforeValidator(lambda x: [x.get(str(i)) for i in range(len(x))] if isinstance(x, dict) else x)


@dataclass
class Config:
    """What builds a saved model. `architecture` is our name, timm's or NETWORK; `options` are `create_model`'s."""

    architecture: str
    num_classes: int
    in_chans: int
    options: dict[str, Any] = field(default_factory=dict)
    pretrained_cfg: dict[str, Any] = field(default_factory=dict)
    reset_pool: str | None = None
    weights: str | None = None
    weights_hash: str | None = None


class _PretrainedCfg(Schema):
    """Only these fields are taken. The others of timm's could point its loader at a file or a host."""

    input_size: tuple[Channels, Side, Side]
    mean: tuple[Annotated[Float, within(-1e6, 1e6)], ...] = Field(fail_fast=True)
    std: tuple[Annotated[Float, within(1e-12, 1e6)], ...] = Field(fail_fast=True)
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "random"] | None = None
    crop_pct: _Crop | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    test_input_size: tuple[Channels, Side, Side] | None = None
    test_crop_pct: _Crop | None = None
    license: str | None = None
    origin_url: str | None = None
    description: str | None = None


def _beside(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,200}", name):
        raise InputError(f"must be the name of a file beside the config, not {short_repr(name)}")
    return name


class _Weights(Schema):
    file: Annotated[str, AfterValidator(_beside)] = WEIGHTS_NAME
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None


class _ModelArgs(Schema, extra="allow"):
    num_classes: Int | None = None
    in_chans: Int | None = None
    drop_rate: Rate | None = None


class _File(Schema):
    architecture: str
    num_classes: Annotated[Int, within(0, MAX_CLASSES)]
    pretrained_cfg: _PretrainedCfg
    label_names: Annotated[list[str], Field(fail_fast=True), _BY_INDEX] | None = None
    model_args: _ModelArgs = Field(default_factory=_ModelArgs)
    stochastic_depth: Rate | None = None
    reset_pool: Literal["", "avg", "max", "avgmax", "catavgmax", "token", "map", "fast", "fastavg"] | None = None
    weights: _Weights = Field(default_factory=_Weights)


def parse_config(values: dict[str, Any]) -> Config:
    # timm's own configs have no version. One with a field that only we write must have one.
    if values.keys() & {"version", "weights", "stochastic_depth", "reset_pool"}:
        check_version(values.get("version"), VERSION)
    file = validate(_File, values)
    cfg, args = file.pretrained_cfg.model_dump(exclude_none=True), file.model_args.model_dump(exclude_none=True)
    channels = cfg["input_size"][0]
    for key in ("mean", "std"):
        cfg[key] *= channels if len(cfg[key]) == 1 else 1
        if len(cfg[key]) != channels:
            raise InputError(f"pretrained_cfg.{key} must have {channels} entries, not {len(cfg[key]):,}")
    if file.label_names is not None and len(file.label_names) != file.num_classes:
        raise InputError(f"label_names must have {file.num_classes:,} entries, not {len(file.label_names):,}")
    if file.label_names:
        cfg["label_names"] = file.label_names
    for key, value in (("num_classes", file.num_classes), ("in_chans", channels)):
        if (given := args.pop(key, value)) != value:
            raise InputError(f"model_args.{key} must be {value}, not {given}")
    options, digest = from_timm_terms(args, file.stochastic_depth), file.weights.sha256
    stored = file.reset_pool, file.weights.file, digest and f"sha256:{digest.lower()}"
    return Config(file.architecture, file.num_classes, channels, options, cfg, *stored)


def format_config(config: Config) -> str:
    """The file's text. It has been read back, so what is saved can be opened."""
    cfg, (args, stochastic_depth) = dict(config.pretrained_cfg), to_timm_terms(config.options)
    values = {
        "version": VERSION,
        "architecture": config.architecture,
        "num_classes": config.num_classes,
        "model_args": dict(sorted(args.items())),
        "stochastic_depth": stochastic_depth,
        "reset_pool": config.reset_pool,
        "label_names": cfg.pop("label_names", None),
        "pretrained_cfg": dict(sorted(cfg.items())),
        "weights": {"file": config.weights, "sha256": config.weights_hash and config.weights_hash.partition(":")[2]},
    }
    for key, value in args.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"the option {key}={short_repr(value)} cannot be written as JSON") from error
    values = {key: value for key, value in values.items() if value is not None}
    parse_config(json.loads(json.dumps(values)))
    return json.dumps(values, indent=2) + "\n"
