"""Keeps a reentrant checkpoint from making gradients of zeros for an output that the loss ignores.

Under stock DDP all outputs share one node, so the backward pass enters the graph behind the ignored ones too, with no
gradient. Other nodes hand that on. A reentrant checkpoint makes zeros of it, and an optimizer would decay weights.
"""

from collections.abc import Iterable
from typing import Any

from ..tie import Grads


class IgnoredCheckpoints:
    """Knows whether the running gradients come from a checkpoint that got none itself."""

    def __init__(self) -> None:
        self.depth = 0

    def watch(self, roots: Iterable[Any]) -> None:
        """Follows the checkpoints behind these autograd nodes."""
        nodes = list(filter(None, roots))
        seen = {None, *nodes}
        for node in nodes:
            if type(node).__name__ == "CheckpointFunctionBackward":
                node.register_prehook(self._enter)
                node.register_hook(self._leave)
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)

    def _enter(self, grads: Grads) -> None:
        self.depth += all(grad is None for grad in grads)

    def _leave(self, results: Grads, grads: Grads) -> tuple[None, ...] | None:
        if any(grad is not None for grad in grads):
            return None
        self.depth -= 1
        return (None,) * len(results)
