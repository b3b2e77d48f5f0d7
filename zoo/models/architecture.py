"""An MBConv network as data, and its compact text form.

stem32s2 k3e1c16s1 k5e3c32s2 k3e3c32s1 zero k7e6c320s2 head1280
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, InstanceOf

from zoo.errors import InputError, naming
from zoo.util.checks import check_int, parameter_count, short_repr, suggest
from zoo.util.schema import Float, Int, entries, validate_fields, within

MAX_BLOCKS = 500
MAX_WIDTH = 8192
MAX_KERNEL = 31
MAX_EXPANSION = 32
MAX_STRIDE = 4

Activation = Literal["relu6", "relu", "hswish", "hsigmoid", "sigmoid", "tanh"]
_ACT = f"(?:-({'|'.join(get_args(Activation))}))?"
_BLOCK = re.compile(
    r"k(\d{1,9})e(\d{1,9}(?:\.\d{1,20})?)c(\d{1,9})(?:s(\d{1,9}))?(?:m(\d{1,9}))?(n)?" + _ACT + "(-se)?"
)
CANDIDATE_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,39}"
_NAMED = re.compile(rf"({CANDIDATE_NAME})_c(\d{{1,9}})(?:s(\d{{1,9}}))?")
_STEM = re.compile(r"stem(\d{1,9})(?:s(\d{1,9}))?(?:k(\d{1,9}))?" + _ACT)
_HEAD = re.compile(r"head(\d{1,9})" + _ACT)
_MIX = re.compile(r"mix(\d{1,9})" + _ACT)

CANDIDATES: dict[str, Callable[[int, int, int], Any]] = {}  # What `register_candidate` was given.


def _registered(name: str) -> str:
    if name not in CANDIDATES:
        raise InputError(
            f"no candidate {short_repr(name)} is registered{suggest(name, CANDIDATES)}; "
            "call zoo.register_candidate in this process first"
        )
    return name


def _act(word: Any) -> Activation:
    return word or "relu6"


def _suffix(act: Activation) -> str:
    return "" if act == "relu6" else f"-{act}"


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise InputError(f"must be odd, not {kernel}")
    return kernel


Width = Annotated[Int, within(1, MAX_WIDTH)]
MidWidth = Annotated[Int, within(1, MAX_WIDTH * MAX_EXPANSION)]
Stride = Annotated[Int, within(1, MAX_STRIDE)]
Kernel = Annotated[Int, within(1, MAX_KERNEL), AfterValidator(_odd)]
Expansion = Annotated[Float, within(1, MAX_EXPANSION), AfterValidator(lambda x: x if x % 1 else int(x))]
Candidate = Annotated[str, AfterValidator(_registered)]


@dataclass(frozen=True)
class Block:
    """An inverted bottleneck: `k5e3c32s2` is kernel 5, expansion 3, 32 channels out, stride 2.

    `mid` (`m96`) replaces the expanded width. `residual=False` (a final `n`) leaves out the shortcut that a block
    otherwise has wherever its shape is unchanged. Then `-hswish` sets `act`, and `-se` adds squeeze-and-excitation.

    With a `name`, as in `ghost_c32s2`, it is the block of `register_candidate`, and only its width and stride count.
    """

    kernel: Kernel
    expansion: Expansion
    width: Width
    stride: Stride = 1
    mid: MidWidth | None = None
    residual: bool = True
    act: Activation = "relu6"
    se: bool = False
    name: Candidate | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.mid is not None and self.expansion == 1:
            raise InputError("mid needs an expansion above 1: a block with expansion 1 has no expanding layer")

    def __str__(self) -> str:
        if self.name:
            return f"{self.name}_c{self.width}s{self.stride}"
        extras = (f"m{self.mid}" if self.mid else "") + "n" * (not self.residual) + _suffix(self.act) + "-se" * self.se
        return f"k{self.kernel}e{self.expansion}c{self.width}s{self.stride}{extras}"

    @classmethod
    def parse(cls, text: str) -> "Block":
        if named := _NAMED.fullmatch(text):
            return cls(1, 1, int(named[2]), int(named[3] or 1), name=named[1])
        if not (match := _BLOCK.fullmatch(text)):
            raise InputError(
                f"{short_repr(text)} is not a block such as k5e3c32s2 (kernel, expansion, channels, stride)"
            )
        kernel, expansion, width, stride, mid, plain, act, se = match.groups()
        sizes = int(kernel), float(expansion), int(width), int(stride or 1), int(mid) if mid else None
        return cls(*sizes, not plain, _act(act), bool(se))

    def mid_width(self, in_width: int) -> int:
        return self.mid or round(in_width * self.expansion)

    def se_width(self, in_width: int) -> int:
        """The squeezed width, as in MobileNetV3: a quarter of the expanded one, rounded to a multiple of 8."""
        quarter = self.mid_width(in_width) // 4
        rounded = max(8, (quarter + 4) // 8 * 8)
        return (rounded + 8 * (rounded < 0.9 * quarter)) * self.se

    def weights(self, in_width: int) -> int:
        """About how many parameters it has."""
        return self.mid_width(in_width) * (in_width + self.kernel**2 + self.width + 2 * self.se_width(in_width))

    def keeps_shape(self, in_width: int) -> bool:
        return self.stride == 1 and self.width == in_width


@dataclass(frozen=True)
class Architecture:
    """A stem convolution, blocks, and a 1x1 head convolution, which a `head` of 0 leaves out.

    `mix` is the width of a further 1x1 convolution after the pooling, with no BatchNorm, as in MobileNetV3.

    `zeros` are the places where a search chose no block, counted among blocks and zeros together. They build nothing,
    but the ProxylessNAS files number their layers with them.
    """

    stem: Width
    blocks: Annotated[tuple[InstanceOf[Block], ...], entries(1, MAX_BLOCKS)]
    head: Annotated[Int, within(0, MAX_WIDTH)]
    stem_stride: Stride = 2
    stem_kernel: Kernel = 3
    zeros: tuple[int, ...] = ()
    stem_act: Activation = "relu6"
    head_act: Activation = "relu6"
    mix: Annotated[Int, within(0, MAX_WIDTH)] = 0
    mix_act: Activation = "relu6"

    def __post_init__(self) -> None:
        validate_fields(self)
        places = check_int("the number of blocks and zeros", len(self.blocks) + len(self.zeros), 1, MAX_BLOCKS)
        if self.zeros != tuple(place for place in range(places) if place in self.zeros):
            raise InputError(f"zeros must be rising places from 0 to {places - 1}, not {short_repr(self.zeros)}")
        parameter_count("the blocks", sum(block.weights(width) for width, block in self.with_inputs()))

    def __str__(self) -> str:
        stem = f"stem{self.stem}s{self.stem_stride}" + (f"k{self.stem_kernel}" if self.stem_kernel != 3 else "")
        words = [stem + _suffix(self.stem_act), *(str(block or "zero") for block in self.places())]
        words.append(f"head{self.head}{_suffix(self.head_act)}")
        return " ".join(words + [f"mix{self.mix}{_suffix(self.mix_act)}"] * bool(self.mix))

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        words = text.split() if isinstance(text, str) else []
        if mix := _MIX.fullmatch("".join(words[-1:])):
            words.pop()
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
        sizes = int(stem[1]), tuple(blocks), int(head[1]), int(stem[2] or 2), int(stem[3] or 3), tuple(zeros)
        return cls(*sizes, _act(stem[4]), _act(head[2]), int(mix[1]) if mix else 0, _act(mix and mix[2]))

    @property
    def features(self) -> int:
        """The width that is pooled."""
        return self.head or self.blocks[-1].width

    def with_inputs(self) -> Iterator[tuple[int, Block]]:
        """Each block, after the width of its input."""
        return zip([self.stem, *(block.width for block in self.blocks[:-1])], self.blocks, strict=True)

    def places(self) -> list[Block | None]:
        """The blocks, with None at the zeros."""
        places: list[Block | None] = list(self.blocks)
        for place in self.zeros:
            places.insert(place, None)
        return places
