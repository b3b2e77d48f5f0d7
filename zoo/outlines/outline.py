"""An outline is a ConvNet but for its size: its block family, how and where it downsamples, and its head."""

import math
from dataclasses import astuple, dataclass, fields, replace

from zoo.models.convnet import FAMILIES, Block, Layout
from zoo.supernets.convnet import width_step

# Each stage's width as a multiple of the first's. Early stages are narrow, since their maps are large.
_RATIOS = {1: (1,), 2: (1, 3), 3: (1, 3, 4), 4: (1, 2, 4, 6), 5: (1, 2, 4, 8, 12)}
_LATER_WIDTHS = {"c": 1.0, "d": 1.5, "f": 0.6, "m": 0.7}  # After the stem, beside a plain network's.
_DEEPER_AT = (0, 24, 40, 56)  # The scales from which it has one more residual block.
_LAST_SIDE = 4
_LARGE = 64  # Above this side, a first convolution at full resolution would take most of the budget.
_HEADS = {"max": "max-pool head", "avg": "average head", "flat": "flatten head"}
_DOWNSAMPLING = {"p": "max pooling", "s": "strided convolutions"}


def _rounded(width: float) -> int:
    return max(8, round(width / width_step(width)) * width_step(width))


@dataclass(frozen=True)
class Outline:
    """`stem` and `later` are how the first stage and the others downsample: "p" by max pooling, "s" by stride.

    The image is halved `halvings` times before the stem. `fewer` is how many stages it lacks of those that would bring
    the map down to about 4x4.
    """

    family: str = "c"
    head: str = "max"
    stem: str = "p"
    later: str = "p"
    halvings: int = 0
    fewer: int = 0

    @classmethod
    def usual(cls, side: int) -> "Outline":
        """What does well on most data with images of this size."""
        return cls(stem="s" if side > _LARGE else "p")

    def stages(self, side: int) -> int:
        needed = round(math.log2(max(1, side / 2**self.halvings / _LAST_SIDE)))
        return max(1, min(needed, max(_RATIOS)) - self.fewer)

    def neighbours(self, side: int) -> list["Outline"]:
        """The outlines that differ from this one in one factor."""
        changes: list[dict[str, str | int]] = [{"head": head} for head in _HEADS]
        changes += [{"family": family} for family in FAMILIES if self.stages(side) > 1]
        changes += [{"stem": way} for way in _DOWNSAMPLING]
        changes += [{"later": way} for way in _DOWNSAMPLING if self.stages(side) > 1]
        changes += [{"halvings": count} for count in (1, 2) if side >> count >= (14 if count == 1 else 32)]
        changes += [{"fewer": 1}] * (self.stages(side) > 1)
        return [other for change in changes if (other := replace(self, **change)) != self]  # type: ignore[arg-type]

    def changes(self, other: "Outline") -> int:
        """In how many factors it differs from `other`."""
        return sum(mine != theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True))

    def combined(self, others: list["Outline"]) -> "Outline":
        """With every change that `others` make to it. Where two change one factor, the earlier counts."""
        names = [field.name for field in fields(self)]
        changes = {n: getattr(o, n) for o in reversed(others) for n in names if getattr(o, n) != getattr(self, n)}
        return replace(self, **changes)

    def layout(self, side: int, scale: float, thinned: float = 1.0) -> Layout:
        """The network whose first stage is about `scale` wide. `thinned` multiplies its widths, and keeps its depth."""
        ratios, blocks = _RATIOS[self.stages(side)], list[Block]()
        cheap = self.family in "dm"  # Their blocks cost a fraction of a plain one, so they take more.
        extra = sum(scale >= least for least in _DEEPER_AT) + 2 * cheap
        # The residual blocks go round the stages from the last, where they cost least. The stem gets none.
        depths = [len(range(at, extra, max(1, min(3, len(ratios) - 1)))) * (at < 3) for at in range(len(ratios))][::-1]
        for at, (ratio, depth) in enumerate(zip(ratios, depths, strict=True)):
            family = self.family if at else "c"
            width = _rounded(scale * thinned * ratio * _LATER_WIDTHS[family])
            blocks.append(Block(family, width, 3, self.later if at else self.stem, 0 if at else self.halvings))
            blocks += [Block(family, width, mode="r")] * (depth if at or len(ratios) == 1 else 0)
        # Pooling leaves one number for each channel, so more are mixed first. That costs little on the last map.
        if self.head != "flat" or self.family in "fm":
            blocks.append(Block("c", _rounded(scale * thinned * ratios[-1] * (1 if self.head == "flat" else 3)), 1))
        return Layout(tuple(blocks), self.head)

    def describe(self, side: int) -> str:
        """A short text for people, such as "plain, 3 stages, max pooling, max-pool head, 32 px"."""
        stages = self.stages(side)
        downsampling = _DOWNSAMPLING[self.later if stages > 1 else self.stem]
        if stages > 1 and self.stem != self.later:
            downsampling += " after a strided stem" if self.stem == "s" else " after a pooled stem"
        count = f"{stages} stage{'s' * (stages > 1)}"
        return (
            f"{FAMILIES[self.family]}, {count}, {downsampling}, {_HEADS[self.head]}, {-(-side // 2**self.halvings)} px"
        )
