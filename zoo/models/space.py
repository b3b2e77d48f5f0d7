"""A search space as data: the widths and depths of its stages, and the candidates of each block."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from zoo.errors import InputError
from zoo.models.architecture import MAX_BLOCKS, MAX_EXPANSION, MAX_STRIDE, MAX_WIDTH, Architecture, Block, odd_kernel
from zoo.models.layers import Layer, label, layers_of
from zoo.util.checks import MAX_IMAGE_SIZE, number, parameter_count, show, suggest, whole
from zoo.util.text import parse_yaml, read_text

VERSION = 1
MAX_CANDIDATES = 128
SMALL_IMAGES = 64  # The largest side for which the trainer picks the small space.


@dataclass(frozen=True)
class Slot:
    """One choice. A candidate of None is the zero candidate, which leaves the block out."""

    name: str
    in_width: int
    candidates: tuple[Block | None, ...]


def _several(field: str, value: Any, limit: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not 1 <= len(values) <= limit:
        raise InputError(f"{field} must have 1 to {limit} entries, not {len(values):,}")
    return values


@dataclass(frozen=True, kw_only=True)
class Space:
    """A stem, a fixed k3e1 block of width `first` (0 for none), stages of choices, and a head.

    Stage i has `depths[i]` choices of width `widths[i]`, the first with stride `strides[i]`. Each has a candidate for
    every kernel and expansion and, if `zero` is set and its shape is unchanged, one that leaves the block out.
    """

    widths: Sequence[int]
    depths: Sequence[int]
    strides: Sequence[int]
    kernels: Sequence[int] = (3, 5, 7)
    expansions: Sequence[float] = (3, 6)
    zero: bool = True
    stem: int = 32
    stem_stride: int = 2
    first: int = 16
    head: int = 1280
    image_size: int = 224

    def __post_init__(self) -> None:
        limits = {"widths": MAX_WIDTH, "depths": MAX_BLOCKS - 1, "strides": MAX_STRIDE}
        values: dict[str, Any] = {
            name: tuple(whole(f"each of {name}", v, 1, high) for v in _several(name, getattr(self, name), MAX_BLOCKS))
            for name, high in limits.items()
        }
        if len({len(stages) for stages in values.values()}) > 1:
            counts = ", ".join(f"{len(stages)} {name}" for name, stages in values.items())
            raise InputError(f"widths, depths and strides need one entry for each stage, but there are {counts}")
        whole("the sum of depths", sum(values["depths"]), 1, MAX_BLOCKS - 1)
        values["kernels"] = tuple(odd_kernel("each of kernels", k) for k in _several("kernels", self.kernels, 16))
        values["expansions"] = tuple(
            number("each of expansions", e, 1, MAX_EXPANSION) for e in _several("expansions", self.expansions, 16)
        )
        for name in ("kernels", "expansions"):
            if len(set(values[name])) < len(values[name]):
                raise InputError(f"{name} names a value twice: {show(list(values[name]))}")
        whole("kernels times expansions", len(values["kernels"]) * len(values["expansions"]), 1, MAX_CANDIDATES)
        if not isinstance(self.zero, bool):
            raise InputError(f"zero must be true or false, not {show(self.zero)}")
        highs = {"stem": MAX_WIDTH, "stem_stride": MAX_STRIDE, "head": MAX_WIDTH, "image_size": MAX_IMAGE_SIZE}
        values |= {name: whole(name, getattr(self, name), 1, high) for name, high in highs.items()}
        values["first"] = whole("first", self.first, 0, MAX_WIDTH)
        vars(self).update(values)
        if not self.first and all(None in slot.candidates for slot in self.slots):
            raise InputError("every block of this space can be left out: give it a first block, or set zero to false")
        blocks = [(slot.in_width, block) for slot in self.slots for block in slot.candidates if block]
        parameter_count("the space", sum(b.mid_width(w) * (w + b.kernel**2 + b.width) for w, b in blocks))

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        slots, in_width = [], self.first or self.stem
        for stage, (width, depth, stride) in enumerate(zip(self.widths, self.depths, self.strides, strict=True), 1):
            for index in range(depth):
                blocks = [Block(k, e, width, 1 if index else stride) for k in self.kernels for e in self.expansions]
                zero = [None] if self.zero and blocks[0].keeps_shape(in_width) else []
                slots.append(Slot(f"stage {stage}, block {index}", in_width, (*blocks, *zero)))
                in_width = width
        return tuple(slots)

    def architecture(self, path: Sequence[int]) -> Architecture:
        """The network that takes candidate `path[i]` at slot i."""
        places: list[Block | None] = [Block(3, 1, self.first)] if self.first else []
        places += [slot.candidates[way] for slot, way in zip(self.slots, path, strict=True)]
        zeros = tuple(index for index, block in enumerate(places) if block is None)
        return Architecture(self.stem, tuple(filter(None, places)), self.head, self.stem_stride, zeros=zeros)

    def layers(self, image_size: int, in_chans: int, num_classes: int) -> tuple[list[Layer], list[list[Layer | None]]]:
        """The layers that every network has, and for each slot those of its candidates."""
        outline = layers_of(self.architecture([0] * len(self.slots)), image_size, in_chans, num_classes)
        start = 2 if self.first else 1
        stop = start + len(self.slots)
        rows = [
            [
                Layer.of_block(block, like.in_size, like.in_width, f"{slot.name}, {label(block)}") if block else None
                for block in slot.candidates
            ]
            for slot, like in zip(self.slots, outline[start:stop], strict=True)
        ]
        return outline[:start] + outline[stop:], rows

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"version": VERSION} | {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}


SPACES = {
    "imagenet": Space(widths=(24, 40, 80, 96, 192, 320), depths=(4, 4, 4, 4, 4, 1), strides=(2, 2, 2, 1, 2, 1)),
    "small": Space(widths=(16, 32, 48), depths=(2, 4, 4), strides=(1, 2, 2), stem=16, head=256, image_size=32),
}


def _from_mapping(given: Mapping[Any, Any]) -> Space:
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in given.items() if value is not None}
    if (version := whole("version", values.pop("version", VERSION), 1, 10**6)) > VERSION:
        raise InputError(f"version is {version}, but this release reads up to {VERSION}; upgrade dynamic-zoo")
    known = [field.name for field in fields(Space)]
    for key in values:
        if key not in known:
            raise InputError(f"a space has no key {show(key)}{suggest(key, known)}")
    for key in ("widths", "depths", "strides"):
        if key not in values:
            raise InputError(f"{key} is missing")
    return Space(**values)


def open_space(source: "Space | Mapping[str, Any] | str | os.PathLike[str]") -> Space:
    """A space by name, from a YAML or JSON file, or from such a file's keys as a mapping or as text in braces."""
    if isinstance(source, Space):
        return source
    if isinstance(source, Mapping):
        return _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"space must be a name, a file or a mapping, not {show(source)}")
    if (name := os.fspath(source)) in SPACES:
        return SPACES[name]
    if name.startswith("{"):
        return _from_mapping(parse_yaml(name))
    if not os.path.exists(os.path.expanduser(name)):
        raise InputError(f"space {show(name)} is neither a file nor one of {', '.join(SPACES)}{suggest(name, SPACES)}")
    try:
        return _from_mapping(parse_yaml(read_text(name)))
    except InputError as error:
        raise InputError(f"space {name}: {error}") from None
