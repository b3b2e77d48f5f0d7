"""`zoo download`: fills the caches."""

import argparse
from pathlib import Path

from zoo.errors import InputError
from zoo.factory import create_model
from zoo.pretrained.catalog import imagenet_labels
from zoo.pretrained.recipe import describe
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import Source, is_remote, local_weights, resolve
from zoo.save import write_folder
from zoo.util.console import say


def _check(name: str, source: Source, args: argparse.Namespace) -> None:
    if source.config and not is_remote(name) and not args.output:
        raise InputError(f"{name} is on this machine already")
    if source.weights is None and source.config is None:
        if not source.is_timm:
            raise InputError(f"{name} has no pretrained weights; `zoo list` shows which models have")
        if args.force:
            raise InputError(f"timm fetches {name} itself, so --force cannot; name its repository as hf-hub:timm/...")
    elif source.weights is None and args.output:
        raise InputError(f"{name} is a config with no weights, so there is no model to write to --output")


def _fetch(name: str, source: Source, cache: Cache, output: str | None) -> Path | str:
    if source.config and source.weights is None:
        return "the config is cached; it names no weights"
    path = local_weights(source.weights, cache) if source.weights else "in timm's cache"
    model = create_model(name, pretrained=True)  # So that a misfit shows now, and not on the cluster.
    if output is None:
        return path
    config = describe(model)
    if description := model.pretrained_cfg.get("description"):  # These weights are as published.
        config.pretrained_cfg["description"] = description
    if "label_names" not in config.pretrained_cfg and (labels := imagenet_labels(name, config.num_classes)):
        config.pretrained_cfg["label_names"] = labels
    return write_folder(model, config, output)


def run(args: argparse.Namespace) -> None:
    if args.output and len(args.names) > 1:
        raise InputError("--output holds one model; give one NAME")
    cache = Cache(force=args.force)
    sources = {name: resolve(name, cache, pretrained=True) for name in args.names}
    for name, source in sources.items():
        _check(name, source, args)
    for name, source in sources.items():
        say(f"{name}: {_fetch(name, source, cache, args.output)}")
