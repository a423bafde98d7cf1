"""Results as Markdown, for the terminal and for the marked parts of docs/benchmarks.md."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.case import OURS

_NOT_MEASURED = "Not measured yet: run `make bench`."
_BUSY = "Other programs were using the machine during these runs, so the figures are not to be trusted."


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    if not value:
        return "0"
    value = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e9)} ns"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def case_section(case: dict[str, Any]) -> str:
    unit = case["unit"]
    columns = ["loader", f"{unit}/s", "slowest to fastest run", "CPU time each", "first batch", "peak memory"]
    parts = [f"### {case['title']}", case["note"]]
    parts.append(table(columns, (_contender_row(*item) for item in case["contenders"].items())))
    if case["targets"]:
        parts.append(table(["comparison", "ratio", "target", "result"], map(_target_row, case["targets"])))
    if any(result.get("busy") for result in case["contenders"].values()):
        parts.append(_BUSY)
    return "\n\n".join(filter(None, parts))


def study_section(study: dict[str, Any]) -> str:
    parts = [f"### {study['title']}", study["note"]]
    if "failed" in study:
        parts.append(f"Failed: {_code(study['failed'])}")
    else:
        parts.append(table(study["columns"], study["rows"]))
    if study.get("checks"):
        parts.append(table(["what", "measured", "target", "result"], map(_check_row, study["checks"])))
    if study.get("busy"):
        parts.append(_BUSY)
    return "\n\n".join(filter(None, parts))


def targets_table(results: dict[str, Any]) -> str:
    rows = [[c["title"], *_target_row(target)] for c in results["cases"].values() for target in c["targets"]]
    rows += [
        [s["title"], *_check_row(check)] for s in results["studies"].values() for check in s.get("checks", [])
    ]
    if not rows:
        return ""
    met = sum(row[-1] == _verdict(True) for row in rows)
    listing = table(["case", "comparison", "measured", "target", "result"], rows)
    return f"{met} of {len(rows)} targets are met.\n\n{listing}"


def rewrite(page: str, results: dict[str, Any]) -> str:
    """The page with fresh text between each `<!-- results: NAME -->` and `<!-- end of results -->`."""
    blocks = {
        "conditions": _conditions(results),
        "targets": targets_table(results),
        "chart": "![Each loader's rate in the main cases](benchmarks.png)" if results["cases"] else "",
        "cases": "\n\n".join(map(case_section, results["cases"].values())),
        "studies": "\n\n".join(map(study_section, results["studies"].values())),
    }
    return re.sub(
        r"(<!-- results: (\w+) -->\n).*?(<!-- end of results -->)",
        lambda match: f"{match[1]}\n{blocks[match[2]] or _NOT_MEASURED}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


def _conditions(results: dict[str, Any]) -> str:
    entries = {**results["cases"], **results["studies"]}
    groups: dict[str, list[str]] = {}
    versions: dict[str, set[str]] = {}
    for entry in entries.values():
        setting = "{date}, on {hardware}; {runs} runs of {seconds:g} s".format(**entry["conditions"])
        groups.setdefault(setting, []).append(entry["title"])
        for name, version in entry["conditions"]["versions"].items():
            versions.setdefault(name, set()).add(version)
    lines = [
        f"Measured on {setting}" + (f": {'; '.join(titles)}." if len(groups) > 1 else ".")
        for setting, titles in groups.items()
    ]
    listing = ", ".join(f"{name} {' and '.join(sorted(found))}" for name, found in versions.items())
    return "\n\n".join([*lines, f"Versions: {listing}."]) if lines else ""


def _contender_row(name: str, result: dict[str, Any]) -> list[str]:
    if "rate" not in result:
        state, reason = next(iter(result.items()))
        return [name, f"{state}: {_code(reason)}", "", "", "", ""]
    rates = result["rates"]
    return [
        name,
        number(result["rate"]),
        f"{number(min(rates))} to {number(max(rates))}" if len(rates) > 1 else "one run",
        duration(result["cpu_per_sample"]),
        f"{result['first_batch']:.2f} s",
        megabytes(result["peak_memory"]),
    ]


def _target_row(target: dict[str, Any]) -> list[str]:
    comparison = f"{'' if target['ours'] == OURS else target['ours'] + ' '}against {target['peer']}"
    ratio = "" if target["ratio"] is None else f"{number(target['ratio'])}x"
    return [comparison, ratio, f"{target['target']:.3g}x", _verdict(target["met"])]


def _check_row(check: dict[str, Any]) -> list[str]:
    return [check["what"], check["measured"], check["target"], _verdict(check["met"])]


def _verdict(met: bool | None) -> str:
    return {True: "met", False: "**missed**", None: "not measured"}[met]


def _code(text: str) -> str:
    return "`" + text.replace("`", "'") + "`"
