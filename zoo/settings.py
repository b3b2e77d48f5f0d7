"""Everything that a run can be told. Each field is a flag, and a key of the config file. This imports no torch."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo

from zoo.errors import InputError
from zoo.models.space import Space, open_space
from zoo.util.checks import MAX_IMAGE_SIZE, short_repr, suggest
from zoo.util.schema import ONE_OR_MORE, Float, Int, validate, within
from zoo.util.text import snake_case, unique_keys


def _number(value: Any) -> Any:
    if isinstance(value, str):  # From the command line.
        with suppress(ValueError):
            return int(value) if value.strip().isdecimal() else float(value)
    return value


def _name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise ValueError(f"must be a name or a path, not {short_repr(value)}")
    return str(value) if isinstance(value, int) else os.fspath(value)


def _word(value: Any) -> str:
    return snake_case(value).replace("_", "-")


def _space(value: Any) -> str | dict[str, Any]:
    return open_space(value).to_dict() if isinstance(value, Space | Mapping) else _name(value)


Number = Annotated[Float, within(0, 1e12), BeforeValidator(_number)]
Whole = Annotated[Int, BeforeValidator(_number)]
Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], ONE_OR_MORE]
SpaceSource = Annotated[str | dict[str, Any], BeforeValidator(_space)]
Shares = Annotated[tuple[Annotated[Number, within(0, 1)], ...], ONE_OR_MORE, AfterValidator(lambda x: tuple(sorted(x)))]
Estimator = Annotated[Name, AfterValidator(_word)]  # The job checks it against the registry of estimators.
Schedule = Literal["cosine", "linear", "multistep", "poly", "tanh", "constant"]
LatencyLoss = Literal["budget", "linear", "log"]


def _field(group: str, default: Any, help: str, limits: tuple[Any, Any] = (None, None), **more: Any) -> Any:
    """`more` may give the flag's `metavar`, let it take `many` words, or mark it `rare`: not in the short help."""
    return Field(default, description=help, ge=limits[0], le=limits[1], json_schema_extra={"group": group, **more})


_GROUPS = ("model", "data", "run", "training", "speed", "search")
_model, _data, _run, _train, _speed, _search = (partial(_field, group) for group in _GROUPS)
_COUNT, _POSITIVE, _SHARE = (1, 10**6), (1e-12, 1e12), (0, 0.999999)


@dataclass(frozen=True, config=ConfigDict(defer_build=True, extra="forbid"))
class Settings:
    """A run's settings. `dataclasses.replace` copies them with changes, and `fill` supplies defaults.

    None means that the value is chosen from the model and the data. A field that starts as None but is not typed so,
    such as `lr`, is filled before its use.
    """

    model: Name = _model("proxyless", "a name from `zoo list`, timm/NAME or a saved folder; several race", many=True)
    rivals: Names = _model(
        (), "the trained models that race --model, as its further names do", metavar="NAME", rare=True
    )
    pretrained: bool = _model(False, "start from the published weights")
    weights: Name | None = _model(None, "start from this weights file", metavar="FILE", rare=True)
    scratch: bool = _model(False, "retrain a saved model from fresh weights")
    teacher: Name | None = _model(None, "also learn from this trained model's predictions", metavar="MODEL")
    distill: Number = _model(0.5, "the teacher's share of the loss, also in place", (0, 1), rare=True)
    drop_rate: Number | None = _model(None, "how often stochastic depth drops the last block", _SHARE)
    dropout: Number | None = _model(None, "dropout before the classifier", _SHARE, rare=True)
    early_exits: Whole | None = _model(None, "add so many exits, at which confident images leave early", (0, 8))
    exit_loss: Number | None = _model(None, "points of accuracy that early exits may cost [0.5]", (0, 100), rare=True)
    exit_ms: Number | None = _model(None, "or the mean latency that they must reach", _POSITIVE, rare=True)

    data: Name | None = _data(
        None,
        "a folder, a table of labels, an .npz file, tar shards, cifar10, cifar100, svhn, mnist or fashion-mnist",
        metavar="SOURCE",
    )
    image_size: Whole | None = _data(
        None, "the images' side in pixels [their own, or by the weights]", (1, MAX_IMAGE_SIZE)
    )
    skip_corrupt: bool = _data(False, "skip and count unreadable images")
    balance_classes: bool = _data(False, "draw every class equally often, and select by balanced accuracy")
    workers: Whole | None = _data(None, "loading processes for each rank", (0, 256), rare=True)
    crop: bool = _data(True, "train without random crops", rare=True)
    whole_images: bool = _data(False, "shift large images too, and never crop them [if they were enlarged]", rare=True)
    shift: Whole | None = _data(
        None, "move small images up to so many pixels, mirroring their edges [4 of 32, with black]", (0, 32), rare=True
    )
    flip: bool | None = _data(None, "flip images at random [all but digits]", rare=True)
    turn: bool | None = _data(None, "rotate images by quarter turns [where a race finds that safe]", rare=True)
    rand_augment: Name | None = _data(None, "timm's RandAugment, such as rand-m9-mstd0.5", metavar="TEXT", rare=True)
    mixup: Number = _data(0.0, "mixup's alpha", (0, 100), rare=True)
    cutmix: Number = _data(0.0, "CutMix's alpha", (0, 100), rare=True)

    config: Name | None = _run(None, "a YAML file or a recipe's name; flags override it", metavar="FILE")
    output: Name | None = _run(None, "the run's folder [a new one under runs/]", metavar="FOLDER")
    resume: bool = _run(False, "continue from the newest checkpoint, or start if there is none")
    nproc: Whole | None = _run(None, "ranks to start [one for each GPU, or 2]", (1, 256))
    device: Literal["auto", "cpu", "cuda"] = _run("auto", "where to train", rare=True)
    seed: Whole = _run(0, "decides weights, routes, splits and batches", (0, 2**63 - 1))
    save_every: Whole = _run(500, "steps between checkpoints", (1, 10**9))
    log_every: Whole = _run(10, "steps between reads of the device", _COUNT, rare=True)
    timeout: Number = _run(1800.0, "seconds that a rank waits for the others", (1, 10**6), rare=True)
    tensorboard: bool = _run(False, "also write TensorBoard events", rare=True)

    epochs: Number = _train(10.0, "epochs of training; in a search, of the supernet")
    minutes: Number | None = _train(None, "fit the whole job into this time", _POSITIVE)
    batch_size: Whole = _train(128, "images in one optimizer step, over all ranks", _COUNT)
    accumulate: Whole = _train(1, "micro-batches that each batch is split into", _COUNT)
    route_per_micro_batch: bool = _train(False, "draw a route for each micro-batch, not each step", rare=True)
    routes: Literal["one", "sandwich", "shrinking"] = _train(
        "one", "the routes of a step: one, the sandwich rule, or progressive shrinking [by model]", rare=True
    )
    optimizer: Name = _train("adamw", "conv-muon, or any of timm's [conv-muon for a ConvNet from scratch; else adamw]")
    lr: Number = _train(None, "the peak learning rate [by optimizer and model]", _POSITIVE)
    head_lr_scale: Number = _train(1.0, "the classifier's share of it [less if it is fitted]", (0, 1e3), rare=True)
    momentum: Number = _train(0.9, "for optimizers that have one", _SHARE, rare=True)
    weight_decay: Number = _train(None, "weight decay [by optimizer]", (0, 100), rare=True)
    decay_all: bool = _train(False, "decay biases and normalisation layers too", rare=True)
    schedule: Schedule = _train("cosine", "the learning rate's decay", rare=True)
    milestones: Shares = _train((0.5, 0.75), "when multistep divides the learning rate by 10, as shares", rare=True)
    lr_warmup_epochs: Number | None = _train(None, "epochs of learning-rate warm-up [5%% of each phase]", rare=True)
    label_smoothing: Number = _train(0.1, "label smoothing", _SHARE, rare=True)
    clip_grad: Number | None = _train(None, "the largest norm of the gradient", _POSITIVE, rare=True)
    ema_decay: Number | None = _train(None, "keep a moving average of the weights, such as 0.999", _SHARE, rare=True)
    keep: Literal["best", "last"] | None = _train(
        None, "which epoch's model [best; last with compare or exits]", rare=True
    )
    patience: Whole | None = _train(None, "stop after this many epochs with no better validation", _COUNT)

    amp: Literal["auto", "off", "bf16", "fp16"] = _speed("auto", "mixed precision (auto: on CUDA)")
    checkpoint_activations: bool = _speed(False, "recompute blocks in backward, to save memory")
    compile: bool = _speed(False, "torch.compile each block; slower on a CPU")
    sync_bn: bool = _speed(False, "share BatchNorm statistics between GPUs", rare=True)

    space: SpaceSource | None = _search(None, "auto, imagenet, small or a file [auto]", metavar="SPACE")
    latency_table: Name | None = _search(None, "a table's file or name, or macs [measured here]", metavar="TABLE")
    runtime: Literal["torch", "onnxruntime"] | None = _search(None, "what to time in [onnxruntime on the CPU]")
    target_ms: Number | None = _search(None, "the latency budget; a trained model is cut down to it", _POSITIVE)
    target_macs: Number | None = _search(None, "a budget in millions of MACs instead", _POSITIVE)
    estimator: Estimator = _search(None, "compare, full, two-path, reinforce, gumbel, evolution or random [compare]")
    prior: bool | None = _search(None, "favour larger candidates where the data does not decide", rare=True)
    share_weights: bool | None = _search(None, "make candidates slices of one block [with compare]", rare=True)
    latency_loss: LatencyLoss | None = _search(None, "the pull to the budget [budget]", rare=True)
    latency_weight: Number | None = _search(None, "the strength of that pull [by loss]", rare=True)
    warmup_epochs: Number = _search(None, "epochs before the architecture moves [by estimator]", rare=True)
    search_lr: Number = _search(None, "the weights' learning rate after those [by --lr]", _POSITIVE, rare=True)
    arch_lr: Number = _search(None, "the architecture's learning rate [by run length]", _POSITIVE, rare=True)
    sharpen: Number = _search(None, "how much the logits are scaled up as the search ends", (1, 1e3), rare=True)
    arch_every: Whole = _search(None, "weight steps for each architecture step [5, or fewer]", _COUNT, rare=True)
    population: Whole = _search(16, "networks in each generation of evolution", (2, 10**4), rare=True)
    generations: Whole = _search(6, "generations of evolution", (1, 10**4), rare=True)
    finetune_epochs: Number = _search(None, "epochs of fine-tuning the network found [8; by the data with auto]")
    finetune_lr: Number = _search(None, "the learning rate of fine-tuning [by --lr]", _POSITIVE, rare=True)

    given: frozenset[str] = frozenset()  # The settings that the user gave. By default, the constructor's keywords.
    chosen: frozenset[str] = frozenset()  # Those that `fill` has settled, in this run or the one that it repeats.

    @model_validator(mode="before")
    @classmethod
    def _record_given(cls, values: Any) -> Any:
        values = values if isinstance(values, dict) else values.kwargs or {}
        values = {name: value for name, value in values.items() if value is not None}
        return {"given": frozenset(values)} | values

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: Any) -> Any:
        field = FIELDS.get(info.field_name)
        if field and choices(field):  # YAML reads off as false.
            return "off" if value is False else _word(value)
        return value.strip() if field and kind(field) is bool and isinstance(value, str) else value

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, *self.rivals)

    def given_in(self, group: str) -> list[str]:
        """The settings of one group of flags, such as "search", that the user gave."""
        return [name for name, field in FIELDS.items() if name in self.given and details(field)["group"] == group]


_ALL: dict[str, FieldInfo] = vars(Settings)["__pydantic_fields__"]
FIELDS = {name: field for name, field in _ALL.items() if field.description}


def details(field: FieldInfo) -> Any:
    """A flag's `group` and, if it has them, its `metavar` and `rare`."""
    return field.json_schema_extra


def kind(field: FieldInfo) -> Any:
    """A setting's type, without None and without its checks."""
    hint = field.annotation
    while get_origin(hint) is Annotated or type(None) in get_args(hint):
        hint = get_args(hint)[0]
    return hint


def choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(kind(field)) if get_origin(kind(field)) is Literal else ()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fill(settings: Settings, **defaults: Any) -> Settings:
    """The settings, with `defaults` for those that nobody has set: not the user, an earlier `fill` or a `replace`."""
    settled = settings.given | settings.chosen
    new = {
        name: value
        for name, value in defaults.items()
        if (now := getattr(settings, name)) is None or (name not in settled and now == FIELDS[name].default)
    }
    return replace(settings, **new, chosen=settings.chosen.union(new))


def check(given: Mapping[Any, Any], as_flags: bool = False) -> dict[str, Any]:
    """The values as `Settings` holds them. Keys may be spelt like flags. None counts as not given."""
    values = unique_keys((snake_case(key), value) for key, value in given.items())
    if isinstance(names := values.get("model"), list | tuple) and names:
        if len(names) > 1 and values.get("rivals"):
            raise InputError("name the models that race in --model, or in --rivals, but not in both")
        values |= {"model": names[0]} | ({"rivals": names[1:]} if len(names) > 1 else {})
    for name in values.keys() - FIELDS.keys():
        raise InputError(f"there is no setting {short_repr(name)}{suggest(name, FIELDS)}")
    try:
        settings = validate(Settings, values)
    except InputError as error:  # It starts with the setting's name.
        raise InputError(re.sub(r"^\w+", lambda name: flag(name[0]) if as_flags else name[0], str(error))) from None
    if {"target_ms", "target_macs"} <= settings.given:
        raise InputError("give one budget: --target-ms or --target-macs")
    if {"exit_loss", "exit_ms"} <= settings.given:
        raise InputError("give one aim for the exits: --exit-loss or --exit-ms")
    return {name: getattr(settings, name) for name in values if name in settings.given}
