"""Everything that a run can be told. Each field is a flag, and a key of the config file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from zoo.errors import InputError
from zoo.models.searchable import LATENCY_LOSSES
from zoo.models.space import Space, open_space
from zoo.util.checks import number, show, suggest, whole

ESTIMATORS = ("full", "two-path", "reinforce", "evolution")
SCHEDULES = ("cosine", "multistep", "poly", "tanh", "constant")
_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Option:
    group: str
    kind: type
    default: Any
    help: str
    metavar: str
    limits: tuple[float, float]
    choices: tuple[str, ...]
    rare: bool  # Left out of the short help.


def _group(group: str) -> Any:
    def option(
        kind: type,
        default: Any,
        help: str,
        limits: tuple[float, float] = (0, 10**6),
        choices: tuple[str, ...] = (),
        metavar: str = "",
        rare: bool = False,
    ) -> Any:
        metavar = metavar or {int: "N", str: "NAME"}.get(kind, "X")
        help += f": {', '.join(choices)}" if choices else ""
        details = Option(group, kind, default, help, metavar, limits, choices, rare)
        return field(default=default, metadata={"option": details})

    return option


_model, _data, _run, _train, _speed, _search = map(_group, ("model", "data", "run", "training", "speed", "search"))
_COUNT, _POSITIVE, _SHARE = (1, 10**6), (1e-12, 1e12), (0, 0.999999)


@dataclass(frozen=True)
class Settings:
    """None means that the value is chosen from the model and the data: see `plan.resolve`."""

    model: str = _model(str, "proxyless", "a name from `zoo list`, timm/NAME, a saved folder or a config")
    pretrained: bool = _model(bool, False, "start from the published weights")
    weights: Any = _model(str, None, "start from this weights file", metavar="FILE", rare=True)
    scratch: bool = _model(bool, False, "retrain a saved model from fresh weights")
    drop_rate: Any = _model(float, None, "how often stochastic depth drops the last block", _SHARE)
    dropout: Any = _model(float, None, "dropout before the classifier", _SHARE, rare=True)

    data: Any = _data(
        str, None, "an image folder, tar shards, cifar10, cifar100, svhn, mnist or fashion-mnist", metavar="SOURCE"
    )
    image_size: Any = _data(int, None, "the side of the images in pixels [the data's own]", (1, 4096))
    skip_corrupt: bool = _data(bool, False, "skip and count unreadable images")
    workers: Any = _data(int, None, "loading processes for each rank", (0, 256), rare=True)
    crop: bool = _data(bool, True, "train without random crops", rare=True)
    flip: Any = _data(bool, None, "flip images at random [all but digits]", rare=True)
    rand_augment: Any = _data(str, None, "timm's RandAugment, such as rand-m9-mstd0.5", metavar="TEXT", rare=True)
    mixup: float = _data(float, 0.0, "mixup's alpha", (0, 100), rare=True)
    cutmix: float = _data(float, 0.0, "CutMix's alpha", (0, 100), rare=True)

    config: Any = _run(str, None, "a YAML file or a recipe's name; flags override it", metavar="FILE")
    output: Any = _run(str, None, "the run's folder [a new one under runs/]", metavar="FOLDER")
    resume: bool = _run(bool, False, "continue from the newest checkpoint, or start if there is none")
    nproc: Any = _run(int, None, "ranks to start [one for each GPU, or 2]", (1, 256))
    device: str = _run(str, "auto", "where to train", choices=("auto", "cpu", "cuda"), rare=True)
    seed: int = _run(int, 0, "decides weights, routes, splits and batches", (0, 2**63 - 1))
    save_every: int = _run(int, 500, "steps between checkpoints", (1, 10**9))
    log_every: int = _run(int, 10, "steps between reads of the device", _COUNT, rare=True)
    timeout: float = _run(float, 1800.0, "seconds that a rank waits for the others", (1, 10**6), rare=True)
    tensorboard: bool = _run(bool, False, "also write TensorBoard events", rare=True)

    epochs: float = _train(float, 10.0, "epochs of training; in a search, of the supernet")
    batch_size: int = _train(int, 128, "images in one optimizer step, over all ranks", _COUNT)
    accumulate: int = _train(int, 1, "micro-batches that each batch is split into", _COUNT)
    route_per_micro_batch: bool = _train(bool, False, "draw a route for each micro-batch, not each step", rare=True)
    optimizer: str = _train(str, "adamw", "any of timm's, such as nesterov")
    lr: Any = _train(float, None, "the peak learning rate [by optimizer]", _POSITIVE)
    momentum: float = _train(float, 0.9, "for optimizers that have one", _SHARE, rare=True)
    weight_decay: Any = _train(float, None, "weight decay [by optimizer]", (0, 100), rare=True)
    decay_all: bool = _train(bool, False, "decay biases and normalisation layers too", rare=True)
    schedule: str = _train(str, "cosine", "the rate's decay", choices=SCHEDULES, rare=True)
    milestones: tuple[float, ...] = _train(
        tuple, (0.5, 0.75), "when multistep divides by 10, as shares", (0, 1), rare=True
    )
    lr_warmup_epochs: Any = _train(float, None, "epochs over which the rate rises [5%% of each phase]", rare=True)
    label_smoothing: float = _train(float, 0.1, "label smoothing", _SHARE, rare=True)
    clip_grad: Any = _train(float, None, "the largest norm of the gradient", _POSITIVE, rare=True)
    ema_decay: Any = _train(float, None, "keep a moving average of the weights, such as 0.999", _SHARE, rare=True)
    patience: Any = _train(int, None, "stop after this many epochs with no better validation", _COUNT)

    amp: str = _speed(str, "auto", "mixed precision (auto: on CUDA)", choices=("auto", "off", "bf16", "fp16"))
    checkpoint_activations: bool = _speed(bool, False, "recompute blocks in backward, to save memory")
    compile: bool = _speed(bool, False, "compile each block once with torch.compile")
    sync_bn: bool = _speed(bool, False, "share BatchNorm statistics between GPUs", rare=True)

    space: Any = _search(Space, None, "imagenet, small or a file [by image size]", metavar="SPACE")
    latency_table: Any = _search(str, None, "a table's file or name, or macs [measured here]", metavar="TABLE")
    target_ms: Any = _search(float, None, "the latency budget [inside the space's range]", _POSITIVE)
    target_macs: Any = _search(float, None, "a budget in millions of MACs instead", _POSITIVE)
    estimator: Any = _search(str, None, "how to search [full]", choices=ESTIMATORS)
    latency_loss: Any = _search(str, None, "the pull to the budget [budget]", choices=tuple(LATENCY_LOSSES), rare=True)
    latency_weight: Any = _search(float, None, "the strength of that pull [by loss]", rare=True)
    warmup_epochs: Any = _search(float, None, "epochs before the architecture moves [a quarter]", rare=True)
    search_lr: Any = _search(float, None, "the weights' rate after those [by --lr]", _POSITIVE, rare=True)
    arch_lr: Any = _search(float, None, "the architecture's rate [by the run's length]", _POSITIVE, rare=True)
    sharpen: Any = _search(float, None, "how much the logits are scaled up as the search ends", (1, 1e3), rare=True)
    arch_every: int = _search(int, 5, "weight steps for each architecture step", _COUNT, rare=True)
    population: int = _search(int, 16, "networks in each generation of evolution", (2, 10**4), rare=True)
    generations: int = _search(int, 6, "generations of evolution", (1, 10**4), rare=True)
    finetune_epochs: Any = _search(float, None, "epochs of fine-tuning the network found [8]")
    finetune_lr: Any = _search(float, None, "its rate [by --lr]", _POSITIVE, rare=True)


OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Settings)}


def fill(settings: Settings, **defaults: Any) -> Settings:
    """The settings, with `defaults` for those that are None."""
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _number(label: str, value: Any, kind: type, limits: tuple[Any, Any]) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    return whole(label, value, *limits) if kind is int else float(number(label, value, *limits))


def _convert(label: str, value: Any, option: Option) -> Any:
    if option.kind is bool:
        if (word := str(value).strip().lower()) not in _WORDS:
            raise InputError(f"{label} must be true or false, not {show(value)}")
        return _WORDS[word]
    if option.kind in (int, float):
        return _number(label, value, option.kind, option.limits)
    if option.kind is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(sorted(_number(f"each of {label}", item, float, option.limits) for item in values))
    if option.kind is Space and isinstance(value, Space | Mapping):
        return open_space(value).to_dict()
    if option.choices:
        word = "off" if value is False else str(value).strip().lower().replace("_", "-")  # YAML reads off as false.
        if word not in option.choices:
            raise InputError(f"{label} must be one of {', '.join(option.choices)}; not {show(value)}")
        return word
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise InputError(f"{label} must be a name or a path, not {show(value)}")
    return str(value) if isinstance(value, int) else os.fspath(value)


def check(given: Mapping[Any, Any], as_flags: bool = False) -> dict[str, Any]:
    """The values as `Settings` takes them. Keys may be spelt like flags. None counts as not given."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
        if name not in OPTIONS:
            raise InputError(f"there is no setting {show(key)}{suggest(name, OPTIONS)}")
        if name in values:
            raise InputError(f"{name} is given twice")
        if value is not None:
            values[name] = _convert(flag(name) if as_flags else name, value, OPTIONS[name])
    if "target_ms" in values and "target_macs" in values:
        raise InputError("give one budget: --target-ms or --target-macs")
    return values
