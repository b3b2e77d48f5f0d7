"""The router changes nothing in PyTorch until a model needs it, and names a private name that PyTorch has dropped."""

import ast
import re
from pathlib import Path

import pytest

from router import requirements
from tests.scripts import python

# Names that the router only offers or looks for, so that their absence breaks nothing. `test_private.py` has the last.
UNCHECKED = {
    "_ddp_params_and_buffers_to_ignore",
    "_in_backward_optimizers",
    "_set_static_graph",
    "_torchdynamo_disable",
}
AFRESH = """
import sys, torch, torch.distributed.checkpoint.state_dict as loading, torch.distributed.fsdp as fsdp
for name in [name for name in sys.modules if name.partition(".")[0] == "router"]:
    del sys.modules[name]
"""


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ClassDef) and node.bases:
            yield from (method.name for method in node.body if isinstance(method, ast.FunctionDef))
        elif isinstance(node, ast.Attribute | ast.Constant):
            yield str(node.attr if isinstance(node, ast.Attribute) else node.value)


def test_the_table_lists_every_private_name_in_use_and_no_other():
    files = Path(requirements.__file__).parent.rglob("*_internals.py")
    used = {name for path in files for name in private_names(path) if re.fullmatch(r"_[^\W_]\w*", name)}
    rows = [names for part in requirements._REQUIRED.values() for names in part.values()]
    assert {name for names in rows for name in re.split(r"[ |]", names) if name[0] == "_"} == used - UNCHECKED
    for part in requirements._REQUIRED:
        requirements.require(part)


@pytest.mark.parametrize(
    ("change", "then", "name"),
    [
        ("del torch._C._current_graph_task_id", "", "torch._C._current_graph_task_id"),
        ("del torch.nn.parallel.DistributedDataParallel._sync_final_model", "", "Parallel._sync_final_model"),
        ("del loading._get_fqns", "router.attach(router.Skip(torch.nn.Tanh(), 0.5))", "state_dict._get_fqns"),
        ("del fsdp.FSDPModule._get_fsdp_state", "router.shard(torch.nn.Linear(2, 2))", "FSDPModule._get_fsdp_state"),
    ],
)
def test_a_torch_that_lacks_a_name_is_refused_by_that_name(change, then, name):
    group = "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)"
    done = python("-c", "\n".join([AFRESH, group, change, "import router", "print('imported')", then]), check=False)
    assert re.search(f"ImportError: torch .* lacks .*{name}\\b.*, which the router needs", done.stderr)
    assert bool(done.stdout) == bool(then)


def test_an_attribute_of_instances_is_missed_once_no_code_uses_it():
    required = {"torch.nn.parallel:DistributedDataParallel.*": "_join_config _gone _lost|_comm_hooks"}
    assert requirements._all_lacking(required) == ["torch.nn.parallel.DistributedDataParallel._gone"]


def test_nothing_is_patched_until_a_model_needs_it():
    code = """
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
def changed(load=loading._load_model_state_dict, count=len(hooks)):
    guards = torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags
    print(loading._load_model_state_dict is not load, len(hooks) > count, not guards)
import router
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
router.distribute(router.attach(torch.nn.Linear(2, 2)))(torch.ones(2)).sum().backward()
changed()
model = router.attach(router.Choice([torch.nn.Linear(2, 2)]))
changed()
model(torch.ones(2))
changed()
"""
    assert python("-c", AFRESH + code).stdout == "False False False\nTrue False False\nTrue True False\n"
