"""`create_model`: builds any model by name, folder or URL, and loads its weights."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.depth import add_stochastic_depth
from zoo.errors import InputError, naming
from zoo.models import from_timm
from zoo.models.features import as_features
from zoo.models.heads import calm_head, start_at_chance
from zoo.models.small_images import admit_small_images
from zoo.models.truncated import Truncation, truncate
from zoo.pretrained.build import Size, build, builder_of, image_sides, keywords, settle_cfg
from zoo.pretrained.catalog import PUBLISHED, SOURCE_KEYS, own_cfg
from zoo.pretrained.exits import trunk_weights, with_saved_exits
from zoo.pretrained.own import open_own, own_folder
from zoo.pretrained.recipe import Recipe, pool_of
from zoo.pretrained.remote import Cache
from zoo.pretrained.sources import Location, Source, fetch_weights, locate_weights, resolve
from zoo.pretrained.weights import load_weights, source_shape
from zoo.registry import FAMILIES, NETWORK, REGISTRY
from zoo.supernets.elastic import Elastic
from zoo.supernets.elastic.stored import Layout, as_supernet, parse_layout, reshape
from zoo.util.checks import channel_count, check_int, class_count, one_line, short_repr

PathLike = str | os.PathLike[str]


def create_model(
    name: PathLike,
    pretrained: bool = False,
    num_classes: int | None = None,
    in_chans: int | None = None,
    weights: PathLike | None = None,
    *,
    model: Any = None,
    scratch: bool = False,
    image_size: int | tuple[int, int] | None = None,
    global_pool: str | None = None,
    features_only: bool = False,
    out_indices: Any = None,
    seed: int | None = None,
    cache_dir: PathLike | None = None,
    **options: Any,
) -> Any:
    """Builds a model, in training mode. A dynamic one comes with its router attached.

    Args:
        name: a registered name, `timm/NAME`, a saved folder, a config file, a URL or `hf-hub:owner/repo`.
        pretrained: load a name's published weights. A saved model brings its weights without this.
        num_classes, in_chans: where these differ from the weights', the classifier is fresh and starts at chance,
            and the first convolution is adapted, as in timm.
        weights: a file, folder, URL or `hf-hub:owner/repo` to take the weights from instead. A folder that holds a
            supernet or a pruned form of this model gives it that form; a plain name gets a supernet's largest network.
        model: for the result of a search over your own modules, or a saved `zoo.extract`: the model that held the
            gates. A copy of it takes the saved route and weights.
        scratch: build a saved model without its weights.
        image_size: recorded in `pretrained_cfg`, and given to the models that depend on it.
        features_only, out_indices: return a backbone that gives a list of feature maps, as in timm.
        seed: the router's, where there is one.
        cache_dir: where downloads go, in place of the usual caches.
        options: the model's own, such as `drop_rate`. None means the default.
    """
    size, cache = image_sides(image_size), Cache(None if cache_dir is None else os.fspath(cache_dir))
    num_classes = None if num_classes is None else class_count(num_classes)
    in_chans = None if in_chans is None else channel_count(in_chans)
    seed = None if seed is None else check_int("seed", seed, -(2**63), 2**64 - 1)
    if out_indices is not None and not features_only:
        raise InputError("out_indices needs features_only=True")
    if model is not None:
        given = [
            pretrained,
            num_classes,
            in_chans,
            weights,
            scratch,
            size,
            global_pool,
            features_only,
            *options.values(),
        ]
        if any(value is not None and value is not False for value in given):
            raise InputError("with model=, your own code builds the model, so create_model takes only a seed")
        return open_own(Path(name).expanduser(), model, seed)
    if isinstance(name, str | os.PathLike) and name not in REGISTRY and own_folder(Path(os.path.expanduser(name))):
        raise InputError(
            f"{name} holds a model of your own modules, which only your code can build. "
            "Give the model that held the gates: zoo.create_model(folder, model=yours)"
        )
    is_family = isinstance(name, str) and name in FAMILIES.keys() - {NETWORK} and not os.path.exists(name)
    source = Source(str(name), str(name)) if is_family else resolve(name, cache, pretrained == 1)
    wants_supernet = is_supernet(source)
    if not scratch and (saved := saved_as(source, weights)):
        source, weights = saved, None
    location = _choose_weights(source, pretrained, weights, scratch)
    options = source.options | {key: value for key, value in options.items() if value is not None}
    if source.is_timm:
        options |= from_timm.size_option(source.architecture, size)
        if global_pool is not None:  # Some of timm's models build other layers for another pooling.
            options["global_pool"] = global_pool
    by_timm = {"pretrained": True, "cache_dir": cache.folder} if pretrained and location is None else {}

    layout = _layout(source, features_only, global_pool, options)
    if layout and size is None and source.config:
        size = image_sides(source.config.pretrained_cfg["input_size"][1:])
    model = _build(source, num_classes, in_chans, options | by_timm, size, seed, layout)
    if by_timm and model.num_classes != model.pretrained_cfg.get("num_classes"):
        start_at_chance(model)
    elif source.is_timm and num_classes is not None and not by_timm:
        calm_head(model)
    model.zoo_recipe = Recipe(source.architecture, options, pool_of(model), inherited=bool(location or by_timm))
    settle_cfg(model, source.architecture, _cfg(model, source, own_weights=weights is None and not scratch), size)
    if global_pool is None and source.config:  # Before the weights: the classifier's shape can depend on it.
        _set_pool(model, source.config.reset_pool, keep_classifier=False)
    if location is not None:
        _load(model, source, location, cache, given=(num_classes, in_chans), foreign=weights is not None)
    if not source.is_timm:
        _set_pool(model, global_pool)
        if features_only:
            return as_features(model, out_indices, seed)
    else:
        model = from_timm.timm_features(model, out_indices, seed) if features_only else model
        admit_small_images(model, source.label)
    if layout and layout.search and not wants_supernet:
        return (supernet := Elastic(model, model.pretrained_cfg["input_size"], seed)).subnet(supernet.largest())
    if layout and layout.search:
        with naming(source.label):
            return as_supernet(model, layout, seed)
    return with_saved_exits(model, source, location, cache, seed)


def is_supernet(source: Source) -> bool:
    """Whether `create_model` gives a `Supernet` for it, found without building anything."""
    builder, elastic = builder_of(source.architecture), source.config and source.config.elastic
    return bool(elastic and elastic.get("search")) or (builder is not None and "latency_table" in keywords(builder))


def saved_as(source: Source, weights: PathLike | None) -> Source | None:
    """The saved model in `weights`, if it is a form of the named one that only its own config can build."""
    if source.config or not isinstance(weights, str | os.PathLike) or not os.path.isdir(os.path.expanduser(weights)):
        return None
    with suppress(InputError):  # Reading the weights says what is wrong with the folder.
        saved = resolve(Path(weights), Cache(None))
        same = saved.architecture.partition(".")[0] == source.architecture.partition(".")[0]
        if is_supernet(source):  # The default search is named proxyless, whatever supernet it makes.
            return saved if is_supernet(saved) and (same or source.architecture == "proxyless") else None
        return saved if same and saved.config and saved.config.elastic else None
    return None


def truncated(model: Any, truncation: Truncation | None) -> Any:
    """A model of `create_model`'s, truncated in place so that it can still be saved."""
    if truncation:
        truncate(model, truncation)
        model.zoo_recipe.pool = pool_of(model)
        admit_small_images(model, model.zoo_recipe.architecture)
    return model


def _layout(source: Source, features_only: bool, pool: str | None, options: dict[str, Any]) -> Layout | None:
    """How a model that was saved from `make_elastic` is pruned."""
    if not source.config or source.config.elastic is None:
        return None
    with naming(source.label):
        layout = parse_layout(source.config.elastic)
        if features_only:
            raise InputError("a model that make_elastic has pruned has no features_only form; call forward_features")
        if layout.truncation and pool is not None:
            raise InputError("a truncated model pools in its classifier, so it takes no global_pool")
        if layout.search and "drop_rate" in options:
            raise InputError("an elastic supernet drops its blocks by its own choices, so it takes no drop_rate")
    return layout


def _choose_weights(source: Source, pretrained: bool, weights: PathLike | None, scratch: bool) -> Location | None:
    if not isinstance(pretrained, int):
        raise InputError(f"pretrained must be True or False, not {short_repr(pretrained)}; a file goes in weights=")
    if scratch and (pretrained or weights is not None):
        raise InputError("scratch asks for fresh weights, so it cannot go with pretrained or weights")
    if weights is not None:
        return locate_weights(weights)
    if pretrained and source.weights is None and (source.config or not source.is_timm):
        raise InputError(f"{source.label} has no pretrained weights; give a file as weights, or train from scratch")
    if source.config is None or scratch:
        return source.weights if pretrained else None
    if isinstance(source.weights, Path) and not source.weights.exists():
        raise InputError(f"{source.weights} is missing; scratch=True builds the model without its weights")
    if source.weights is None and source.config.weights_hash:
        warnings.warn(
            f"{source.label} has no {source.config.weights} beside it, so the weights are fresh", stacklevel=3
        )
    return source.weights


def _build(
    source: Source,
    classes: int | None,
    chans: int | None,
    options: dict[str, Any],
    size: Size | None,
    seed: int | None,
    layout: Layout | None,
) -> Any:
    if (config := source.config) is None:
        return build(source.architecture, classes, chans, options, size, seed)
    classes = config.num_classes if classes is None else classes
    with naming(source.label):
        if layout is None:
            return build(source.architecture, classes, chans or config.in_chans, options, size, seed)
        # The blocks are pruned before they get their gates.
        plain = {key: value for key, value in options.items() if key not in ("drop_rate", "per_sample")}
        reshape(model := build(source.architecture, classes, chans or config.in_chans, plain, size, seed), layout)
        if "drop_rate" in options:
            add_stochastic_depth(model, options["drop_rate"], options.get("per_sample", False), seed=seed)
        return model


def _cfg(model: Any, source: Source, own_weights: bool) -> dict[str, Any]:
    """Source, accuracy and licence describe weights, so they go when the weights are others."""
    cfg = model.pretrained_cfg | (own_cfg(source.architecture) if source.architecture in REGISTRY else {})
    if source.config:
        stale = (*SOURCE_KEYS, "test_input_size", "test_crop_pct")
        cfg = {key: value for key, value in cfg.items() if key not in stale} | source.config.pretrained_cfg
    elif source.architecture in PUBLISHED:
        cfg["top1"] = PUBLISHED[source.architecture].top1
    return cfg if own_weights else {key: value for key, value in cfg.items() if key not in SOURCE_KEYS}


def _load(
    model: Any, source: Source, location: Location, cache: Cache, given: tuple[int | None, int | None], foreign: bool
) -> None:
    """Weights are adapted only where the caller asked for other classes or channels. Any other misfit is an error."""
    state = trunk_weights(fetch_weights(location, cache))
    config = source.config
    if config and config.elastic and config.elastic.get("search"):  # The supernet wraps the model once it is loaded.
        state = {key.removeprefix("model."): value for key, value in state.items()}
    made_for = (config.num_classes, config.in_chans) if config and not foreign else source_shape(model, state)
    classes = model.num_classes if given[0] is None else made_for[0]
    chans = model.in_chans if given[1] is None else made_for[1]
    sized = "img_size" in model.zoo_recipe.options
    resized = config and sized and model.pretrained_cfg["input_size"][1:] != config.pretrained_cfg["input_size"][1:]
    positions = [key for key in ("pos_embed",) if sized and key in state and hasattr(model, key)]
    resized = resized or any(state[key].shape != getattr(model, key).shape for key in positions)  # A bare file.
    if resized or (config and config.by_timm and source.is_timm and state.keys() - model.state_dict().keys()):
        with naming(f"the weights in {location} do not fit the model"):
            state = from_timm.convert_weights(model, state)
    if classes != model.num_classes:
        start_at_chance(model)
    load_weights(model, state, location, (classes, chans))


def _set_pool(model: Any, pool: str | None, keep_classifier: bool = True) -> None:
    """Changes the pooling. `reset_classifier` is the one way to, so the classifier's weights are carried across it."""
    if pool is None:
        return
    before = model.state_dict()
    try:
        model.reset_classifier(model.num_classes, pool)
        if keep_classifier:
            model.load_state_dict(before)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"global_pool={short_repr(pool)} does not suit this model: {one_line(error)}") from error
