"""Upgrades the two forms of latency.json that release 0.1.0 wrote: a space's layers, and a pruned model's blocks."""

from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

from zoo.util.schema import Amount, Count, Float, Schema, check_version, validate, within
from zoo.util.text import read_json

_Ms = Annotated[Float, within(0, 1e9)]
_Correction = Annotated[Float, within(-1e9, 1e9)]
_HEADER = {"format": "dynamic-zoo cost table", "version": 2}


class _Calibration(Schema, extra="forbid"):
    scale: Annotated[Float, within(1e-6, 1e6)] = 1.0
    per_layer: _Correction = 0.0
    overhead: _Correction = 0.0
    networks: Count = 0
    error: Amount | None = None


class _Entry(Schema, extra="forbid"):
    ms: _Ms
    spread: Amount | None = None


class _Layers(Schema):
    origin: Literal["profile", "authors", "csv", "macs"]
    calibration: _Calibration
    entries: dict[str, _Entry]


class _Blocks(Schema):
    unit: Literal["ms", "MMACs"]
    fixed: Amount
    blocks: dict[str, dict[str, Amount]]


class _Summary(Schema):
    candidates: dict[str, Any]
    path: list[Count]


def _from_layers(old: _Layers) -> dict[str, Any]:
    fit, spreads = old.calibration, [entry.spread for entry in old.entries.values() if entry.spread is not None]
    return {
        "unit": "macs" if old.origin == "macs" else "ms",
        "origin": old.origin,
        "fixed": fit.overhead,
        "layers": {key: max(0.0, fit.scale * entry.ms + fit.per_layer) for key, entry in old.entries.items()},
        "error": fit.error,
        "spread": median(spreads) if spreads else None,
    }


def _from_blocks(old: _Blocks) -> dict[str, Any]:
    unit, scale = ("ms", 1.0) if old.unit == "ms" else ("macs", 1e6)
    rows = {f"model.{name}": row for name, row in old.blocks.items()}
    return {
        "unit": unit,
        "fixed": old.fixed * scale,
        "options": {gate: len(row) for gate, row in rows.items()},
        "labels": {gate: list(row) for gate, row in rows.items()},
        "terms": [{"gates": [gate], "costs": [cost * scale for cost in row.values()]} for gate, row in rows.items()],
    }


def upgrade_table(values: dict[str, Any]) -> dict[str, Any]:
    """A stored cost table in today's format. Anything that is no old table comes back as it is."""
    if values.get("format") == "dynamic-zoo latency table":
        check_version(values.get("version"), 1)
        new = _from_layers(validate(_Layers, values))
    elif "format" not in values and "blocks" in values:
        check_version(values.get("version"), 1)
        new = _from_blocks(validate(_Blocks, values))
    else:
        return values
    return _HEADER | {key: values[key] for key in ("setup", "hardware", "input_size", "error") if key in values} | new


def own_model_of_run(folder: Path) -> dict[str, Any] | None:
    """The route.json of RUN/model, where release 0.1.0 left only the weights of a search over the user's modules."""
    summary, weights = folder.parent / "summary.json", folder / "model.safetensors"
    if folder.name != "model" or (folder / "config.json").exists() or not (summary.is_file() and weights.is_file()):
        return None
    found = validate(_Summary, read_json(summary))
    return {"version": 1, "route": dict(zip(found.candidates, found.path, strict=False))}
