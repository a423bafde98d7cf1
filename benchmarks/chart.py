"""The chart: a panel for each case, a bar for each contender."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

from benchmarks.case import OURS
from benchmarks.report import number

_OURS, _PEER, _FLOOR = "#d9541e", "#5b7c99", "#c4c4c4"
_TITLE_ROWS = 2.2  # the height of a panel's title, in bars


def draw(cases: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [(case, rates) for case in cases if (rates := _rates(case))]
    if not panels:
        return
    columns: list[list[tuple]] = [[], []]
    heights = [0.0, 0.0]
    for case, rates in panels:
        side = heights.index(min(heights))
        columns[side].append((case, rates, heights[side]))
        heights[side] += len(rates) + _TITLE_ROWS

    total = max(heights) + 0.5
    figure = Figure(figsize=(13, 0.24 * total))
    for side, column in enumerate(columns):
        for case, rates, top in column:
            bottom = 1 - (top + _TITLE_ROWS + len(rates)) / total
            _panel(figure.add_axes((side / 2 + 0.24, bottom, 0.25, len(rates) / total)), rates)
            title = f"{textwrap.shorten(case['title'], 66, placeholder='...')} ({case['unit']}/s)"
            figure.text(side / 2 + 0.01, bottom + (len(rates) + 0.3) / total, title, size=9.5, weight="bold")
    figure.savefig(path, dpi=100)


def _rates(case: dict[str, Any]) -> dict[str, float]:
    return {name: result["rate"] for name, result in case["contenders"].items() if "rate" in result}


def _is_floor(name: str) -> bool:
    return name.lower().startswith("floor") or "(floor)" in name


def _panel(axes: Any, rates: dict[str, float]) -> None:
    # A floor far above every loader would flatten their bars, so its own is cut short and hatched.
    limit = 1.15 * max([rate for name, rate in rates.items() if not _is_floor(name)] or rates.values())
    for row, (name, rate) in enumerate(rates.items()):
        colour = _FLOOR if _is_floor(name) else _OURS if name.startswith(OURS) else _PEER
        length = min(rate, limit)
        axes.barh(row, length, 0.75, color=colour, edgecolor="white", hatch="//" if rate > limit else None)
        axes.text(length + 0.015 * limit, row, number(rate), va="center", size=8.5)
    axes.set_yticks(
        range(len(rates)), [textwrap.shorten(name, 50, placeholder="...") for name in rates], size=8.5
    )
    axes.set(xlim=(0, 1.25 * limit), ylim=(len(rates) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
