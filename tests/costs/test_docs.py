import re
from pathlib import Path

from zoo.models.architecture import CANDIDATES


def test_the_programs_of_the_page_on_costs_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "costs.md").read_text()
    try:
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    finally:
        CANDIDATES.clear()
    assert "{'width': 1, 'depth': 1}" in capsys.readouterr().out
