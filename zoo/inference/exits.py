"""Counts by which exit each scored image leaves, since that decides what a model with early exits costs."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from zoo.deploy.runtime import OnnxModel
from zoo.exits import EarlyExits
from zoo.exits.costs import count_exits


def leaves_early(model: Any) -> bool:
    return bool(model.metadata.exit_macs) if isinstance(model, OnnxModel) else isinstance(model, EarlyExits)


class Tally(nn.Module):
    """Stands for a model while it is scored. For each exit, it keeps the `counts` of images, and one to time it by."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.counts, self.examples = model, Counter[int](), dict[int, Tensor]()
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        if not leaves_early(self.model):
            return self.model(images)
        logits, exits = self.model.forward_early(images)
        self.counts.update(taken := exits.tolist())
        for index in self.counts.keys() - self.examples.keys():
            self.examples[index] = images[taken.index(index)][None].float().cpu().clone()
        return logits

    def share(self, index: int) -> float:
        return self.counts[index] / self.counts.total()

    def figures(self) -> dict[str, Any]:
        """For a model with early exits: the share of the images that left by each, and their mean MACs."""
        if not self.counts:
            return {}
        if isinstance(model := self.model, OnnxModel):
            macs: Any = model.metadata.exit_macs
        else:
            macs = count_exits(model, model.pretrained_cfg["input_size"], list(model.thresholds)).by_exit
        shares = [self.share(index) for index in range(len(macs))]
        return {"exit_shares": shares, "macs": round(sum(a * b for a, b in zip(shares, macs, strict=True)))}


def exit_line(found: dict[str, Any]) -> str:
    shares = ", ".join(f"{share:.1%}" for share in found["exit_shares"])
    return f"Images that left by each exit, in order: {shares}. Mean cost: {found['macs'] / 1e6:,.4g} MMACs"
