"""`zoo.search`: the trainer's search as a call."""

import signal
from typing import Any

from torch import nn

from zoo.job.finish import Result
from zoo.job.run import run_job
from zoo.settings import check
from zoo.training.world import Stopped, World


def search(space: Any = None, data: Any = None, *, quiet: bool = False, **settings: Any) -> Result:
    """Searches, fine-tunes what it finds, and writes a run folder. The result has `model`, `summary` and `folder`.

    Args:
        space: a `Space`, its name or its file; or an image classifier of your own that holds `router.Choice`s.
            Choices without costs are timed here.
        data: as `--data`; by default the embedded sample.
        quiet: print nothing.
        settings: the trainer's flags, such as `target_ms=2` or `epochs=20`.

    It runs in this process, and seeds its global generators. Under `torchrun` every rank calls it.
    """
    own_model = space if isinstance(space, nn.Module) else None
    flags = check({"space": None if own_model is not None else space, "data": data} | settings)
    for name in {"model", "nproc"}.intersection(flags):
        raise TypeError(f"search takes no {name}: it searches `space`, on the ranks that torchrun started")
    world = World()
    try:
        return run_job(world, flags, own_model, quiet)
    except Stopped as stop:
        raise (
            KeyboardInterrupt if stop.signal_number == signal.SIGINT else SystemExit(128 + stop.signal_number)
        ) from None
    finally:
        world.close()
