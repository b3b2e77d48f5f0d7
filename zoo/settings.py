"""Everything that a run can be told. Each field is a flag, and a key of the config file. This imports no torch."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from zoo.errors import InputError, naming
from zoo.models.space import Space, open_space
from zoo.util.checks import MAX_IMAGE_SIZE, short_repr, suggest
from zoo.util.schema import Float, Int, validate, within
from zoo.util.text import snake_case, unique_keys

Estimator = Literal["compare", "full", "two-path", "reinforce", "evolution"]
Schedule = Literal["cosine", "multistep", "poly", "tanh", "constant"]
LatencyLoss = Literal["budget", "linear", "log"]


@dataclass(frozen=True)
class Option:
    """A setting as a flag. `kind` is its type without None. A `rare` one is left out of the short help."""

    group: str
    default: Any
    help: str
    limits: tuple[float, float] = (0, 10**6)
    metavar: str = ""
    rare: bool = False
    kind: Any = None

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


def _field(group: str, default: Any, *details: Any, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(group, default, *details, **more)})


_GROUPS = ("model", "data", "run", "training", "speed", "search")
_model, _data, _run, _train, _speed, _search = (partial(_field, group) for group in _GROUPS)
_COUNT, _POSITIVE, _SHARE = (1, 10**6), (1e-12, 1e12), (0, 0.999999)


@dataclass(frozen=True)
class Settings:
    """A run's settings. None means that the value is chosen from the model and the data.

    A field that starts as None but is not typed so, such as `lr`, is filled by `with_defaults` before its use.
    """

    model: str = _model("proxyless", "a name from `zoo list`, timm/NAME, a saved folder or a config")
    pretrained: bool = _model(False, "start from the published weights")
    weights: str | None = _model(None, "start from this weights file", metavar="FILE", rare=True)
    scratch: bool = _model(False, "retrain a saved model from fresh weights")
    teacher: str | None = _model(None, "also learn from this trained model's predictions", metavar="MODEL")
    distill: float = _model(0.5, "the teacher's share of the loss", (0, 1), rare=True)
    drop_rate: float | None = _model(None, "how often stochastic depth drops the last block", _SHARE)
    dropout: float | None = _model(None, "dropout before the classifier", _SHARE, rare=True)

    data: str | None = _data(
        None,
        "an image folder, a CSV of labels, tar shards, cifar10, cifar100, svhn, mnist or fashion-mnist",
        metavar="SOURCE",
    )
    image_size: int | None = _data(None, "the side of the images in pixels [the data's own]", (1, MAX_IMAGE_SIZE))
    skip_corrupt: bool = _data(False, "skip and count unreadable images")
    balance_classes: bool = _data(False, "draw every class equally often, and select by balanced accuracy")
    workers: int | None = _data(None, "loading processes for each rank", (0, 256), rare=True)
    crop: bool = _data(True, "train without random crops", rare=True)
    flip: bool | None = _data(None, "flip images at random [all but digits]", rare=True)
    rand_augment: str | None = _data(None, "timm's RandAugment, such as rand-m9-mstd0.5", metavar="TEXT", rare=True)
    mixup: float = _data(0.0, "mixup's alpha", (0, 100), rare=True)
    cutmix: float = _data(0.0, "CutMix's alpha", (0, 100), rare=True)

    config: str | None = _run(None, "a YAML file or a recipe's name; flags override it", metavar="FILE")
    output: str | None = _run(None, "the run's folder [a new one under runs/]", metavar="FOLDER")
    resume: bool = _run(False, "continue from the newest checkpoint, or start if there is none")
    nproc: int | None = _run(None, "ranks to start [one for each GPU, or 2]", (1, 256))
    device: Literal["auto", "cpu", "cuda"] = _run("auto", "where to train", rare=True)
    seed: int = _run(0, "decides weights, routes, splits and batches", (0, 2**63 - 1))
    save_every: int = _run(500, "steps between checkpoints", (1, 10**9))
    log_every: int = _run(10, "steps between reads of the device", _COUNT, rare=True)
    timeout: float = _run(1800.0, "seconds that a rank waits for the others", (1, 10**6), rare=True)
    tensorboard: bool = _run(False, "also write TensorBoard events", rare=True)

    epochs: float = _train(10.0, "epochs of training; in a search, of the supernet")
    batch_size: int = _train(128, "images in one optimizer step, over all ranks", _COUNT)
    accumulate: int = _train(1, "micro-batches that each batch is split into", _COUNT)
    route_per_micro_batch: bool = _train(False, "draw a route for each micro-batch, not each step", rare=True)
    optimizer: str = _train("adamw", "any of timm's, such as nesterov")
    lr: float = _train(None, "the peak learning rate [by optimizer and model]", _POSITIVE)
    momentum: float = _train(0.9, "for optimizers that have one", _SHARE, rare=True)
    weight_decay: float = _train(None, "weight decay [by optimizer]", (0, 100), rare=True)
    decay_all: bool = _train(False, "decay biases and normalisation layers too", rare=True)
    schedule: Schedule = _train("cosine", "the rate's decay", rare=True)
    milestones: tuple[float, ...] = _train((0.5, 0.75), "when multistep divides by 10, as shares", (0, 1), rare=True)
    lr_warmup_epochs: float | None = _train(None, "epochs over which the rate rises [5%% of each phase]", rare=True)
    label_smoothing: float = _train(0.1, "label smoothing", _SHARE, rare=True)
    clip_grad: float | None = _train(None, "the largest norm of the gradient", _POSITIVE, rare=True)
    ema_decay: float | None = _train(None, "keep a moving average of the weights, such as 0.999", _SHARE, rare=True)
    keep: Literal["best", "last"] | None = _train(None, "which epoch's model [best; last in a short search]", rare=True)
    patience: int | None = _train(None, "stop after this many epochs with no better validation", _COUNT)

    amp: Literal["auto", "off", "bf16", "fp16"] = _speed("auto", "mixed precision (auto: on CUDA)")
    checkpoint_activations: bool = _speed(False, "recompute blocks in backward, to save memory")
    compile: bool = _speed(False, "torch.compile each block; slower on a CPU")
    sync_bn: bool = _speed(False, "share BatchNorm statistics between GPUs", rare=True)

    space: str | dict[str, Any] | None = _search(None, "imagenet, small or a file [by image size]", metavar="SPACE")
    latency_table: str | None = _search(None, "a table's file or name, or macs [measured here]", metavar="TABLE")
    runtime: Literal["torch", "onnxruntime"] | None = _search(None, "what to measure that table in [torch]")
    target_ms: float | None = _search(None, "the latency budget; a trained model is cut down to it", _POSITIVE)
    target_macs: float | None = _search(None, "a budget in millions of MACs instead", _POSITIVE)
    estimator: Estimator = _search(None, "how to search [compare; full for a long run]")
    share_weights: bool | None = _search(None, "make candidates slices of one block [with compare]", rare=True)
    latency_loss: LatencyLoss | None = _search(None, "the pull to the budget [budget]", rare=True)
    latency_weight: float | None = _search(None, "the strength of that pull [by loss]", rare=True)
    warmup_epochs: float = _search(None, "epochs before the architecture moves [by estimator]", rare=True)
    search_lr: float = _search(None, "the weights' rate after those [by --lr]", _POSITIVE, rare=True)
    arch_lr: float = _search(None, "the architecture's rate [by the run's length]", _POSITIVE, rare=True)
    sharpen: float = _search(None, "how much the logits are scaled up as the search ends", (1, 1e3), rare=True)
    arch_every: int = _search(None, "weight steps for each architecture step [5, or fewer]", _COUNT, rare=True)
    population: int = _search(16, "networks in each generation of evolution", (2, 10**4), rare=True)
    generations: int = _search(6, "generations of evolution", (1, 10**4), rare=True)
    finetune_epochs: float = _search(None, "epochs of fine-tuning the network found [8; 6 on the sample]")
    finetune_lr: float = _search(None, "its rate [by --lr]", _POSITIVE, rare=True)


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if type(None) in get_args(hint) else hint


OPTIONS: dict[str, Option] = {
    item.name: replace(item.metadata["option"], kind=_without_none(item.type)) for item in fields(Settings)
}


def fill(settings: Settings, **defaults: Any) -> Settings:
    """The settings, with `defaults` for those that are None."""
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _number(label: str, value: Any, kind: type, option: Option) -> Any:
    if isinstance(value, str):  # From the command line.
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    schema: Any = Annotated[Int if kind is int else Float, within(*option.limits)]
    return validate(schema, value, label)


def _convert(label: str, value: Any, option: Option) -> Any:
    if option.kind in (int, float):
        return _number(label, value, option.kind, option)
    if get_origin(option.kind) is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(sorted(_number(f"each of {label}", item, float, option) for item in values))
    if option.choices:  # YAML reads off as false.
        return validate(option.kind, "off" if value is False else snake_case(value).replace("_", "-"), label)
    if option.kind is bool:
        return validate(bool, value.strip() if isinstance(value, str) else value, label)
    if option is OPTIONS["space"] and isinstance(value, Space | Mapping):
        with naming(label):
            return open_space(value).to_dict()
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise InputError(f"{label} must be a name or a path, not {short_repr(value)}")
    return str(value) if isinstance(value, int) else os.fspath(value)


def check(given: Mapping[Any, Any], as_flags: bool = False) -> dict[str, Any]:
    """The values as `Settings` takes them. Keys may be spelt like flags. None counts as not given."""
    values = {}
    for name, value in unique_keys((snake_case(key), value) for key, value in given.items()).items():
        if name not in OPTIONS:
            raise InputError(f"there is no setting {short_repr(name)}{suggest(name, OPTIONS)}")
        if value is not None:
            values[name] = _convert(flag(name) if as_flags else name, value, OPTIONS[name])
    if "target_ms" in values and "target_macs" in values:
        raise InputError("give one budget: --target-ms or --target-macs")
    return values
