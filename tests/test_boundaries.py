"""Modules talk to each other one way, through names without an underscore, and classes stay what they are."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

import flash_data as fd

# Other libraries' private names that happen to be spelled like ours.
FOREIGN = {
    ("threads.py", "_threads"),
    ("network.py", "_timeout"),
    ("pipeline.py", "_op"),
    ("indexed.py", "_indices"),
    ("freshness.py", "_version"),
}


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse(path.read_text()) for path in Path(fd.__file__).parent.rglob("*.py")}


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif ast.unparse(node.value) == "self":
                yield node.attr


def reached_for(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("flash_data"):
            yield from (alias.name for alias in node.names)


def test_no_module_reaches_for_anothers_underscored_names(trees):
    own = {path: set(defined(tree)) for path, tree in trees.items()}
    private = {name for names in own.values() for name in names if name[0] == "_" and name[:2] != "__"}
    found = {
        (path.name, name)
        for path, tree in trees.items()
        for name in private & set(reached_for(tree)) - own[path]
    }
    assert {
        entry for entry in found - FOREIGN if entry[1] not in ("_fields", "_make")
    } == set()  # namedtuple's


def test_no_modules_import_each_other_in_a_circle():
    """Imports for typing and those inside functions count too."""
    graph = grimp.build_graph("flash_data", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the circle


def test_no_object_changes_its_class(trees):
    stores = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    assert not any(node.attr == "__class__" and isinstance(node.ctx, ast.Store) for node in stores)
