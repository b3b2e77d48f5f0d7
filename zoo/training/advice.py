"""What to tell the user when a run cannot go on. Each way out that is named here is taken by a test."""

import errno
import shlex
from pathlib import Path

import torch

from zoo.errors import InputError
from zoo.runs.folder import has_checkpoint
from zoo.settings import Settings, flag

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The CPU's allocator, CUDA's libraries and a loader's workers raise a plain RuntimeError.
_NO_MEMORY = ("DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED", "std::bad_alloc", "Unable to allocate")


def resume_flags(folder: Path) -> str:
    return f"--resume --output {shlex.quote(str(folder))}"


def cannot_write(error: InputError, folder: Path) -> str:
    remedy = "make room" if getattr(error.__cause__, "errno", None) in _NO_ROOM else "mend that"
    if not has_checkpoint(folder):
        return f"{error}. There is no checkpoint: {remedy}, then start again."
    return f"{error}. The last checkpoint is intact: {remedy}, then continue with: {resume_flags(folder)}"


def diverged(settings: Settings, folder: Path, sound_step: int | None, ever_finite: bool) -> str:
    """`sound_step` is that of the checkpoint from before the loss rose, if one is left."""
    if not ever_finite:
        return (
            "No step was finite, so the learning rate is not the cause: check the model's weights, or give --amp off."
        )
    # The others follow --lr unless they were set apart from it.
    apart = [name for name in ("search_lr", "finetune_lr") if getattr(settings, name) not in (None, settings.lr)]
    names = ["lr", *apart, *["arch_lr"] * (settings.arch_lr is not None)]
    rates = ", ".join(f"{flag(name)} (now {getattr(settings, name):g})" for name in names)
    if sound_step is None:
        return f"No checkpoint is from before that. Lower {rates}, and start again in another --output folder."
    return f"Lower {rates}, and continue from step {sound_step}, before the loss rose, with: {resume_flags(folder)}"


def is_out_of_memory(error: BaseException) -> bool:
    by_words = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return by_words or isinstance(error, MemoryError | torch.OutOfMemoryError)


def out_of_memory(settings: Settings, ranks: int, folder: Path, can_checkpoint: bool, untrained: bool) -> str:
    micro_batch = -(-settings.batch_size // (ranks * settings.accumulate))
    remedies = {
        f"--accumulate {2 * settings.accumulate} or more": settings.batch_size >= 4 * ranks * settings.accumulate,
        "--checkpoint-activations": can_checkpoint and not settings.checkpoint_activations,
        "a smaller --batch-size": untrained and micro_batch > 2,
    }
    what = f"image(s) of {settings.image_size} px" if settings.image_size else "sample(s)"
    problem = f"out of memory with {micro_batch:,} {what} at a time"
    if usable := [remedy for remedy, helps in remedies.items() if helps]:
        return f"{problem}. Give {', or '.join(usable)}, and continue with: {resume_flags(folder)}"
    return f"{problem}. Start again in another --output folder, with a smaller --image-size or model."
