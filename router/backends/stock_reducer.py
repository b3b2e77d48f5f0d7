"""Follows the reducer of a stock DDP wrapper, and reports to it for the parameters that got no gradient."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals as internals
from ..engine import set_trainable
from ..tie import Grads, tie
from .power_sgd import refuse_if_zeros_break


def not_averaged(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} was unfrozen, added, replaced or cast after DistributedDataParallel wrapped the model, so its "
        "gradient is not averaged. Wrap the model again after such a change, or use router.distribute(model)."
    )


class StockReducer:
    """The parameters that DDP averages, by index: which have reported in this step, and which only with zeros."""

    def __init__(self, ddp: DistributedDataParallel, on_gradient: Callable[[int, Grads], Grads | None]) -> None:
        self.parameters = internals.reduced_parameters(ddp)
        self._index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.reported: set[int] = set()
        self.zeroed: set[int] = set()  # Their `.grad` was None, and should be so again.
        self.frozen: list[int] = []  # As the last forward began.
        self.finds_unused = ddp.find_unused_parameters and not ddp.static_graph
        self.is_first_step = internals.take_over_first_step(ddp)  # Of `static_graph`, which learns the graph from it.
        self._fills_zeros, self._needs_values = not self.finds_unused, ddp.find_unused_parameters
        embeddings = (m for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {id(module.weight) for module in embeddings if module.sparse}
        frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        set_trainable(frozen, True)
        # On the nodes that DDP hooks. A tensor's own hooks would also run for `autograd.grad`.
        nodes = [get_gradient_edge(parameter).node for parameter in self.parameters]
        self._handles = [node.register_prehook(partial(on_gradient, index)) for index, node in enumerate(nodes)]
        set_trainable(frozen, False)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.parameters, self._handles, self._index, self.zeroed = [], [], {}, set()

    def begin(self, ddp: DistributedDataParallel) -> None:
        self.frozen = [index for index, parameter in enumerate(self.parameters) if not parameter.requires_grad]
        # With `find_unused_parameters`, DDP itself leaves alone what got no gradient on any rank. But under `join`,
        # a rank that has run out of inputs keeps reporting the parameters of its last step as used.
        self._fills_zeros = not self.finds_unused or internals.joining(ddp)
        for hook, state in internals.comm_hooks(ddp):
            refuse_if_zeros_break(hook, state, self.parameters)

    def stray(self, ddp: DistributedDataParallel) -> str:
        """The name of a parameter that trains and that DDP does not know; empty if there is none."""
        if all(id(p) in self._index or not p.requires_grad for p in internals.parameters_of([ddp.module])):
            return ""
        named = ddp.module.named_parameters()
        unknown = (name for name, p in named if p.requires_grad and id(p) not in self._index)
        return next((name for name in unknown if name not in ddp.parameters_to_ignore), "")

    def unreported(self, parameters: Iterable[Tensor]) -> set[int]:
        return {self._index[id(p)] for p in parameters if id(p) in self._index} - self.reported

    def report(self, index: int, has_gradient: bool, routed: bool) -> None:
        """Called just before DDP's own hook. `routed` is false for a backward that bypasses this wrapper's routes."""
        self.reported.add(index)
        parameter = self.parameters[index]
        if has_gradient:
            self.zeroed.discard(index)
        elif routed and self._fills_zeros and parameter.grad is None:
            # Left undefined on the first step, `static_graph` would never average this parameter again.
            # Later, DDP zeroes its bucket by itself, which saves a tensor and a copy.
            if self.is_first_step or self._needs_values or id(parameter) in self._sparse:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if id(parameter) in self._sparse else zeros
            self.zeroed.add(index)

    def report_unused(self, indices: list[int]) -> None:
        """Runs a backward that reaches these parameters with no gradient, so that DDP stops waiting for them."""
        if not indices:
            return
        parameters = [self.parameters[index] for index in indices]
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        set_trainable(frozen, True)
        try:
            with torch.enable_grad():
                zero = parameters[0].new_zeros(())
                tie(zero, [zero], parameters).backward()
        finally:
            set_trainable(frozen, False)
        if not self.reported.issuperset(indices):  # A cast gives a parameter a new node, without DDP's hook.
            raise not_averaged("a parameter")

    def finish_first_step(self, ddp: DistributedDataParallel, keep_gradients: bool) -> None:
        """Ends the first step of `static_graph`. Under `no_sync` it averages copies, and keeps the gradients."""
        if not self.is_first_step:
            return
        self.is_first_step = False
        kept = [(parameter, parameter.grad) for parameter in self.parameters] if keep_gradients else []
        for parameter, grad in kept:
            parameter.grad = None if grad is None else grad.clone()
        internals.finish_first_step(ddp, arm=keep_gradients)
        for parameter, grad in kept:
            parameter.grad = grad

    def nonzero(self) -> set[int]:
        """The zeroed parameters whose averaged gradient is not zero: another rank used them."""
        grads = {index: grad for index in self.zeroed if (grad := self.parameters[index].grad) is not None}
        flags = [(grad.to_dense() if grad.is_sparse else grad).any() for grad in grads.values()]
        used = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
        return {index for index, flag in zip(grads, used, strict=True) if flag}

    def take_back(self) -> None:
        for index in self.zeroed:
            self.parameters[index].grad = None
        self.zeroed, self.reported = set(), set()
