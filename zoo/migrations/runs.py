"""Upgrades a run's checkpoints. In version 1 each estimator had a state of its own, where now the searcher has one."""

import math
from typing import Any


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any version, in the newest format."""
    if state["version"] > 1:
        return state
    gates = [name.removesuffix(".logits") for name in state["facts"] if name.endswith(".logits")]
    progress, learner, costs = state["progress"], state["learner"], state["costs"]
    if isinstance(costs, list | tuple):  # Of the user's own modules.
        costs = _table(dict(zip(gates, costs[1], strict=True)), costs[0])
    if "scores" in learner:
        learner = _searcher(state, gates, progress["phase_step"], _evolution(learner["scores"], gates))
    elif old := learner.get("architect"):
        learnt = _comparisons(old, gates) if "comparisons" in old else _descent(old, _logits(state, gates))
        searcher = _searcher(state, gates, progress["phase_step"] // state["settings"]["arch_every"], learnt)
        start = {"start": dict(zip(gates, old["first"], strict=True))} if "first" in old else {}
        learner = learner | {"architect": searcher | start}
    progress = {"sound_step": progress["step"]} | progress
    return state | {"version": 2, "plan": {}, "costs": costs, "learner": learner, "progress": progress}


def _table(rows: dict[str, list[float]], fixed: float) -> dict[str, Any]:
    return {
        "format": "dynamic-zoo cost table",
        "version": 2,
        "unit": "ms",
        "fixed": fixed,
        "options": {gate: len(row) for gate, row in rows.items()},
        "terms": [{"gates": [gate], "costs": list(row)} for gate, row in rows.items()],
    }


def _logits(state: dict[str, Any], gates: list[str]) -> dict[str, list[float]]:
    return {gate: state["model"][f"{gate}.logits"].tolist() for gate in gates}


def _searcher(state: dict[str, Any], gates: list[str], steps: int, learnt: dict[str, Any]) -> dict[str, Any]:
    logits = _logits(state, gates)
    return {
        "version": 1,
        "estimator": state["settings"]["estimator"],
        "seed": state["settings"]["seed"],
        "steps_taken": steps,
        "skipped": 0,
        "start": {gate: [0.0 if logit > -math.inf else logit for logit in row] for gate, row in logits.items()},
        "logits": logits,
        "bonus": 0.0,
        "learnt": learnt,
    }


def _comparisons(old: dict[str, Any], gates: list[str]) -> dict[str, Any]:
    named = [[(dict(zip(gates, path, strict=True)), loss) for path, loss in each] for each in old["comparisons"]]
    return {"comparisons": named}


def _descent(old: dict[str, Any], logits: dict[str, list[float]]) -> dict[str, Any]:
    """The logits become the merits, with what they were charged for cost. The gradient's scale is measured anew."""
    scale = (old.get("steering") or {}).get("scale", 1.0)
    return {
        "merits": {
            gate: [logit / scale if logit > -math.inf else 0.0 for logit in row] for gate, row in logits.items()
        },
        "squares": {gate: [0.0] * len(row) for gate, row in logits.items()},
        "updates": 0,
        "variance": 0.0,
        "slope": 0.0,
        "baseline": None if old.get("baseline") is None else -float(old["baseline"]),
    }


def _evolution(scores: list[Any], gates: list[str]) -> dict[str, Any]:
    """A score is the accuracy, the loss, the number of images and perhaps the balanced accuracy."""
    merits = [(path, score[0] if len(score) < 4 or score[3] is None else score[3]) for path, score in scores]
    tried = sorted(((dict(zip(gates, path, strict=True)), -merit) for path, merit in merits), key=lambda pair: pair[1])
    leaders = [{"route": route, "loss": loss, "count": 1} for route, loss in tried[:4]]
    return {"leaders": leaders, "comparisons": [tried] if tried else [], "variance": 0.0}
