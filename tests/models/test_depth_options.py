"""Dropping by sample, rates that differ and change, and blocks that take further arguments."""

import copy
import gc
import pickle
import weakref

import pytest
import timm
import torch
from torch import nn

import zoo
from tests.models.helpers import macs, predict, stir


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 3)

    def forward(self, x, mask=None, scale=1.0):
        return x + self.branch(x, mask) * scale

    def branch(self, x, mask):
        return self.body(x) if mask is None else self.body(x) * mask


def masked_block(rate=0.5, per_sample=False, **rule):
    zoo.register_block(Masked, **rule)
    return zoo.add_stochastic_depth(nn.ModuleList([Masked()]), [rate], per_sample)


def full_kept(block, x, factor, mask=None, scale=1.0):
    return x + factor * block.branch(x, mask) * scale


def vit(**options):
    return stir(timm.create_model("test_vit", img_size=32, **{"depth": 4} | options))


def routes(model, count):
    return [(model(torch.zeros(1, 3, 32, 32)), model.router.route)[1] for _ in range(count)]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_dropping_by_sample_saves_its_share_of_the_branches(name):
    stock, x = timm.create_model(name, **{"img_size": 32} if name == "test_vit" else {}), torch.randn(8, 3, 32, 32)
    model = zoo.add_stochastic_depth(copy.deepcopy(stock), 0)
    assert torch.equal(predict(zoo.add_stochastic_depth(model, 0.5, per_sample=True), x), predict(stock, x))
    model.train()
    with model.router.replay(none := dict.fromkeys(model.router.sample(), 0)):
        fixed = macs(zoo.add_stochastic_depth(model, 0), x)
    zoo.add_stochastic_depth(model, [0.25] * len(none), per_sample=True)
    assert macs(model, x) - fixed == 0.75 * (macs(stock, x) - fixed) > 0


@pytest.mark.parametrize(("rate", "batch", "survival"), [(0.05, 4, 0.95), (0.5, 5, 0.5), (0.9, 4, 0.25), (0.5, 1, 1)])
def test_each_sample_survives_at_its_rate_and_the_mean_is_the_whole_blocks(rate, batch, survival):
    """A rate that is no multiple of 1 / batch holds too. One sample is always kept."""
    (block,), x = masked_block(rate, True, kept=full_kept), torch.randn(batch, 3)
    with torch.no_grad():
        factors = torch.stack([((block(x) - x) / block.body(x))[:, 0] for _ in range(1500)])
    assert factors.ne(0).double().mean(0).tolist() == pytest.approx([survival] * batch, abs=0.04)
    assert factors[factors != 0].tolist() == pytest.approx([1 / survival] * int(factors.count_nonzero()), rel=1e-3)


def test_batchnorm_gets_two_samples_at_least_and_the_shortcut_gets_all():
    model, seen = zoo.add_stochastic_depth(timm.create_model("test_resnet"), [0.9] * 4, per_sample=True), []
    for layer in (model.layer4[0].bn1, model.layer4[0].downsample[-1]):
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    model(torch.randn(4, 3, 32, 32))
    assert seen == [2, 4]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_subsets(reentrant):
    plain, x = zoo.add_stochastic_depth(vit(), 0.5, per_sample=True), torch.randn(5, 3, 32, 32)
    (checkpointed := copy.deepcopy(plain)).set_grad_checkpointing(reentrant=reentrant)
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        loss = model(x).square().mean()
        zoo.add_stochastic_depth(model, 0.1, per_sample=True)  # Too late for this step.
        loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, checkpointed)))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_subsets_keep_channels_last_under_autocast(name):
    model = zoo.add_stochastic_depth(timm.create_model(name), 0.5, per_sample=True)
    x = torch.randn(6, 3, 64, 64).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        features = model.to(memory_format=torch.channels_last).forward_features(x)
    features.sum().backward()
    assert features.is_contiguous(memory_format=torch.channels_last) and not features.is_contiguous()


def test_each_sample_keeps_its_own_attention_mask():
    stock, x, mask = vit(depth=1), torch.randn(6, 5, 64), torch.randn(6, 1, 5, 5)
    nn.init.zeros_(stock.blocks[0].mlp.fc2.weight), nn.init.zeros_(stock.blocks[0].mlp.fc2.bias)
    branch = stock.blocks[0](x, attn_mask=mask) - x
    got = zoo.add_stochastic_depth(stock, 0.5, per_sample=True).blocks[0](x, attn_mask=mask) - x
    kept = got.flatten(1).any(1)
    assert kept.sum() == 3
    torch.testing.assert_close(got[kept], 2 * branch[kept])


def test_a_rule_names_the_arguments_that_have_a_row_for_each_sample():
    (block,), x, mask = masked_block(0.5, True, kept=full_kept, batched=["mask"]), torch.randn(4, 3), torch.rand(4, 1)
    for got in (block(x, mask) - x, block(x, mask=mask) - x):
        kept = got.any(1)
        torch.testing.assert_close(got[kept], (2 * block.body(x) * mask)[kept])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_kept_and_dropped_get_the_blocks_keyword_arguments(checkpointing):
    model = masked_block(kept=full_kept, dropped=lambda block, x, scale=1.0: x * scale)
    model.set_grad_checkpointing(checkpointing)
    (block,), x, mask = model, torch.randn(2, 3), torch.rand(2, 1)
    for call in (
        lambda: block(x, mask=mask, scale=3),
        lambda: block(scale=3, mask=mask, x=x),
        lambda: block(x, mask, 3),
    ):
        with model.router.replay({"0.skip_gate": 1}):
            torch.testing.assert_close(call(), x + 6 * block.body(x) * mask)
        with model.router.replay({"0.skip_gate": 0}):
            torch.testing.assert_close(call(), 3 * x)


def test_kept_may_leave_out_only_arguments_that_have_their_defaults():
    model, x = masked_block(kept=lambda block, x, scale: x + scale * block.body(x)), torch.randn(2, 3)
    with model.router.replay({"0.skip_gate": 1}):
        torch.testing.assert_close(model[0](x, mask=None, scale=1.0), x + 2 * model[0].body(x))
        with pytest.raises(zoo.InputError, match=r"kept\(block, x, scale, mask\)"):
            model[0](x, mask=x)


def test_each_block_takes_its_own_rate():
    model = zoo.add_stochastic_depth(vit(), torch.linspace(0, 0.75, 4))
    assert [block.skip_gate.survival for block in model.blocks] == [1, 0.75, 0.5, 0.25]
    with pytest.raises(zoo.InputError, match="2 rates, but this model has 4 blocks"):
        zoo.add_stochastic_depth(model, [0.1, 0.2])
    with pytest.raises(zoo.InputError, match=r"drop_rate\[3\]"):
        zoo.add_stochastic_depth(model, [0, 0, 0, 1])
    assert model.blocks[3].skip_gate.survival == 0.25


@pytest.mark.parametrize("seed", [None, 7])
def test_a_second_call_sets_new_rates_and_keeps_the_stream(seed):
    once, twice = (zoo.add_stochastic_depth(vit(), rate, seed=seed) for rate in (0.8, 0.1))
    expected = routes(once, 10)
    routes(twice, 4)
    assert routes(zoo.add_stochastic_depth(twice, 0.8, seed=seed), 6) == expected[4:] != expected[:6]


def test_a_second_call_converts_new_blocks_and_keeps_the_stream():
    whole, grown = (zoo.add_stochastic_depth(vit(depth=depth), 0.8) for depth in (4, 3))
    expected = routes(whole, 10)
    routes(grown, 4)
    grown.blocks.append(vit().blocks[0])
    assert routes(zoo.add_stochastic_depth(grown, 0.8), 6) == expected[4:]


def test_rates_and_per_sample_are_saved_and_pickled(tmp_path):
    model, x = zoo.create_model("timm/test_resnet", drop_rate=0.1, per_sample=True), torch.randn(8, 3, 32, 32)
    zoo.add_stochastic_depth(stir(model), [0.5, 0, 0.25, 0.5], per_sample=True)
    outputs = []
    for each in (zoo.create_model(zoo.save_model(model, tmp_path)), pickle.loads(pickle.dumps(model)), model):
        torch.manual_seed(3)
        outputs.append(each(x))
    assert torch.equal(outputs[0], outputs[2]) and torch.equal(outputs[1], outputs[2])
    assert not torch.equal(model(x), outputs[2])


def test_a_converted_model_is_freed_without_a_garbage_collection():
    model = zoo.add_stochastic_depth(vit(), 0.5)
    weight = weakref.ref(model.blocks[0].mlp.fc1.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
