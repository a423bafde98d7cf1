"""Runs every kind of source on one and on two ranks, and holds docs/reference/sources.md to what happens."""

import importlib.util
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import flash_data as fd
from tests.conformance.kinds import BATCH, KINDS, NUMBERS, write_files
from tests.support.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "sources.md"
STOP = 3
pytestmark = pytest.mark.timeout(700)  # the first test waits for all kinds on two ranks


def installed(name):
    try:
        return importlib.util.find_spec(KINDS[name].needs) is not None
    except ModuleNotFoundError:
        return False


def loader(name, folder, **options):
    defaults = {
        "batch_size": BATCH,
        "num_workers": 0,
        "executor": "thread",
        "shuffle_window": 32,
        "timeout": 40,
    }
    if KINDS[name].images:
        defaults["task"] = fd.vision.Classification(size=8)
    return fd.Loader(KINDS[name].make(folder), **defaults | options)


def batches(loader, most=None):
    return [
        (batch[1] if isinstance(batch, tuple | list) else batch).tolist() for batch in islice(loader, most)
    ]


def observe(name, folder, ranks):
    """What one rank gets from a source, in plain values."""
    seen = {}
    with loader(name, folder) as train:
        try:
            seen["length"] = len(train)
        except TypeError:
            seen["length"] = None
        seen["epochs"] = [batches(train), batches(train)]
    with loader(name, folder, num_workers=2) as stopped:
        stopped.set_epoch(1)
        seen["before"] = batches(stopped, STOP)
        seen["state"] = json.loads(json.dumps(stopped.state_dict()))
    with loader(name, folder, num_workers=2) as resumed:
        resumed.load_state_dict(seen["state"])
        seen["after"] = batches(resumed)
    with loader(name, folder, train=False) as evaluation:
        seen["evaluation"] = batches(evaluation)
    with loader(name, folder, batch_size=2 * BATCH // ranks) as wide:
        seen["wide"] = batches(wide)
    return seen


def observe_all(folder):
    seen = {}
    for name in filter(installed, KINDS):
        try:
            seen[name] = observe(name, folder, 2)
        except Exception as error:
            error.add_note(f"In the kind {name}.")
            raise
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    write_files(folder)
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(folder):
    return run_ranks(observe_all, 2, folder, timeout=600)


def samples(*ranks):
    return sorted(number for rank in ranks for batch in rank for number in batch)


def promises_kept(name, folder, one, two):
    runs = ([one], two)
    for ranks in runs:  # no source is excused from these
        for steps in zip(*([*rank["epochs"], rank["evaluation"]] for rank in ranks), strict=True):
            assert all(0 < len(batch) <= BATCH for rank in steps for batch in rank)
        for epoch in range(2):
            assert len({len(rank["epochs"][epoch]) for rank in ranks}) == 1, "training steps differ"
        assert all(rank["length"] in (None, len(rank["epochs"][0])) for rank in ranks)
        assert all(rank["before"] + rank["after"] == rank["epochs"][1] for rank in ranks), (
            "resume is not exact"
        )
        assert all(rank["state"] == ranks[0]["state"] for rank in ranks)

    with loader(name, folder) as alone:
        try:
            alone.load_state_dict(two[0]["state"])
        except (fd.DataError, ValueError) as error:
            assert "2 ranks" in str(error)
            resumes_anywhere = False
        else:  # what is not refused has to be right
            done = samples(*(rank["before"] for rank in two), batches(alone))
            assert Counter(done) == Counter(samples(*(rank["epochs"][1] for rank in two)))
            resumes_anywhere = True

    steps = [sorted(first + second) for first, second in zip(*(rank["wide"] for rank in two), strict=True)]
    return {
        "Each sample once": all(
            samples(*(rank["epochs"][epoch] for rank in ranks)) == NUMBERS
            for ranks in runs
            for epoch in range(2)
        ),
        "Exact evaluation": all(
            samples(*(rank["evaluation"] for rank in ranks)) == NUMBERS for ranks in runs
        ),
        "`len()`": all(rank["length"] is not None for ranks in runs for rank in ranks),
        "New order each epoch": all(ranks[0]["epochs"][0] != ranks[0]["epochs"][1] for ranks in runs),
        "Resumes on another world size": resumes_anywhere,
        "Same global batches on any world size": steps == [sorted(batch) for batch in one["wide"]],
    }


def documented():
    """The table of promises, as {row: {column: whether it says yes}}."""
    section = PAGE.read_text().split("## Which source keeps which promise")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    answers = {"yes": True, "no": False, "by request": False}
    return {
        row[0]: {name: answers[cell] for name, cell in zip(head[1:], row[1:], strict=True)} for row in rows
    }


@pytest.mark.parametrize("name", KINDS)
def test_a_source_keeps_the_promises_that_the_docs_say_and_no_others(name, folder, on_two_ranks):
    if not installed(name):
        pytest.skip(f"needs {KINDS[name].needs}")
    kept = promises_kept(name, folder, observe(name, folder, 1), [rank[name] for rank in on_two_ranks])
    assert kept == documented()[KINDS[name].row]


def test_every_row_of_the_table_is_run():
    assert set(documented()) == {kind.row for kind in KINDS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if not kind.images])
def test_a_source_resumes_from_every_step_and_runs_in_processes(name, folder):
    if not installed(name):
        pytest.skip(f"needs {KINDS[name].needs}")
    fd.testing.check_source(KINDS[name].make(folder))
