"""What the package tells a new user to type."""

import ast
import functools
import inspect
import re
import sys
import tomllib
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.support.optional import require

ROOT = Path(__file__).parents[2]


def texts(*patterns):
    return {path: path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}


def test_messages_name_the_packages_of_each_extra(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["dev"]
    used = re.findall(r'\brequire\(.*?, "(\w+)"\)', "".join(texts("flash_data/**/*.py").values()))
    assert set(used) == set(extras)
    monkeypatch.setitem(sys.modules, "faery", None)
    with pytest.raises(
        ModuleNotFoundError, match=r'`es` extra.*: pip install "numba>=[\d.]+" "faery>=[\d.]+"$'
    ):
        require("faery", "es")


def test_no_command_installs_the_project_by_its_bare_name():
    """It is not on PyPI, so that would fetch whatever someone else has put there."""
    bare = re.compile(r"(pip install|uv add)[^`#\n]*[ \"']flash[-_]data(?!\S* @)")
    assert bare.search('pip install -U "flash-data[s3]"') and not bare.search(
        'pip install "flash-data @ git+x"'
    )
    pages = texts("*.md", "docs/*.md", "configs/*", "examples/*.py", "flash_data/**/*.py")
    assert [path.name for path, text in pages.items() if bare.search(text)] == []


def test_the_names_and_keywords_in_coming_from_exist():
    def found(node):
        return functools.reduce(getattr, ast.unparse(node).split(".")[1:], fd)

    snippets = re.findall(r"`(fd\..*?)`", (ROOT / "docs" / "reference" / "coming-from.md").read_text())
    assert len(snippets) > 50
    for snippet in snippets:
        for node in ast.walk(ast.parse(snippet)):
            if isinstance(node, ast.Call):
                keywords = dict.fromkeys(keyword.arg for keyword in node.keywords)
                inspect.signature(found(node.func)).bind_partial(*node.args, **keywords)
            elif isinstance(node, ast.Attribute):
                found(node)
