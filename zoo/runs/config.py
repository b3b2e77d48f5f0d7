"""Config files: the user's, the recipes that ship with the package, and the one that each run saves.

A run's own config holds every setting. Under `defaults` it repeats those that the user did not give, so a value counts
as given if it is not listed there, or has been edited since.
"""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from zoo.data.load import from_anywhere
from zoo.errors import InputError, naming
from zoo.migrations.settings import upgrade
from zoo.models.space import SPACES, open_space
from zoo.registry import REGISTRY
from zoo.runs.folder import CONFIG, STARTING, TABLE, has_checkpoint, is_table_of, run_around
from zoo.settings import FIELDS, Settings, check, flag
from zoo.util.checks import suggest
from zoo.util.files import atomic_write
from zoo.util.schema import check_version, validate
from zoo.util.text import read_yaml, snake_case, unique_keys

VERSION = 2
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
# These describe one launch, not the run.
_UNSAVED = ("config", "output", "resume", "nproc", "device", "workers")
# A resumed run may change these. The rest decide what its checkpoints mean.
_FREE = {
    *_UNSAVED,
    *("data", "skip_corrupt", "save_every", "log_every", "timeout", "tensorboard", "accumulate", "amp"),
    *("checkpoint_activations", "compile", "sync_bn", "lr", "search_lr", "arch_lr", "finetune_lr", "clip_grad"),
    *("keep", "patience", "epochs", "finetune_epochs", "teacher", "distill"),
}
_INHERITED = {"data", "seed", "skip_corrupt", "flip", "turn", "shift"}  # By a run that trains on from a model.
_LEARNING_RATES = ("lr", "search_lr", "finetune_lr")
# The defaults that a run derives from each setting. A new run chooses them again if a flag changes that setting.
_FOLLOWERS = {
    "lr": _LEARNING_RATES,
    **dict.fromkeys(("pretrained", "weights", "scratch"), (*_LEARNING_RATES, "head_lr_scale")),
    "model": (*_LEARNING_RATES, "head_lr_scale", "routes"),
    "routes": ("estimator", "warmup_epochs", "arch_lr", "arch_every", "sharpen", "share_weights", "keep"),
    "optimizer": (*_LEARNING_RATES, "weight_decay", "momentum", "schedule", "keep"),
    "epochs": ("warmup_epochs", "arch_lr", "arch_every"),
    "estimator": ("warmup_epochs", "arch_lr", "arch_every", "sharpen", "share_weights", "keep", "prior"),
    "latency_loss": ("latency_weight", "sharpen"),
    "latency_table": ("runtime", "target_ms", "target_macs"),
    "runtime": ("target_ms",),
    "minutes": ("epochs", "warmup_epochs", "finetune_epochs", "arch_lr", "arch_every"),
    "patience": ("keep",),
    "data": (
        *("image_size", "whole_images", "flip", "turn", "shift", "batch_size"),
        *("epochs", "warmup_epochs", "finetune_epochs", "arch_every", "target_ms"),
    ),
}
# The settings that may name a file, each with the names that win over one.
_PATHS = {"model": REGISTRY, "teacher": REGISTRY, "weights": (), "latency_table": ("macs", "mobile")}


def _parsed(values: Mapping[Any, Any], usual_version: int) -> Settings:
    values = unique_keys((snake_case(key), value) for key, value in values.items())
    check_version(version := values.pop("version", usual_version), VERSION)
    values = upgrade(values, int(version))
    defaults = check(validate(dict, values.pop("defaults", {}), "defaults"))
    if "config" in (values := check(values)):
        raise InputError("a config cannot name another")
    chosen = frozenset(name for name in values if values[name] == defaults.get(name))
    return Settings(**values, given=frozenset(values) - chosen, chosen=chosen)


def open_config(source: str | os.PathLike[str]) -> Settings:
    """The settings in a config file, or in the recipe of that name."""
    path = Path(source).expanduser()
    if not path.is_file() and str(source) in RECIPES:
        path = RECIPES[str(source)]
    if not path.exists():
        raise InputError(
            f"--config {source} is neither a file nor a recipe{suggest(str(source), RECIPES)}. "
            f"The recipes: {', '.join(RECIPES)}"
        )
    with naming(f"config {source}"):
        return _parsed(read_yaml(path), VERSION)


def _with_flags(settings: Settings, flags: Mapping[str, Any]) -> Settings:
    return replace(settings, **flags, given=settings.given.union(flags), chosen=settings.chosen.difference(flags))


def without(settings: Settings, names: set[str]) -> Settings:
    unset = {name: FIELDS[name].default for name in names}
    return replace(settings, **unset, given=settings.given - names, chosen=settings.chosen - names)


def requested(flags: Mapping[str, Any]) -> Settings:
    """What the user asks for: checked flags over the config file's values. Refuses to write over that file."""
    settings = open_config(flags["config"]) if "config" in flags else Settings()
    changed = [
        name for name in flags if _from_anywhere(name, flags[name]) != _from_anywhere(name, getattr(settings, name))
    ]
    stale = {follower for name in changed for follower in _FOLLOWERS.get(name, ()) if follower in settings.chosen}
    stale |= {"rivals"} if "model" in flags else set()  # They were that flag's further names.
    for pair in ({"target_ms", "target_macs"}, aims := {"exit_loss", "exit_ms"}):  # A flag replaces either.
        stale |= pair if pair & flags.keys() else set()
    stale |= aims if flags.get("early_exits") == 0 else set()
    settings = _with_flags(without(settings, stale), flags)
    if isinstance(settings.space, str) and settings.space not in ("auto", *SPACES):
        settings = replace(settings, space=open_space(settings.space).to_dict())  # The run outlives the file.
    runs = (run_around(Path(name).expanduser()) for name in (settings.weights, settings.model) if name)
    if settings.data is None and (run := next(filter(None, runs), None)):
        earlier = open_config(run / CONFIG)
        inherited = {name: getattr(earlier, name) for name in _INHERITED - settings.given}
        inherited |= {"whole_images": True} if earlier.whole_images and "whole_images" not in settings.given else {}
        settings = replace(settings, **inherited, chosen=settings.chosen.union(inherited))
    if settings.config and settings.output:
        mine, output = (Path(name).expanduser().resolve() for name in (settings.config, settings.output))
        if mine == output / CONFIG and not has_checkpoint(output):
            raise InputError(f"the run would write over {settings.config}. Rename that file, or give another --output.")
    return settings


def _from_anywhere(name: str, value: Any) -> Any:
    """A setting's value, spelt so that it means the same in any working folder."""
    if name == "data" and value:
        return from_anywhere(value)
    if name == "rivals":
        return [_from_anywhere("model", each) for each in value]
    if name in _PATHS and value and value not in _PATHS[name]:
        path = os.path.expanduser(value.removeprefix("local-dir:"))
        return os.path.abspath(path) if os.path.exists(path) else value
    return list(value) if isinstance(value, tuple) else value


def stored(settings: Settings) -> dict[str, Any]:
    """The settings as plain data, for config.yaml and the checkpoints."""
    values = {name: _from_anywhere(name, getattr(settings, name)) for name in FIELDS if name not in _UNSAVED}
    defaults = {name: value for name, value in values.items() if name not in settings.given and value is not None}
    return {"version": VERSION, **values, "defaults": copy.deepcopy(defaults)}  # Or YAML would write aliases.


def write_inputs(run: Path, settings: Settings, table: Any) -> None:
    """Stores what starts the same run again: its config and, if it has one, its cost table."""
    if not has_checkpoint(run):
        atomic_write(run / STARTING, "")
    values = stored(settings)
    record = yaml.safe_dump({"defaults": values.pop("defaults")}, sort_keys=False, default_flow_style=None, width=110)
    note = "\n# What the run chose itself. To change a setting, edit it above.\n"
    atomic_write(run / CONFIG, yaml.safe_dump(values, sort_keys=False, allow_unicode=True) + note + record)
    if table is not None and not (is_table_of(run, settings.latency_table) and (run / TABLE).exists()):
        table.save(run / TABLE)


def resumed(saved: Mapping[str, Any], now: Settings, step: int) -> tuple[Settings, list[str]]:
    """A checkpoint's settings under those given `now`, and the changes in words. Refuses those that cannot be."""
    before, changes = _parsed(saved, 1), []
    flags = {name: getattr(now, name) for name in FIELDS if name in now.given}
    for name, value in list(flags.items()):
        if name in _UNSAVED or value == (old := getattr(before, name)):
            continue
        if name == "rivals" and len(old) == len(value) and all(map(partial(_same_file, "model"), old, value)):
            flags[name] = old
            continue
        if name in ("data", *_PATHS) and old and _same_file(name, old, value):
            flags[name] = value if os.path.exists(os.path.expanduser(value)) else old
            continue
        changes.append(_difference(flag(name), old, value))
        if name not in _FREE and (step or name != "batch_size"):
            memory = " To use less memory, raise --accumulate." * (name == "batch_size" and value < old)
            raise InputError(
                f"cannot resume: {changes[-1]}. Leave it as it was, or give another --output folder.{memory}"
            )
    followers = before.chosen.intersection(_LEARNING_RATES) if flags.get("lr", before.lr) != before.lr else ()
    scaled = {name: getattr(before, name) / before.lr * flags["lr"] for name in followers}
    keep: dict[str, Any] = {"keep": "best"} if flags.get("patience") and "keep" in before.chosen else {}
    return _with_flags(replace(before, **scaled, **keep), flags), changes


def _difference(name: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in new if old.get(key) != new[key])
        return _difference(f"{name}'s {key}", old.get(key), new[key])
    return f"{name} was {'not set' if old is None else old} and is now {new}"


def _same_file(name: str, old: str, new: str) -> bool:
    """Whether both name one file. A relative path that leads nowhere was meant from another working folder."""
    if os.path.realpath(_from_anywhere(name, old)) == os.path.realpath(_from_anywhere(name, new)):
        return True
    short, full = sorted((Path(old), Path(new)), key=Path.is_absolute)
    parts = tuple(part for part in short.parts if part != "..")
    lost = not (short.is_absolute() or short.exists() or str(short) in _PATHS.get(name, ()))
    return lost and name != "data" and full.is_absolute() and full.parts[-len(parts) :] == parts
