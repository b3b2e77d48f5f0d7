"""The one option that timm names otherwise: its `drop_rate` is our `dropout`, and ours is stochastic depth's."""

from typing import Any


def from_timm_terms(args: dict[str, Any], depth_rate: float | list[float] | None) -> dict[str, Any]:
    """Our options, from timm's and the rate of stochastic depth."""
    options = {"dropout" if key == "drop_rate" else key: value for key, value in args.items()}
    return options if depth_rate is None else options | {"drop_rate": depth_rate}


def to_timm_terms(options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """timm's options and the rate of stochastic depth, from ours."""
    args = {"drop_rate" if key == "dropout" else key: value for key, value in options.items() if key != "drop_rate"}
    return args, options.get("drop_rate")
