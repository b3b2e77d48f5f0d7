"""The manual's snippets run, its commands parse, its links hold, and its API reference is current."""

import ast
import builtins
import pkgutil
import re
import symtable

import pytest

from scripts import make_api
from tests.manual import PAGES, blocks, is_command, refusal_of
from tests.ranks import ROOT
from tests.scripts import python, torchrun

TUTORIAL = ROOT / "docs" / "tutorial-ddp.md"
# A snippet that downloads, opens the reader's own files, or trains for minutes is only read.
NEEDS_MORE = re.compile(r"pretrained|hf-hub|torch\.hub|https?:|~/|RUN\b|runs/|weights=|\.onnx\"|zoo\.search\(|cuda")
IN_A_GROUP = "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)\n"


def is_self_contained(code):
    """Whether it imports or defines every name that it uses."""
    try:
        tables, used = [top := symtable.symtable(code, "snippet", "exec")], set()
    except SyntaxError:
        assert not code.startswith(("import ", "from ")), code  # Only an excerpt may be no program.
        return False
    for table in tables:
        tables += table.get_children()
        used |= {name.get_name() for name in table.get_symbols() if name.is_global() and name.is_referenced()}
    defined = {name.get_name() for name in top.get_symbols() if name.is_assigned() or name.is_imported()}
    has_gap = any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(ast.parse(code)))
    return used <= defined | set(dir(builtins)) and not has_gap


def runnable(page):
    found = [] if page == TUTORIAL else blocks(page, "python")
    return [code for code in found if is_self_contained(code) and not NEEDS_MORE.search(code)]


def assert_learns(printed):
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d{3})", printed)]
    assert len(losses) == 2
    assert max(losses) < 0.35  # Guessing gives 0.69.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_use_names_that_exist_and_run_if_they_can(page, tmp_path):
    for name in re.findall(r"(?<![\w./])(?:zoo|router)(?:\.\w+)+(?=\()", "".join(blocks(page, "python"))):
        assert callable(pkgutil.resolve_name(name)), name
    for code in runnable(page):
        if "init_process_group" not in code:
            python("-c", IN_A_GROUP * bool(re.search("distribute|shard", code)) + code, cwd=tmp_path)
        elif "loss" in (printed := torchrun("-c", code, cwd=tmp_path).stdout):
            assert_learns(printed)


def test_the_routers_page_has_snippets_that_run():
    assert len(runnable(ROOT / "docs" / "router.md")) == 3


def test_the_tutorials_script_hangs_and_then_trains_after_each_change():
    (code,) = blocks(TUTORIAL, "python")
    hung = torchrun("-c", code.replace("seconds=20", "seconds=5"), check=False)
    assert re.search(r"Timed out waiting 5000ms", hung.stderr) and not hung.stdout
    for number, diff in enumerate(blocks(TUTORIAL, "diff")):
        for old, new in re.findall(r"^-(.*\n)((?:\+.*\n)+)", diff, re.MULTILINE):
            assert code.count(f"\n{old}") == 1
            code = code.replace(f"\n{old}", "\n" + re.sub(r"^\+", "", new, flags=re.MULTILINE))
        assert_learns(printed := torchrun("-c", code).stdout)
        assert len(set(re.findall(r"route \{.*?\}", printed))) == min(number, 1)
    assert number == 2


def test_every_command_parses_and_names_files_that_exist():
    shell = "".join(text for page in PAGES for text in blocks(page, "bash", "sh")).replace("\\\n", "")
    commands = list(filter(is_command, shell.splitlines()))
    assert len(commands) > 15
    assert {line: refusal for line in commands if (refusal := refusal_of(line))} == {}
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"(?<![\w/])(?:examples|benchmarks|scripts|tests|router|zoo)/[\w/]*[a-z]\w*\.py", text)
    modules = [name.replace(".", "/") for name in re.findall(r"-m ((?:benchmarks|scripts|router)[\w.]*\w)", text)]
    paths += [f"{name}/__main__.py" if (ROOT / name).is_dir() else f"{name}.py" for name in modules]
    assert [path for path in paths if not (ROOT / path).exists() and "NAME" not in path] == []


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "run: python -m scripts.make_api"


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
