"""Config files: the user's, the recipes that ship with the package, and the one that each run saves."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from zoo.data.load import from_anywhere
from zoo.elastic import Costs
from zoo.errors import InputError, naming
from zoo.latency import Table
from zoo.models.space import SPACES, open_space
from zoo.runs.folder import CONFIG, STARTING, TABLE, has_checkpoint, is_table_of, run_around
from zoo.settings import Settings, check, flag
from zoo.util.checks import suggest
from zoo.util.files import atomic_write
from zoo.util.schema import check_version
from zoo.util.text import read_yaml, snake_case, unique_keys

VERSION = 1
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


def read_config(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    if not path.is_file() and source in RECIPES:
        path = RECIPES[source]
    if not path.exists():
        raise InputError(
            f"--config {source} is neither a file nor a recipe{suggest(source, RECIPES)}. "
            f"The recipes: {', '.join(RECIPES)}"
        )
    with naming(f"config {source}"):
        values = unique_keys((snake_case(key), value) for key, value in read_yaml(path).items())
        check_version(values.pop("version", VERSION), VERSION)
        if "config" in (values := check(values)):
            raise InputError("a config cannot name another")
    return values


def _overridden(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config spells out the rates that followed --lr. They follow a new one too."""
    rates = [name for name in ("search_lr", "finetune_lr") if name in values and values[name] == values.get("lr")]
    return values | dict.fromkeys(rates, given.get("lr", values.get("lr"))) | dict(given)


def with_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asked for: the config file's values, overridden by checked flags."""
    values = read_config(flags["config"]) if "config" in flags else {}
    if "target_ms" in flags or "target_macs" in flags:
        values = {name: value for name, value in values.items() if not name.startswith("target_")}
    if "epochs" in flags and values.get("warmup_epochs") in [values.get("epochs", -1) / part for part in (2, 4, 10)]:
        del values["warmup_epochs"]
    values = _overridden(values, flags)
    if isinstance(values.get("space"), str) and values["space"] not in SPACES:
        values["space"] = open_space(values["space"]).to_dict()  # So that the run does not depend on the file.
    return values


def stored(settings: Settings) -> dict[str, Any]:
    values = {name: value for name, value in asdict(settings).items() if name not in _UNSAVED}
    values["data"] = settings.data and from_anywhere(settings.data)
    if settings.teacher and (teacher := Path(settings.teacher).expanduser()).exists():
        values["teacher"] = str(teacher.absolute())
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def write_inputs(run: Path, settings: Settings, table: Table | Costs | None) -> None:
    """Stores what starts the same run again."""
    if not has_checkpoint(run):
        atomic_write(run / STARTING, "")
    atomic_write(
        run / CONFIG, yaml.safe_dump({"version": VERSION} | stored(settings), sort_keys=False, allow_unicode=True)
    )
    if table is not None and not (is_table_of(run, settings.latency_table) and (run / TABLE).exists()):
        table.save(run / TABLE)


def for_new_run(flags: Mapping[str, Any]) -> dict[str, Any]:
    """`with_config`, and for a model from an earlier run that run's data. Refuses to write over the given config."""
    given = with_config(flags)
    if "data" not in given and "model" in given and (run := run_around(Path(given["model"]).expanduser())):
        # With its seed, the same images are held out again: the weights have seen the others.
        earlier = read_config(str(run / CONFIG))
        given = {name: earlier[name] for name in ("data", "seed", "skip_corrupt") if name in earlier} | given
    if "config" in given and "output" in given:
        mine, output = (Path(given[name]).expanduser().resolve() for name in ("config", "output"))
        if mine == output / CONFIG and not has_checkpoint(output):
            raise InputError(f"the run would write over {given['config']}. Rename that file, or give another --output.")
    return given


def resumed(saved: Mapping[str, Any], given: Mapping[str, Any], step: int) -> tuple[Settings, list[str]]:
    """The run's own settings under those given now, and the changes in words. Refuses those that cannot be."""
    before = Settings(**check(saved))
    changes = []
    for name, value in given.items():
        if name not in _UNSAVED and value != (old := getattr(before, name)) and not _same_path(old, value):
            changes.append(_difference(flag(name), old, value))
            if name not in _FREE and (step or name != "batch_size"):
                memory = " To use less memory, raise --accumulate." * (name == "batch_size" and value < old)
                raise InputError(
                    f"cannot resume: {changes[-1]}. Leave it as it was, or give another --output folder.{memory}"
                )
    return Settings(**_overridden(asdict(before), given)), changes


def _difference(name: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in new if old.get(key) != new[key])
        return _difference(f"{name}'s {key}", old.get(key), new[key])
    return f"{name} was {'not set' if old is None else old} and is now {new}"


def _same_path(old: object, new: object) -> bool:
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    return Path(old).resolve() == Path(new).resolve() or old == from_anywhere(new)
