"""What a run of a slimmable network says of each width."""

from zoo.data import Split
from zoo.models.macs import count_macs
from zoo.runs.summary import Summary
from zoo.supernets.slimmable import Slimmable
from zoo.training.context import Context
from zoo.training.scoring import score


def width_figures(context: Context, network: object, split: Split) -> Summary:
    """Collective. The entry `widths` of summary.json, whose `accuracy` is on `split`. Nothing for other networks."""
    if not isinstance(network, Slimmable):
        return {}
    rows, val, shape = [], context.data.val, context.task.example()[0].shape[1:]
    for width in network.widths:
        plain = context.placed(network.subnet(network.route(width)))
        accuracy = score(context, plain, split).accuracy
        rows.append(
            {
                "width": width,
                "accuracy": accuracy,
                "val_accuracy": accuracy if split is val else score(context, plain, val).accuracy,
                "mmacs": count_macs(plain, shape) / 1e6,
                "parameters": sum(parameter.numel() for parameter in plain.parameters()),
            }
        )
    return {"widths": rows}


def width_lines(summary: Summary) -> list[str]:
    return [
        f"  Width {row['width']:<4g}: {row['accuracy']:.2%}, {row['mmacs']:.4g} MMACs, {row['parameters']:,} parameters"
        for row in summary.get("widths", ())
    ]
