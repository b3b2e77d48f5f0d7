"""Upgrades the settings that a run stored, in its config.yaml and in its checkpoints."""

from collections.abc import Mapping
from typing import Any

# A run wrote every key, even those with no value. People write only the ones that they set.
_WRITTEN_BY_A_RUN = {"weights", "rand_augment", "route_per_micro_batch", "latency_weight", "generations", "finetune_lr"}
_V1_DEFAULTS = {"distill": 0.5, "population": 16, "generations": 6}


def upgrade(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Settings of any version, in the newest format."""
    return _from_v1(dict(values)) if version == 1 and values.keys() >= _WRITTEN_BY_A_RUN else dict(values)


def _from_v1(values: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not record which values the run chose. These are the ones that its own release took for chosen."""
    defaults = _V1_DEFAULTS | dict.fromkeys(("search_lr", "finetune_lr"), values.get("lr"))
    epochs, warmup = values.get("epochs"), values.get("warmup_epochs")
    if isinstance(epochs, int | float) and warmup in (epochs / 2, epochs / 4, epochs / 10):
        defaults["warmup_epochs"] = warmup
    if values.get("estimator") is None:  # No search, although this one was stored.
        defaults["arch_every"] = 5
    elif not any(values.get(name) for name in ("runtime", "latency_table", "target_macs")):
        values["runtime"] = defaults["runtime"] = "torch"  # What a search was timed in, unless it said otherwise.
    return values | {"defaults": defaults}
