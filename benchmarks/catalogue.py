"""Finds the cases in `benchmarks.cases`."""

from __future__ import annotations

import importlib
import pkgutil

from benchmarks import cases
from benchmarks.case import Case

_FIRST = ["recipes", "images", "formats", "shards", "foreign", "map_style", "tables", "dali", "pack"]


def modules() -> list[str]:
    """The modules' names, in the order of the docs."""
    names = sorted(module.name for module in pkgutil.iter_modules(cases.__path__))
    return [name for name in _FIRST if name in names] + [name for name in names if name not in _FIRST]


def cases_of(module: str) -> list[Case]:
    return getattr(importlib.import_module(f"{cases.__name__}.{module}"), "CASES", [])


def find_case(module: str, name: str) -> Case:
    return next(case for case in cases_of(module) if case.name == name)
