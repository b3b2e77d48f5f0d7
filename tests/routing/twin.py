"""Trains a routed model on real ranks beside a float64 reference that sees every rank's batches."""

import contextlib
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import router

from . import nets, reference

WRAPPERS = {
    "default": DDP,
    "static": lambda m, **k: DDP(m, static_graph=True, **k),
    "static-views": lambda m, **k: DDP(m, static_graph=True, gradient_as_bucket_view=True, **k),
    "static-no-buffers": lambda m, **k: DDP(m, static_graph=True, broadcast_buffers=False, **k),
    "static-views-no-buffers": lambda m, **k: DDP(
        m, static_graph=True, gradient_as_bucket_view=True, broadcast_buffers=False, **k
    ),
    "find-unused": lambda m, **k: DDP(m, find_unused_parameters=True, **k),
    "distribute": router.distribute,
    "distribute-small-chunks": lambda m, **k: router.distribute(m, bucket_cap_mb=1e-4, **k),
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, eps=1e-4),
}
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


def batch(step, rank, number):
    generator = torch.Generator().manual_seed(step * 10_000 + rank * 100 + number)
    return torch.randn(5, nets.WIDTH, generator=generator, dtype=torch.float64)


def assert_same_everywhere(value, group=None):
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group)
    assert all(each == value for each in everyone), everyone


class Side:
    """What a training pattern is written against. It runs once on our rank, then once for each on the reference."""

    def __init__(self, twin, rank):
        self.twin, self.rank, self.step, self.forwards = twin, rank, twin.steps, 0

    def forward(self, requires_grad=False):
        self.forwards += 1
        self.input = batch(self.step, self.rank, self.forwards).requires_grad_(requires_grad)
        return nets.PACKS[self.twin.pack][1](self.call(self.input))

    def loss(self):
        y, cost = self.forward()
        return y.square().mean() + 0.1 * cost


class Real(Side):
    def __init__(self, twin, rank):
        super().__init__(twin, rank)
        self.net, self.routes = twin.net, []
        self.phase, self.replay, self.sample = twin.router.phase, twin.router.replay, twin.router.sample
        self.sandwich = twin.router.sandwich

    def no_sync(self):
        return self.twin.ddp.no_sync()

    def call(self, x):
        if torch.__version__ < "2.14" and type(self.twin.ddp) is DDP and self.forwards > 1:
            # There DDP's broadcast before a second forward breaks BatchNorm's backward, in fixed models too.
            self.twin.ddp.broadcast_buffers = False
        output = self.twin.ddp(x.to(self.twin.device))
        self.routes.append(self.net.router.route)
        return output

    def backward(self, loss, **options):
        self.twin.backward(loss, **options)


class Plain(Side):
    no_sync = replay = staticmethod(lambda *_: contextlib.nullcontext())

    def __init__(self, twin, rank, routes, divisor):
        super().__init__(twin, rank)
        self.net, self.routes, self.divisor = twin.plain_net, routes, divisor

    def sample(self):
        return None

    def sandwich(self):
        return [None] * 4

    def call(self, x):
        reference.Orders.route = self.routes[self.forwards - 1]
        weights = [p for n, p in self.twin.routed.named_parameters() if p.requires_grad and not n.endswith("logits")]
        for weight in weights:
            weight.requires_grad_(reference.Orders.phase != "architecture")
        output = self.twin.plain(x)
        for weight in weights:
            weight.requires_grad_(True)
        return output

    @contextlib.contextmanager
    def phase(self, name):
        reference.Orders.phase = name
        yield
        reference.Orders.phase = "weights"

    def backward(self, loss, **options):
        if loss.requires_grad:
            (loss / self.divisor).backward(**options)


class Twin:
    backward = staticmethod(torch.Tensor.backward)

    def __init__(self, wrapper, spec=nets.MIXED, optimizer="sgd", pack="tuple", parent=None, group=None, device="cpu"):
        """`wrapper` is a key of `WRAPPERS`, or a function like those. The reference stays on the CPU."""
        self.pack, self.group, self.device, self.steps, self.routes = pack, group, device, 0, []
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)
        self.model = self.net = router.attach(nets.Net(spec, router, pack).double())
        self.plain = self.plain_net = reference.attach(nets.Net(spec, reference, pack).double())
        if parent:
            self.model, self.plain = (nets.Parent(net, parent).double() for net in (self.net, self.plain_net))
        if parent == "attached":
            router.attach(self.model)
        # A phase governs the call of the attached model, and not the layers that a parent calls by itself.
        self.routed = {"attached": self.plain, "features": self.plain_net.body}.get(parent, self.plain_net)
        self.router = getattr(self.model, "router", self.net.router)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.ddp = WRAPPERS.get(wrapper, wrapper)(self.model.to(device), process_group=group)
        self.copy_weights()
        self.optimizers = [OPTIMIZERS[optimizer](model.parameters()) for model in (self.model, self.plain)]
        # PyTorch's own checkpoints update BatchNorm twice.
        self.same_buffers = not any(kind in f"{spec}{parent!r}" for kind in ("'reentrant'", "'plain'"))

    def copy_weights(self):
        self.plain.load_state_dict(dict(self.model.state_dict()), strict=False)

    def run_reference(self, pattern, routes, ranks, divisor):
        for rank in reversed(ranks):  # Only the first rank's statistics are kept.
            buffers = [buffer.clone() for buffer in self.plain.buffers()]
            pattern(Plain(self, rank, routes, divisor))
            for buffer, before in zip(self.plain.buffers(), buffers, strict=True):
                if rank != ranks[0]:
                    buffer.copy_(before)

    def compare(self, pattern, routes, ranks=None, divisor=None):
        """Runs the step on the reference. `ranks` are those that had a batch."""
        self.routes += routes
        self.run_reference(pattern, routes, ranks or range(self.world), divisor or self.world)
        for (name, ours), theirs in zip(self.model.named_parameters(), self.plain.parameters(), strict=True):
            where = f"step {self.steps}, {name}, routes {routes}"
            assert (ours.grad is None) == (theirs.grad is None), f"{where}: {ours.grad} against {theirs.grad}"
            if ours.grad is not None:
                grad = ours.grad.cpu()
                assert torch.allclose(grad, theirs.grad, **CLOSE), f"{where}: off by {(grad - theirs.grad).abs().max()}"
            assert ours.requires_grad == theirs.requires_grad, where
        self.steps += 1

    def step(self, pattern, set_to_none=True, clip=None, **options):
        real = Real(self, self.rank)
        pattern(real)
        self.compare(pattern, real.routes, **options)
        for model, optimizer in zip((self.model, self.plain), self.optimizers, strict=True):
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    def check(self):
        assert_same_everywhere(self.routes, self.group)
        assert_close = partial(torch.testing.assert_close, check_device=False, **CLOSE)
        assert_close(list(self.model.parameters()), list(self.plain.parameters()))
        if self.rank == 0 and self.same_buffers:
            assert_close(list(self.model.buffers()), list(self.plain.buffers()))
        router.verify(self.ddp, self.group)


def train(wrapper, pattern, steps=6, set_to_none=True, clip=None, **options):
    twin = Twin(wrapper, **options)
    for _ in range(steps):
        twin.step(pattern, set_to_none, clip)
    twin.check()
    return twin.routes
