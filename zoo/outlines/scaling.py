"""Scales outlines to a budget, in the cost that the budget is in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from zoo.costs import Setup, Unit
from zoo.costs.measuring import measure_in_place, random_batch
from zoo.models.convnet import ConvNet, Layout
from zoo.outlines.outline import Outline

SCALES = tuple(2 ** (step / 8) for step in range(8, 55))  # The first stage's width, from 2 to 108.
_SECONDS = 0.15  # Of timing, for each round of a search through the scales.
_WEIGHTS_PER_IMAGE, _LEAST_WEIGHTS = 400, 400_000  # More would add training time, and hardly any accuracy.
_MARGIN = 0.97  # Of a budget in ms: the same network times a little differently on each run.
_YARDSTICK = 12  # A scale.
_NEARBY = 4  # Sizes on each side of the one found, which are timed too.


@dataclass
class Scaler:
    """Prices the networks for these images: in ms as `setup` says, or with none in MACs."""

    channels: int
    side: int
    classes: int
    images: int
    setup: Setup | None
    _known: dict[Layout, float] = field(default_factory=dict)  # In yardsticks.
    _yardstick: float = math.inf  # Its ms, at the machine's fastest.

    @property
    def unit(self) -> Unit:
        return "ms" if self.setup else "macs"

    def network(self, layout: Layout) -> ConvNet:
        return ConvNet(self.classes, self.channels, layout=layout, image_size=self.side)

    def macs(self, layout: Layout) -> int:
        return layout.macs(self.channels, self.side, self.classes)

    def costs(self, layouts: Sequence[Layout]) -> list[float]:
        if self.setup is None:
            return [self.macs(layout) for layout in layouts]
        if new := [layout for layout in dict.fromkeys(layouts) if layout not in self._known]:
            batch = random_batch(self.setup.batch_size, (self.channels, self.side, self.side))
            # A shared machine's speed changes between these calls, so each is timed beside one yardstick.
            timed = [Outline.usual(self.side).layout(self.side, _YARDSTICK), *new]
            unit, *times = measure_in_place(((self.network(net), batch) for net in timed), self.setup, _SECONDS)
            self._known |= {layout: ms / unit for layout, ms in zip(new, times, strict=True)}
            self._yardstick = min(self._yardstick, unit)
        return [self._known[layout] * self._yardstick for layout in layouts]

    def ladder(self, outline: Outline) -> list[float]:
        """One scale for each of the outline's sizes that this many images can use, smallest first."""
        scales = {outline.layout(self.side, scale): scale for scale in SCALES}
        most = max(_LEAST_WEIGHTS, _WEIGHTS_PER_IMAGE * self.images)
        return [scale for at, (net, scale) in enumerate(scales.items()) if not at or net.weights(self.channels) <= most]

    def cost(self, outline: Outline, scale: float) -> float:
        return self.costs([outline.layout(self.side, scale)])[0]

    def _limit(self, budget: float) -> float:
        return budget * (_MARGIN if self.setup else 1)

    def budget_for(self, cost: float) -> float:
        """A round budget that a network of this cost meets on every run."""
        return float(f"{cost * 1.08:.3g}")

    def fit(self, outlines: Sequence[Outline], budget: float) -> dict[Outline, float]:
        """The largest scale within the budget, for each outline that has one. They are bisected side by side."""
        left, found = {outline: self.ladder(outline) for outline in outlines}, {}
        while middles := {outline: len(scales) // 2 for outline, scales in left.items() if scales}:
            costs = self.costs([outline.layout(self.side, left[outline][at]) for outline, at in middles.items()])
            for (outline, at), cost in zip(middles.items(), costs, strict=True):
                if fits := cost <= self._limit(budget):
                    found[outline] = left[outline][at]
                left[outline] = left[outline][at + 1 :] if fits else left[outline][:at]
        return {outline: found[outline] for outline in outlines if outline in found}

    def refit(self, outline: Outline, scale: float, budget: float) -> float:
        """`fit` again, with all nearby sizes timed together: a larger one can be faster, if it fills the vectors."""
        ladder = self.ladder(outline)
        at, self._known = sum(other < scale for other in ladder), {}
        nearby = ladder[max(0, at - _NEARBY) : at + _NEARBY + 1]
        costs = self.costs([outline.layout(self.side, other) for other in nearby])
        return max((s for s, cost in zip(nearby, costs, strict=True) if cost <= self._limit(budget)), default=nearby[0])
