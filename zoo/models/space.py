"""A search space as data: the widths and depths of its stages, and the candidates of each block."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any

from pydantic import ConfigDict, StrictBool

from zoo.errors import InputError, naming
from zoo.models.architecture import (
    CANDIDATE_NAME,
    CANDIDATES,
    MAX_BLOCKS,
    MAX_WIDTH,
    Architecture,
    Block,
    Candidate,
    Expansion,
    Kernel,
    Stride,
    Width,
)
from zoo.models.layers import Layer, label, layers_of
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, parameter_count, short_repr, suggest
from zoo.util.schema import ONE_OR_MORE, Int, check_version, entries, validate, validate_fields, within
from zoo.util.text import parse_yaml, read_yaml, snake_case, unique_keys

VERSION = 2  # It added `candidates`. A space without any is still written as version 1.
MAX_CANDIDATES = 128
SMALL_IMAGES = 64  # The largest side for which the trainer picks the small space.


def register_candidate(name: str, factory: Callable[[int, int, int], Any]) -> None:
    """Adds a block of your own that spaces can name in their `candidates`, and architectures as `NAME_c32s2`.

    Args:
        name: up to 40 letters, digits, `_` and `-`, from a letter. Registering it again replaces the factory.
        factory: `factory(in_channels, out_channels, stride)` gives a fresh module. Its output's side is the input's
            over the stride, rounded up. It holds its own shortcut, if it has one.

    A saved model holds only the name, so register it before opening one too.
    """
    if not isinstance(name, str) or not re.fullmatch(CANDIDATE_NAME, name):
        raise InputError(f"a candidate's name is up to 40 letters, digits, _ and -, not {short_repr(name)}")
    taken = {other.lower() for other in CANDIDATES if other != name}  # A table's rows ignore letter case.
    if name.lower() in {"zero", *taken} or re.fullmatch(r"k\d+e\d+", name):
        raise InputError(f"{name!r} is the name of another candidate")
    if not callable(factory):
        raise InputError(f"a candidate's factory is a function of (in_channels, out_channels, stride), not {factory!r}")
    CANDIDATES[name] = factory


@dataclass(frozen=True)
class Slot:
    """One choice. A candidate of None is the zero candidate, which leaves the block out."""

    name: str
    in_width: int
    candidates: tuple[Block | None, ...]


@dataclass(frozen=True, kw_only=True)
class Space:
    """A stem, a fixed k3e1 block of width `first` (0 for none), stages of choices, and a head.

    Stage i has `depths[i]` choices of width `widths[i]`, the first with stride `strides[i]`. Each has a candidate for
    every kernel and expansion, one for each of `candidates`, which are names from `register_candidate`, and, if `zero`
    is set and its shape is unchanged, one that leaves the block out.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    widths: Annotated[tuple[Width, ...], entries(1, MAX_BLOCKS), ONE_OR_MORE]
    depths: Annotated[tuple[Annotated[Int, within(1, MAX_BLOCKS - 1)], ...], entries(1, MAX_BLOCKS), ONE_OR_MORE]
    strides: Annotated[tuple[Stride, ...], entries(1, MAX_BLOCKS), ONE_OR_MORE]
    kernels: Annotated[tuple[Kernel, ...], entries(0, 16), ONE_OR_MORE] = (3, 5, 7)
    expansions: Annotated[tuple[Expansion, ...], entries(1, 16), ONE_OR_MORE] = (3, 6)
    candidates: Annotated[tuple[Candidate, ...], entries(0, 16), ONE_OR_MORE] = ()
    zero: StrictBool = True
    stem: Width = 32
    stem_stride: Stride = 2
    first: Annotated[Int, within(0, MAX_WIDTH)] = 16
    head: Width = 1280
    image_size: Annotated[Int, within(1, MAX_IMAGE_SIZE)] = 224

    def __post_init__(self) -> None:
        validate_fields(self)
        if not len(self.widths) == len(self.depths) == len(self.strides):
            counts = f"{len(self.widths)} widths, {len(self.depths)} depths, {len(self.strides)} strides"
            raise InputError(f"widths, depths and strides need one entry for each stage, but there are {counts}")
        check_int("the sum of depths", sum(self.depths), 1, MAX_BLOCKS - 1)
        for name, values in (
            ("kernels", self.kernels),
            ("expansions", self.expansions),
            ("candidates", self.candidates),
        ):
            if len(set(values)) < len(values):
                raise InputError(f"{name} names a value twice: {short_repr(list(values))}")
        check_int(
            "kernels times expansions",
            len(self.kernels) * len(self.expansions),
            int(not self.candidates),
            MAX_CANDIDATES,
        )
        if not self.first and all(None in slot.candidates for slot in self.slots):
            raise InputError("every block of this space can be left out: give it a first block, or set zero to false")
        blocks = [(slot.in_width, block) for slot in self.slots for block in slot.candidates if block]
        parameter_count("the space", sum(block.weights(width) for width, block in blocks))

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        slots, in_width = [], self.first or self.stem
        for stage, (width, depth, stride) in enumerate(zip(self.widths, self.depths, self.strides, strict=True), 1):
            for index in range(depth):
                blocks = [Block(k, e, width, 1 if index else stride) for k in self.kernels for e in self.expansions]
                blocks += [Block(1, 1, width, 1 if index else stride, name=name) for name in self.candidates]
                zero = [None] if self.zero and blocks[0].keeps_shape(in_width) else []
                slots.append(Slot(f"stage {stage}, block {index}", in_width, (*blocks, *zero)))
                in_width = width
        return tuple(slots)

    def architecture(self, path: Sequence[int]) -> Architecture:
        """The network that takes candidate `path[i]` at slot i."""
        places: list[Block | None] = [Block(3, 1, self.first)] if self.first else []
        places += [slot.candidates[index] for slot, index in zip(self.slots, path, strict=True)]
        zeros = tuple(index for index, block in enumerate(places) if block is None)
        return Architecture(self.stem, tuple(filter(None, places)), self.head, self.stem_stride, zeros=zeros)

    def layers(self, image_size: int, in_chans: int, num_classes: int) -> list[list[Layer | None]]:
        """For each layer of a network, in running order, those that can stand there: one, or a slot's candidates."""
        outline = layers_of(self.architecture([0] * len(self.slots)), image_size, in_chans, num_classes)
        rows: list[list[Layer | None]] = [[layer] for layer in outline]
        for at, slot in enumerate(self.slots, 2 if self.first else 1):
            side, width = outline[at].in_size, slot.in_width
            rows[at] = [
                Layer.of_block(block, side, width, f"{slot.name}, {label(block)}") if block else None
                for block in slot.candidates
            ]
        return rows

    def to_dict(self) -> dict[str, Any]:
        values = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name != "candidates" or self.candidates
        }
        return {"version": 2 if self.candidates else 1} | {
            key: list(v) if isinstance(v, tuple) else v for key, v in values.items()
        }


SPACES = {
    "imagenet": Space(widths=(24, 40, 80, 96, 192, 320), depths=(4, 4, 4, 4, 4, 1), strides=(2, 2, 2, 1, 2, 1)),
    "small": Space(widths=(16, 32, 48), depths=(2, 4, 4), strides=(1, 2, 2), stem=16, head=256, image_size=32),
}


def _from_mapping(given: Mapping[Any, Any]) -> Space:
    values = unique_keys((snake_case(key), value) for key, value in given.items() if value is not None)
    check_version(values.pop("version", VERSION), VERSION)
    return validate(Space, values)


def open_space(source: "Space | Mapping[str, Any] | str | os.PathLike[str]") -> Space:
    """A space by name, from a YAML or JSON file, or from such a file's keys as a mapping or as text in braces."""
    if isinstance(source, Space):
        return source
    if isinstance(source, Mapping):
        return _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"space must be a name, a file or a mapping, not {short_repr(source)}")
    if (name := os.fspath(source)) in SPACES:
        return SPACES[name]
    if name.lstrip().startswith("{"):
        with naming("space"):
            return _from_mapping(parse_yaml(name))
    if not os.path.exists(os.path.expanduser(name)):
        raise InputError(
            f"space {short_repr(name)} is neither a file nor one of {', '.join(SPACES)}{suggest(name, SPACES)}"
        )
    with naming(f"space {name}"):
        return _from_mapping(read_yaml(name))
