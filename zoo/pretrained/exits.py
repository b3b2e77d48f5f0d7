"""Opens a saved model's early exits. Its file holds the trunk's weights under `model.`, and theirs under `exits.`."""

from typing import Any

import router
from zoo.errors import naming
from zoo.exits.adding import routed
from zoo.exits.model import NEVER
from zoo.exits.stored import from_entry
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import Location, Source, fetch_weights
from zoo.pretrained.weights import State, load_weights

_TRUNK, _EXITS = "model.", "exits."


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def trunk_weights(state: State) -> State:
    """Of a model with early exits, the weights of the model without them. Any others as they are."""
    has_exits = _under(_EXITS, state) and all(key.startswith((_TRUNK, _EXITS)) for key in state)
    return _under(_TRUNK, state) if has_exits else state


def with_saved_exits(model: Any, source: Source, location: Location | None, cache: Cache, seed: int | None) -> Any:
    """The model with the exits that its config has, if any. Where their classifiers are fresh, they are off."""
    if not source.config or source.config.exits is None or model.num_classes < 2:
        return model
    with naming(source.label):
        network = from_entry(model, source.config.exits)
    same_classes = model.num_classes == source.config.num_classes
    if location is not None:
        state = {_EXITS + key: value for key, value in _under(_EXITS, fetch_weights(location, cache)).items()}
        own = router.strip(network.state_dict())
        fresh = [key for key in own if key.startswith(_TRUNK) or (".classifier." in key and not same_classes)]
        load_weights(network, state | {key: own[key] for key in fresh}, location)
    if location is None or not same_classes:
        network.threshold = NEVER
    return routed(network, seed)
