"""Finds the outlines of trained models that fit a budget, and ranks them by linear probes. One rank does all of it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.costs import Budget, Setup, measure
from zoo.errors import InputError
from zoo.extraction.copying import copy_of
from zoo.models.macs import count_macs
from zoo.models.truncated import POOLINGS, pooling_for
from zoo.outlines.halving import Entrant
from zoo.transfer import pruning
from zoo.transfer.backbone import Backbone, Outline, Viewed
from zoo.transfer.probing import Sample, heads_of, reader_of, set_head
from zoo.transfer.ridge import Ridge
from zoo.util.checks import one_line

_DEPTHS = 6  # Of one backbone, that are probed.
_MOST_PRUNED = 2.0  # Times the budget that an outline may cost before it is pruned, if any fits unpruned.
_SECONDS = 0.15  # Of timing, for each network.
_MARGIN = 0.95  # Of a budget in ms: the supernet's table will time the same network a little differently.
_TRIMS = 4


@dataclass(eq=False)
class Candidate:
    """An outline with its place in the race. `merits` chose its path, and `ridge` is its probe's head."""

    backbone: Backbone
    outline: Outline
    entrant: Entrant
    ridge: Ridge | None = None
    merits: pruning.Merits | None = None


class Pricer:
    """Prices outlines: in ms as `setup` says, or with none in MACs. One that does not run costs infinitely much."""

    def __init__(self, channels: int, setup: Setup | None, budget: Budget | None) -> None:
        self._channels, self.setup, self.budget = channels, setup, budget
        self.limit = budget.amount * (_MARGIN if setup else 1) if budget else math.inf
        self.problem: InputError | None = None  # Why the last outline that did not run did not.
        self._known: dict[tuple[Backbone, Outline, bool], float] = {}

    def cost(self, backbone: Backbone, outline: Outline, macs: bool = False) -> float:
        if (key := (backbone, outline, macs := macs or not self.setup)) not in self._known:
            shape = (self._channels, outline.side, outline.side)
            try:
                if macs:
                    self._known[key] = count_macs(backbone.network(outline), shape)
                elif math.isfinite(self.cost(backbone, outline, macs=True)):
                    self._known[key] = measure(backbone.network(outline), shape, self.setup, seconds=_SECONDS)
            except (InputError, RuntimeError, AssertionError, ValueError) as error:
                if not macs:
                    raise
                self.problem = InputError(f"{backbone.describe(outline)} does not run: {one_line(error)}")
        return self._known.setdefault(key, math.inf)

    def runs(self, backbone: Backbone, outline: Outline) -> bool:
        return math.isfinite(self.cost(backbone, outline, macs=True))

    def fitting(self, backbone: Backbone, sides: Sequence[int]) -> list[Outline]:
        """For each depth, the largest size within the budget. Cost rises with both, so one walk finds them all."""
        found, at = [], 0
        for last in reversed(backbone.depths):
            best = None
            for index in range(at, len(sides)):
                if self.runs(backbone, outline := Outline(sides[index], last)):
                    if self.cost(backbone, outline) > self.limit:
                        break
                    best, at = outline, index
            found += [best] if best else []
        spread = np.linspace(0, len(found) - 1, min(len(found), _DEPTHS)).round().astype(int)
        return [found[index] for index in spread]


class Prober:
    """Probes outlines on a sample of the training images."""

    def __init__(self, sample: Sample, pricer: Pricer) -> None:
        self._sample, self._pricer, self._context = sample, pricer, sample.context
        self._adapted = lru_cache(2)(self._adapt)
        self._merits: dict[tuple[Backbone, Outline], pruning.Merits | None] = {}

    def _viewed(self, backbone: Backbone, network: nn.Module, side: int) -> Viewed:
        return self._context.placed(backbone.viewed(network, side, self._context.data))

    def _adapt(self, backbone: Backbone, outline: Outline) -> Viewed:
        self._sample.adapt(viewed := self._viewed(backbone, backbone.network(outline), outline.side))
        return viewed

    def _supernet(self, backbone: Backbone, outline: Outline) -> Any:
        return backbone.supernet(outline, self._adapted(backbone, outline.unpruned).model)

    def _ready(self, backbone: Backbone, outline: Outline) -> Viewed:
        if outline.path is None:
            return self._adapted(backbone, outline)
        viewed = self._viewed(backbone, self._supernet(backbone, outline).subnet(outline.path), outline.side)
        self._sample.recalibrate(viewed)
        return viewed

    @torch.no_grad()
    def probe(self, backbone: Backbone, outline: Outline, poolings: bool = True) -> list[Candidate]:
        """The outline under each pooling that suits it and fits, or under its own alone. All share a forward pass."""
        sample, viewed = self._sample, self._ready(backbone, outline)
        # A model whose classifier is no linear layer is probed at its logits.
        whole = nn.Sequential(viewed, end := nn.Identity())
        head, outlines = next(iter(heads_of(viewed.model)), end), [outline]
        readers = [reader_of(head)]
        if poolings and outline.last is not None:
            maps: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, x: maps.append(x[0])):
                whole(next(sample.inputs())[:1])
            pools = {kind: pool for kind in POOLINGS if (pool := pooling_for(viewed.model, kind)).suits(maps[0])}
            outlines = [each for kind in pools if self._fits(backbone, each := replace(outline, pooling=kind), outline)]
            readers = [pools[each.pooling] for each in outlines]
        candidates = []
        for each, features in zip(outlines, sample.features(whole, head, readers), strict=True):
            ridge = Ridge(features, sample.labels, sample.classes)
            entrant = Entrant(
                backbone.describe(each), self._cost(backbone, each, outline), 0, [sample.trial(ridge.logits)]
            )
            candidates.append(Candidate(backbone, each, entrant, None if head is end else ridge))
        return candidates

    def _cost(self, backbone: Backbone, outline: Outline, like: Outline) -> float:
        """A head is too small to time, so an outline's cost follows by its MACs from one that pools otherwise."""
        cost = self._pricer.cost
        return cost(backbone, outline, macs=True) * (cost(backbone, like) / cost(backbone, like, macs=True))

    def _fits(self, backbone: Backbone, outline: Outline, like: Outline) -> bool:
        runs = self._pricer.runs(backbone, outline)
        return outline == like or (runs and self._cost(backbone, outline, like) <= self._pricer.limit)

    def merits(self, backbone: Backbone, outline: Outline) -> pruning.Merits | None:
        """None if the outline has nothing to prune."""
        if (key := (backbone, outline.unpruned)) not in self._merits:
            self._merits[key] = None
            with suppress(InputError):
                viewed = self._viewed(backbone, supernet := self._supernet(backbone, outline), outline.side)
                images = torch.cat([*self._sample.inputs(pruning.IMAGES)])[: pruning.IMAGES]
                with self._context.autocast():
                    self._merits[key] = pruning.measured_merits(supernet, viewed, images)
        return self._merits[key]

    def pruned(self, backbone: Backbone, outline: Outline, at_any_cost: bool = False) -> list[Candidate]:
        """An outline that is over the budget, pruned to it: where that does least damage, and from its last block."""
        pricer, found = self._pricer, dict[Outline, pruning.Merits]()
        cost = pricer.cost(backbone, outline)
        if not pricer.limit < cost < (math.inf if at_any_cost else _MOST_PRUNED * pricer.limit):
            return []
        if (measured := self.merits(backbone, outline)) is None:
            return []
        table = (supernet := backbone.supernet(outline)).cost_table
        least, first = table.range()[0], table.range()[1] * pricer.limit / cost
        for merits in (measured, pruning.without_last_blocks(supernet, measured, first)):
            macs = first
            for _ in range(_TRIMS):  # Time falls more slowly than MACs do.
                route = table.best(merits, max(least, macs))
                smaller = replace(outline, path=tuple(route[name] for name in supernet.gates()))
                if (taken := pricer.cost(backbone, smaller)) <= pricer.limit:
                    found.setdefault(smaller, merits)
                    break
                macs = table(route) * (pricer.limit / taken) ** 1.5
        return [replace(c, merits=merits) for o, merits in found.items() for c in self.probe(backbone, o, False)]

    def minds_flips(self, candidate: Candidate) -> bool:
        """Whether its probe does worse on mirrored images."""
        if (ridge := candidate.ridge) is None or not candidate.entrant.trials[0].learnt:
            return False
        head = heads_of((viewed := self._ready(candidate.backbone, candidate.outline)).model)[0]
        (features,) = self._sample.features(viewed, head, [reader_of(head)], mirrored=True)
        return not self._sample.trial(ridge.logits, ridge.logits_of_variants(features)).symmetric

    def trainable(self, candidate: Candidate) -> Any:
        """A network of its own for a trial, on the CPU, with its probe's head."""
        network = copy_of(self._ready(candidate.backbone, candidate.outline).model).cpu().requires_grad_()
        for head in heads_of(network)[: candidate.ridge is not None]:
            assert candidate.ridge is not None
            set_head(head, candidate.ridge.weight, candidate.ridge.bias)
        return candidate.backbone.viewed(network.train(), candidate.outline.side, self._context.data)
