"""Runs the benchmarks, and writes benchmarks/results.json and the figures in the docs and the README."""

from __future__ import annotations

import argparse
import dataclasses
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import catalogue, chart, native, photos, report, results
from benchmarks.case import OURS, TWIN, Case, Target
from benchmarks.environments import BESIDE, MAIN, ROOT, beside
from benchmarks.runner import Runner
from benchmarks.studies import STUDIES, Study

_PAGE = ROOT / "docs" / "benchmarks.md"
_AS_FAST = 0.95
_CHARTED = (
    "torchvision-recipe",
    "deit-recipe",
    "dino-recipe",
    "rt-detr-recipe",
    "event-sequences",
    "episodes-84",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="cases, studies or groups, as --list shows them")
    add("--photos", type=Path, metavar="FOLDER", help="real JPEGs for the recipes, in COCO's layout")
    add("--contenders", nargs="+", metavar="TEXT", help="only those with this in their names; saves nothing")
    add("--beside", type=Path, metavar="CHECKOUT", help="race against this built checkout; saves nothing")
    add("--quick", action="store_true", help="one short run each, to see that it works; saves nothing")
    add("--no-save", action="store_true", help="only print the figures")
    add("--no-install", action="store_true", help="show absent peers as missing instead of installing them")
    add("--runs", type=int, default=Runner.runs, help="timed runs of each contender (default: %(default)s)")
    add("--seconds", type=float, default=Runner.seconds, help="the length of a run (default: %(default)s)")
    add("--timeout", type=float, default=Runner.timeout, help="when a contender hangs (default: %(default)s)")
    add("--cores", type=int, help="cores, and so workers, for each contender (default: all)")
    add("--fresh-data", action="store_true", help="make the data again")
    add("--prepare", action="store_true", help="install the peers and make the data, but measure nothing")
    add("--report", action="store_true", help="only rewrite the docs from results.json")
    add("--list", action="store_true", help="only list the cases and studies")
    return parser


def _all_cases(problems: list[str]) -> list[tuple[str, Case]]:
    found = []
    for module in catalogue.modules():
        try:
            found += [(module, case) for case in catalogue.cases_of(module)]
        except Exception:
            traceback.print_exc()
            problems.append(f"benchmarks.cases.{module} cannot be imported")
    return found


def _with_contenders(case: Case, texts: list[str]) -> Case:
    kept = [c for c in case.contenders if any(text.lower() in c.name.lower() for text in texts)]
    return dataclasses.replace(case, contenders=kept)


def _beside_itself(case: Case) -> Case:
    ours = [c for c in case.contenders if c.name.startswith(OURS) and c.env == MAIN]
    twins = [dataclasses.replace(c, name=c.name + TWIN, env=BESIDE) for c in ours]
    targets = [Target(twin.name, _AS_FAST, c.name) for c, twin in zip(ours, twins, strict=True)]
    return dataclasses.replace(case, contenders=[*ours, *twins], targets=targets)


def _write_docs(cases: list[tuple[str, Case]]) -> None:
    """Entries come in the catalogue's order, and those of cases that no longer exist are left out."""
    saved = results.load()
    order = {"cases": [case.name for _, case in cases], "studies": [study.name for study in STUDIES]}
    shown = {kind: {n: saved[kind][n] for n in names if n in saved[kind]} for kind, names in order.items()}
    for page in (_PAGE, ROOT / "README.md"):
        page.write_text(report.rewrite(page.read_text(encoding="utf-8"), shown), encoding="utf-8")
    chart.draw(
        [shown["cases"][name] for name in _CHARTED if name in shown["cases"]], _PAGE.with_suffix(".png")
    )


def _measure(
    runner: Runner, cases: list[tuple[str, Case]], studies: list[Study], save: bool, problems: list[str]
) -> None:
    for module, case in cases:
        print(f"[{time.strftime('%X')}] {case.name}", flush=True)
        entry = runner.run(module, case)
        print(
            report.case_section(entry),
            report.targets_table({"cases": {"": entry}, "studies": {}}),
            sep="\n\n",
            end="\n\n",
            flush=True,
        )
        problems += [
            f"{case.name}: {n}: {r['failed']}" for n, r in entry["contenders"].items() if "failed" in r
        ]
        if save:
            conditions = results.conditions(runner, (contender.env for contender in case.contenders))
            results.merge("cases", case.name, {**entry, "conditions": conditions})
    for study in studies:
        print(f"[{time.strftime('%X')}] {study.name}", flush=True)
        entry = study.run(runner)
        print(
            report.study_section(entry),
            report.targets_table({"cases": {}, "studies": {"": entry}}),
            sep="\n\n",
            end="\n\n",
            flush=True,
        )
        if "failed" in entry:
            problems.append(f"{study.name}: {entry['failed']}")
        if save:
            results.merge("studies", study.name, {**entry, "conditions": results.conditions(runner, [])})


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, to pin processes and to read their memory")
    cpus = sorted(os.sched_getaffinity(0))
    if options.cores is not None and not 1 <= options.cores <= len(cpus):
        parser.error(f"--cores must be from 1 to {len(cpus)}")
    if min(options.runs, options.seconds, options.timeout) <= 0:
        parser.error("--runs, --seconds and --timeout must be positive")

    if options.photos:
        os.environ[photos.GIVEN] = str(options.photos.resolve())
        if not photos.given_files():
            parser.error(f"--photos: there is no JPEG file under {options.photos}")

    problems: list[str] = []
    everything = _all_cases(problems)
    entries = [*everything, *(("studies", study) for study in STUDIES)]
    if options.list:
        print(report.table(["group", "name", "title"], ([group, e.name, e.title] for group, e in entries)))
        return 0
    known = {name for group, entry in entries for name in (group, entry.name)}
    if unknown := set(options.only or ()) - known:
        parser.error(f"no case is called {', '.join(sorted(unknown))}; see --list")
    # A name means the case where there is one, and else the group.
    wanted = set(options.only or known)
    groups = wanted - {entry.name for _, entry in entries}
    cases = [(module, case) for module, case in everything if case.name in wanted or module in groups]
    studies = [study for study in STUDIES if study.name in wanted or "studies" in groups]
    if options.contenders:
        narrowed = [(module, _with_contenders(case, options.contenders)) for module, case in cases]
        cases, studies = [(module, case) for module, case in narrowed if case.contenders], []
        if not cases:
            parser.error("no contender of these cases has such a name")

    if options.beside:
        native.require(options.beside.resolve())
    if not options.report:
        native.build(ROOT)

    runs, seconds = (1, 0.5) if options.quick else (options.runs, options.seconds)
    runner = Runner(cpus[: options.cores], runs, seconds, options.timeout, install=not options.no_install)
    if options.beside:
        runner.environments[BESIDE] = beside(options.beside)
        cases, studies = [(module, _beside_itself(case)) for module, case in cases if not case.gpu], []
    save = not (options.beside or options.quick or options.no_save or options.contenders or options.prepare)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that stopped contenders are ended too
    if options.fresh_data:
        for _, case in cases:
            runner.forget_data(case)
    if options.prepare:
        for module, case in cases:
            for name, absent in runner.prepare(module, case).items():
                print(f"{case.name}: {name}: {absent}")
                problems += [f"{case.name}: {name}"] * ("failed" in absent)
    elif not options.report:
        _measure(runner, cases, studies, save, problems)
    if save:
        _write_docs(everything)
    for problem in problems:
        print(f"Failed: {problem} (logs are in .bench/logs)", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
