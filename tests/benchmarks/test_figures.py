import itertools
import json

import pytest

from benchmarks import chart, report, results
from benchmarks.case import OURS, Target
from benchmarks.environments import ROOT
from benchmarks.figures import Run, consume, judge, rounds, summarize
from benchmarks.runner import without_paths


def test_rounds_hold_a_batch_from_each_worker_and_end_with_the_epoch():
    counts = rounds(lambda: [8, 8, 8, 8, 3], workers=2)
    assert list(itertools.islice(counts, 6)) == [16, 16, 3, 16, 16, 3]


def test_an_empty_epoch_is_an_error_and_not_an_endless_loop():
    with pytest.raises(RuntimeError, match="no samples"):
        next(rounds(list, workers=2))


def test_consecutive_runs_count_each_batch_once():
    counts, clock = iter([1, 2, 4, 8, 16, 32]), itertools.count().__next__
    assert [consume(counts, 2.5, clock), consume(counts, 1.5, clock)] == [7, 24]


def test_rate_and_cpu_time_are_medians():
    runs = [Run(100, 1, cpu=2), Run(600, 2, cpu=3), Run(300, 2, cpu=3, other_cpu=0.9)]
    assert summarize(runs, machine_cores=2) == {
        "rate": 150,
        "rates": [100, 300, 150],
        "cpu_per_sample": 0.01,
        "busy": False,
    }
    assert summarize([Run(100, 1, cpu=1, other_cpu=0.3)], machine_cores=2)["busy"]


@pytest.mark.parametrize(
    ("peer", "ratio", "met"),
    [({"rate": 100}, 2.5, True), ({"rate": 125}, 2, False), ({"missing": "no compiler"}, None, None)],
)
def test_targets(peer, ratio, met):
    verdict = judge(Target("peer", 2.5), {OURS: {"rate": 250}, "peer": peer})
    assert (verdict["ratio"], verdict["met"]) == (ratio, met)


def test_numbers_and_durations():
    assert [report.number(n) for n in (0.01234, 1.5, 99.96, 123456)] == ["0.0123", "1.50", "100", "123,000"]
    assert [report.duration(s) for s in (2, 0.0012, 3.4e-5, 4e-9)] == [
        "2.00 s",
        "1.20 ms",
        "34.0 µs",
        "4.00 ns",
    ]


def test_errors_are_published_without_paths():
    message = f"OSError: '/srv/someone/a.tar' and {ROOT}/.bench/b.tar at 3 MB/s\nmore"
    assert without_paths(message) == "OSError: 'a.tar' and .bench/b.tar at 3 MB/s"


def entry(title, ours):
    def result(rate):
        return {**summarize([Run(rate, 1, cpu=1)], 2), "first_batch": 0.1, "peak_memory": 3e8}

    contenders = {OURS: result(ours), "peer": result(100), "other": {"failed": r"a | b \1"}}
    return {
        "title": title,
        "note": "",
        "unit": "samples",
        "contenders": contenders,
        "targets": [judge(Target("peer", 2), contenders), judge(Target("other", 2), contenders)],
        "conditions": {"date": "2020-01-01", "hardware": "2 cores", "runs": 1, "seconds": 1, "versions": {}},
    }


def test_results_merge_by_case_and_rewrite_only_the_marked_parts(tmp_path):
    path = tmp_path / "results.json"
    for name, rate in (("A", 900), ("B", 150), ("A", 300)):
        results.merge("cases", report.MAIN_CASES[name == "B"], entry(name, rate), path)
    saved = json.loads(path.read_text())

    page = report.rewrite((ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8"), saved)
    targets = report.targets_table(saved)
    assert "1 of 4 targets are met." in targets and "target" not in page
    assert "| A | against peer | 3.00x | 2x | met |" in targets
    assert "| B | against peer | 1.50x | 2x | **missed** |" in targets
    assert "| B | against other |  | 2x | not measured |" in targets
    assert "| [A](#a) | 300 samples/s | 3.00x peer |" in page and "| peer | 100 | 1.50x |" in page
    assert r"| other | failed: `a \| b \1` |" in page
    assert "## Method" in page
    assert report.rewrite(page, saved) == page

    chart.draw(list(saved["cases"].values()), tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
