"""What moves the stream, what does not, and how it is stored."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn
from torch.optim import swa_utils

import router

from . import nets, patterns, reference
from .spies import collectives
from .twin import WRAPPERS, Twin, assert_same_everywhere


def make(seed=7):
    return router.attach(nets.Net(nets.MIXED, router), seed)


def routes(model, count=8, between=lambda: None, call=None):
    seen = []
    for _ in range(count):
        between()
        (call or model)(torch.randn(4, nets.WIDTH))
        seen.append(model.router.route)
    return seen


def test_the_seed_decides_the_routes_and_defaults_to_torchs():
    torch.manual_seed(7)
    assert routes(make(None)) == routes(make(7)) != routes(make(8))


def test_the_stream_and_the_global_generators_leave_each_other_alone():
    assert routes(make(), between=lambda: (torch.manual_seed(3), random.seed(3))) == routes(make())
    model, x = make(), torch.randn(4, nets.WIDTH)
    before = torch.get_rng_state(), random.getstate()
    model(x)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_only_a_training_forward_with_gradients_advances_the_stream():
    model, x = make(), torch.randn(4, nets.WIDTH)

    def others():
        model.router.sample()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                model(x)
        model.eval()(x)
        model.train()

    assert routes(model, between=others) == routes(make())


def test_forwards_without_gradients_and_samples_are_fresh():
    model = make()
    with torch.no_grad():
        assert len({str(route) for route in routes(model)}) > 4
    assert len({str(model.router.sample()) for _ in range(8)}) > 4


def test_forward_features_draws_its_own_route():
    model = make()
    assert routes(model, call=model.forward_features) == routes(make())


def test_replay_advances_the_stream():
    model = make()
    with model.router.replay(route := model.router.sample()):
        assert routes(model, 3) == [route] * 3
    assert routes(model, 5) == routes(make())[3:]


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(state):
    model = make(seed=99)
    model.load_state_dict(state)
    return model


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch_save,
    "to": lambda model: copy.deepcopy(model).to(torch.bfloat16).to("cpu", torch.float32),
    "state_dict": lambda model: loaded(model.state_dict()),
    "safetensors": lambda model: loaded(load(save(model.state_dict()))),
    "cast state_dict": lambda model: loaded({key: value.bfloat16() for key, value in model.state_dict().items()}),
    "mean of state_dicts": lambda model: loaded({key: sum([v / 3] * 3) for key, v in model.state_dict().items()}),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_goes_on_with_the_same_routes_by_itself(how):
    model = make(2**64 - 12345)
    routes(model, 3)
    other = COPIES[how](model)
    assert routes(other) == routes(model)
    other(torch.randn(4, nets.WIDTH))[0].sum().backward()
    assert other.head.weight.grad is not None
    assert all(p.grad is None for p in model.parameters())


def test_state_dicts_load_strictly_with_and_without_the_stream():
    model, stock = make(), nets.Net(nets.MIXED, reference)
    state = model.state_dict()
    stock.load_state_dict(router.strip(state))
    model.load_state_dict(stock.state_dict())
    assert state.keys() - stock.state_dict().keys() == {"router.stream"}
    assert routes(model) == routes(make())
    assert list(router.strip({"module.child.router.stream": 0, "my_router.stream": 1})) == ["my_router.stream"]


def test_a_stored_version_1_stream_gives_the_routes_that_it_always_gave():
    stored = [24, *[8] * 9, 120, 88, 184, 200, 216, 24, 88, *[8] * 11, 56, 232, 136]  # Seed 123456789 at step 1000.
    model = loaded(make().state_dict() | {"router.stream": torch.tensor(stored)})
    assert (
        " ".join("".join(map(str, route.values())) for route in routes(model, 6))
        == "11202 11000 10110 11100 11012 11100"
    )


@pytest.mark.parametrize(("stored", "message"), [([40] * 50, "needs a newer"), ([24, 8], "damaged")])
def test_an_unreadable_stream_is_named(stored, message):
    with pytest.raises(RuntimeError, match=f"cannot load router.stream.*{message}"):
        loaded(make().state_dict() | {"router.stream": torch.tensor(stored)})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", [None, "static-no-buffers", "distribute"])
def test_ranks_share_rank_0s_routes_and_keep_their_own_dropout(wrapper):
    model = router.attach(nn.Sequential(nn.Dropout(), make()))
    ddp, masks, seen = WRAPPERS[wrapper](model) if wrapper else model, [], []
    model[0].register_forward_hook(lambda module, x, y: masks.append(y.tolist()))
    for _ in range(8):
        ddp(torch.ones(4, nets.WIDTH))[0].sum().backward()
        seen.append(list(model.router.route.values()))
    assert seen == [list(route.values()) for route in routes(make(1000))]
    dist.all_gather_object(everyone := [None, None], masks)
    assert everyone[0] != everyone[1]


@pytest.mark.ranks(2)
def test_attach_takes_the_seed_of_its_groups_first_rank():
    groups = [dist.new_group([rank]) for rank in range(2)]
    model = router.attach(nets.Net(nets.MIXED, router), group=groups[dist.get_rank()])
    assert routes(model) == routes(make_alone(1000 + dist.get_rank(), groups))


def make_alone(seed, groups):
    return router.attach(nets.Net(nets.MIXED, router), seed, groups[dist.get_rank()])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static-no-buffers", "distribute"])
def test_attach_and_forwards_issue_no_collective(wrapper):
    x = torch.randn(4, nets.WIDTH)
    with collectives() as seen:
        model = make(None)
    assert not seen
    ddp = WRAPPERS[wrapper](model)
    with collectives() as seen:
        with torch.no_grad():
            ddp(x)
            fresh = model.router.route
        model.eval()(x)
    assert not seen
    assert_same_everywhere(fresh)
    for _ in range(3):  # The handshake, and stock DDP's own first steps.
        ddp.train()(x)[0].sum().backward()
    with collectives() as seen:
        y, _ = ddp(x)
    assert not seen
    with collectives() as seen:
        y.sum().backward()
    assert seen


def timm_ema(version, **options):
    import timm.utils

    ema = getattr(timm.utils, version)
    return lambda model: ((average := ema(model, decay=0.5, **options)), average.update)


def averaged_model(**options):
    return lambda model: ((average := swa_utils.AveragedModel(model, **options)), average.update_parameters)


AVERAGES = {
    "timm V2": lambda: timm_ema("ModelEmaV2"),
    "timm V3": lambda: timm_ema("ModelEmaV3"),
    "timm V3 loop": lambda: timm_ema("ModelEmaV3", foreach=False),
    "AveragedModel": averaged_model,
    "AveragedModel with buffers": lambda: averaged_model(use_buffers=True, avg_fn=lambda a, b, _: (a + b) / 2),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["static", "distribute"])
@pytest.mark.parametrize("kind", AVERAGES)
def test_weight_averages_match_the_references_and_keep_the_seed(wrapper, kind):
    twin = Twin(wrapper)
    twin.step(patterns.search)
    (ours, update), (theirs, update_reference) = (AVERAGES[kind]()(model) for model in (twin.model, twin.plain))
    for _ in range(6):
        twin.step(patterns.search)
        update(twin.model)
        update_reference(twin.plain)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    stream, live = ours.module.state_dict()["router.stream"], twin.model.state_dict()["router.stream"]
    kept = len(live) if "V3" in kind else 17  # The others keep the seed, and a step count of their own.
    assert torch.equal(stream[:kept], live[:kept])
    twin.check()


@pytest.mark.parametrize("decay", [0.9, 0.9999])
def test_the_seed_survives_an_average_that_rounds_down(decay):
    import timm.utils

    model = make(0x0123456789ABCDEF)
    average = timm.utils.ModelEmaV2(model, decay)
    for _ in range(40):
        average.update(model)
    assert routes(loaded(average.module.state_dict())) == routes(model)


def test_update_bn_sees_many_routes_and_moves_no_stream():
    model = router.attach(nets.Net(("choice", nets.BN, nets.BN, nets.BN), router), seed=0)
    average = swa_utils.AveragedModel(model)
    swa_utils.update_bn([torch.randn(4, nets.WIDTH) for _ in range(30)], average)
    counts = [int(candidate[2].num_batches_tracked) for candidate in average.module.body.candidates]
    assert sum(counts) == 30
    assert min(counts) > 0
    assert routes(average.module) == routes(model)
