"""Counts the transformers families that `add_layerdrop` converts. No weights are made or downloaded.

python -m scripts.count_transformers_models [MODEL_TYPE...]

A family is a model type that `AutoModel` knows. It is built on the meta device from its default config, cut to two
layers. Where it runs there on a made-up input, its output must keep its shape when every layer is dropped.
"""

import argparse
import copy
import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import zoo
from scripts.meta_device import meta_device

RAN, CONVERTED = "converted, and run with all layers kept and all dropped", "converted, not run"
LAYERS = 2


def _shorten(config: Any) -> None:
    for name in ("num_hidden_layers", "encoder_layers", "decoder_layers", "depth"):
        with suppress(Exception):  # Some configs derive these, and refuse a value.
            if isinstance(getattr(config, name), int):
                setattr(config, name, min(getattr(config, name), LAYERS))
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            _shorten(part)


def _inputs(model: Any) -> dict[str, torch.Tensor]:
    config, tokens = model.config, torch.ones(1, 8, dtype=torch.long)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return {"pixel_values": torch.zeros(1, getattr(config, "num_channels", 3), *sides)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.zeros(1, 8000)}
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})


def _output_shape(model: Any, kept: int) -> torch.Size:
    with meta_device(), torch.no_grad(), model.router.replay(dict.fromkeys(model.router.sample(), kept)):
        return model(**_inputs(model))[0].shape


def _build(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type)
    with meta_device():
        with suppress(Exception):  # Some configs list something for each layer, and must stay whole.
            _shorten(short := copy.deepcopy(config))
            return transformers.AutoModel.from_config(short)
        return transformers.AutoModel.from_config(config)


def outcome(model_type: str) -> tuple[str, str]:
    """What became of the family, and the reason if it is not converted."""
    try:
        model = _build(model_type)
    except Exception as error:  # Some have no default config, or need another package.
        return "not built", type(error).__name__
    try:
        zoo.add_layerdrop(model, 0.1).eval()
    except zoo.InputError as error:
        return "refused", str(error)
    try:
        shape = _output_shape(model, 1)
    except Exception:  # It needs other inputs, or their values.
        return CONVERTED, ""
    try:
        return (RAN, "") if _output_shape(model, 0) == shape else ("failed", "the output's shape changed")
    except Exception as error:
        return "failed", repr(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_MAPPING_NAMES))
    names = parser.parse_args().model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for name in names:
        kind, reason = outcome(name)
        groups[kind].append(name)
        if reason:
            print(f"{name}: {kind}: {reason[:200]}", flush=True)
    for kind, members in groups.items():
        print(f"{kind} ({len(members)}): {', '.join(members)}")
    count = len(groups[RAN]) + len(groups[CONVERTED])
    print(f"transformers {transformers.__version__}: {count} of {len(names)} families convert")


if __name__ == "__main__":
    main()
