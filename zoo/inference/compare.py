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
from zoo.inference.evaluate import VERSION, Selection, Warn, evaluate, scored_on
from zoo.inference.saved import Saved
from zoo.models.macs import count_macs
from zoo.training.world import World
from zoo.util.console import printable

SECONDS = 3.0


def _chain(place: int, model: Any, runtime: Any) -> Chain:
    batch, setup = random_batch(1, model.pretrained_cfg["input_size"]), Setup(runtime=runtime)
    if isinstance(model, OnnxModel):
        run = functools.partial(open_session(model.content, setup.threads).run, None)
        return {model.input_name: batch.numpy()}, [(place, run)]
    return inputs_for([batch], setup), [(place, step_for(copy.deepcopy(model), [batch], setup))]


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
    rows = [evaluate(saved, images, world, warn) | _cost(saved.model) for saved, images in pairs]
    with private_randomness():
        chains = [_chain(place, saved.model, runtime) for place, (saved, _) in enumerate(pairs)]
        times = summarise(interleave(lambda _: chains, Setup(), SECONDS))
    for place, (row, (saved, _)) in enumerate(zip(rows, pairs, strict=True)):
        row |= {"ms": times[place].ms, "runtime": "onnxruntime" if isinstance(saved.model, OnnxModel) else runtime}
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
