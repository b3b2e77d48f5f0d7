"""An MBConv network as data, and its compact text form.

stem32s2 k3e1c16s1 k5e3c32s2 k3e3c32s1 zero k7e6c320s2 head1280
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, InstanceOf

from zoo.errors import InputError, naming
from zoo.util.checks import check_int, parameter_count, short_repr
from zoo.util.schema import Float, Int, entries, validate_fields, within

MAX_BLOCKS = 500
MAX_WIDTH = 8192
MAX_KERNEL = 31
MAX_EXPANSION = 32
MAX_STRIDE = 4

_BLOCK = re.compile(r"k(\d{1,9})e(\d{1,9}(?:\.\d{1,20})?)c(\d{1,9})(?:s(\d{1,9}))?(?:m(\d{1,9}))?(n)?")
_STEM = re.compile(r"stem(\d{1,9})(?:s(\d{1,9}))?(?:k(\d{1,9}))?")
_HEAD = re.compile(r"head(\d{1,9})")


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise InputError(f"must be odd, not {kernel}")
    return kernel


Width = Annotated[Int, within(1, MAX_WIDTH)]
MidWidth = Annotated[Int, within(1, MAX_WIDTH * MAX_EXPANSION)]
Stride = Annotated[Int, within(1, MAX_STRIDE)]
Kernel = Annotated[Int, within(1, MAX_KERNEL), AfterValidator(_odd)]
Expansion = Annotated[Float, within(1, MAX_EXPANSION), AfterValidator(lambda x: x if x % 1 else int(x))]


@dataclass(frozen=True)
class Block:
    """An inverted bottleneck: `k5e3c32s2` is kernel 5, expansion 3, 32 channels out, stride 2.

    `mid` (`m96`) replaces the expanded width. `residual=False` (a final `n`) leaves out the shortcut that a block
    otherwise has wherever its shape is unchanged.
    """

    kernel: Kernel
    expansion: Expansion
    width: Width
    stride: Stride = 1
    mid: MidWidth | None = None
    residual: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.mid is not None and self.expansion == 1:
            raise InputError("mid needs an expansion above 1: a block with expansion 1 has no expanding layer")

    def __str__(self) -> str:
        extras = (f"m{self.mid}" if self.mid else "") + ("" if self.residual else "n")
        return f"k{self.kernel}e{self.expansion}c{self.width}s{self.stride}{extras}"

    @classmethod
    def parse(cls, text: str) -> "Block":
        if not (match := _BLOCK.fullmatch(text)):
            raise InputError(
                f"{short_repr(text)} is not a block such as k5e3c32s2 (kernel, expansion, channels, stride)"
            )
        kernel, expansion, width, stride, mid, plain = match.groups()
        return cls(int(kernel), float(expansion), int(width), int(stride or 1), int(mid) if mid else None, not plain)

    def mid_width(self, in_width: int) -> int:
        return self.mid or round(in_width * self.expansion)

    def keeps_shape(self, in_width: int) -> bool:
        return self.stride == 1 and self.width == in_width


@dataclass(frozen=True)
class Architecture:
    """A stem convolution, blocks, and a 1x1 head convolution.

    `zeros` are the places where a search chose no block, counted among blocks and zeros together. They build nothing,
    but the ProxylessNAS files number their layers with them.
    """

    stem: Width
    blocks: Annotated[tuple[InstanceOf[Block], ...], entries(1, MAX_BLOCKS)]
    head: Width
    stem_stride: Stride = 2
    stem_kernel: Kernel = 3
    zeros: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        validate_fields(self)
        places = check_int("the number of blocks and zeros", len(self.blocks) + len(self.zeros), 1, MAX_BLOCKS)
        if self.zeros != tuple(place for place in range(places) if place in self.zeros):
            raise InputError(f"zeros must be rising places from 0 to {places - 1}, not {short_repr(self.zeros)}")
        parameter_count("the blocks", sum(b.mid_width(w) * (w + b.kernel**2 + b.width) for w, b in self.with_inputs()))

    def __str__(self) -> str:
        stem = f"stem{self.stem}s{self.stem_stride}" + (f"k{self.stem_kernel}" if self.stem_kernel != 3 else "")
        return " ".join([stem, *(str(block or "zero") for block in self.places()), f"head{self.head}"])

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        words = text.split() if isinstance(text, str) else []
        if len(words) < 3 or not (stem := _STEM.fullmatch(words[0])) or not (head := _HEAD.fullmatch(words[-1])):
            raise InputError(
                f"{short_repr(text)} is not an architecture such as 'stem32s2 k3e1c16s1 k5e3c32s2 head1280'"
            )
        check_int("the number of blocks", len(words) - 2, 1, MAX_BLOCKS)
        blocks, zeros = [], []
        for place, word in enumerate(words[1:-1]):
            if word == "zero":
                zeros.append(place)
            else:
                with naming(f"block {place}"):
                    blocks.append(Block.parse(word))
        return cls(int(stem[1]), tuple(blocks), int(head[1]), int(stem[2] or 2), int(stem[3] or 3), tuple(zeros))

    def with_inputs(self) -> Iterator[tuple[int, Block]]:
        """Each block, after the width of its input."""
        return zip([self.stem, *(block.width for block in self.blocks[:-1])], self.blocks, strict=True)

    def places(self) -> list[Block | None]:
        """The blocks, with None at the zeros."""
        places: list[Block | None] = list(self.blocks)
        for place in self.zeros:
            places.insert(place, None)
        return places
