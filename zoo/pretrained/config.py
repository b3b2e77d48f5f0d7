"""config.json. It is timm's hub layout plus a version, so one reader serves our repositories and timm's."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from zoo.errors import InputError
from zoo.util.checks import MAX_CLASSES, MAX_IMAGE_SIZE, MAX_IN_CHANS, number, rate, show, whole
from zoo.util.fields import Fields, listed, one_of, text

VERSION = 1
CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
POOLS = ("", "avg", "max", "avgmax", "catavgmax", "token", "map", "fast", "fastavg")
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "random")


@dataclass
class Config:
    """`architecture` is a name of ours or of timm's, or NETWORK. `options` are in `create_model`'s terms."""

    architecture: str
    num_classes: int
    in_chans: int
    options: dict[str, Any] = field(default_factory=dict)
    pretrained_cfg: dict[str, Any] = field(default_factory=dict)
    reset_pool: str | None = None
    weights: str | None = None
    weights_hash: str | None = None


def _input_size(name: str, value: Any) -> tuple[int, ...]:
    limits = (MAX_IN_CHANS, MAX_IMAGE_SIZE, MAX_IMAGE_SIZE)
    return tuple(whole(f"{name}[{i}]", size, 1, limits[i]) for i, size in enumerate(listed(name, value, 3, 3)))


def _channel_values(name: str, value: Any, channels: int, low: float) -> tuple[float, ...]:
    values = listed(name, value, 1, MAX_IN_CHANS)
    values = listed(name, values * channels if len(values) == 1 else values, channels, channels)
    return tuple(float(number(f"{name}[{i}]", item, low, 1e6)) for i, item in enumerate(values))


def _labels(name: str, value: Any, count: int) -> list[str]:
    if isinstance(value, dict):  # timm also allows {"0": name, ...}.
        value = [value.get(str(index)) for index in range(len(value))]
    return [text(f"{name}[{index}]", label) for index, label in enumerate(listed(name, value, count, count))]


def _file_name(name: str, value: Any) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,200}", text(name, value)):
        raise InputError(f"{name} must be the name of a file beside the config, not {show(value)}")
    return str(value)


def _sha256(name: str, value: Any) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text(name, value)):
        raise InputError(f"{name} must be 64 hexadecimal digits, not {show(value)}")
    return f"sha256:{value.lower()}"


def _pretrained_cfg(cfg: Fields) -> dict[str, Any]:
    """Only these fields are taken. The others of timm's could point its loader at a file or a host."""
    size = cfg.get("input_size", _input_size)
    values = {
        "input_size": size,
        "mean": cfg.get("mean", _channel_values, size[0], -1e6),
        "std": cfg.get("std", _channel_values, size[0], 1e-12),
        "interpolation": cfg.get("interpolation", one_of, *_INTERPOLATIONS, default=None),
        "crop_pct": cfg.get("crop_pct", number, 0.01, 2, default=None),
        "crop_mode": cfg.get("crop_mode", one_of, "center", "squash", "border", default=None),
        "test_input_size": cfg.get("test_input_size", _input_size, default=None),
        "test_crop_pct": cfg.get("test_crop_pct", number, 0.01, 2, default=None),
        **{key: cfg.get(key, text, default=None) for key in ("license", "origin_url", "description")},
    }
    return {key: value for key, value in values.items() if value is not None}


def parse_config(values: dict[str, Any]) -> Config:
    fields = Fields(values)
    # timm's own configs have no version. One with a field that only we write must have one.
    ours = any(key in values for key in ("weights", "stochastic_depth", "reset_pool"))
    version = fields.get("version", whole, 1, 10**6) if ours or "version" in values else None
    if version and version > VERSION:
        raise InputError(f"version is {version}, but this release reads up to {VERSION}; upgrade dynamic-zoo")
    architecture = fields.get("architecture", text)
    num_classes = fields.get("num_classes", whole, 0, MAX_CLASSES)
    cfg = _pretrained_cfg(fields.child("pretrained_cfg"))
    if labels := fields.get("label_names", _labels, num_classes, default=None):
        cfg["label_names"] = labels

    args = fields.child("model_args", required=False)
    args.expect(num_classes=num_classes, in_chans=cfg["input_size"][0])
    options = {k: v for k, v in args.values.items() if v is not None and k not in ("num_classes", "in_chans")}
    # model_args are in timm's terms, where drop_rate is the classifier's dropout.
    if options.pop("drop_rate", None) is not None:
        options["dropout"] = args.get("drop_rate", rate)
    if (drop_rate := fields.get("stochastic_depth", rate, default=None)) is not None:
        options["drop_rate"] = drop_rate

    config = Config(architecture, num_classes, cfg["input_size"][0], options, cfg)
    config.reset_pool = fields.get("reset_pool", one_of, *POOLS, default=None)
    weights = fields.child("weights", required=False)
    config.weights = weights.get("file", _file_name, default=WEIGHTS_NAME)
    config.weights_hash = weights.get("sha256", _sha256, default=None)
    return config


def format_config(config: Config) -> str:
    """The file's text. It has been read back, so what is saved can be opened."""
    cfg, args = dict(config.pretrained_cfg), dict(config.options)
    stochastic_depth = args.pop("drop_rate", None)
    if (dropout := args.pop("dropout", None)) is not None:
        args["drop_rate"] = dropout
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
            raise InputError(f"the option {key}={show(value)} cannot be written as JSON") from error
    values = {key: value for key, value in values.items() if value is not None}
    parse_config(json.loads(json.dumps(values)))
    return json.dumps(values, indent=2) + "\n"
