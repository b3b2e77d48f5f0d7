"""config.json. It is timm's hub layout plus a version, so one reader serves our repositories and timm's."""

import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from zoo.errors import InputError
from zoo.models.published import IMAGENET_MEAN, IMAGENET_STD, per_channel
from zoo.models.timm_terms import from_timm_terms, to_timm_terms
from zoo.util.checks import MAX_CLASSES, MAX_IMAGE_SIZE, MAX_IN_CHANS, short_repr
from zoo.util.schema import ONE_OR_MORE, Float, Int, Range, Rate, Schema, check_version, entries, validate, within

VERSION = 3  # 2 added pixel_range, and 3 exits. A model is written in the oldest version that holds it.
CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
_OWN_FIELDS = {"version", "weights", "stochastic_depth", "reset_pool", "elastic", "pixel_range", "exits"}
DATA_KEYS = (
    *("input_size", "mean", "std", "pixel_range", "interpolation", "crop_pct", "crop_mode"),
    *("test_input_size", "test_crop_pct"),
)

Channels = Annotated[Int, within(1, MAX_IN_CHANS)]
Classes = Annotated[Int, within(0, MAX_CLASSES)]
Side = Annotated[Int, within(1, MAX_IMAGE_SIZE)]
_Crop = Annotated[Float, within(0.01, 2)]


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
    by_timm: bool = False  # timm wrote it, so its weights may be under any name that timm looks for.
    elastic: dict[str, Any] | None = None  # How its blocks are pruned; see zoo.supernets.elastic.stored.
    exits: dict[str, Any] | None = None  # Its early exits; see zoo.exits.stored.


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


def _by_index(names: Any, count: int = 0) -> Any:
    """timm also allows {"0": name, ...}, with gaps."""
    return [names.get(str(i), str(i)) for i in range(count or len(names))] if isinstance(names, dict) else names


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
    num_classes: Classes
    pretrained_cfg: _PretrainedCfg
    label_names: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_by_index)] | None = None
    model_args: _ModelArgs = Field(default_factory=_ModelArgs)
    pixel_range: Range | None = None  # Not in pretrained_cfg, where timm would refuse it.
    stochastic_depth: Rate | None = None
    block_drop_rates: Annotated[list[Rate], Field(fail_fast=True)] | None = None
    per_sample: StrictBool = False
    elastic: dict[str, Any] | None = None
    exits: dict[str, Any] | None = None
    reset_pool: Literal["", "avg", "max", "avgmax", "catavgmax", "token", "map", "fast", "fastavg"] | None = None
    weights: _Weights = Field(default_factory=_Weights)


class _TimmFile(Schema):
    pretrained_cfg: dict[str, Any]
    model_args: dict[str, Any] = Field(default_factory=dict)


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """A config of timm's in today's layout, with what timm's own reader would fill in or repair."""
    if "pretrained_cfg" not in values:  # The older, flat layout.
        values = {"architecture": values.get("architecture"), "pretrained_cfg": values}
    file = validate(_TimmFile, values)
    cfg = {"input_size": (3, 224, 224), "mean": IMAGENET_MEAN, "std": IMAGENET_STD, "num_classes": 1000}
    cfg |= {key: value for key, value in file.pretrained_cfg.items() if value is not None}
    size, args = validate(tuple[Channels, Side, Side], cfg["input_size"], "input_size"), file.model_args
    if args.get("img_size") is not None and cfg.get("fixed_input_size"):
        sides = validate(Annotated[tuple[Side, ...], entries(1, 2), ONE_OR_MORE], args["img_size"], "img_size")
        size = (size[0], sides[0], sides[-1])
    cfg["input_size"] = (channels := validate(Channels, args.get("in_chans") or size[0], "in_chans"), *size[1:])
    for key in ("mean", "std"):
        cfg[key] = per_channel(validate(Annotated[list[Float], entries(1, 1024), ONE_OR_MORE], cfg[key], key), channels)
    count = validate(Classes, values.get("num_classes", args.get("num_classes", cfg["num_classes"])), "num_classes")
    names = _by_index(values.get("label_names") or cfg.get("label_names") or cfg.get("labels"), count)
    if isinstance(names, list) and len(names) != count:
        warnings.warn(f"label_names is left out: it has {len(names):,} entries, for {count:,} classes", stacklevel=2)
        names = None
    names = list(map(str, names)) if isinstance(names, list) else names
    weights = {"file": cfg.get("hf_hub_filename")}
    return values | {"pretrained_cfg": cfg, "num_classes": count, "label_names": names, "weights": weights}


def parse_config(values: dict[str, Any]) -> Config:
    # timm's own configs have no version. One with a field that only we write must have one.
    by_timm = not values.keys() & _OWN_FIELDS
    if not by_timm:
        check_version(values.get("version"), VERSION)
    file = validate(_File, _completed(values) if by_timm else values)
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
    if file.pixel_range:
        cfg["pixel_range"] = file.pixel_range
    for key, value in (("num_classes", file.num_classes), ("in_chans", channels)):
        if (given := args.pop(key, value)) != value:
            raise InputError(f"model_args.{key} must be {value}, not {given}")
    options, digest = from_timm_terms(args, file.block_drop_rates or file.stochastic_depth), file.weights.sha256
    options |= {"per_sample": True} if file.per_sample else {}
    stored = file.reset_pool, file.weights.file, digest and f"sha256:{digest.lower()}"
    changes = file.elastic, file.exits
    return Config(file.architecture, file.num_classes, channels, options, cfg, *stored, by_timm, *changes)


def format_config(config: Config) -> str:
    """The file's text. It has been read back, so what is saved can be opened."""
    cfg, (args, stochastic_depth) = dict(config.pretrained_cfg), to_timm_terms(config.options)
    per_sample = args.pop("per_sample", None) or None
    values = {
        "version": 3 if config.exits else 2 if cfg.get("pixel_range") else 1,
        "architecture": config.architecture,
        "num_classes": config.num_classes,
        "model_args": dict(sorted(args.items())),
        "block_drop_rates" if isinstance(stochastic_depth, list) else "stochastic_depth": stochastic_depth,
        "per_sample": per_sample,
        "reset_pool": config.reset_pool,
        "elastic": config.elastic,
        "exits": config.exits,
        "label_names": cfg.pop("label_names", None),
        "pixel_range": cfg.pop("pixel_range", None),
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
