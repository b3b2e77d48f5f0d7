"""The costs of an elastic model's candidates: counted in MACs, or timed and then calibrated on whole networks."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

from zoo.costs.calibration import calibrate, call_cost
from zoo.costs.measuring import MAX_SECONDS, inputs_for, private_randomness, step_for
from zoo.costs.setups import Setup, hardware, usable_device
from zoo.costs.timing import Chain, Step, interleave, summarise
from zoo.elastic.onnx_pieces import OnnxPieces
from zoo.elastic.pieces import Piece, Pieces
from zoo.errors import InputError, naming
from zoo.models.macs import count_macs
from zoo.util.checks import check_number
from zoo.util.files import atomic_write
from zoo.util.schema import Amount, Count, check_version, entries, validate
from zoo.util.text import read_json

VERSION = 1
DEFAULT_SECONDS = 6.0
CALIBRATION_NETWORKS = 12
_FRAME = "frame"


@dataclass(frozen=True)
class Costs:
    """A network costs `fixed` plus, for each block, its candidate's entry in `blocks`.

    `error` is the mean relative error on whole networks, each of which was left out of the calibration in turn.
    """

    unit: Literal["ms", "MMACs"]
    input_size: Annotated[tuple[Count, ...], entries(3, 3)]
    fixed: Amount
    blocks: dict[str, dict[str, Amount]]
    setup: Setup | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    error: Amount | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self), "input_size": list(self.input_size)}

    @classmethod
    def from_dict(cls, values: Any) -> "Costs":
        with naming("an elastic model's costs"):
            if not isinstance(values, Mapping):
                raise InputError(f"they must be a Setup, None or a stored table, not {type(values).__name__}")
            check_version(values.get("version"), VERSION)
            return validate(cls, values)

    def save(self, path: Path) -> None:
        atomic_write(path, json.dumps(self.to_dict(), indent=2) + "\n")

    @classmethod
    def load(cls, path: str) -> "Costs":
        with naming(f"latency table {path}"):
            if not path.lower().endswith(".json") or "blocks" not in (values := read_json(Path(path).expanduser())):
                raise InputError("a model that is cut down takes macs, or the latency.json of a run that cut the same")
            return cls.from_dict(values)

    def check(self, labels: Mapping[str, Sequence[str]], input_size: Sequence[int]) -> None:
        """Raises unless these are the costs of such candidates on such images."""
        if self.input_size != tuple(input_size):
            raise InputError(f"the costs are for images of {self.input_size}, not {tuple(input_size)}; measure again")
        for name in [*labels, *self.blocks]:
            if sorted(self.blocks.get(name, ())) != sorted(labels.get(name, ())):
                raise InputError(f"the costs are for other candidates of {name}; measure again")


def count_costs(pieces: Pieces) -> Costs:
    """Counts the candidates' costs in millions of MACs."""
    distinct = {piece.key: piece for row in pieces.rows.values() for piece in row.values()}
    macs = {key: count_macs(piece.module, piece.example.shape[1:]) for key, piece in distinct.items()}
    first = [next(iter(row.values())) for row in pieces.rows.values()]
    whole = count_macs(pieces.network([piece.module for piece in first]), pieces.input_size)
    blocks = {name: {label: macs[piece.key] / 1e6 for label, piece in row.items()} for name, row in pieces.rows.items()}
    return Costs("MMACs", pieces.input_size, (whole - sum(macs[piece.key] for piece in first)) / 1e6, blocks)


class _TorchPieces:
    """The pieces as steps to time in PyTorch. `OnnxPieces` is its counterpart."""

    def __init__(self, pieces: Pieces, setup: Setup) -> None:
        self._pieces, self._setup = pieces, setup

    def _step(self, module: Any, args: Sequence[Any]) -> Step:
        run, inputs = step_for(module, args, self._setup), inputs_for(args, self._setup)
        return lambda _: run(inputs)

    def frame(self) -> Step:
        return self._step(self._pieces.frame, [self._pieces.images, *self._pieces.outputs])

    def candidate(self, piece: Piece) -> Step:
        return self._step(piece.module, [piece.example])

    def network(self, path: Sequence[Piece]) -> Step:
        return self._step(self._pieces.network([piece.module for piece in path]), [self._pieces.images])


def _calibration_paths(rows: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
    """Random networks, from small to large: alike ones could not tell a cost for each block from a constant."""
    draws, paths = random.Random("calibration"), []
    for index in range(CALIBRATION_NETWORKS):
        centre = (index + 0.5) / CALIBRATION_NETWORKS
        places = [min(0.999, max(0.0, draws.gauss(centre, 0.3))) for _ in rows]
        paths.append([row[int(place * len(row))] for row, place in zip(rows, places, strict=True)])
    return paths


def measure_costs(pieces: Pieces, setup: Setup, seconds: float) -> Costs:
    """Times the candidates in ms, and calibrates their sum.

    As in `zoo.latency.profile`, they run in random paths, so that the caches hold what they would in a network. The
    whole networks for the calibration run in the same rounds.
    """
    seconds, machine = check_number("seconds", seconds, 0, MAX_SECONDS), hardware(setup)
    rows = [list(row.values()) for row in pieces.rows.values()]
    paths = _calibration_paths(rows)
    with private_randomness(usable_device(setup)):
        runtime = (OnnxPieces if setup.runtime == "onnxruntime" else _TorchPieces)(pieces, setup)
        wholes: list[Chain] = [(None, [(index, runtime.network(path))]) for index, path in enumerate(paths)]
        steps = [[(_FRAME, runtime.frame())]]
        steps += [[(piece.key, runtime.candidate(piece)) for piece in row if not piece.is_empty] for row in rows]

    def round_of(order: random.Random) -> list[Chain]:
        shuffled = [order.sample(row, len(row)) for row in steps]
        turns = range(max(map(len, steps)))
        return [*wholes, *((None, [row[turn % len(row)] for row in shuffled]) for turn in turns)]

    ms = {name: entry.ms for name, entry in summarise(interleave(round_of, setup, seconds)).items()}
    totals = [ms.pop(index) for index in range(len(paths))]
    parts = [[_FRAME, *(piece.key for piece in path if not piece.is_empty)] for path in paths]
    call = call_cost([[ms[name] for name in names] for names in parts], totals, min(ms.values()))
    ms = {name: time - call for name, time in ms.items()}
    fit = calibrate([[ms[name] for name in names] for names in parts], totals)
    blocks = {}
    for name, row in pieces.rows.items():
        times = [0.0 if piece.is_empty else fit.scale * ms[piece.key] + fit.per_layer for piece in row.values()]
        # A wider slice does all that a narrower one does, so a lower time for it is noise.
        blocks[name] = dict(zip(row, accumulate(times, max), strict=True))
    fixed = fit.scale * ms[_FRAME] + fit.per_layer + fit.overhead
    return Costs("ms", pieces.input_size, fixed, blocks, setup, machine, fit.error)
