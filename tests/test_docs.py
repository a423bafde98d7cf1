"""Runs the Python in the docs, a page at a time, and checks their links."""

import re
import sys
import types
from pathlib import Path

import pytest

from flash_data.sources import OPENERS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE = re.compile(r"^```python\n(.*?)^```|^<!-- setup\n(.*?)^-->", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(page.read_text())], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    openers = list(OPENERS)
    request.addfinalizer(lambda: OPENERS.__setitem__(slice(None), openers))  # a page may register a format
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # so that the page's classes pickle
    text = page.read_text()
    for block in CODE.finditer(text):
        padding = "\n" * (text.count("\n", 0, block.start()) + 1)  # tracebacks show the page's own lines
        exec(compile(padding + (block[1] or block[2]), str(page), "exec"), vars(module))
    assert any(not name.startswith("__") for name in vars(module))
    vars(module).clear()  # ends the page's loaders


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
