"""What each way to prune a block is worth, measured by how far it moves the features that the head reads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.supernets.elastic import Elastic
from zoo.transfer.probing import heads_of, reader_of

Merits = dict[str, list[float]]
IMAGES = 32
# A merit is a logit with which the search starts. At this scale it seldom trains a candidate that does much damage.
_PER_DAMAGE = 50.0
_PREFERRED = 0.1
_LEAD, _SHARP = 10.0, 10.0  # Of a settled path: damage still outweighs its lead when a smaller budget is to be met.


@torch.no_grad()
def measured_merits(supernet: Elastic, viewed: nn.Module, images: Tensor) -> Merits:
    """Prunes one block at a time. `viewed` runs the supernet, whose BatchNorm statistics are spoilt by this.

    A candidate's damage is the squared change of the features, as a share of their variance among the images.
    """
    seen: list[Tensor] = []
    head, *_ = heads_of(supernet) or [supernet.model]
    if head is supernet.model:
        hook = head.register_forward_hook(lambda _, __, logits: seen.append(logits.float()))
    else:
        hook = head.register_forward_pre_hook(lambda _, x: seen.append(reader_of(head)(x[0]).float()))
    for module in supernet.modules():  # As after recalibration, which mends much of the damage.
        module.training = getattr(module, "running_var", None) is not None and len(images) > 1
    whole = {name: gate.num_branches - 1 for name, gate in supernet.gates().items()}

    def features(change: dict[str, int]) -> Tensor:
        with supernet.router.replay(whole | change):
            viewed(images)
        return seen.pop()

    with hook:
        before = features({})
        variance = (before - before.mean(0)).square().sum().clamp(min=1e-12)

        def merit(name: str, pick: int) -> float:
            damage = ((features({name: pick}) - before).square().sum() / variance).nan_to_num(1).clamp(max=2)
            return round(-_PER_DAMAGE * float(damage), 3) - 0.001  # A tie goes to the whole block.

        return {name: [*(merit(name, pick) for pick in range(last)), 0.0] for name, last in whole.items()}


def without_last_blocks(supernet: Elastic, merits: Merits, macs: float) -> Merits:
    """The merits, changed to drop the last blocks while the network is above `macs`.

    That moves the features far, but only to those of a shallower network, which a new head reads as well.
    """
    route, merits = {name: len(row) - 1 for name, row in merits.items()}, dict(merits)
    for name, block in [*zip(supernet.gates(), supernet.blocks().values(), strict=True)][: len(route) // 2 : -1]:
        if supernet.cost_table(route) <= macs or block.widths[0] is not None:
            break
        route[name], merits[name] = 0, [_PREFERRED, *merits[name][1:]]
    return merits


def settled_on(merits: Merits, path: Sequence[int] | None) -> Merits:
    """Merits under which a search trains this path, or with None the largest, and ranks smaller ones by their damage.

    A head that was fitted to one path is far off on any other, and steps on those would wreck the trained weights.
    """
    rows = {}
    for at, (name, row) in enumerate(merits.items()):
        kept = len(row) - 1 if path is None else path[at]
        rows[name] = [0.0 if pick == kept else _SHARP * min(0, m - row[kept]) - _LEAD for pick, m in enumerate(row)]
    return rows
