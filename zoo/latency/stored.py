"""Reads what `Table.to_dict` and `Table.save` write."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from zoo.errors import InputError
from zoo.latency.keys import is_key
from zoo.latency.setups import Setup
from zoo.latency.table import FORMAT, MAX_MS, ORIGINS, VERSION, Calibration, Entry, Table
from zoo.util.checks import number, show, suggest, whole

_KEYS = ("format", "version", "origin", "unit", "setup", "hardware", "calibration", "entries")


def milliseconds(entry: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"the time of {entry} must be a number, not {show(value)}")
    if not 0 <= value <= MAX_MS:
        problem = "negative" if value < 0 else f"not a finite number of at most {MAX_MS:g} ms"
        raise InputError(f"the time of {entry} is {show(value)}, which is {problem}; measure that layer again")
    return abs(float(value))


def check_version(value: Any) -> None:
    if (version := whole("version", value, 1, 10**6)) > VERSION:
        raise InputError(f"its version is {version}, but this release reads up to {VERSION}; upgrade dynamic-zoo")


def _mapping(what: str, value: Any, keys: Sequence[str] | None = None) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a mapping, not {show(value)}")
    for key in value:
        if keys is not None and key not in keys:
            raise InputError(f"{what} has an unknown key {show(key)}{suggest(str(key), keys)}")
    return value


def _share(what: str, value: Any) -> float | None:
    return None if value is None else float(number(what, value, 0, MAX_MS))


def _entry(key: Any, value: Any) -> Entry:
    if not is_key(key):
        raise InputError(f"{show(key)} is not the name of a layer, such as block-112x112x16-k5e3c32s2")
    value = _mapping(f"entry {key}", value, Entry._fields)
    return Entry(milliseconds(key, value.get("ms")), _share(f"the spread of {key}", value.get("spread")))


def _calibration(value: Any) -> Calibration:
    given = vars(Calibration()) | dict(_mapping("calibration", value, [field.name for field in fields(Calibration)]))
    return Calibration(
        scale=float(number("the calibration's scale", given["scale"], 1e-6, 1e6)),
        per_layer=float(number("the calibration's per_layer", given["per_layer"], -MAX_MS, MAX_MS)),
        overhead=float(number("the calibration's overhead", given["overhead"], -MAX_MS, MAX_MS)),
        networks=whole("the calibration's networks", given["networks"], 0, 10**6),
        error=_share("the calibration's error", given["error"]),
    )


def read_stored(values: Mapping[Any, Any]) -> Table:
    if values.get("format") != FORMAT:
        raise InputError(f'it is not a latency table: one that `zoo profile` wrote has "format": "{FORMAT}"')
    check_version(values.get("version"))
    _mapping("it", values, _KEYS)
    if missing := [key for key in _KEYS if key not in values and key != "setup"]:
        raise InputError(f"{missing[0]} is missing")
    if values["origin"] not in ORIGINS:
        raise InputError(f"origin must be one of {', '.join(ORIGINS)}, not {show(values['origin'])}")
    hardware = dict(_mapping("hardware", values["hardware"]))
    if not all(isinstance(text, str) for pair in hardware.items() for text in pair):
        raise InputError(f"hardware must hold only text, not {show(hardware)}")
    setup = values.get("setup")
    table = Table(
        values["origin"],
        {key: _entry(key, value) for key, value in _mapping("entries", values["entries"]).items()},
        _calibration(values["calibration"]),
        None if setup is None else Setup(**_mapping("setup", setup, [field.name for field in fields(Setup)])),
        hardware,
    )
    if values["unit"] != table.unit:
        raise InputError(f"unit must be {table.unit}, not {show(values['unit'])}")
    if not table.entries and table.origin != "macs":
        raise InputError("it has no entries")
    return table
