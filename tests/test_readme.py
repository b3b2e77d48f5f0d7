"""The README's training loop runs as it is printed, and the manual's links hold."""

import re

from tests.ranks import ROOT
from tests.scripts import torchrun


def test_the_complete_loop_learns_on_two_ranks(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (loop,) = [block for block in blocks if "init_process_group" in block]
    (tmp_path / "loop.py").write_text(loop)
    printed = torchrun("loop.py", cwd=tmp_path).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d{3})", printed)]
    assert len(losses) == 2
    assert max(losses) < 0.35  # Guessing gives 0.69.


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
