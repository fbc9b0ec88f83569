"""The manual's Python and shell blocks run, a page at a time and in order, and its links lead somewhere.

A block under the line `<!-- not run: reason -->` is only compiled or parsed.
"""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest

import netslim
from netslim import api
from netslim.cli import main
from netslim.cli.options import COMMANDS
from netslim.cli.parser import parse

from . import stand_ins

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(<!-- not run: .+ -->\s+)?```(python|sh)\n((?s:.*?))^```", re.MULTILINE)
LIMITS = {
    "compress": {"minutes": 0.005},
    "train": {"epochs": 2, "batch_size": 16},
    "distill": {"epochs": 1},
    "prune": {"samples": 32},
    "export": {"samples": 16},
    "benchmark": {"seconds": 0.02},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def limited(verb, limits):
    def call(*args, **kwargs):
        positional = dict(zip(inspect.signature(verb).parameters, args, strict=False))
        return verb(**positional | kwargs | limits)

    return call


def commands(block):
    """The words after `netslim` in each line that starts it."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["netslim"] or (words[:1] == ["torchrun"] and "netslim" in words):
            yield words[words.index("netslim") + 1 :]


@pytest.fixture(scope="module")
def provide(tmp_path_factory):
    """Copies the stand-in files that a block names into the current folder, unless the page has made them."""
    store = tmp_path_factory.mktemp("stand-ins")

    def copy(block):
        for name, write in stand_ins.FILES.items():
            if re.search(rf"(?<![\w/-]){re.escape(name)}(?![\w-])", block) and not Path(name).exists():
                if not (store / name).exists():
                    (store / name).mkdir()
                    write(store / name / name)
                shutil.copytree(store / name, ".", dirs_exist_ok=True)

    return copy


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_snippets_run(page, provide, tmp_path, monkeypatch):
    names = stand_ins.names()
    monkeypatch.chdir(tmp_path)
    for verb, limits in LIMITS.items():
        monkeypatch.setattr(api, verb, limited(getattr(api, verb), limits))
    for unrun, language, block in BLOCK.findall(page.read_text("utf-8")):
        if not unrun:
            provide(block)
        if language == "python":
            code = compile(block, f"<{page.name}>", "exec")
            if not unrun:
                exec(code, names)
        for words in commands(block) if language == "sh" else ():
            if parse(words)["command"] != "demo" and not unrun:  # the demo has a test of its own
                assert main(words) == 0, shlex.join(words)


@each_page
def test_links_and_scripts_exist(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
    for script in re.findall(r"python ((?:benchmarks|examples)/[\w/]+\.py)", text):
        assert (ROOT / script).is_file(), script


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("verb", sorted(set(COMMANDS) - {"demo"}))
def test_the_reference_has_each_verbs_parameters(verb):
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    (listed,) = re.findall(rf"^{verb}\((.*?)\)$", reference, re.MULTILINE | re.DOTALL)
    parameters = inspect.signature(getattr(netslim, verb)).parameters.values()
    expected = [str(each.replace(annotation=each.empty)).replace("'", '"') for each in parameters]
    assert " ".join(listed.split()).replace(" *,", "") == ", ".join(expected)
