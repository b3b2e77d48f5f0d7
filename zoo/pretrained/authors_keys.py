"""The state-dict keys of ProxylessNAS, MCUNet and Once-for-All, in both directions."""

import re

from torch import Tensor

from zoo.models.architecture import Architecture
from zoo.models.network import Network
from zoo.models.published_ofa import SUPERNETS
from zoo.supernets.elastic_mbconv import ElasticMBConv
from zoo.supernets.once_for_all import OnceForAll

State = dict[str, Tensor]
_PARTS = {  # The longer prefixes first.
    "depthwise.se.fc1": "depth_conv.se.fc.reduce",
    "depthwise.se.fc2": "depth_conv.se.fc.expand",
    "expand": "inverted_bottleneck",
    "depthwise": "depth_conv",
    "project": "point_linear",
}
_TRANSFORM = re.compile(r"^(blocks\.\d+)\.\w+\.depth_conv\.conv\.(\d+to\d+)_matrix$")


def _prefixes(architecture: Architecture) -> dict[str, str]:
    """Our key prefixes, and the authors' for the same layers."""
    places = [place for place, block in enumerate(architecture.places()) if block]
    ends = {"head.": "final_expand_layer.", "mix.": "feature_mix_layer."} if architecture.mix else {}
    fixed = {"stem.": "first_conv.", "head.": "feature_mix_layer.", "classifier.": "classifier.linear."} | ends
    return fixed | {
        f"blocks.{index}.{ours}.": f"blocks.{place}.mobile_inverted_conv.{theirs}."
        for index, place in enumerate(places)
        for ours, theirs in _PARTS.items()
    }


def _rename(state: State, prefixes: dict[str, str]) -> State:
    pattern = re.compile("^(" + "|".join(map(re.escape, prefixes)) + ")")
    return {pattern.sub(lambda match: prefixes[match[0]], key): value for key, value in state.items()}


def _one_spelling(key: str) -> str:
    """Their releases differ in what they call a block's layers, and an elastic layer wraps one of the same name."""
    key = re.sub(r"^(blocks\.\d+)\.conv\.", r"\1.mobile_inverted_conv.", key)
    return re.sub(r"\.(conv|bn|linear)\.\1\.(\w+)$", r".\1.\2", key)


def to_authors_keys(state: State, architecture: Architecture) -> State:
    return _rename(state, _prefixes(architecture))


def from_authors_keys(state: State, model: object) -> State:
    """A state dict of the authors' with our keys. Any other comes back as it is."""
    is_theirs = any(key.startswith(("first_conv.", "feature_mix_")) for key in state)
    if not is_theirs or not isinstance(model, Network | OnceForAll):
        return state
    state = {_TRANSFORM.sub(r"\1.transforms.\2", _one_spelling(key)): value for key, value in state.items()}
    architecture = model.architecture if isinstance(model, Network) else model.largest
    state = _rename(state, {theirs: ours for ours, theirs in _prefixes(architecture).items()})
    if isinstance(model, Network):
        return state
    elastic = [f"blocks.{at}." for at, block in enumerate(model.blocks) if isinstance(block, ElasticMBConv)]
    parts = ("expand.", "depthwise.", "project.")
    return _rename(state, {block + part: f"{block}largest.{part}" for block in elastic for part in parts})


def published_supernet(state: State) -> str | None:
    """The name of the Once-for-All supernet whose weights these seem to be, judging by their stem."""
    stem = state.get("first_conv.conv.weight")
    if stem is None or not any(map(_TRANSFORM.match, state)):
        return None
    return next((name for name, net in SUPERNETS.items() if stem.shape[:1] == (_stem(net.architecture),)), None)


def _stem(architecture: str) -> int:
    return Architecture.parse(architecture).stem
