"""Everything that is settled before a run trains: its settings, data and model."""

import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from zoo.data import Augment, Data, check_unchanged, load_data, steps_per_epoch
from zoo.elastic import Elastic, make_elastic
from zoo.errors import InputError, naming
from zoo.factory import create_model
from zoo.latency.onnx_export import import_extra
from zoo.models.network import Network
from zoo.models.searchable import Output, Searchable
from zoo.models.space import SMALL_IMAGES
from zoo.models.supernet import Supernet
from zoo.nas.architect import ARCH_EVERY
from zoo.nas.custom import Custom
from zoo.nas.strategies import STRATEGIES, default_estimator
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import resolve
from zoo.runs import seen
from zoo.runs.metrics import require_tensorboard
from zoo.settings import OPTIONS, Settings, fill, flag
from zoo.training.optimizing import make_optimizer
from zoo.training.teacher import Teacher
from zoo.training.world import World
from zoo.util.checks import one_line
from zoo.util.console import Console

_ASK_FOR_A_SEARCH = ("space", "runtime", "latency_table", "target_ms", "target_macs", "estimator")


@dataclasses.dataclass(frozen=True)
class Kind:
    """What the data has to know of the model before that can be built."""

    searches: bool
    trained: bool = False
    saved: bool = False
    image_size: int | None = None
    trained_size: int | None = None  # That of the images on which its weights were trained.
    elastic: bool = False  # Whether its supernet is one of `make_elastic`.
    cut: bool = False  # Whether that is still to be made.


def check_settings(settings: Settings, world: World) -> None:
    if settings.batch_size < world.size * settings.accumulate:
        parts = f" in {settings.accumulate} micro-batches each" * (settings.accumulate > 1)
        raise InputError(f"--batch-size {settings.batch_size} is too small to be shared by {world.size} ranks{parts}")
    if settings.sync_bn and world.device.type == "cpu":
        raise InputError("--sync-bn needs GPUs: PyTorch's SyncBatchNorm does not run on the CPU")
    if settings.runtime == "onnxruntime":
        import_extra("onnxruntime")
    if settings.tensorboard:
        require_tensorboard()
    Augment(rand_augment=settings.rand_augment)


def kind_of(settings: Settings, console: Console, own_model: bool) -> Kind:
    if own_model:
        return Kind(searches=True)
    source = resolve(settings.model, Cache(None))
    config, model = source.config, settings.model
    trained = settings.pretrained or settings.weights is not None or (config is not None and not settings.scratch)
    elastic = bool(config and config.elastic and config.elastic.get("search"))
    searches = elastic or source.architecture == "proxyless"
    given = [name for name, o in OPTIONS.items() if o.group == "search" and getattr(settings, name) != o.default]
    if settings.arch_every == ARCH_EVERY:  # Release 0.1.0 stored it for every run.
        given.remove("arch_every")
    asks = [name for name in given if name in _ASK_FOR_A_SEARCH]
    if (cut := bool(asks) and not searches) and not trained:
        raise InputError(
            f"{flag(asks[0])} needs a supernet such as proxyless, or trained weights to cut down, and {model} is "
            "neither. Give --pretrained or --weights."
        )
    if (elastic or cut) and (own := [name for name in given if name in ("space", "share_weights")]):
        raise InputError(f"{flag(own[0])} needs a supernet such as proxyless: {model}'s own blocks are its space")
    for name in given if not (searches or cut) else ():
        console.warn(f"{flag(name)} has no effect: {model} is not searched")
    if settings.distill != OPTIONS["distill"].default and not (settings.teacher or elastic or cut):
        console.warn("--distill has no effect without a --teacher")
    size = config.pretrained_cfg["input_size"][-1] if config else None
    published = timm.get_pretrained_cfg(source.architecture) if settings.pretrained and not config else None
    trained_size = published.input_size[-1] if published else size
    return Kind(searches or cut, trained, config is not None, size, trained_size, elastic or cut, cut)


def open_data(
    settings: Settings, kind: Kind, world: World, folder: Path, saved: dict[str, Any] | None, console: Console
) -> Data:
    """Collective. Each rank reads its own machine's copy, which must be the same as rank 0's."""
    past = world.broadcast_from_rank0(lambda: seen.past_of(settings, folder, saved, console.warn))
    with world.raise_on_all_ranks():
        data = load_data(
            settings.data,
            image_size=settings.image_size or kind.image_size,
            seed=settings.seed,
            search=kind.searches,
            skip_corrupt=settings.skip_corrupt,
            past=past,
        )
    first = world.broadcast_from_rank0(lambda: data.identity_now)
    with world.raise_on_all_ranks():
        if data.identity_now != first:
            keys = ", ".join(key for key in first if first[key] != data.identity_now[key])
            raise InputError(f"rank {world.rank}'s copy of {data.name} differs from rank 0's, in its {keys}")
        if saved:
            check_unchanged(saved["data"], data)
    return data


def build_model(settings: Settings, kind: Kind, data: Data) -> tuple[Any, Settings]:
    if kind.searches and not (kind.saved or kind.elastic) and settings.space is None:
        settings = replace(settings, space="small" if data.image_size <= SMALL_IMAGES else "imagenet")
    if kind.searches and not (kind.saved or kind.trained):  # Weights from a file decide that themselves.
        estimator = settings.estimator or default_estimator(settings, steps_per_epoch(data.train, settings.batch_size))
        settings = fill(settings, share_weights=STRATEGIES[estimator].shares_weights)
    torch.manual_seed(settings.seed)
    model = create_model(
        settings.model,
        settings.pretrained,
        len(data.classes),
        data.channels,
        settings.weights,
        scratch=settings.scratch,
        image_size=data.image_size,
        seed=settings.seed,
        drop_rate=settings.drop_rate,
        dropout=settings.dropout,
        space=settings.space,
        share_weights=settings.share_weights,
    )
    if kind.cut:
        with naming(settings.model):
            model = make_elastic(model, image_size=data.image_size, seed=settings.seed)
    elif isinstance(model, Searchable) and kind.trained:
        model.flatten_logits()
    elif isinstance(model, Supernet):
        model.init_paths_equal()
    if isinstance(model, Network) and not kind.trained:
        model.start_small()
    return model, settings


def try_model(model: Any, settings: Settings, data: Data, world: World) -> None:
    """Finds out now what would otherwise end the first step with a traceback."""
    if settings.checkpoint_activations and not hasattr(
        model.model if isinstance(model, Custom) else model, "set_grad_checkpointing"
    ):
        raise InputError("--checkpoint-activations needs a model with a set_grad_checkpointing method")
    if not any(parameter.requires_grad for name, parameter in model.named_parameters() if not name.endswith("logits")):
        raise InputError("the model has no weights to train")
    make_optimizer(model, settings, 1e-3)
    values: list[int] = []  # For each channel of each BatchNorm, in one image.
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(lambda _, args: values.append(args[0][0, 0].numel())) for norm in norms]
    try:
        with torch.no_grad():
            plain = model.model if isinstance(model, Custom) else model  # Its choices may have no costs yet.
            images = torch.zeros(2, data.image_size, data.image_size, data.channels).permute(0, 3, 1, 2)
            output = plain.to(memory_format=torch.channels_last).eval()(images)
    except (RuntimeError, AssertionError, ValueError) as error:
        size = f"{data.channels}x{data.image_size}x{data.image_size}"
        advice = "Training is channels-last: use flatten or reshape" if "view size" in str(error) else ""
        raise InputError(
            f"the model cannot take {size} images ({one_line(error)}). {advice or 'Try another --image-size'}."
        ) from None
    finally:
        model.train()
        for hook in hooks:
            hook.remove()
    logits = output.logits if isinstance(output, Output) else output
    if not isinstance(logits, torch.Tensor) or logits.shape != (2, len(data.classes)):
        found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise InputError(f"for 2 images of {len(data.classes)} classes, the model must return logits, not {found}")
    if 1 in values and settings.batch_size < 2 * world.size * settings.accumulate and not settings.sync_bn:
        least = 2 * world.size * settings.accumulate
        raise InputError(f"BatchNorm would see one value at this image size. Give a --batch-size of {least} or more.")


def facts_of(model: nn.Module, teacher: Teacher | None) -> dict[str, str]:
    """What a resumed run's model must share with the one that the run began with."""
    recipe = getattr(model.model if isinstance(model, Elastic) else model, "zoo_recipe", None)
    facts = {"architecture": recipe.architecture if recipe else "the user's own"}
    if teacher:
        facts["teacher"] = teacher.digest()
    if (blocks := getattr(model, "architecture", None)) is not None:
        facts["blocks"] = str(blocks)
    return facts | {name: str(tuple(parameter.shape)) for name, parameter in model.named_parameters()}


def check_same_model(saved: dict[str, str], facts: dict[str, str]) -> None:
    for key in saved | facts:
        if saved.get(key) != facts.get(key):
            raise InputError(
                f"cannot resume: the model has changed. Its {key} was {saved.get(key, 'absent')} "
                f"and is now {facts.get(key, 'absent')}. Restore it, or give another --output folder."
            )
