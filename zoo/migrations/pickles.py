"""Upgrades a whole-model pickle of an earlier release, for `zoo migrate`."""

from collections.abc import Callable
from typing import Any

from zoo.migrations.pickle_graph import Name, Node, name, walk

# Where a class or function went.
_MOVED = {
    "router.handshake:share_after_join": "router.sync:share_after_join",
    "router.private:_copy_then": "router.torch_internals:_copy_then",
    "router.tuned:RoutedDataParallel": "router.backends.routed.wrapper:RoutedDataParallel",
}


def _pad_hooks(layer: Node) -> None:
    """The hook that pads small images was an object. It is now a function, and the layer holds the size."""
    hooks = layer.state.get("_forward_pre_hooks") or {}
    for key, hook in hooks.items():
        if isinstance(hook, Node) and hook.path == "zoo.models.small_images:_Pad":
            layer.state["least_side"] = hook.state["side"]
            hooks[key] = name("zoo.models.small_images:_pad_input")


_UPGRADES: list[Callable[[Node], None]] = [_pad_hooks]


def upgrade(graph: Any) -> None:
    """Edits the graph of a pickle, as `pickle_graph` reads it, in place. One of today's stays as it is."""
    found = walk(graph)
    for node in found:
        if isinstance(node, Node) and isinstance(node.state, dict):
            for step in _UPGRADES:
                step(node)
    for old in found:
        if isinstance(old, Name):
            old.path = _MOVED.get(old.path, old.path)
