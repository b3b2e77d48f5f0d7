"""Which outlines of a trained model are probed, and which of them go on to a trial."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from zoo.costs import Budget
from zoo.errors import InputError
from zoo.models.truncated import GRIDS
from zoo.outlines.halving import Standings
from zoo.transfer.backbone import Backbone, Outline
from zoo.transfer.ranking import Candidate, Pricer, Prober

WORKING_SIDE = 64  # Below it, a network of stride 32 ends in a map of one pixel.
_CPU_SIDE = 96  # With no budget, a CPU enlarges no further: its time grows with the square.
_LEAST_SIDE, _MOST_ENLARGED = 16, 4
_COARSE = 32  # Between the sizes that are tried with no budget.
_DOUBLING = 0.04  # With no budget, the share of the loss that twice the MACs must remove.
_CAPACITY = 0.03  # The merit of twice the weights, or the cost: more of either gains more from fine-tuning.
_FLATTERED = {"2x2": 0.01, "4x4": 0.05}  # A head with many weights suits frozen features, and overfits trained ones.
_PRUNED = 0.01  # The share of the loss by which a pruned outline must lead.
_FINALISTS = 3
_HOPELESS = 0.2  # A probe that is behind by this share of the loss gets no trial.


def largest_side(backbone: Backbone, side: int, on_gpu: bool) -> int:
    """With no budget. `side` is the data's, which is enlarged at most to the size that the model was trained at."""
    return max(side, backbone.side if on_gpu else min(backbone.side, _CPU_SIDE))


def working_sides(backbone: Backbone, side: int, on_gpu: bool, published: bool) -> list[int]:
    """Those to try with no budget. Weights that are not `published` may have been trained at the data's own."""
    most = largest_side(backbone, side, on_gpu)
    least = side if not published else min(most, max(side, WORKING_SIDE))
    return backbone.patched({least, most, *(s for s in range(WORKING_SIDE, most, _COARSE) if s > least)})


def budget_sides(backbone: Backbone, side: int, own: int) -> list[int]:
    """Those to try under a budget. The images have `own` pixels, and the run opened them at `side`."""
    most = max(side, min(backbone.side, _MOST_ENLARGED * own))
    return backbone.sides(min(side, _LEAST_SIDE), most, side, own)


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Best first. Where nothing was learnt, the prior's favourite comes first."""
    standings, by_entrant = Standings([c.entrant for c in candidates]), {c.entrant: c for c in candidates}
    order = standings.ranking if standings.informed else sorted(standings.ranking, key=lambda entrant: -entrant.prior)
    return [by_entrant[entrant] for entrant in order]


def _best_of_each(candidates: Sequence[Candidate], key: Callable[[Candidate], Hashable]) -> list[Candidate]:
    best: dict[Hashable, Candidate] = {}
    for candidate in ranked(candidates):
        best.setdefault(key(candidate), candidate)
    return list(best.values())


def _but_pooling(candidate: Candidate) -> Hashable:
    return candidate.backbone, replace(candidate.outline, pooling="avg")


def at_sizes(prober: Prober, pricer: Pricer, backbone: Backbone, outlines: Sequence[Outline]) -> list[Candidate]:
    """With no budget to spend, a larger one must pay for its MACs."""
    found = [c for outline in outlines if pricer.runs(backbone, outline) for c in prober.probe(backbone, outline)]
    if not found:
        assert pricer.problem
        raise pricer.problem
    for candidate in found:
        candidate.entrant.prior = -_DOUBLING * math.log2(candidate.entrant.cost / found[0].entrant.cost)
    return found


def _deeper(backbone: Backbone, outline: Outline) -> Outline:
    last = backbone.depths[min(backbone.depths.index(outline.last) + 1, len(backbone.depths) - 1)]
    if last is None:
        return Outline(outline.side)
    cells = outline.side // backbone.model.feature_info[last]["reduction"]
    suits = cells >= GRIDS.get(outline.pooling, 1)
    return Outline(outline.side, last, outline.pooling if suits else "2x2" if cells >= 2 else "avg")


def _a_step_larger(backbone: Backbone, best: Sequence[Outline], sides: Sequence[int]) -> list[Outline]:
    """The best two at the next size, and the best one deeper: by two stages too, if the size is fixed."""
    larger = [replace(each, side=side) for each in best[:2] for side in [s for s in sides if s > each.side][:1]]
    deeper = _deeper(backbone, best[0])
    return list(dict.fromkeys([*larger, deeper, *[_deeper(backbone, deeper)] * (len(sides) == 1)]))


def within_budget(prober: Prober, pricer: Pricer, backbone: Backbone, sides: Sequence[int]) -> list[Candidate]:
    """The outlines that fit, and those a step larger than the best, pruned to fit."""
    found = _with_priors([c for outline in pricer.fitting(backbone, sides) for c in prober.probe(backbone, outline)])
    if found:
        larger = _a_step_larger(backbone, [c.outline for c in _best_of_each(found, _but_pooling)], sides)
    else:
        larger = _cheapest(pricer, backbone, sides)
    pruned = [c for outline in larger for c in prober.pruned(backbone, outline, at_any_cost=not found)]
    return found + _with_priors(pruned)


def _with_priors(candidates: list[Candidate]) -> list[Candidate]:
    for each in candidates:
        weights = sum(
            p.numel() for p in each.backbone.network(Outline(each.outline.side, each.outline.last)).parameters()
        )
        each.entrant.prior = _CAPACITY * math.log2(weights * each.entrant.cost)
        each.entrant.prior -= _FLATTERED.get(each.outline.pooling, 0) + _PRUNED * (each.outline.path is not None)
    return candidates


def _cheapest(pricer: Pricer, backbone: Backbone, sides: Sequence[int]) -> list[Outline]:
    """The two shallowest outlines that run, each at its least size."""
    rows = ((Outline(side, last) for side in sides) for last in backbone.depths[:2])
    return [found for row in rows if (found := next((o for o in row if pricer.runs(backbone, o)), None))]


def too_small(pricer: Pricer, sides: dict[Backbone, list[int]]) -> InputError:
    """What to say when nothing fits."""
    costs = []
    for backbone in sides:
        for outline in _cheapest(pricer, backbone, sides[backbone]):
            try:
                outline = replace(outline, path=(0,) * len(backbone.supernet(outline).gates()))
            except InputError:
                outline = outline.unpruned
            costs.append(pricer.cost(backbone, outline))
    if not costs and pricer.problem:
        return pricer.problem
    assert pricer.budget
    least = Budget(min(costs) * pricer.budget.amount / pricer.limit, pricer.budget.unit)
    return InputError(f"a budget of {pricer.budget} is below the cheapest network, which needs about {least.shown:.3g}")


def finalists(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Best first: the best of each depth, since probes compare depths badly, and always the best unpruned outline."""
    order, standings = ranked(candidates), Standings([candidate.entrant for candidate in candidates])
    if not standings.informed:
        return order[:1]
    least = standings.merit(order[0].entrant) - _HOPELESS
    field = _best_of_each(candidates, lambda candidate: (candidate.backbone, candidate.outline.last))
    close = [candidate for candidate in field if standings.merit(candidate.entrant) >= least]
    unpruned = [candidate for candidate in order if candidate.outline.path is None][:1]
    kept = [*dict.fromkeys([*unpruned, *close])][:_FINALISTS]
    return [candidate for candidate in order if candidate in kept]


def winner(field: Sequence[Candidate]) -> Candidate:
    """Among the finalists. A trial shows what each gains from fine-tuning, which the priors had only guessed."""
    if len(field[0].entrant.trials) == 1:
        return field[0]
    tried = {replace(each.entrant, prior=-_PRUNED * (each.outline.path is not None)): each for each in field}
    standings = Standings(list(tried))
    return tried[standings.ranking[0]] if standings.informed else field[0]


def decided_by(winner: Candidate, candidates: Sequence[Candidate]) -> str:
    """Says "data" if the winner is not the prior's favourite, or beat its last rivals beyond the noise."""
    last = [each.entrant for each in candidates if len(each.entrant.trials) == len(winner.entrant.trials)]
    if len(candidates) == 1 or not (standings := Standings(last)).informed:
        return "prior"
    favourite = max(candidates, key=lambda each: each.entrant.prior)
    beat_all = all(standings.leads(winner.entrant, other) for other in last if other is not winner.entrant)
    return "data" if winner is not favourite or beat_all else "prior"
