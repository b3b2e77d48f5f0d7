"""A latency table: a time for each layer, and the calibration that makes their sum a network's time.

An entry's name, such as `block-112x112x16-k5e3c32s2`, is also a file name, and stays text in a spreadsheet.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import filterfalse
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict

from zoo.costs.setups import Setup
from zoo.errors import InputError
from zoo.models.layers import Layer
from zoo.models.space import SPACES, Space
from zoo.util.files import atomic_write
from zoo.util.schema import Amount, Count, Float, Schema, check_version, validate, within

_KEY = re.compile(
    r"(stem|head)-\d+x\d+x\d+-k\d+c\d+s\d+|block-\d+x\d+x\d+-k\d+e\d+(\.\d+)?c\d+s\d+(m\d+)?n?"
    r"|classifier-\d+x\d+x\d+-c\d+",
    re.ASCII,
)
FORMAT = "dynamic-zoo latency table"
VERSION = 1
MAX_MS = 1e9
Ms = Annotated[Float, within(0, MAX_MS)]


def key_of(layer: Layer) -> str:
    """Layers that compute the same have the same name, however their blocks were spelled."""
    what = f"c{layer.width}" if layer.kind == "classifier" else f"k{layer.kernel}c{layer.width}s{layer.stride}"
    if block := layer.block:
        plain = replace(block, mid=None, residual=block.residual or not block.keeps_shape(layer.in_width))
        usual = plain.mid_width(layer.in_width) == block.mid_width(layer.in_width)
        what = str(plain if usual else replace(plain, mid=block.mid))
    return f"{layer.kind}-{layer.in_size}x{layer.in_size}x{layer.in_width}-{what}"


def is_key(text: object) -> bool:
    return isinstance(text, str) and len(text) < 100 and bool(_KEY.fullmatch(text))


def input_side(key: str) -> int:
    return int(key.split("-")[1].partition("x")[0])


def places(space: Space, image_size: int, in_chans: int, num_classes: int) -> list[list[Layer]]:
    """For each place of a network, in running order, the layers that can stand there."""
    fixed, rows = space.layers(image_size, in_chans, num_classes)
    start = 2 if space.first else 1
    alone = [[layer] for layer in fixed]
    return alone[:start] + [[layer for layer in row if layer] for row in rows] + alone[start:]


def distinct_layers(space: Space, image_size: int, in_chans: int, num_classes: int) -> dict[str, Layer]:
    """By name, each at the first place where it can stand."""
    layers: dict[str, Layer] = {}
    for row in places(space, image_size, in_chans, num_classes):
        for layer in row:
            layers.setdefault(key_of(layer), layer)
    return layers


class Entry(NamedTuple):
    """A layer's time before calibration, and how much its repeats varied, as a share of it."""

    ms: float
    spread: float | None = None


@dataclass(frozen=True)
class Calibration:
    """From layers' times to a network's: it takes `overhead`, plus `scale * ms + per_layer` for each layer.

    `error` is the mean relative error on the `networks` that it was fitted to, each left out of the fit in turn.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    scale: Annotated[Float, within(1e-6, 1e6)] = 1.0
    per_layer: Annotated[Float, within(-MAX_MS, MAX_MS)] = 0.0
    overhead: Annotated[Float, within(-MAX_MS, MAX_MS)] = 0.0
    networks: Count = 0
    error: Amount | None = None


@dataclass(frozen=True)
class Table:
    """Layers' times, by name. Made by `profile` or `open_table`. `name` is for messages only, and is not stored."""

    origin: str
    entries: dict[str, Entry] = field(default_factory=dict, repr=False)
    calibration: Calibration = field(default_factory=Calibration)
    setup: Setup | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    name: str = field(default="", compare=False)

    @property
    def unit(self) -> str:
        return "MMACs" if self.origin == "macs" else "ms"

    @property
    def overhead(self) -> float:
        return self.calibration.overhead

    @property
    def spread(self) -> float | None:
        """The median of the entries' spreads, where they have any."""
        spreads = [entry.spread for entry in self.entries.values() if entry.spread is not None]
        return median(spreads) if spreads else None

    def _stand_in(self, layer: Layer) -> str | None:
        """The authors' classifier for another number of classes: nobody else can time their phone."""
        if self.origin != "authors" or layer.kind != "classifier" or key_of(layer) in self.entries:
            return None
        return next((key for key in self.entries if key.startswith(key_of(layer).rpartition("c")[0])), None)

    def _entry(self, layer: Layer) -> Entry | None:
        if key := self._stand_in(layer):
            return Entry(self.entries[key].ms * layer.width / int(key.rpartition("c")[2]))
        return self.entries.get(key_of(layer))

    def note(self, layers: Iterable[Layer]) -> str | None:
        """What the user should know of these layers' prices, if any is an estimate."""
        for layer in layers:
            if key := self._stand_in(layer):
                timed = f"{self.entries[key].ms:.3g} ms for {int(key.rpartition('c')[2]):,} classes"
                return f"the table's classifier ({timed}) is scaled to {self.price(layer):.3g} ms for {layer.width:,}"
        return None

    def price(self, layer: Layer) -> float:
        if self.origin == "macs":
            return layer.mmacs
        if (entry := self._entry(layer)) is None:
            raise self._missing(layer, _flags_from(layer))
        return max(0.0, self.calibration.scale * entry.ms + self.calibration.per_layer)

    def predict(self, layers: Iterable[Layer]) -> float:
        return sum(map(self.price, layers), self.overhead)

    def check(self, space: Space, image_size: int, in_chans: int, num_classes: int) -> None:
        """Raises unless every layer of the space has an entry."""
        for layer in distinct_layers(space, image_size, in_chans, num_classes).values():
            if self._entry(layer) is None and self.origin != "macs":
                sizes = f"--image-size {image_size} --in-chans {in_chans} --num-classes {num_classes}"
                raise self._missing(layer, f"{sizes} --space {_space_argument(space)}")

    def _missing(self, layer: Layer, flags: str) -> InputError:
        title = f"latency table {self.name}" if self.name else "the latency table"
        problem = f"{title} has no entry for {layer}."
        sides = {input_side(key) for key in self.entries}
        images = sorted({input_side(key) for key in self.entries if key.startswith("stem")})
        if images and layer.in_size not in (images if layer.kind == "stem" else sides):
            problem += f" It was made for another resolution: images of {' or '.join(map(str, images))} px."
        if self.origin == "csv":
            problem += f" Its row would be named {key_of(layer)}."
            flags += " --template"
        elif self.setup:
            usual = asdict(Setup()) | {"batch_size": 1 if self.setup.device == "cpu" else None}
            changed = {key: value for key, value in asdict(self.setup).items() if value != usual[key]}
            flags += "".join(f" --{key.replace('_', '-')} {value}" for key, value in changed.items())
        return InputError(f"{problem} Measure one for this space with: zoo profile --model proxyless {flags}")

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "origin": self.origin,
            "unit": self.unit,
            "setup": asdict(self.setup) if self.setup else None,
            "hardware": dict(sorted(self.hardware.items())),
            "calibration": asdict(self.calibration),
            "entries": {key: {"ms": entry.ms, "spread": entry.spread} for key, entry in sorted(self.entries.items())},
        }

    def save(self, path: str | os.PathLike[str]) -> Path:
        return atomic_write(path, (json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n").encode())


class _StoredEntry(Schema, extra="forbid"):
    ms: Ms
    spread: Amount | None = None


class _Stored(Schema, extra="forbid"):
    format: str
    version: int
    origin: Literal["profile", "authors", "csv", "macs"]
    unit: str
    setup: Setup | None = None
    hardware: dict[str, str]
    calibration: Calibration
    entries: dict[str, _StoredEntry]


def read_stored(values: Mapping[Any, Any]) -> Table:
    """The table of which `values` are the `to_dict()`."""
    if values.get("format") != FORMAT:
        raise InputError(f'it is not a latency table: one that `zoo profile` wrote has "format": "{FORMAT}"')
    check_version(values.get("version"), VERSION)
    stored = validate(_Stored, dict(values))
    for key in filterfalse(is_key, stored.entries):
        raise InputError(f"{key!r:.100} is not the name of a layer, such as block-112x112x16-k5e3c32s2")
    entries = {key: Entry(entry.ms, entry.spread) for key, entry in stored.entries.items()}
    table = Table(stored.origin, entries, stored.calibration, stored.setup, stored.hardware)
    if stored.unit != table.unit:
        raise InputError(f"unit must be {table.unit}, not {stored.unit!r:.100}")
    if not entries and table.origin != "macs":
        raise InputError("it has no entries")
    return table


def _flags_from(layer: Layer) -> str:
    """The flags of `zoo profile` that one layer shows. Capitals stand for the rest."""
    size, channels = (layer.in_size, layer.in_width) if layer.kind == "stem" else ("SIZE", "CHANNELS")
    classes = layer.width if layer.kind == "classifier" else "CLASSES"
    return f"--image-size {size} --in-chans {channels} --num-classes {classes} --space SPACE"


def _space_argument(space: Space) -> str:
    """A value for --space: its name, or the space as text, since which file it came from is not known here."""
    own = {key.name: value for key in fields(space) if (value := getattr(space, key.name)) != key.default}
    return next((name for name, known in SPACES.items() if known == space), None) or shlex.quote(json.dumps(own))
