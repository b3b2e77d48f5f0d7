"""Refuses the settings of PyTorch's PowerSGD hook that fail on the zeros of an idle branch."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def refuse_if_zeros_break(hook: Callable[..., object], state: Any, parameters: Iterable[Tensor]) -> None:
    """QR takes zeros. Gram-Schmidt, used for ranks 1 and 2 and for half precision, divides by the norm."""
    if not hasattr(state, "orthogonalization_epsilon"):
        return
    is_plain = getattr(hook, "__name__", "") == "powerSGD_hook" and all(p.element_size() >= 4 for p in parameters)
    has_epsilon = state.orthogonalization_epsilon > 0 and not state.warm_start
    if not is_plain or not (state.matrix_approximation_rank > 2 or has_epsilon):
        raise RuntimeError(
            "this PowerSGD hook turns the zeros that the router sends for an idle branch into NaN, or into a "
            "gradient that stays zero. Use powerSGD_hook itself, on float32 weights, with either "
            "matrix_approximation_rank=3 or more, or orthogonalization_epsilon=1e-8 and warm_start=False."
        )
