"""What a study is made of."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.catalogue import find_case
from benchmarks.figures import BUSY
from benchmarks.process import JobFailed, Turn
from benchmarks.runner import Runner, warm_page_cache, without_paths


@dataclass(frozen=True)
class Check:
    what: str
    measured: str
    target: str
    met: bool


@dataclass(frozen=True)
class Findings:
    """A table for the docs, and the targets it decides. `turns` tell whether the machine was quiet."""

    columns: list[str]
    rows: list[list[str]]
    turns: list[Turn]
    checks: list[Check] = field(default_factory=list)
    remark: str = ""


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    note: str
    measure: Callable[[Runner], Findings]

    def run(self, runner: Runner) -> dict[str, Any]:
        """The study's entry in results.json."""
        entry = {"title": self.title, "note": self.note}
        try:
            found = self.measure(runner)
        except JobFailed as error:
            return {**entry, "failed": without_paths(str(error))}
        capacity = (os.cpu_count() or 1) * sum(turn.seconds for turn in found.turns)
        return {
            **entry,
            "note": f"{self.note} {found.remark}".strip(),
            "columns": found.columns,
            "rows": found.rows,
            "checks": [asdict(check) for check in found.checks],
            "busy": sum(turn.other_cpu for turn in found.turns) / capacity > BUSY,
        }


def photos_of(runner: Runner, case: str) -> Path:
    """The data of one of the image cases, in the page cache."""
    module = "recipes" if case.endswith("recipe") else "images"
    folder = runner.data(module, find_case(module, case))
    warm_page_cache(folder)
    return folder
