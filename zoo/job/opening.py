"""The first stages of a run: its folder, settings and checkpoint, and then its data."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import timm

from zoo.errors import InputError
from zoo.factory import is_supernet
from zoo.job.state import Job, Origin, Own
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

_ASK_FOR_A_SEARCH = ("space", "runtime", "latency_table", "target_ms", "target_macs", "estimator")


def open_run(world: World, console: Console, own: Own, flags: dict[str, Any], stack: ExitStack) -> Job:
    """Collective. Rank 0 claims the folder for as long as `stack` lasts, reads it, and tells the others."""

    def read() -> tuple[Path, Settings, Origin, checkpoints.Checkpoint | None]:
        settings = config.requested(flags)
        folder = stack.enter_context(claim(settings.output, settings.model, settings.resume, settings.latency_table))
        if saved := checkpoints.load_newest(folder, console.warn) if settings.resume else None:
            settings, changes = config.resumed(saved["settings"], settings, saved["progress"]["step"])
            for change in changes:
                console.warn(change)
        if settings.estimator is not None:
            estimator_named(settings.estimator)
        if settings.tensorboard:
            require_tensorboard()
        named = own.model is None and not own.entrants
        return folder, settings, _origin(settings, console) if named else Origin(searches=True), saved

    job = Job(world, console, own, *world.broadcast_from_rank0(read))
    job.corrupt.update(job.saved["corrupt"] if job.saved else ())
    world.use(job.settings.device)
    if job.settings.sync_bn and world.device.type == "cpu":
        raise InputError("--sync-bn needs GPUs: PyTorch's SyncBatchNorm does not run on the CPU")
    return job


def _origin(settings: Settings, console: Console) -> Origin:
    source, model = resolve(settings.model, Cache(None), settings.pretrained), settings.model
    stored, given = source.config, settings.given_in("search")
    trained = settings.pretrained or settings.weights is not None or (stored is not None and not settings.scratch)
    asks = [name for name in given if name in _ASK_FOR_A_SEARCH]
    if asks and not (is_supernet(source) or trained):
        raise InputError(
            f"{flag(asks[0])} needs a supernet such as proxyless, or trained weights to prune, and {model} is "
            "neither. Give --pretrained or --weights."
        )
    searches = is_supernet(source) or bool(asks)
    for name in given:
        if not searches:
            console.warn(f"{flag(name)} has no effect: {model} is not searched")
        elif name in ("space", "share_weights") and source.architecture != "proxyless":
            raise InputError(f"{flag(name)} needs a supernet such as proxyless: {model}'s own blocks are its space")
    size = stored.pretrained_cfg["input_size"][-1] if stored else None
    published = timm.get_pretrained_cfg(source.architecture) if settings.pretrained and not stored else None
    return Origin(searches, trained, stored is not None, size, published.input_size[-1] if published else size)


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
    if data.notice:
        job.console.say(data.notice)
    if origin.trained and origin.trained_size and data.image_size and origin.trained_size >= 2 * data.image_size:
        job.console.warn(
            f"{settings.model} was trained at {origin.trained_size} px, and runs at {data.image_size} px here. "
            f"A larger --image-size, such as {2 * data.image_size}, is slower but usually much more accurate."
        )
