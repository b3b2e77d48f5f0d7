"""Several models side by side: accuracy, latency, MACs and size."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import router
from zoo.costs.measuring import inputs_for, private_randomness, random_batch, step_for
from zoo.costs.onnx_export import open_session
from zoo.costs.setups import Setup
from zoo.costs.timing import Chain, interleave, summarise
from zoo.deploy.runtime import OnnxModel
from zoo.deploy.writers import to_onnx
from zoo.exits import EarlyExits
from zoo.inference.evaluate import VERSION, Selection, Warn, evaluate, scored_on
from zoo.inference.exits import Tally
from zoo.inference.saved import Saved
from zoo.models.macs import count_macs
from zoo.training.world import World
from zoo.util.console import printable

SECONDS = 3.0


def _chains(place: int, tally: Tally, runtime: Any) -> list[Chain]:
    """One for each exit that images took, named by the model's place and that exit's share of them."""
    model, setup = tally.model, Setup(runtime=runtime)
    images = {(place, index, tally.share(index)): image for index, image in tally.examples.items()}
    images = images or {(place, 0, 1.0): random_batch(1, model.pretrained_cfg["input_size"])}
    if isinstance(model, OnnxModel):
        content, name = model.content, model.input_name
    elif isinstance(model, EarlyExits) and runtime == "onnxruntime":
        content, name = to_onnx(model, model.pretrained_cfg["input_size"]), "input"
    else:
        step = step_for(copy.deepcopy(model), [next(iter(images.values()))], setup)
        return [(inputs_for([image], setup), [(key, step)]) for key, image in images.items()]
    run = functools.partial(open_session(content, setup.threads).run, None)
    return [({name: image.contiguous().numpy()}, [(key, run)]) for key, image in images.items()]


def _cost(model: Any) -> dict[str, int]:
    if isinstance(model, OnnxModel):
        return {"macs": model.metadata.macs, "bytes": len(model.content)}
    size = sum(tensor.nbytes for tensor in router.strip(model.state_dict()).values())
    return {"macs": count_macs(model, model.pretrained_cfg["input_size"]), "bytes": size}


def compare(pairs: Sequence[tuple[Saved, Selection]], world: World, runtime: str, warn: Warn) -> dict[str, Any]:
    """Each model's scores on its images, and its costs. `runtime` times those that are not ONNX files."""
    warn = functools.cache(warn)  # What concerns the data is said once.
    pairs = [(saved, images.new_to(saved, warn)) for saved, images in pairs]
    for saved, images in pairs:  # Classes that do not match are refused before any model is scored.
        images.outputs(saved, warn)
    if not all(images.same_as(pairs[0][1]) for _, images in pairs):
        warn(
            "these runs hold out different images, so their accuracies differ by chance too. Give a test set as --data."
        )
    tallies = [Tally(saved.model) for saved, _ in pairs]
    rows = [evaluate(*pair, world, warn, tally) for pair, tally in zip(pairs, tallies, strict=True)]
    with private_randomness():
        chains = [chain for place, tally in enumerate(tallies) for chain in _chains(place, tally, runtime)]
        times: Any = summarise(interleave(lambda _: chains, Setup(), SECONDS))
    for place, (row, (saved, _)) in enumerate(zip(rows, pairs, strict=True)):
        row |= _cost(saved.model) | row  # With early exits, the row has the mean MACs.
        row["ms"] = sum(share * time.ms for (owner, _, share), time in times.items() if owner == place)
        row["runtime"] = "onnxruntime" if isinstance(saved.model, OnnxModel) else runtime
    return {"version": VERSION, "models": rows}


def _cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "model": printable(row["model"]),
        "top-1": f"{row['top1']:.2%}",
        "95% interval": "{:.1%} to {:.1%}".format(*row["top1_interval"]),
        "balanced": f"{row['balanced_accuracy']:.2%}",
        "latency (ms)": f"{row['ms']:.4g}",
        "runtime": row["runtime"],
        "MMACs": f"{row['macs'] / 1e6:.4g}" if row["macs"] < 1e9 else f"{row['macs'] / 1e6:,.0f}",
        "size (MB)": f"{row['bytes'] / 1e6:.3f}",
        "scored on": printable(scored_on(row)),
    }


def as_table(comparison: dict[str, Any]) -> Iterator[str]:
    rows = list(map(_cells, comparison["models"]))
    shared = len({row["scored on"] for row in rows}) == 1
    widths = {
        title: max(len(title), *(len(row[title]) for row in rows)) for title in list(rows[0])[: -1 if shared else None]
    }
    for row in ({title: title for title in widths}, *rows):
        aligned = (row[t].ljust(w) if t in ("model", "scored on") else row[t].rjust(w) for t, w in widths.items())
        yield "  ".join(aligned).rstrip()
    yield f"Scored on {rows[0]['scored on']}. " * shared + "Latency is for one image, on one thread of this CPU."
    if any("exit_shares" in row for row in comparison["models"]):
        yield "With early exits, latency and MACs are means over the images."
