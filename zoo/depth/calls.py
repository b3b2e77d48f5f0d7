"""Calls a block, or its rule's functions, with the arguments that the block was given."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from zoo.depth.rules import Rule, drop_path_slots, type_name
from zoo.errors import InputError

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
signature = cache(inspect.signature)


def input_first(block: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The same call, with the block's input by position even if it came by keyword."""
    if args:
        return args, kwargs
    name = list(signature(type(block).forward).parameters)[1]
    if name not in kwargs:
        raise TypeError(f"a {type(block).__name__} was called without its input, {name}")
    return (kwargs[name],), {key: value for key, value in kwargs.items() if key != name}


def further_arguments(block: nn.Module, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments after the input, by name."""
    parameters = list(signature(type(block).forward).parameters.values())[2:]
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    return dict(zip(names, args[1:], strict=False)) | kwargs


def _taken_by(function: Callable[..., Any], leading: int, arguments: Kwargs) -> Kwargs:
    """Those of the named arguments that `function` takes after its first `leading` ones."""
    parameters = list(signature(function).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return arguments
    return {p.name: arguments[p.name] for p in parameters[leading:] if p.name in arguments}


def run_dropped(block: nn.Module, rule: Rule, args: Args, kwargs: Kwargs) -> Any:
    """The block's output without its branches."""
    if rule.dropped is None:
        return args[0]
    if len(args) == 1 and not kwargs:
        return rule.dropped(block, args[0])
    return rule.dropped(block, args[0], **_taken_by(rule.dropped, 2, further_arguments(block, args, kwargs)))


def run_scaled(block: nn.Module, rule: Rule, scale: float, args: Args, kwargs: Kwargs) -> Any:
    """The block's output with each branch multiplied by `scale`."""
    for holder, name in drop_path_slots(block, rule.drop_paths):
        getattr(holder, name).scale = 1.0 if rule.kept else scale
    if rule.kept is None or scale == 1:
        return type(block).forward(block, *args, **kwargs)
    if len(args) > 1 or kwargs:
        try:
            signature(rule.kept).bind(block, args[0], scale, *args[1:], **kwargs)
        except TypeError:
            return rule.kept(block, args[0], scale, **_needed_by_kept(block, rule.kept, args, kwargs))
    return rule.kept(block, args[0], scale, *args[1:], **kwargs)


def _needed_by_kept(block: nn.Module, kept: Callable[..., Any], args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments that `kept` names. It may leave out those that have their default value, and no others."""
    given, parameters = further_arguments(block, args, kwargs), signature(type(block).forward).parameters
    taken = _taken_by(kept, 3, given)
    for name, value in given.items():
        default = parameters[name].default if name in parameters else None
        if name not in taken and not (value is default or (isinstance(value, int | float | str) and value == default)):
            raise InputError(
                f"a {type_name(block)} was called with {name}, which the kept function of its rule does not take; "
                f"register it as kept(block, x, scale, {name})"
            )
    return taken
