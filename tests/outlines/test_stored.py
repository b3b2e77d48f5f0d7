"""What the first default search stored still opens. These files are never written again."""

import json
import shutil
from pathlib import Path

import torch
from torch import nn

import router
import zoo
from tests.training.jobs import summary, train_here

STORED = Path(__file__).with_name("stored_v1")


def test_a_convnet_its_supernet_and_a_users_own_network_give_their_logits():
    own = nn.Sequential(nn.Flatten(), router.Choice([nn.Identity(), nn.Linear(144, 2)]))
    models = {
        "model": zoo.create_model(STORED / "model"),
        "supernet": zoo.create_model(STORED / "supernet").export(0.03),
        "own": zoo.create_model(STORED / "own", model=own),
    }
    x = torch.linspace(-1, 1, 144).view(1, 1, 12, 12)
    for name, logits in json.loads((STORED / "logits.json").read_text()).items():
        torch.testing.assert_close(models[name].eval()(x), torch.tensor(logits), atol=1e-4, rtol=1e-4)


def test_a_plan_gives_its_outline_and_its_settings_to_a_new_run(shapes, tmp_path, monkeypatch, capsys):
    plan = json.loads(Path(shutil.copy(STORED / "plan.json", tmp_path)).read_text())
    monkeypatch.setattr("zoo.job.outlining.made_for", lambda *_: plan["made_for"])  # The data lay elsewhere.
    (tmp_path / "config.yaml").write_text("space: auto\nepochs: 1\nfinetune_epochs: 1\n")
    assert train_here("--config", tmp_path / "config.yaml", "--data", shapes, "--output", tmp_path / "run") == 0
    assert "The outline is that of the run" in capsys.readouterr().out
    found = summary(tmp_path / "run")
    assert (found["outline_network"], found["target_macs"]) == (plan["summary"]["outline_network"], 0.03)
