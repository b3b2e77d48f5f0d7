"""Saves and opens a model of the user's own classes. Its folder holds data only, and their code builds it again."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

import router
from router.gate_base import named_gates
from zoo.costs import open_table
from zoo.errors import InputError, naming
from zoo.exits import EarlyExits
from zoo.exits.stored import stored_threshold
from zoo.extraction.copying import unwrapped
from zoo.extraction.fixing import checked_route, subnet_of
from zoo.migrations.tables import own_model_of_run
from zoo.pretrained.config import DATA_KEYS, WEIGHTS_NAME
from zoo.pretrained.sameness import layer_difference, layers_of
from zoo.pretrained.weights import read_weights
from zoo.supernets.custom import Custom
from zoo.util.checks import one_line
from zoo.util.schema import Count, Schema, check_version, validate
from zoo.util.text import read_json

VERSION = 1
ROUTE_NAME = "route.json"


class _Search(Schema, extra="forbid"):
    latency_table: dict[str, Any]
    target_ms: Any = None
    latency_loss: str = "budget"
    latency_weight: Any = None
    merit_offsets: Any = None


class _File(Schema):
    """A network has the `route` that it was extracted by, and a supernet its `search`."""

    route: dict[str, Count] = {}  # noqa: RUF012
    search: _Search | None = None
    layers: dict[str, str] | None = None
    threshold: Any = None  # Of its early exits.
    pretrained_cfg: dict[str, Any] = {}  # noqa: RUF012


def is_own(model: nn.Module) -> bool:
    return isinstance(model, Custom) or "zoo_route" in vars(model)


def format_own(model: Any, cfg: dict[str, Any]) -> str:
    """The text of route.json."""
    values: dict[str, Any] = {"version": VERSION}
    if isinstance(model, Custom):
        values["search"] = model.search_options() | {"latency_table": model.cost_table.to_dict()}
    else:
        values["route"] = model.zoo_route
    if isinstance(model, EarlyExits):
        values["threshold"] = stored_threshold(model)
    values["pretrained_cfg"] = {key: value for key, value in cfg.items() if key in (*DATA_KEYS, "label_names")}
    return json.dumps(values | {"layers": layers_of(model)}, indent=2) + "\n"


def own_folder(path: Path) -> Path | None:
    """The folder of such a model, if `path` is one or the run that ended with one."""
    for folder in (path, path / "model"):
        if (folder / ROUTE_NAME).is_file() or own_model_of_run(folder):
            return folder
    return None


def open_own(path: Path, model: nn.Module, seed: int | None) -> Any:
    """The saved network or supernet, from a copy of the model that was searched."""
    if (folder := own_folder(path)) is None:
        raise InputError(f"{path} has no {ROUTE_NAME}, so it is no search of your own modules; leave out model=")
    model, state = unwrapped(model), read_weights(folder / WEIGHTS_NAME, folder / WEIGHTS_NAME)
    with naming(folder):
        values = read_json(folder / ROUTE_NAME) if (folder / ROUTE_NAME).is_file() else own_model_of_run(folder)
        assert values is not None
        check_version(values.get("version"), VERSION)
        stored, gates = validate(_File, values), named_gates(model)
        if stored.search:
            table = open_table(stored.search.latency_table)
            example = torch.zeros(1, *table.input_size) if table.input_size else None
            result: Any = Custom(model, example, seed, table)
            result.configure(**stored.search.model_dump(exclude={"latency_table"}))
        else:
            result = subnet_of(
                model,
                checked_route(stored.route, {n: g for n, g in gates.items() if n in stored.route or g.learns}),
                seed,
            )
        if stored.layers and (difference := layer_difference(stored.layers, layers_of(result))):
            raise InputError(f"the model that was saved is not made from this one: {difference}")
        if isinstance(result, EarlyExits):
            result.threshold = stored.threshold
        for key in router.strip(result.state_dict()).keys() - state.keys():
            raise InputError(f"its weights do not fit this model: they have no {key}")
        try:
            result.load_state_dict(result.state_dict() | state)
        except RuntimeError as error:
            raise InputError(f"its weights do not fit this model: {one_line(error)}") from None
    if stored.pretrained_cfg:
        result.pretrained_cfg = {
            k: tuple(v) if isinstance(v, list) and k != "label_names" else v for k, v in stored.pretrained_cfg.items()
        }
    return result.train()
