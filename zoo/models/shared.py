"""The weight-sharing supernet: a place's kernels and expansions are slices of one block's weights.

Every step then trains every candidate in part. With separate candidates, each gets a sixth of the steps, which a short
search never makes up for.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.models.architecture import Block
from zoo.models.depthwise import with_fast_depthwise
from zoo.models.mbconv import MBConv
from zoo.models.space import Slot
from zoo.models.supernet import Supernet


def _normalise(norm: Any, x: Tensor) -> Tensor:
    """A BatchNorm layer on its first channels."""
    used = x.shape[1]
    if used == norm.num_features:
        return norm(x)
    if isinstance(norm, nn.SyncBatchNorm):  # Its collectives take all channels.
        return norm(F.pad(x, (0, 0, 0, 0, 0, norm.num_features - used)))[:, :used]
    momentum = norm.momentum
    if momentum is None:  # A plain average, as `update_bn` asks for.
        momentum = 1 / int(norm.num_batches_tracked.add_(1)) if norm.training else 0.0
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    mean, variance, weight, bias = (tensor[:used] for tensor in tensors)
    return F.batch_norm(x, mean, variance, weight, bias, norm.training, momentum, norm.eps)


class Slice(nn.Module):
    """A candidate that runs the first `mid` inner channels of a `shared` block, and the centre of its kernel.

    Only the block's `owner` lists it in a state dict.
    """

    def __init__(self, shared: MBConv, kernel: int, mid: int, owner: bool) -> None:
        super().__init__()
        self.shared: Any = shared
        self.kernel, self.mid = kernel, mid
        if not owner:
            self.register_state_dict_post_hook(_leave_out)
            self.register_load_state_dict_pre_hook(_keep_loaded)

    def _kernel(self, weight: Tensor) -> Tensor:
        taps = slice(margin := (weight.shape[-1] - self.kernel) // 2, margin + self.kernel)
        return weight[: self.mid, :, taps, taps]

    def _depthwise(self, x: Tensor) -> Tensor:
        conv = self.shared.depthwise.conv
        return F.conv2d(x, self._kernel(conv.weight), None, conv.stride, (self.kernel // 2,) * 2, (1, 1), self.mid)

    def forward(self, x: Tensor) -> Tensor:
        block, y = self.shared, x
        if not isinstance(block.expand, nn.Identity):
            y = block.expand.act(_normalise(block.expand.bn, F.conv2d(x, block.expand.conv.weight[: self.mid])))
        y = block.depthwise.act(_normalise(block.depthwise.bn, with_fast_depthwise(self._depthwise, y)))
        y = block.project.bn(F.conv2d(y, block.project.conv.weight[:, : self.mid]))
        return x + y if block.residual else y

    def sliced_state(self) -> dict[str, Tensor]:
        """The state dict of an `MBConv` that computes the same. Its tensors are views of the shared ones."""
        state = self.shared.state_dict()
        inner = {key: value[: self.mid] for key, value in state.items() if value.ndim and "project" not in key}
        inner["depthwise.conv.weight"] = self._kernel(state["depthwise.conv.weight"])
        return state | inner | {"project.conv.weight": state["project.conv.weight"][:, : self.mid]}

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, mid={self.mid}"


def _leave_out(_: Slice, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]


def _keep_loaded(candidate: Slice, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.update(candidate.shared.state_dict(prefix=f"{prefix}shared.", keep_vars=True))


class SharedSupernet(Supernet):
    """A supernet whose candidates are `Slice`s. It has the size of its largest network."""

    @staticmethod
    def _candidates(slot: Slot) -> list[nn.Module]:
        blocks = [block for block in slot.candidates if block]
        shared: dict[bool, MBConv] = {}  # A block of expansion 1 has no expanding layer, so it shares with its like.

        def candidate(block: Block) -> Slice:
            if owner := (expands := block.expansion > 1) not in shared:
                widest = max((b for b in blocks if (b.expansion > 1) == expands), key=lambda b: b.expansion)
                shared[expands] = MBConv(slot.in_width, replace(widest, kernel=max(b.kernel for b in blocks)))
            return Slice(shared[expands], block.kernel, block.mid_width(slot.in_width), owner)

        return [candidate(block) if block else nn.Identity() for block in slot.candidates]

    @staticmethod
    def _state_of(block: nn.Module) -> dict[str, Tensor]:
        return block.sliced_state() if isinstance(block, Slice) else block.state_dict()

    @torch.no_grad()
    def init_paths_equal(self) -> None:
        """Silences the residual branches, and zeroes what the smallest slice of each block does not use."""
        slices = [module for module in self.modules() if isinstance(module, Slice)]
        for block in dict.fromkeys(each.shared for each in slices):
            kernel, mid = (min(getattr(s, size) for s in slices if s.shared is block) for size in ("kernel", "mid"))
            if block.residual:
                block.project.bn.weight.zero_()
            block.project.conv.weight[:, mid:] = 0
            weight = block.depthwise.conv.weight
            margin = (weight.shape[-1] - kernel) // 2
            weight.copy_(F.pad(F.pad(weight, [-margin] * 4), [margin] * 4) * weight.shape[-1] / kernel)

    def options(self) -> dict[str, Any]:
        return super().options() | {"share_weights": True}
