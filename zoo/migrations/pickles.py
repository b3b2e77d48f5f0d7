"""Upgrades a whole-model pickle of an earlier release, for `zoo migrate`."""

from typing import Any

from zoo.migrations.pickle_graph import Name, Node, instance, name, walk
from zoo.migrations.tables import upgrade_table

_SUPERNETS = {
    "zoo.models.supernet:Supernet": "zoo.supernets.proxyless:Proxyless",
    "zoo.models.shared:SharedSupernet": "zoo.supernets.shared:SharedProxyless",
    "zoo.elastic.supernet:Elastic": "zoo.supernets.elastic.supernet:Elastic",
}
# Where a class or function went, and then where the rest of a module did.
_MOVED = _SUPERNETS | {
    "router.handshake:share_after_join": "router.sync:share_after_join",
    "zoo.models.shared:Slice": "zoo.supernets.shared:Slice",
}
_MOVED_MODULES = {
    "router.private": "router.torch_internals",
    "router.tuned": "router.backends.routed.wrapper",
    "zoo.elastic.axes": "zoo.supernets.elastic.axes",
    "zoo.elastic.blocks": "zoo.supernets.elastic.blocks",
    "zoo.elastic.rules": "zoo.supernets.elastic.rules",
    "zoo.latency.setups": "zoo.costs.setups",
    "zoo.models.shared": "zoo.supernets.slicing",
}


def _pad_hooks(layer: dict[str, Any]) -> None:
    """The hook that pads small images was an object. It is now a function, and the layer holds the size."""
    hooks = layer.get("_forward_pre_hooks") or {}
    for key, hook in hooks.items():
        if isinstance(hook, Node) and hook.path == "zoo.models.small_images:_Pad":
            layer["least_side"] = hook.state["side"]
            hooks[key] = name("zoo.models.small_images:_pad_input")


def _stored(table: Node) -> dict[str, Any]:
    """An old table, as the latency.json that its release wrote of it."""
    fields = {key: value.state if isinstance(value, Node) else value for key, value in table.state.items()}
    if "blocks" in fields:
        return fields | {"version": 1}
    entries = {key: dict(zip(("ms", "spread"), entry.args, strict=True)) for key, entry in fields["entries"].items()}
    return fields | {"format": "dynamic-zoo latency table", "version": 1, "entries": entries}


def _supernet(state: dict[str, Any]) -> None:
    """Its costs lay in its choices and several attributes, in ms or millions of MACs. Now one table holds them."""
    rows = {path: gate.state["_costs"] for path, gate in state["router"].state["_gates"].items()}
    unit, scale = ("ms", 1.0) if state.pop("cost_unit") == "ms" else ("macs", 1e6)
    fixed, measured = scale * state.pop("fixed_cost"), state.pop("latency_table", None)
    table = {"format": "dynamic-zoo cost table", "version": 2, "unit": unit, "fixed": 0.0}
    table |= upgrade_table(_stored(measured)) if measured else {}
    terms = {(): [fixed - table["fixed"]]} | {(gate,): [scale * cost for cost in row] for gate, row in rows.items()}
    table["options"] = {gate: len(row) for gate, row in rows.items()}
    table["terms"] = [{"gates": list(gates), "costs": costs} for gates, costs in terms.items()]
    state["cost_table"] = name("zoo.costs.table:CostTable.from_dict")(table)
    if (target := state.pop("target_ms", None)) is not None:
        state["budget"] = instance("zoo.costs.budget:Budget", {"amount": scale * target, "unit": unit})
    if price := state.pop("cost_price", 0.0):
        state["merit_offsets"] = {gate: [price * cost for cost in row] for gate, row in rows.items()}
    state.pop("_priced_classes", None)
    if "input_size" in state:  # A pruned model's.
        state["fresh"] = False
    else:
        state["input_size"] = (state["in_chans"], state["image_size"], state["image_size"])


def upgrade(graph: Any) -> None:
    """Edits the graph of a pickle, as `pickle_graph` reads it, in place. One of today's stays as it is."""
    found = walk(graph)
    for node in found:
        if isinstance(node, Node) and isinstance(node.state, dict):
            _pad_hooks(node.state)
            if node.path in _SUPERNETS:
                _supernet(node.state)
    for old in found:
        if isinstance(old, Name):
            module, _, attribute = old.path.partition(":")
            old.path = _MOVED.get(old.path, f"{_MOVED_MODULES.get(module, module)}:{attribute}")
