"""Settles the route that a search keeps: the best of its shortlist, trimmed until its measured latency fits."""

from dataclasses import replace

from zoo.costs import Route
from zoo.job.state import Job
from zoo.supernets.pricing import checks_budget, steady_ms, trimmed
from zoo.training.scoring import recalibrate, recalibration_batches, score

_RECALIBRATION_IMAGES, _HELD_OUT = 512, 4096


def settle_route(job: Job) -> tuple[Route, str | None]:
    """Collective. The route, and what overruled the search's own: the "shortlist", the "budget", or nothing."""
    supernet = job.model
    found = supernet.best_route(supernet.budget)
    others = [r for r in supernet.shortlist() if r != found and supernet.cost_table(r) <= supernet.budget.amount]
    route = min([*others, found], key=lambda route: _loss(job, route)) if others else found
    # A table from a file may be meant for other conditions, and a run that is given one does the same every time.
    trims = job.settings.latency_table is None and checks_budget(supernet, job.world.device.type)
    kept = job.world.broadcast_from_rank0(lambda: _trimmed(job, route) if trims else route)
    return kept, "budget" if kept != route else "shortlist" if route != found else None


def _loss(job: Job, route: Route) -> float:
    """Collective. On the architecture's images, with the network's own BatchNorm statistics."""
    context, held_out = job.context, job.data.arch
    context.reseed("shortlist")
    network = context.placed(job.model.subnet(route))
    recalibrate(context, network, recalibration_batches(context, _RECALIBRATION_IMAGES))
    spread = held_out.indices[:: -(-len(held_out) // _HELD_OUT)]
    return score(context, network, replace(held_out, indices=spread)).loss


def _trimmed(job: Job, route: Route) -> Route:
    supernet, budget = job.model, job.model.budget.amount

    def ms_of(route: Route) -> float:
        # A shortlisted network was itself timed when the budget was spent on it.
        return budget if route in supernet.shortlist() else steady_ms(supernet, route, job.world.device.type)

    return trimmed(supernet, route, budget, ms_of, job.console.say)
