"""Works out what a dropped transformers layer must return, from the `return` statements of its forward.

Most layers return their hidden states alone. Others return a tuple that adds attention weights, which a dropped layer
has none of, or state for the next layer, such as T5's position bias, which a dropped layer must hand on.
"""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass
from functools import cache
from typing import Any

from zoo.depth.rules import type_name
from zoo.errors import InputError

_ATTENTION_WEIGHTS = re.compile(r"(?!.*bias).*(attn|attention|att_).*|None")


@dataclass(frozen=True)
class Outputs:
    """`extras` is None for a layer that returns one tensor. Otherwise it has an entry for each further item of the
    tuple: the name of the argument that a dropped layer hands on, or None."""

    extras: tuple[str | None, ...] | None

    @property
    def carries_state(self) -> bool:
        return any(self.extras or ())

    def of_dropped(self, hidden_states: Any, arguments: dict[str, Any]) -> Any:
        if self.extras is None:
            return hidden_states
        return hidden_states, *(name and arguments.get(name) for name in self.extras)


@cache
def forward_source(module_type: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(module_type.forward))
    except (OSError, TypeError) as error:
        raise InputError(f"add_layerdrop reads the source of {type_name(module_type)}.forward: {error}") from error


def _is_tuple(node: ast.expr, tuples: set[str]) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_tuple(node.left, tuples)
    if isinstance(node, ast.IfExp):
        return _is_tuple(node.body, tuples)
    return isinstance(node, ast.Tuple) or (isinstance(node, ast.Name) and node.id in tuples)


def _extras(layer_type: type, items: list[ast.expr], parameters: list[str]) -> tuple[str | None, ...]:
    biases = (name for name in parameters if name.endswith("position_bias"))
    extras: list[str | None] = []
    for name in map(ast.unparse, items):
        if name in parameters:
            extras.append(name)
        elif name.endswith("position_bias") and (bias := next(biases, None)):  # Self-attention's, then the cross one.
            extras.append(bias)
        elif _ATTENTION_WEIGHTS.fullmatch(name):
            extras.append(None)
        else:
            raise InputError(f"a {type_name(layer_type)} returns {name}, which a dropped layer could not supply")
    return tuple(extras)


@cache
def outputs_of(layer_type: Any) -> Outputs:
    """Raises if the layer returns something that only running it can give."""
    function = ast.parse(forward_source(layer_type)).body[0]
    parameters = list(inspect.signature(layer_type.forward).parameters)[2:]
    nodes = list(ast.walk(function))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    tuples = {ast.unparse(node.targets[0]) for node in assignments if _is_tuple(node.value, set())}
    returned = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    kinds = {_is_tuple(node, tuples) for node in returned}
    if kinds == {False}:
        return Outputs(None)
    literal = [node.elts for node in returned if isinstance(node, ast.Tuple)]
    if len(literal) == len(returned) and len(set(map(len, literal))) == 1:
        return Outputs(_extras(layer_type, literal[0][1:], parameters))
    # A tuple that is built piece by piece starts with the hidden states and any state to hand on. Attention weights
    # follow, and callers index it. But the end of its attention's tuple may hide a position bias.
    hidden = any(isinstance(node, ast.Slice) for node in nodes) and any("position_bias" in name for name in parameters)
    if kinds == {True} and not hidden and "state" not in parameters:
        names = set(map(ast.unparse, returned))
        starts = [node.value for node in assignments if ast.unparse(node.targets[0]) in names]
        items = next((start.elts[1:] for start in starts if isinstance(start, ast.Tuple)), [])
        handed = [name if name in parameters else None for name in map(ast.unparse, items)]
        return Outputs((*handed, None) if any(handed) else (None, None))
    raise InputError(f"what a {type_name(layer_type)} returns varies, so a dropped layer cannot stand in for it")
