"""The first stages of a run: its folder, settings and checkpoint, and then its data."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm

from zoo.data import Data
from zoo.data.augment import SMALL
from zoo.data.probing import shape_of
from zoo.errors import InputError
from zoo.factory import is_supernet, saved_as
from zoo.job.exits import check_exit_flags
from zoo.job.repeating import without_stale_choices
from zoo.job.state import Job, Origin, Own
from zoo.models.own_names import SLIMMABLE
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import resolve
from zoo.runs import checkpoints, config
from zoo.runs.folder import claim
from zoo.runs.metrics import require_tensorboard
from zoo.searching import estimator_named
from zoo.settings import Settings, fill, flag
from zoo.tasks import task_for
from zoo.training.world import World
from zoo.util.console import Console

_ASK_FOR_A_SEARCH = ("space", "latency_table", "target_ms", "target_macs", "estimator")


def open_run(world: World, console: Console, own: Own, flags: dict[str, Any], stack: ExitStack) -> Job:
    """Collective. Rank 0 claims the folder for as long as `stack` lasts, reads it, and tells the others."""

    def read() -> tuple[Path, Settings, Origin, checkpoints.Checkpoint | None]:
        settings = config.requested(flags)
        folder = stack.enter_context(claim(settings.output, settings.model, settings.resume, settings.latency_table))
        if saved := checkpoints.load_newest(folder, console.warn) if settings.resume else None:
            settings, changes = config.resumed(saved["settings"], settings, saved["progress"]["step"])
            for change in changes:
                console.warn(change)
        else:
            settings = without_stale_choices(settings)
        if settings.estimator is not None:
            estimator_named(settings.estimator)
        if settings.tensorboard:
            require_tensorboard()
        named = own.model is None and not own.entrants
        return folder, settings, _origin_of_all(settings, console) if named else Origin(searches=True), saved

    job = Job(world, console, own, *world.broadcast_from_rank0(read))
    job.corrupt.update(job.saved["corrupt"] if job.saved else ())
    world.use(job.settings.device)
    if job.settings.sync_bn and world.device.type == "cpu":
        raise InputError("--sync-bn needs GPUs: PyTorch's SyncBatchNorm does not run on the CPU")
    check_exit_flags(job)
    return job


def _origin_of_all(settings: Settings, console: Console) -> Origin:
    """Several models race as the backbones of one fine-tuning."""
    origins = [_origin(settings, name, console if name == settings.model else None) for name in settings.models]
    if len(origins) == 1:
        return origins[0]
    for name in settings.given & {"weights", "latency_table"}:
        raise InputError(f"{flag(name)} belongs to one model, and --model names {len(origins)}")
    for name, origin in zip(settings.models, origins, strict=True):
        if origin.supernet:
            raise InputError(f"{name} is a supernet, which cannot race other models. Give it alone.")
        if not origin.trained:
            raise InputError(
                f"several models race as trained backbones, and {name} has no weights. Give --pretrained, "
                "or race fresh networks with zoo.search([...])."
            )
    scaled = frozenset(name for origin in origins for name in origin.scaled)
    return Origin(searches=True, trained=True, prunes=origins[0].prunes, scaled=scaled)


def _origin(settings: Settings, model: str, console: Console | None) -> Origin:
    supernet = is_supernet(source := resolve(model, Cache(None), settings.pretrained))
    source = saved_as(source, settings.weights) or source
    stored, given = source.config, settings.given_in("search")
    trained = settings.pretrained or settings.weights is not None or (stored is not None and not settings.scratch)
    asks = [name for name in given if name in _ASK_FOR_A_SEARCH]
    has_exits = bool(stored and stored.exits)
    if has_exits and (asks or settings.rivals):
        raise InputError(f"{model} has early exits, so it cannot be searched. Search first, and add the exits after.")
    times_exits = has_exits or bool(settings.early_exits)
    if (needs := asks + ["runtime"] * ("runtime" in given and not times_exits)) and not (supernet or trained):
        raise InputError(
            f"{flag(needs[0])} needs a supernet such as proxyless, or trained weights to prune, and {model} is "
            "neither. Give --pretrained or --weights."
        )
    if asks and source.architecture in SLIMMABLE:
        raise InputError(
            f"{flag(asks[0])} has no use for {model}, which trains all its widths. "
            "Take one afterwards with zoo export --width."
        )
    searches = supernet or bool(asks)
    for name in given:
        if not searches and name != "runtime" and console:
            console.warn(f"{flag(name)} has no effect: {model} is not searched")
        elif name in ("space", "share_weights") and source.architecture != "proxyless":
            raise InputError(f"{flag(name)} needs a supernet such as proxyless: {model}'s own blocks are its space")
    size = stored.pretrained_cfg["input_size"][-1] if stored else None
    published = timm.get_pretrained_cfg(source.architecture) if settings.pretrained and not stored else None
    scaled = frozenset([model] if settings.pretrained or (stored and trained) else [])
    kind = stored is not None, supernet, searches and not supernet, scaled
    return Origin(searches, trained, *kind, size, published.input_size[-1] if published else size, has_exits)


def own_side(job: Job) -> int:
    """The size of the data's images, whatever size the run reads them at."""
    return shape_of(job.data.train.store, job.settings.skip_corrupt)[1]


def resized(data: Data, side: int) -> Data:
    """The data as if it had been opened at that image size."""
    size = {"image_size": side}
    return replace(data, image_size=side, identity=data.identity | size, identity_now=data.identity_now | size)


def open_data(job: Job) -> None:
    """Collective. Each rank reads its own machine's copy, which must be the same as rank 0's."""
    world, origin = job.world, job.origin
    task = task_for(source := job.settings.data if job.own.data is None else job.own.data)
    job.settings = settings = fill(job.settings, **task.defaults(source))
    past = world.broadcast_from_rank0(lambda: task.past(settings, job.folder, job.saved, job.console))
    with world.raise_on_all_ranks():
        job.data = data = task.open(source, settings, origin.searches, origin.image_size, past)
    first = world.broadcast_from_rank0(lambda: data.identity_now)
    with world.raise_on_all_ranks():
        if keys := ", ".join(key for key in first if first[key] != data.identity_now.get(key)):
            raise InputError(f"rank {world.rank}'s copy of {data.name} differs from rank 0's, in its {keys}")
        if job.saved:
            job.context.task.check_unchanged(job.saved["data"])
    if isinstance(data, Data):
        with world.raise_on_all_ranks():
            # Enlarging a small image for trained weights gives it no margin that a crop could spare.
            if origin.trained and not job.saved and own_side(job) <= SMALL:
                job.settings = fill(settings, whole_images=True)
        job.data = replace(data, whole_images=job.settings.whole_images)
    if data.notice:
        job.console.say(data.notice)
    if origin.trained and "image_size" in settings.given and (origin.trained_size or 0) >= 2 * data.image_size > 0:
        job.console.warn(
            f"{settings.model} was trained at {origin.trained_size} px, and runs at {data.image_size} px here. "
            f"A larger --image-size, such as {2 * data.image_size}, is slower but usually much more accurate."
        )
