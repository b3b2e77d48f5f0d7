"""A supernet's expected cost, as a part of its forward."""

from typing import Any

import torch
from torch import Tensor, nn

from router import torch_internals as internals
from router.engine import engine_of
from router.gate_base import BaseChoice
from router.scope import Scope
from router.tie import anchor
from zoo.costs.budget import shown


@internals.eager
def expected_cost(supernet: Any, like: Tensor) -> Tensor:
    """In the supernet's `cost_unit`. As with `router.expected_cost`, the logits get a gradient only in their phase."""
    dtype = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else torch.float32
    if "router" not in vars(supernet):  # A copy that is being priced, or was extracted with a larger model.
        return torch.zeros((), dtype=dtype, device=like.device)
    table, gates = supernet.cost_table, supernet.router.gates
    gates = {name: gates[name] for name in table.options}
    engine = engine_of(next(iter(gates.values())))
    assert engine is not None
    with Scope(nn.Module(), engine) as scope:
        if scope.forward.mode.trains_logits:
            rows = {
                name: scope.logits_of(gate).softmax(0, dtype=dtype)
                if isinstance(gate, BaseChoice)
                else torch.tensor(gate.probabilities(), dtype=dtype).to(like.device, non_blocking=True)
                for name, gate in gates.items()
            }
            return shown(table.expected(rows), table.unit)
        learnt = engine.logits.probabilities()  # The host's copy, so that a weight step launches one kernel for this.
        cost = table.mean({name: learnt.get(gate.index) or gate.probabilities() for name, gate in gates.items()})
        return anchor(torch.full((), shown(cost, table.unit), dtype=dtype, device=like.device))
