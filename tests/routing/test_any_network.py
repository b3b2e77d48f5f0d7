"""`distribute` is exact on networks whose ranks use different parameters, with no gates or beside some."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import router
from router import OutOfStepError

from . import reference
from .spies import collectives
from .twin import CLOSE, OPTIMIZERS, assert_same_everywhere, batch

WIDTH = 6


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Dynamic(nn.Module):
    """Does what `key`, which differs between ranks and batches, tells it to."""

    reentrant = None

    def __init__(self, kind, kit=None):
        super().__init__()
        self.kind, self.stem, self.layers = kind, layer(), nn.ModuleList(layer() for _ in range(4))
        if kind == "experts":
            self.router = nn.Linear(WIDTH, 4)
        if kit:
            choice = kit.Choice([layer(), layer(), nn.Identity()], [1.0, 2.0, 0.0])
            self.layers[1], self.layers[2], self.layers[3] = kit.Skip(layer(), 0.5), choice, kit.Skip(layer(), 0.5)

    def run(self, number, x):
        part = self.layers[number]
        return part(x) if self.reentrant is None else checkpoint(part, x, use_reentrant=self.reentrant)

    def forward(self, x, key):
        x, generator = self.stem(x), torch.Generator().manual_seed(key)
        draw = torch.randint(4, (), generator=generator).item()
        if self.kind == "experts":
            weights, experts = (self.router(x[:2]) + 5 * (torch.arange(4) == draw)).softmax(1).max(1)
            return torch.stack([w * self.run(int(e), row) for w, e, row in zip(weights, experts, x, strict=False)])
        steps = {
            "heads": [draw],
            "exits": range(draw + 1),
            "layerdrop": [number for number in range(4) if torch.rand((), generator=generator) > 0.4],
            "pondering": [0, 1, 2, 3] + [0] * (draw % 2),
        }
        for number in steps[self.kind]:
            x = self.run(number, x)
        return x


def train(model, plain, batches=1, steps=4, change=None, phase=None, loss=None, **options):
    """Steps both, the reference on every rank's batches, and compares each step's gradients."""
    ddp, rank, world = router.distribute(model, timeout=30, **options), dist.get_rank(), dist.get_world_size()
    plain.load_state_dict(router.strip(model.state_dict()))
    gates = getattr(model, "gate_router", None) or vars(model).get("router")
    loss, idle = loss or (lambda net, x, key: net(x, key).square().mean()), 0
    optimizers = [OPTIMIZERS["sgd"](net.parameters()) for net in (model, plain)]
    for step in range(steps):
        for number in range(batches):
            if change and change(step, number):
                optimizers = [OPTIMIZERS["sgd"](net.parameters()) for net in (model, plain)]
            key = 100 * step + 10 * number
            with (
                nullcontext() if number == batches - 1 else ddp.no_sync(),
                gates.phase(phase) if phase else nullcontext(),
            ):
                loss(ddp, batch(step, rank, number), key + rank).backward()
            assert_same_everywhere(route := gates and gates.route)
            with reference.ordered(route, phase or "weights"):
                for other in range(world):
                    (loss(plain, batch(step, other, number), key + other) / world).backward()
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, **CLOSE, msg=f"step {step}: {name}")
            idle += ours.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    router.verify(ddp)
    return idle


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", ["experts", "heads", "exits", "layerdrop", "pondering"])
def test_ranks_may_use_different_parameters(kind, reentrant):
    idle = 0
    for batches, chunk in ((1, 1e-4), (2, None)):
        model = Dynamic(kind).double()
        model.reentrant = reentrant
        idle += train(model, Dynamic(kind).double(), batches, bucket_cap_mb=chunk)
    assert idle or kind == "pondering"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kit", [False, True])
def test_three_ranks_may_use_different_parameters(kit):
    model, plain = Dynamic("layerdrop", kit and router).double(), Dynamic("layerdrop", kit and reference).double()
    train(router.attach(model) if kit else model, reference.attach(plain), batches=2, bucket_cap_mb=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", ["experts", "heads", "exits", "layerdrop", "pondering"])
def test_a_rank_may_leave_gates_uncalled(kind, reentrant):
    for batches, phase in ((1, None), (2, "both")):
        model, plain = router.attach(Dynamic(kind, router).double()), Dynamic(kind, reference).double()
        model.reentrant = reentrant
        train(model, reference.attach(plain), batches, phase=phase, bucket_cap_mb=1e-4)
        assert kind != "experts" or isinstance(model.router, nn.Linear)


@pytest.mark.ranks(2)
def test_a_librarys_own_layerdrop_works_with_its_checkpointing():
    from transformers import BartConfig, BartModel

    def loss(net, x, key):
        torch.manual_seed(key)  # BART draws its LayerDrop from the global generator.
        return (net(input_ids=(x.abs() * 2).long() + 3).last_hidden_state * x[..., None]).square().mean()

    sizes = {"layers": 3, "layerdrop": 0.5, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = BartConfig(vocab_size=20, d_model=4, max_position_embeddings=8, dropout=0.0, use_cache=False, **sizes)
    for reentrant in (False, True):
        model, plain = BartModel(config).double(), BartModel(config).double()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert train(model, plain, batches=1 + reentrant, steps=4, loss=loss, bucket_cap_mb=1e-4)


class Tasks(nn.Module):
    """Each head has a router of its own, which a rank may not enter at all."""

    def __init__(self):
        super().__init__()
        heads = (nn.Sequential(nn.BatchNorm1d(WIDTH), router.Skip(nn.BatchNorm1d(WIDTH), 0.5)) for _ in range(2))
        self.heads = nn.ModuleList(router.attach(head, seed) for seed, head in enumerate(heads))

    def forward(self, x, tasks):
        return sum(self.heads[task](x) for task in tasks)


@pytest.mark.ranks(2)
def test_routers_that_a_rank_does_not_enter_stay_in_step():
    ddp, rank = router.distribute(model := Tasks().double(), timeout=30), dist.get_rank()
    for step in range(8):
        ddp(batch(step, rank, 0), [[rank], [rank, 1 - rank], [0]][step % 3]).square().mean().backward()
        assert_same_everywhere([head.router.route for head in model.heads])
        assert_same_everywhere([p.grad.tolist() for p in model.parameters() if p.grad is not None])
        assert_same_everywhere([buffer.tolist() for buffer in model.buffers()])
        model.zero_grad()
    router.verify(ddp)


@pytest.mark.ranks(2)
def test_two_path_shifts_the_logits_of_a_choice_that_one_rank_did_not_call():
    ddp = router.distribute(model := router.attach(Dynamic("heads", router).double()), timeout=30)
    optimizer = torch.optim.Adam([model.layers[2].logits], 0.3)
    for step in range(12):
        with model.router.phase("architecture", "two-path"):
            ddp(batch(step, dist.get_rank(), 0), 2 * step + dist.get_rank()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.layers[2].logits.any()
    router.verify(ddp)


class Pick(nn.Module):
    def __init__(self, least=100):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(least * 2**pick) for pick in range(4))

    def forward(self, picks):
        return sum(self.weights[pick].square().sum() for pick in picks)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("chunk", [1e-4, None])
def test_a_parameter_that_no_rank_used_is_not_sent(chunk):
    ddp = router.distribute(model := Pick(), bucket_cap_mb=chunk)
    for picks in ([[0], [2]], [[0, 1, 2, 3], [3]], [[3], [3, 1]], [[0], [0]], [[2], [1]]):
        model.zero_grad()
        with collectives() as seen:
            ddp(picks[dist.get_rank()]).backward()
            dist.barrier()
        sizes, used = [math.prod(shapes[0]) for name, shapes in seen if "all_reduce" in name], {*picks[0], *picks[1]}
        assert sum(size for size in sizes if size >= 100) == sum(100 * 2**pick for pick in used)
        assert {pick for pick, weight in enumerate(model.weights) if weight.grad is not None} == used


@pytest.mark.ranks(3)
@pytest.mark.parametrize("keeps", [False, True])
def test_large_gradients_that_one_rank_alone_has_are_broadcast(keeps):
    ddp, rank, sums = router.distribute(model := Pick(2**16)), dist.get_rank(), {}
    for step, picks in enumerate(([[0], [1, 3], [3]], [[2], [0], [1]])):
        if not keeps:  # Otherwise all ranks hold the last step's gradients, which must be averaged with the new ones.
            model.zero_grad(), sums.clear()
        with collectives() as seen:
            ddp(picks[rank]).backward()
            dist.barrier()
        sent = sum(math.prod(shapes[0]) for name, shapes in seen if "broadcast" in name)
        assert sent == 2**16 * (1 + 2 if step == 0 else 4 if keeps else 4 + 1 + 2)
        for pick in (pick for own in picks for pick in own):
            sums[pick] = sums.get(pick, 0) + 2 * model.weights[pick].detach() / 3
        torch.testing.assert_close([w.grad for w in model.weights], [sums.get(pick) for pick in range(4)])


@pytest.mark.ranks(2)
def test_gradients_travel_as_reduce_dtype_and_keep_their_own():
    ddp, sent, all_reduce = router.distribute(model := Pick(), reduce_dtype=torch.bfloat16), [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda flat, **k: sent.append(flat.dtype) or all_reduce(flat, **k))
        (ddp([0, 1, 2, 3]) * (1 + dist.get_rank())).backward()
    assert sent == [torch.bfloat16]
    for weight in model.weights:
        assert torch.equal(weight.grad, (weight.bfloat16() + 2 * weight.bfloat16()).float())
    with pytest.raises(OutOfStepError, match="reduce_dtype=None on rank 0"):
        router.distribute(Pick(), torch.float16 if dist.get_rank() else None)
    with pytest.raises(ValueError, match=r"reduce_dtype is one of .* not torch\.int8"):
        router.distribute(Pick(), reduce_dtype=torch.int8)


def test_a_model_with_a_router_of_its_own_saves_its_stream_under_another_name():
    model, other = (router.attach(Dynamic("experts", router), seed) for seed in (1, 2))
    other.load_state_dict(copy.deepcopy(model).state_dict())
    assert [other.gate_router.sample() for _ in range(9)] == [model.gate_router.sample() for _ in range(9)]
    assert model.state_dict().keys() - router.strip(model.state_dict()).keys() == {"gate_router.stream"}


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def swap(model):
    torch.utils.swap_tensors(model.stem[0].bias, nn.Parameter(model.stem[0].bias.detach().clone()))


CHANGES = {
    "assign": assign,
    "swap": swap,
    "new layer": lambda model: model.layers.__setitem__(0, layer().double()),
    "added layer": lambda model: model.stem.insert(0, layer().double()),
    "removed layer": lambda model: model.stem.__delitem__(0),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model.stem[0]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CHANGES)
def test_parameters_that_change_after_wrapping_take_rank_0s_values_and_are_averaged(name):
    model, plain = (
        router.attach(Dynamic("exits", router).double()),
        reference.attach(Dynamic("exits", reference).double()),
    )

    def change(step, number):
        if (step, number) == (3, 1):  # Between the batches of one step.
            for net, seed in ((model, dist.get_rank()), (plain, 0)):
                torch.manual_seed(seed)
                CHANGES[name](net)
            return True

    train(model, plain, batches=2, change=change)


@pytest.mark.ranks(2)
def test_a_change_on_one_rank_raises_on_all_until_all_have_made_it():
    ddp = router.distribute(model := Pick(), timeout=30)
    for rank in (1, 0):
        if dist.get_rank() == rank:
            assign(model)
        with pytest.raises(OutOfStepError, match=r"on rank 1, parameters .* replaced") if rank else nullcontext():
            ddp([dist.get_rank()]).backward()
    assert_same_everywhere(model.weights[1].grad.tolist())
