"""Reads from the autograd graph which gradients a backward pass will bring, and when.

A model's own collectives, such as SyncBatchNorm's or a gathered loss's, sit in custom autograd functions. So a
gradient's place in the backward pass is given by those that are still to run. If each gradient of a bucket has the
same place on all ranks, all start its all-reduce between the same two of the model's collectives.
"""

import zlib
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ... import torch_internals as internals


class Arrival(NamedTuple):
    """A gradient that is sure to come."""

    node: Node  # The one that accumulates it.
    place: int  # A digest of the names of those functions, from 1 to 65,535.


@cache
def _accumulator() -> type:
    return type(get_gradient_edge(torch.empty(0, device="cpu", requires_grad=True)).node)


def forecast(roots: list[Node], numbers: Mapping[int, int]) -> dict[int, Arrival]:
    """The parameters behind `roots`, in the order of their gradients. `numbers` has theirs, by `id`.

    The weights inside a reentrant checkpoint are not in the graph.
    """
    accumulator, number_of = _accumulator(), internals.node_number
    nodes: list[Any] = list(roots)
    # The graph does not show what the loss does to an output, so each may stand for a collective.
    seen, customs = {None, *roots}, [(number_of(root), "output") for root in roots]
    last_use: dict[Any, int] = {}  # The engine runs the highest number first, and an accumulator as soon as it can.
    for node in nodes:
        for child, _ in node.next_functions:
            if type(child) is accumulator:
                number = number_of(node)
                if last_use.setdefault(child, number) > number:
                    last_use[child] = number
            elif child not in seen:
                seen.add(child)
                nodes.append(child)
                if isinstance(child, BackwardCFunction):
                    customs.append((number_of(child), type(child).__name__))
    customs.sort()
    digests = list(
        accumulate((name.encode() for _, name in customs), lambda so_far, name: zlib.crc32(name, so_far), initial=0)
    )
    return {
        index: Arrival(node, 1 + digests[bisect_left(customs, (last_use[node],))] % 65535)
        for node in sorted(last_use, key=last_use.__getitem__, reverse=True)
        if (index := numbers.get(id(node.variable))) is not None
    }
