"""`--early-exits`: adds them before a run trains, and sets their threshold after."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from zoo.data import Split
from zoo.errors import InputError, naming
from zoo.exits import NEVER, EarlyExits, add_early_exits, without_exits
from zoo.exits.costs import ExitCosts, count_exits, time_exits
from zoo.exits.thresholds import (
    ACCURACY_LOSS,
    Answers,
    caution,
    check_reachable,
    outcome,
    tradeoff,
    within_latency,
    within_loss,
)
from zoo.extraction.fixing import routed_copy
from zoo.job.state import Job
from zoo.pretrained.config import CONFIG_NAME
from zoo.pretrained.sources import read_config
from zoo.runs.summary import Summary
from zoo.settings import fill, flag
from zoo.training.context import Context
from zoo.training.world import check_stop

_PLOTTED = 24


def check_exit_flags(job: Job) -> None:
    settings = job.settings
    if settings.early_exits and job.origin.searches:
        raise InputError(
            "--early-exits needs a fixed network, such as --model sd_resnet56, and this run searches for one. "
            "After the search, add them with: zoo train --model RUN/model --early-exits N"
        )


def with_exits(job: Job) -> Any:
    """On rank 0. The model with the exits that the flags ask for, or that it came with. They are off until the end."""
    settings, model, count = job.settings, job.model, job.settings.early_exits
    if job.origin.searches and any(isinstance(module, EarlyExits) for module in model.modules()):
        raise InputError("a model with early exits cannot be searched. Search first, and add the exits after.")
    if isinstance(model, EarlyExits) and count not in (None, len(model.exits)):
        model = routed_copy(without_exits(model), settings.seed)
    if count and not isinstance(model, EarlyExits):
        if settings.weights and _hold_exits(settings.weights):
            job.console.warn(
                f"--weights leaves its trained exits behind. To keep them, give --model {settings.weights}"
            )
        with naming(f"--early-exits, on {settings.model}"):
            model = add_early_exits(model, count, image_size=job.data.image_size, seed=settings.seed)
    if not isinstance(model, EarlyExits):
        for name in settings.given & {"exit_loss", "exit_ms"}:
            raise InputError(f"{flag(name)} needs a model with early exits: give --early-exits N")
        return model
    model.threshold = NEVER  # So each epoch is judged by the model's own head.
    if not settings.patience:  # The exits go on learning after that head has peaked.
        job.settings = fill(settings, keep="last")
    if settings.exit_ms and not job.saved:
        with naming("--exit-ms"):
            check_reachable(settings.exit_ms, time_exits(job.context.placed(model), _input_size(job), settings.runtime))
        model.cpu()
    return model


def _hold_exits(weights: str) -> bool:
    with suppress(InputError):
        return read_config(Path(weights).expanduser() / CONFIG_NAME).exits is not None
    return False


def _input_size(job: Job) -> tuple[int, int, int]:
    return job.data.channels, job.data.image_size, job.data.image_size


@torch.no_grad()
def _answers(context: Context, network: EarlyExits, split: Split) -> Answers:
    """Collective. Of every image of the split, on every rank."""
    parts = []
    with context.world.raise_on_all_ranks(), context.autocast():
        for images, labels in map(context.tensors, context.scoring(split)):
            check_stop()
            parts += [Answers.of(network.forward_all(images), labels)] if len(labels) else []
    return Answers.joined([part for share in context.world.gather(parts) for part in share])


def settle_exits(job: Job, network: Any) -> Summary:
    """Collective. Sets the threshold on the validation images, and returns the summary's entries for it."""
    if not isinstance(network, EarlyExits):
        return {}
    context, data, settings, size = job.context, job.data, job.settings, _input_size(job)
    val = _answers(context, network.eval(), data.val)
    outcomes, macs = tradeoff(val, settings.balance_classes), count_exits(network, size)
    times: ExitCosts = job.world.broadcast_from_rank0(lambda: time_exits(network, size, settings.runtime))
    if settings.exit_ms:
        aim = {"target_ms": settings.exit_ms}
        # It was within reach at the start. A machine that has slowed down since must not cost the run its result.
        chosen = within_latency(outcomes, max(settings.exit_ms, min(times.by_exit[0], times.whole)), times)
    else:
        aim = {"accuracy_loss": ACCURACY_LOSS if settings.exit_loss is None else settings.exit_loss}
        chosen = within_loss(outcomes, aim["accuracy_loss"], macs)
    if warning := caution(chosen, len(val.labels), aim.get("accuracy_loss"), times):
        job.console.warn(warning)
    network.threshold = chosen.threshold
    scored = val if data.test is None else _answers(context, network, data.test)
    final, early = outcome(scored, chosen.threshold), outcomes[:-1]
    shown = [*early[: -1 : -(-len(early) // _PLOTTED)], early[-1]]
    exits = aim | {
        "threshold": chosen.threshold,
        "after": [head.design.after for head in network.exits],
        "shares": final.shares,
        "accuracies": scored.right.double().mean(0).tolist(),
        "macs": macs.by_exit,
        "ms": times.by_exit,
        "measured_with": times.measured_with,
        "mean_macs": final.cost(macs),
        "mean_ms": final.cost(times),
        "whole_macs": macs.whole,
        "whole_ms": times.whole,
        "val_mean_ms": chosen.cost(times),
        "val_whole_accuracy": outcomes[-1].accuracy,
        "val_tradeoff": [[each.threshold, each.cost(times), each.accuracy] for each in shown],
    }
    return {"val_accuracy": chosen.accuracy, "exits": exits}


def exit_lines(summary: Summary) -> list[str]:
    """What a finished run says of its exits."""
    if not (exits := summary.get("exits")):
        return []
    if exits["threshold"] > 1:
        return [
            "Early exits are off: on the val images, the whole model meets the aim best. See zoo export --exit-loss."
        ]
    shares, change = ", ".join(f"{share:.0%}" for share in exits["shares"]), exits["mean_ms"] / exits["whole_ms"] - 1
    return [
        f"Early exits, at a threshold of {exits['threshold']:g}: {shares} of the images leave by each, in order. "
        f"With the exits off, the accuracy is {exits['accuracies'][-1]:.2%}",
        f"Mean latency: {exits['mean_ms']:.4g} ms, against {exits['whole_ms']:.4g} ms with the exits off "
        f"({change:+.0%}; {exits['measured_with']})",
        *["The threshold was set on these same images, so new ones may lose more."] * (summary["eval_split"] == "val"),
    ]
