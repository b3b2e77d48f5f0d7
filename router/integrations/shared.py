"""What every framework needs: DDP's options as `distribute` takes them, and the streams in a checkpoint."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..backends.routed.wrapper import distribute
from ..engine import engines_of
from ..sync import adopt

STREAMS = "router_streams"  # The key in a checkpoint that is a dict, and the file's stem in one that is a folder.
_VERSION = 1
Models = Mapping[str, nn.Module]


def wrap(
    model: nn.Module, options: Mapping[str, Any], comm_hook: Any = None, comm_state: object = None
) -> DistributedDataParallel:
    """`distribute`, given what a framework would give DDP."""
    if isinstance(model, DistributedDataParallel):
        return distribute(model)
    wrapper = distribute(model, **options)
    if comm_hook is not None:
        wrapper.register_comm_hook(comm_state, comm_hook)
    return wrapper


def streams_of(models: Models) -> dict[str, Any]:
    """Each router's stream, to store beside weights that may be only an adapter's. Empty with no gates."""
    streams = {name: [list(engine.stream.position()) for engine in engines_of(model)] for name, model in models.items()}
    return {"version": _VERSION, "streams": streams} if any(streams.values()) else {}


def restore_streams(models: Models, saved: Any, source: object) -> None:
    """Loads what `streams_of` gave, after the weights. With nothing saved, warns if the routes would start again."""
    engines = {name: found for name, model in models.items() if (found := engines_of(model))}
    if not saved:
        if any(all(engine.stream.get()[1] == 0 for engine in found) for found in engines.values()):
            warnings.warn(f"{source} holds no route stream, so the routes start from their first step", stacklevel=3)
        return
    try:
        if saved["version"] != _VERSION:
            raise ValueError(f"they have format version {saved['version']}, which needs a newer dynamic-zoo")
        streams = {
            name: [(int(seed), int(step), int(samples)) for seed, step, samples in held]
            for name, held in saved["streams"].items()
        }
        for name, found in engines.items():
            if streams.get(name) and len(streams[name]) != len(found):
                raise ValueError(f"they are for {len(streams[name])} routers, and the model has {len(found)}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the route streams of {source}: {error!r}") from None
    for name, found in engines.items():
        if streams.get(name):
            adopt(found, streams[name])


def write_streams(models: Models, folder: str) -> None:
    if streams := streams_of(models):
        Path(folder, f"{STREAMS}.json").write_text(json.dumps(streams) + "\n")


def read_streams(models: Models, folder: str) -> None:
    path = Path(folder, f"{STREAMS}.json")
    try:
        saved = json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise ValueError(f"cannot load the route streams of {path}: {error}") from None
    restore_streams(models, saved, folder)
