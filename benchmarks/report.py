"""Results as Markdown, for the terminal and for the marked parts of docs/benchmarks.md."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.case import OURS

MAIN_CASES = (
    *("torchvision-recipe", "deit-recipe", "dino-recipe", "rt-detr-recipe", "large-scale-jitter", "mosaic"),
    *("segmentation", "small-samples", "event-sequences", "episodes-state", "episodes-84", "episodes-640"),
)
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
    unit, contenders = case["unit"], case["contenders"]
    columns = ["loader", f"{unit}/s", "first row's rate over it", "slowest to fastest run", "CPU time each"]
    first = next(iter(contenders.values()), {}).get("rate")
    rows = (_contender_row(name, result, first) for name, result in contenders.items())
    parts = [f"### {case['title']}", case["note"], table([*columns, "first batch", "peak memory"], rows)]
    if any(result.get("busy") for result in contenders.values()):
        parts.append(_BUSY)
    return "\n\n".join(filter(None, parts))


def study_section(study: dict[str, Any]) -> str:
    parts = [f"### {study['title']}", study["note"]]
    if "failed" in study:
        parts.append(f"Failed: {_code(study['failed'])}")
    else:
        parts.append(table(study["columns"], study["rows"]))
    if study.get("busy"):
        parts.append(_BUSY)
    return "\n\n".join(filter(None, parts))


def summary(results: dict[str, Any]) -> str:
    """Our rate in each of the main cases, and how it compares with the fastest other loaders."""
    rows = []
    for case in _main_cases(results):
        anchor = re.sub(r"[^\w -]", "", case["title"].lower()).replace(" ", "-")
        rows.append([f"[{case['title']}](#{anchor})", *_rate_and_ratios(case)])
    return table(["work", "flash_data", "how many times as fast as others"], rows) if rows else ""


def headlines(results: dict[str, Any]) -> str:
    """For the README: the cases whose first epoch was measured too."""
    firsts = {title: rates for title, *rates in results["studies"].get("first-epoch", {}).get("rows", [])}
    rows = []
    for case in (case for case in _main_cases(results) if case["title"] in firsts):
        rate, ratios = _rate_and_ratios(case)
        rows.append([case["title"], rate, *firsts[case["title"]], ratios])
    columns = [
        "recipe",
        "flash_data",
        "first epoch",
        "with a cold page cache",
        "how many times as fast as others",
    ]
    return table(columns, rows) if rows else ""


def _main_cases(results: dict[str, Any]) -> list[dict[str, Any]]:
    cases = (results["cases"][name] for name in MAIN_CASES if name in results["cases"])
    return [case for case in cases if "rate" in case["contenders"].get(OURS, {})]


def _rate_and_ratios(case: dict[str, Any]) -> list[str]:
    rates = {name: result["rate"] for name, result in case["contenders"].items() if "rate" in result}
    peers = sorted((n for n in rates if not n.startswith((OURS, "floor"))), key=lambda n: -rates[n])[:3]
    ratios = "; ".join(f"{number(rates[OURS] / rates[name])}x {name}" for name in peers)
    return [f"{number(rates[OURS])} {case['unit']}/s", ratios]


def targets_table(results: dict[str, Any]) -> str:
    """For the terminal: the ratios that the project aims for are no concern of the docs."""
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
        "summary": summary(results),
        "headlines": headlines(results),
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


def _contender_row(name: str, result: dict[str, Any], first: float | None) -> list[str]:
    if "rate" not in result:
        state, reason = next(iter(result.items()))
        return [name, f"{state}: {_code(reason)}", "", "", "", "", ""]
    rates = result["rates"]
    return [
        name,
        number(result["rate"]),
        f"{number(first / result['rate'])}x" if first else "",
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
