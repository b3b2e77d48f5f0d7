"""Each private name of PyTorch that the router uses still means what `router/torch_internals.py` says."""

import ast
import copy
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from router import torch_internals as internals

from .twin import assert_same_everywhere


def test_no_other_file_uses_a_private_name_that_the_router_does_not_define():
    files = [path for path in Path(internals.__file__).parent.rglob("*.py") if not path.stem.endswith("_internals")]
    files = [path for path in files if path.parent.name != "integrations"]  # They extend their frameworks' classes.
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)} | {"_RUNTIME", "_replace"}
    defined.add("_exit")  # Python's own.
    defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    assert {name for name in used - defined if name.startswith("_") and not name.endswith("__")} == set()


@pytest.mark.parametrize(("decorator", "graphs"), [(internals.eager, 0), (internals.eager_frame, 1)])
def test_the_compiler_skips_what_is_marked(decorator, graphs):
    def callee(x):
        return x.sin()

    @decorator
    def marked(x):
        return callee(x.cos())

    seen = []
    torch.compiler.reset()
    torch.compile(lambda x: marked(x), backend=lambda graph, _: seen.append(graph.code) or graph)(torch.ones(1))
    assert len(seen) == graphs
    assert "cos" not in "".join(seen)


def test_the_compiler_can_be_carried_into_code_that_turned_it_off():
    seen = []

    @internals.eager
    def hidden(compiler, x):
        return internals.call_under(compiler, lambda x: x.sin(), x)

    @internals.eager_frame
    def outer(x):
        return hidden(internals.compiler(), x)

    torch.compiler.reset()
    torch.compile(lambda x: outer(x), backend=lambda graph, _: seen.append(graph.code) or graph)(torch.ones(1))
    assert ["sin" in code for code in seen] == [True]
    assert not internals.compiler()


def test_a_compiled_module_notices_that_its_weights_thaw():
    internals.guard_on_requires_grad()
    torch.compiler.reset()
    layer, call = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.compile(lambda m, x: m(x), backend="aot_eager")
    for trains in (False, False, False, True):
        call(layer.requires_grad_(trains), torch.ones(2, requires_grad=True)).sum().backward()
        assert (layer[0].weight.grad is not None) == trains


def test_the_engine_says_where_a_backward_is():
    x, seen = torch.ones(1, requires_grad=True), []
    number = internals.next_node_number()
    y, other = x.sin(), x.cos()

    def note(_):
        runs = internals.will_run(y.grad_fn), internals.will_run(other.grad_fn)
        seen.append((internals.backward_id(), internals.backward_accumulates(), internals.running_node_number(), runs))

    y.register_hook(note)
    y.sum().backward(retain_graph=True)
    torch.autograd.grad(y.sum(), x)
    assert [entry[1:] for entry in seen] == [(True, number, (True, False)), (False, number, (True, False))]
    assert len({-1, seen[0][0], seen[1][0]}) == 3
    assert not internals.in_backward()
    assert internals.running_node_number() is None


@pytest.mark.parametrize("last", [False, True])
def test_a_node_can_be_made_to_run_last(last):
    x, order = torch.ones(1, requires_grad=True).exp(), []
    early, late = x.sin(), x.cos()
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    if last:
        internals.run_last(late.grad_fn)
    (early + late).backward()
    assert order[-1] == ("late" if last else "early")


def test_a_reentrant_checkpoints_first_run_differs_from_no_grad():
    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not internals.in_function_forward()
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(internals.in_function_forward()) or x.sin(), x, use_reentrant=True).backward()
    assert seen == [True, False]


@pytest.mark.ranks(2)
def test_after_backward_waits_for_the_outermost_pass_and_for_ddp():
    class Model(nn.Linear):
        def forward(self, x):
            assert internals.active_ddp() is ddp
            return checkpoint(inner, super().forward(x), use_reentrant=True)

    def inner(x):
        if internals.in_backward():
            internals.after_backward(lambda: seen.append(ddp.module.weight.grad.item()))
        return x * 1

    ddp, seen = DDP(Model(1, 1)), []
    ddp(torch.full((1,), 1.0 + dist.get_rank())).backward()
    assert seen == [1.5]
    assert internals.active_ddp() is None


def test_the_version_counts_changes_in_place():
    x = torch.zeros(1)
    assert internals.version(x) < internals.version(x.add_(1))


def test_a_tensor_owns_its_memory_until_another_shares_it():
    tensor = torch.ones(2)
    assert internals.owns_memory(tensor)
    alias = tensor.detach()
    assert not internals.owns_memory(alias)


def test_later_nodes_have_higher_numbers():
    first = torch.ones(1, requires_grad=True).sin()
    assert internals.node_number(first.grad_fn) < internals.node_number(first.cos().grad_fn)


def test_what_ddp_is_to_ignore_and_what_steps_in_backward_are_marked():
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = nn.Linear(1, 1)
    assert not internals.ignored_names(model)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert internals.ignored_names(model) == {"bias"}
    _apply_optimizer_in_backward(torch.optim.SGD, [model.weight], {})
    assert [internals.is_stepped_in_backward(parameter) for parameter in model.parameters()] == [True, False]


def test_the_fast_walks_agree_with_the_public_ones():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(norm := nn.BatchNorm1d(2)))
    assert set(internals.modules_of([model])) == set(model.modules())
    assert set(internals.parameters_of([model])) == set(model.parameters())
    internals.own_buffers(norm)["running_mean"] = mean = torch.ones(2)
    assert norm.running_mean is mean


@pytest.mark.ranks(2)
def test_the_group_tells_its_timeout():
    assert (
        internals.timeout_of(dist.new_group(timeout=timedelta(seconds=77)), torch.device("cpu")).total_seconds() == 77
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("throws", [False, True])
def test_join_shows_its_settings_and_the_rank_whose_weights_it_kept(throws):
    ddp, sources = DDP(nn.Linear(1, 1)), []
    internals.after_join(ddp, lambda _, source: sources.append(source))
    assert not internals.joining(ddp)
    with Join([ddp], throw_on_early_termination=throws):
        assert (internals.joining(ddp), internals.join_throws(ddp)) == (True, throws)
        for _ in range(1 if throws else 2 - dist.get_rank()):
            ddp(torch.ones(1)).backward()
    assert sources == [1 if throws else 0]


@pytest.mark.ranks(2)
def test_the_first_static_step_can_be_finished_from_outside_and_only_once():
    class Model(nn.Linear):
        def forward(self, x):
            assert internals.take_over_first_step(ddp)
            ddp.reducer.prepare_for_backward([])
            super().forward(x).backward()
            assert self.weight.grad.item() == 1 + dist.get_rank()
            internals.finish_first_step(ddp)
            ddp.reducer._delay_all_reduce()

    ddp = DDP(Model(1, 1), static_graph=True)
    ddp(torch.full((1,), 1.0 + dist.get_rank()))
    assert ddp.module.weight.grad.item() == 1.5
    assert isinstance(ddp.reducer, dist.Reducer)
    assert internals.take_over_first_step(copy.deepcopy(ddp))
    (used := DDP(nn.Linear(1, 1), static_graph=True))(torch.ones(1)).backward()
    assert not internals.take_over_first_step(used)


@pytest.mark.ranks(2)
def test_ddp_tells_its_parameters_and_its_hooks():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    ddp = DDP(model)
    ddp.register_comm_hook("state", allreduce_hook)
    model.bias.requires_grad_(True), model.weight.requires_grad_(False)
    assert list(map(id, internals.reduced_parameters(ddp))) == [id(model.weight)]
    assert internals.comm_hooks(ddp) == [(allreduce_hook, "state")]


@pytest.mark.ranks(2)
def test_ddp_shows_whether_it_waits_for_gradients():
    ddp = DDP(nn.Linear(1, 1))
    ddp(torch.ones(1))
    ddp.module.weight.sum().backward()
    assert internals.is_reducing(ddp)
    ddp.module.bias.sum().backward()
    assert not internals.is_reducing(ddp)


@pytest.mark.ranks(2)
def test_bare_ddp_broadcasts_the_weights_and_has_no_reducer():
    bare = copy.deepcopy(internals.BareDDP(nn.Linear(2, 2)))
    assert not hasattr(bare, "reducer")
    assert_same_everywhere(bare.module.weight.tolist())
    with bare.running():
        assert internals.active_ddp() is bare


@pytest.mark.ranks(2)
def test_fsdp_marks_the_modules_that_it_manages():
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    first = partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    for shard in (first, partial(fsdp.fully_shard, mesh=init_device_mesh("cpu", (2,)))):
        model = nn.Sequential(nn.Linear(2, 2))
        assert not internals.is_sharded(model[0])
        shard(model)
        assert internals.is_sharded(model[0])
