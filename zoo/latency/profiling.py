"""Measures a space's latency table."""

import random
from typing import Any

import torch

from zoo.costs.calibration import calibrate, call_cost
from zoo.costs.measuring import MAX_SECONDS, inputs_for, keep_scale, private_randomness, random_batch, step_for
from zoo.costs.setups import Setup, hardware
from zoo.costs.timing import Chain, Step, interleave, summarise, waits_for_host
from zoo.latency.table import Calibration, Table, key_of, places
from zoo.models.architecture import Architecture
from zoo.models.layers import Layer, layers_of
from zoo.models.mbconv import build_layer
from zoo.models.network import Network
from zoo.models.space import Space, open_space
from zoo.util.checks import MAX_IMAGE_SIZE, channel_count, check_int, check_number, class_count
from zoo.util.console import warn

CALIBRATION_NETWORKS = 16
DEFAULT_SECONDS = 6.0


def calibration_networks(space: Space) -> list[Architecture]:
    """The cheapest and the costliest network, and random ones from shallow to deep, so that no price extrapolates."""
    draws, count = random.Random("calibration"), CALIBRATION_NETWORKS - 2
    sizes = [[block.weights(slot.in_width) if block else 0 for block in slot.candidates] for slot in space.slots]
    networks = [space.architecture([row.index(pick(row)) for row in sizes]) for pick in (min, max)]
    for index in range(count):
        zero_rate = index / (count - 1)
        path = []
        for slot in space.slots:
            zero = None in slot.candidates and draws.random() < zero_rate
            path.append(draws.choice([i for i, block in enumerate(slot.candidates) if (block is None) == zero]))
        networks.append(space.architecture(path))
    return networks


def _layer_step(layer: Layer, setup: Setup) -> tuple[str, Step]:
    example = torch.zeros(setup.batch_size, layer.in_width, layer.in_size, layer.in_size)
    return key_of(layer), step_for(keep_scale(build_layer(layer)), [example], setup, chained=True)


def profile(
    space: Any,
    image_size: int,
    in_chans: int,
    num_classes: int,
    setup: Setup | None = None,
    *,
    seconds: float = DEFAULT_SECONDS,
) -> Table:
    """Times every layer of the space for at least `seconds` in all, and calibrates their sum.

    A layer that runs alone in a loop keeps its weights and its code in the caches, and is faster than in any network.
    So layers are timed where they stand, in random paths that between them hold every candidate once a round. The
    whole networks for the calibration run in the same rounds.
    """
    space, setup, seconds = open_space(space), setup or Setup(), check_number("seconds", seconds, 0, MAX_SECONDS)
    image_size = check_int("image_size", image_size, 1, MAX_IMAGE_SIZE)
    in_chans, num_classes, machine = channel_count(in_chans), class_count(num_classes), hardware(setup)
    batch = random_batch(setup.batch_size, (in_chans, image_size, image_size))
    inputs, architectures = inputs_for([batch], setup), calibration_networks(space)
    with private_randomness():
        rows = [
            [_layer_step(layer, setup) for layer in row] for row in places(space, image_size, in_chans, num_classes)
        ]
        complete: list[Chain] = [
            (inputs, [(index, step_for(keep_scale(Network(architecture, num_classes, in_chans)), [batch], setup))])
            for index, architecture in enumerate(architectures)
        ]

    def round_of(order: random.Random) -> list[Chain]:
        shuffled = [order.sample(row, len(row)) for row in rows]
        paths = [[row[turn % len(row)] for row in shuffled] for turn in range(max(map(len, rows)))]
        return [*complete, *((inputs[0], path) for path in paths)]

    results = summarise(interleave(round_of, setup, seconds))
    if waits_for_host(complete[0], setup):
        warn(
            f"at batch {setup.batch_size} the GPU waits for the host, so this table times launches and not candidates. "
            "Measure one with zoo profile and a larger --batch-size, and give it as --latency-table."
        )
    entries = {key: results[key] for row in rows for key, _ in row}
    networks = [layers_of(architecture, image_size, in_chans, num_classes) for architecture in architectures]
    totals = [results[index].ms for index in range(len(networks))]

    def layer_times() -> list[list[float]]:
        return [[entries[key_of(layer)].ms for layer in layers] for layers in networks]

    call = call_cost(layer_times(), totals, min(entry.ms for entry in entries.values()))
    entries = {key: entry._replace(ms=float(f"{entry.ms - call:.6g}")) for key, entry in entries.items()}
    calibration = Calibration(*calibrate(layer_times(), totals))
    return Table("profile", entries, calibration, setup, machine)
