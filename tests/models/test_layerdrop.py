"""`add_layerdrop` on tiny transformers models, against stock ones whose dropped layers are taken out of their lists."""

import copy
import pickle
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn

import router
import zoo
from tests.ranks import Ranks
from tests.scripts import python

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
SPEECH = ENCODER | {
    **{"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4},
    **{"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0, "layerdrop": 0.4},
}
SEQ2SEQ = {"d_model": 16, "encoder_layerdrop": 0.4, "decoder_layerdrop": 0.2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 3, "attention_heads": 2, "ffn_dim": 16}.items()
}
TOKENS = {"vocab_size": 24, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
SEED = 6  # Its routes keep a layer at every step: some stock models cannot run with an empty list.
# The class after "AutoModel", and the config.
MODELS = {
    "wav2vec2": ("ForCTC", SPEECH),
    "wavlm": ("ForCTC", SPEECH),
    "whisper": (
        "ForSpeechSeq2Seq",
        SEQ2SEQ
        | {"num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 0, "begin_suppress_tokens": None},
    ),
    "bart": ("ForSeq2SeqLM", SEQ2SEQ),
    "m2m_100": ("ForSeq2SeqLM", SEQ2SEQ),
    "t5": ("ForSeq2SeqLM", {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 3, "decoder_start_token_id": 0}),
    "bert": ("ForMaskedLM", ENCODER),
    "deberta-v2": ("ForTokenClassification", ENCODER),
    "gpt2": ("ForCausalLM", {"n_embd": 16, "n_layer": 3, "n_head": 2}),
    "llama": ("ForCausalLM", ENCODER),
    "bloom": ("ForCausalLM", {"hidden_size": 16, "n_layer": 3, "n_head": 2}),
    "vit": ("ForImageClassification", ENCODER | {"image_size": 8, "patch_size": 4}),
}


def auto(name):
    return getattr(transformers, "AutoModel" + MODELS[name][0])


def build(name, own_layerdrop=True):
    """Without dropout, so that two models can be compared in training mode."""
    config = transformers.AutoConfig.for_model(name, **TOKENS | MODELS[name][1])
    for key, value in config.to_dict().items():
        if isinstance(value, float) and "drop" in key and not (own_layerdrop and "layerdrop" in key):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return auto(name).from_config(config).double().train()


def inputs(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 24, (2, 5), generator=generator)
    shape = {"input_values": (2, 64), "input_features": (2, 4, 12), "pixel_values": (2, 3, 8, 8)}
    name = model.main_input_name
    first = torch.randn(shape[name], generator=generator).double() if name in shape else tokens
    return {name: first} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


@contextmanager
def without(model, route):
    """Takes the layers that the route drops out of their lists."""
    lists = {}
    for gate, kept in route.items():
        path, index, _ = gate.rsplit(".", 2)
        lists.setdefault(path, (model.get_submodule(path), set()))[1].update(() if kept else [int(index)])
    for path, (layers, dropped) in lists.items():
        model.set_submodule(path, nn.ModuleList(layer for index, layer in enumerate(layers) if index not in dropped))
    yield
    for path, (layers, _) in lists.items():
        model.set_submodule(path, layers)


def _train(name, stock_ddp, reentrant, lora):
    model, reference = build(name), build(name, own_layerdrop=False)
    zoo.add_layerdrop(model, 0.4, seed=dist.get_rank() + SEED)
    if lora:
        import peft

        for each in (model, reference):
            torch.manual_seed(1)
            peft.get_peft_model(each, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    if reentrant is not None:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    wrapped = nn.parallel.DistributedDataParallel(model, static_graph=True) if stock_ddp else router.distribute(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1) for m in (model, reference)]
    routes = []
    for step in range(3):
        if step == 2:
            zoo.add_layerdrop(wrapped, 0.6)
        batches = [inputs(model, 2 * step + rank) for rank in range(2)]
        wrapped(**batches[dist.get_rank()]).logits.sin().mean().backward()
        routes.append(model.router.route)
        with without(reference, routes[-1]):
            (sum(reference(**batch).logits.sin().mean() for batch in batches) / 2).backward()
        for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), key
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-8)
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-8)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return routes


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as group:
        yield group


@pytest.mark.parametrize(
    ("name", "stock_ddp", "reentrant", "lora"),
    [
        *((name, False, None, False) for name in MODELS),
        *((name, False, reentrant, False) for name in ("bart", "gpt2") for reentrant in (False, True)),
        ("wavlm", False, False, False),
        ("llama", False, False, True),
        ("whisper", False, None, True),
        ("wav2vec2", True, True, False),
        ("bert", True, False, False),
        ("llama", True, None, True),
    ],
)
def test_two_ranks_train_as_one_process_that_really_skips(ranks, name, stock_ddp, reentrant, lora):
    if lora:
        pytest.importorskip("peft")
    routes, others = ranks.run(partial(_train, name, stock_ddp, reentrant, lora), timeout=120)
    assert routes == others and {kept for route in routes for kept in route.values()} == {0, 1}


@pytest.mark.parametrize("name", MODELS)
def test_eval_outputs_generation_and_the_saved_folder_do_not_change(name, tmp_path):
    stock, model = build(name).eval(), zoo.add_layerdrop(build(name), 0.9)
    if stock.can_generate():
        prompt = {stock.main_input_name: inputs(stock)[stock.main_input_name], "max_new_tokens": 4}
        assert torch.equal(model.eval().generate(**prompt), stock.generate(**prompt))
        assert torch.equal(model.train().generate(**prompt), stock.generate(**prompt))
    assert torch.equal(model.eval()(**inputs(model)).logits, stock(**inputs(model)).logits)
    saved = []
    for each, folder in ((stock, tmp_path / "stock"), (model, tmp_path / "ours")):
        each.save_pretrained(folder)
        with safe_open(folder / "model.safetensors", "pt") as file:
            saved.append((file.keys(), (folder / "config.json").read_text()))
    assert saved[0] == saved[1]
    _, report = auto(name).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())


def survivals(model):
    return [gate.survival for gate in model.modules() if isinstance(gate, router.Gate)]


def test_the_rate_is_the_configs_by_default_also_after_another_was_given():
    model = zoo.add_layerdrop(build("bart"))
    assert survivals(model) == [0.6] * 3 + [0.8] * 3
    assert survivals(zoo.add_layerdrop(model, 0.5)) == [0.5] * 6
    assert survivals(zoo.add_layerdrop(model)) == [0.6] * 3 + [0.8] * 3
    assert survivals(zoo.add_layerdrop(build("wavlm"))) == [0.6] * 2  # Its first layer makes the position bias.
    with pytest.raises(zoo.InputError, match="has no LayerDrop rate"):
        zoo.add_layerdrop(build("gpt2"))
    with pytest.warns(UserWarning, match="rate is 0"):
        zoo.add_layerdrop(build("bart", own_layerdrop=False))


def test_copies_keep_the_routers_draw_and_not_the_models_own():
    model = zoo.add_layerdrop(build("wav2vec2"), 0)
    model.base_model.encoder.pos_conv_embed = nn.Identity()  # Its weight normalisation cannot be pickled.
    expected = model(**inputs(model)).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.config.layerdrop == 0.4
        assert all(torch.equal(twin(**inputs(model)).logits, expected) for _ in range(4))


def test_a_peft_model_converts_and_saves_its_adapter_alone(tmp_path):
    peft = pytest.importorskip("peft")
    model = zoo.add_layerdrop(peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM")), 0.5)
    with model.router.replay(dict(zip(model.router.sample(), (1, 0, 1), strict=True))):
        model(**inputs(model)).logits.sum().backward()
    assert {name.split(".")[4] for name, weight in model.named_parameters() if weight.grad is not None} == {"0", "2"}
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "adapter_model.safetensors", "pt") as file:
        assert {"lora" in key for key in list(file.keys())} == {True}


def test_what_cannot_be_converted_is_refused_and_left_alone():
    albert = transformers.AlbertModel(transformers.AlbertConfig(vocab_size=8, embedding_size=8, **ENCODER))
    for model, rate, message in [
        (albert, 0.1, "no list of transformer layers"),
        (nn.Linear(2, 2), 0.1, "takes a transformers model"),
        (build("wav2vec2"), 1, "rate must be"),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            zoo.add_layerdrop(model, rate)
        assert not survivals(model) and not hasattr(model, "router")


def test_the_counting_script_runs_what_it_converts():
    from scripts.count_transformers_models import RAN, outcome

    assert [outcome(name)[0] for name in ("gpt2", "hiera")] == [RAN, "refused"]


def test_only_add_layerdrop_needs_transformers():
    """`import zoo` alone loads nothing, so this takes the names that live beside the converter."""
    code = "import sys, zoo; zoo.add_layerdrop, zoo.add_stochastic_depth; print('transformers' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
