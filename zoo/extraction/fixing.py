"""Replaces gates by the branches that a route takes."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

import router
from router import Choice, Gate, Skip, Value
from router.gate_base import BaseGate, named_gates
from zoo.errors import InputError
from zoo.extraction.copying import Copier, copy_of, unwrapped
from zoo.extraction.plain import Constant, plain_block, plain_skip
from zoo.util.checks import short_repr, suggest


def checked_route(route: Any, gates: Mapping[str, BaseGate]) -> dict[str, int]:
    """Raises unless the route gives an option to each of these gates, and to no other."""
    if not isinstance(route, Mapping):
        raise InputError(f"a route maps each gate's name to an index; it is not {short_repr(route)}")
    for name in route.keys() - gates.keys():
        raise InputError(f"the route names {name!r}, which is no gate of this model{suggest(str(name), gates)}")
    for name, gate in gates.items():
        if name not in route:
            raise InputError(f"the route has no entry for gate {name!r}")
        if not hasattr(route[name], "__index__") or not 0 <= route[name] < gate.num_branches:
            raise InputError(f"gate {name!r} takes 0 to {gate.num_branches - 1}, not {route[name]!r}")
    return {name: operator.index(route[name]) for name in gates}


def _inside_out(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _inside_out(child)
    yield module


def _scale(gate: Skip | Gate, kept: int) -> float:
    return (gate.survival if gate.paper_scaling else 1.0) * kept


def _plain(name: str, gate: Any, pick: int, copier: Copier) -> nn.Module:
    """What stands for the gate. A candidate that shares its weights says, by `extracted()`, what stands for it."""
    if isinstance(gate, Choice) and hasattr(gate.candidates[pick], "extracted"):
        return gate.candidates[pick].extracted()  # type: ignore[operator]
    if type(gate).forward not in (Choice.forward, Skip.forward, Gate.forward, Value.forward):
        raise InputError(f"gate {name!r} is a {type(gate).__name__} with a forward of its own, which would be lost")
    if isinstance(gate, Choice):
        return copier(gate.candidates[pick])
    if isinstance(gate, Skip):
        plain = plain_skip(copier(gate.branch), copier(gate.shortcut), _scale(gate, pick))
    elif isinstance(gate, Value):
        plain = Constant(copier(gate.values[pick]))
        vars(plain)["values"] = copier(gate.values)
    else:
        plain = Constant(_scale(gate, pick))
        for part in [] if pick else gate.branches()[1]:  # Their names stay, since the user's forward has them.
            copier.replace(part, nn.Identity() if isinstance(part, nn.Module) else nn.Parameter(part.new_empty(0)))
    plain.training = gate.training
    return plain


def fix_gates(model: nn.Module, route: Mapping[str, int], copier: Copier | None = None) -> Any:
    """A copy with no router, in which the gates that `route` names are fixed. Any others remain."""
    copier, names = copier or Copier(model), {gate: name for name, gate in named_gates(model).items() if name in route}
    # Those that hold nothing come first: a candidate may refer to one that is defined after it.
    order = dict.fromkeys([*(gate for gate in names if isinstance(gate, Value | Gate)), *_inside_out(model)])
    for module in order:
        if isinstance(module, BaseGate) and module in names:
            copier.replace(module, plain := _plain(names[module], module, route[names[module]], copier))
            for attribute, hooks in vars(module).items():
                if attribute.startswith("_forward_") and isinstance(hooks, dict):
                    vars(plain)[attribute].update(copier(hooks))
    holder = nn.ModuleDict({"model": copier.finish()})
    for name, module in reversed(list(holder.named_modules(remove_duplicate=False))):
        if isinstance(getattr(module, "skip_gate", None), Constant) and "forward" in vars(module):
            holder.set_submodule(name, plain_block(module))
    return holder["model"]


def routed_copy(model: nn.Module, seed: int | None = None) -> Any:
    """A copy to train. Copying drops the router, so one with gates gets a new one."""
    twin = copy_of(model)
    return router.attach(twin, seed) if named_gates(twin) else twin


def subnet_of(model: nn.Module, route: Mapping[str, int], seed: int | None = None) -> Any:
    """`fix_gates`, with a router for the gates that remain. It notes its route, for `save_model`."""
    network = fix_gates(model, route)
    vars(network)["zoo_route"] = dict(route)
    return router.attach(network, seed) if named_gates(network) else network


def has_subnets(model: nn.Module) -> bool:
    """Whether it is a `zoo.supernets.Supernet`, which makes its own networks."""
    return hasattr(type(model), "subnet") and hasattr(model, "cost_table")


def extract(model: nn.Module, route: Mapping[str, int]) -> Any:
    """One route of a routed model as a plain module: a copy with no gates and no router.

    In eval mode it computes what the model does under `model.router.replay(route)`. It is copied from the model's own
    modules, so edits and hooks come along, and the branches that the route leaves idle do not. A `Value` or a `Gate`
    becomes a constant. One of the zoo's supernets gives a smaller network that returns the logits alone, and a
    slimmable network gives one with only that width's channels.

    Args:
        model: attached or not, and wrapped or not. It is left as it was.
        route: each gate's option by the gate's name, as from `model.router.route` or `Searcher.best`.
    """
    model = unwrapped(model)
    route = checked_route(route, named_gates(model))
    if has_subnets(model) or hasattr(type(model), "scored_routes"):  # Or it is a slimmable network.
        return model.subnet(route)  # type: ignore[operator]
    return subnet_of(model, route)
