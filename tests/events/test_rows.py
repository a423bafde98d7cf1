"""The rules of rows, with the loader's own epoch on ranks that are threads."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash_data.core.reader import Chunk, Epoch, Shard, ShardedReader
from flash_data.loading.plan.rows import RowSettings
from flash_data.loading.plan.steps import Batching, Position
from flash_data.loading.run.passes import Context
from flash_data.loading.run.rows import RowEpoch
from tests.support.simulation import ThreadPeers, Wire


class Slices(ShardedReader):
    """Each shard is a list of recordings' lengths. A record is a recording's name and a slice's number."""

    def __init__(self, shards):
        self.records = [
            [(f"{shard}.{place}", n) for place, length in enumerate(lengths) for n in range(length)]
            for shard, lengths in enumerate(shards)
        ]
        self.all = sorted(record for shard in self.records for record in shard)
        self.shard_is_recording, self.read = all(len(lengths) == 1 for lengths in shards), 0

    def shards(self):
        return [Shard(str(number), len(records)) for number, records in enumerate(self.records)]

    def chunks(self, index, cursor):
        for first in range(cursor or 0, len(self.records[index]), 7):
            records = self.records[index][first : first + 7]
            self.read += len(records)
            yield Chunk(records, [1] * len(records), first)

    def locate(self, ref):
        return None, f"{ref[0]}#{ref[1]}"


class Row(NamedTuple):
    records: list
    is_first: bool
    seeds: set


def rows_of(job, rows):
    found = [[] for _ in range(rows)]
    for (seat, record), seed in zip(job.refs, job.seeds.tolist(), strict=True):
        assert seat.rows == rows
        if seat.row >= 0:
            assert seat.column == len(found[seat.row]) < seat.length and seat.recording == record[0]
            found[seat.row].append((record, seat.is_first, seed))
    return [Row([r for r, _, _ in own], not own or own[0][1], {s for *_, s in own}) for own in found]


def run(source, ranks, rows, length, train=True, start=None, most=None, seed=0):
    """For each step all ranks' rows, and the position after the last, which has been through JSON."""
    wire, start = Wire(ranks), start or Position()
    if start.ended:
        return [], start

    def rank(number):
        context = Context(
            epoch=Epoch(seed, 0, train, train, number, ranks, rows),
            batching=Batching(rows, ranks, False),
            peers=ThreadPeers(wire, number) if ranks > 1 else None,
            skips=None,
            shuffle_window=1,
            window_bytes=1,
            timeout=60,
            equal_steps=False,
        )
        steps = RowEpoch(
            source, RowSettings(length, 0, None, source.shard_is_recording), context, start
        ).steps()
        try:
            return [(rows_of(step.job, rows), step.position) for step in islice(steps, most)]
        except BaseException:
            wire.barrier.abort()
            raise
        finally:
            steps.close()

    with ThreadPoolExecutor(ranks) as pool:
        steps = list(zip(*pool.map(rank, range(ranks)), strict=True))  # all ranks take as many
    assert all(position == step[0][1] for step in steps for _, position in step)
    assert [step[0][1].ended for step in steps[:-1]] == [False] * (len(steps) - 1)
    position = Position(**json.loads(json.dumps(vars(steps[-1][0][1]))))
    return [[row for own, _ in step for row in own] for step in steps], position


def served(steps):
    return sorted(record for step in steps for row in step for record in row.records)


def check_rows(steps, length):
    assert all(row.is_first for step in steps[:1] for row in step)
    for before, step in zip([None, *steps], steps, strict=False):
        assert any(row.records for row in step)
        for place, row in enumerate(step):
            if row.records:
                name, first = row.records[0]
                assert (
                    row.records == [(name, first + n) for n in range(len(row.records))]
                    and len(row.seeds) == 1
                )
            if not row.is_first:
                earlier = before[place]
                assert len(earlier.records) == length and earlier.records[-1] == (name, first - 1)
                assert earlier.seeds == row.seeds
    runs = [seed for step in steps for row in step if row.is_first for seed in row.seeds]
    assert len(set(runs)) == len(runs)


def cut_recordings(steps):
    runs = Counter(row.records[0][0] for step in steps for row in step if row.is_first and row.records)
    return {name for name, count in runs.items() if count > 1}


LENGTHS = st.integers(0, 12) | st.integers(0, 90)
SHARDS = st.lists(st.lists(LENGTHS, min_size=1, max_size=1), min_size=1, max_size=12) | st.lists(
    st.lists(LENGTHS, max_size=4), min_size=1, max_size=5
)
LAYOUT = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 6))


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(SHARDS.filter(lambda shards: any(map(any, shards))), LAYOUT, LAYOUT, st.booleans(), st.data())
def test_the_rules_hold_over_ranks_lengths_and_resumes(shards, assignment, other, train, data):
    source, seed = Slices(shards), data.draw(st.integers(0, 9))
    whole, end = run(source, *assignment, train, seed=seed)
    assert served(whole) == source.all and end.ended
    check_rows(whole, assignment[2])
    assert train or not cut_recordings(whole)

    stop = data.draw(st.integers(1, len(whole)))
    head, position = run(source, *assignment, train, most=stop, seed=seed)
    assert head + run(source, *assignment, train, position, seed=seed)[0] == whole

    middle, position = run(source, *other, train, position, most=2, seed=seed)
    tail, _ = run(source, *assignment, train, position, seed=seed)
    assert served(head + middle + tail) == source.all
    if other != assignment:
        check_rows(middle, other[2])
        check_rows(tail, assignment[2])


@pytest.mark.parametrize(
    ("recordings", "per_shard", "ranks", "rows", "length"),
    [(40, 1, 2, 4, 21), (24, 1, 4, 8, 5), (5, 1, 1, 8, 10), (36, 12, 2, 4, 10)],
)
def test_padding_stays_under_5_percent_where_lengths_differ_tenfold(
    recordings, per_shard, ranks, rows, length
):
    for seed in range(2):
        lengths = np.random.default_rng(seed).permutation(np.linspace(120, 1200, recordings).astype(int))
        source = Slices(lengths.reshape(-1, per_shard).tolist())
        steps, _ = run(source, ranks, rows, length, seed=seed)
        assert served(steps) == source.all
        assert 1 - len(source.all) / (len(steps) * ranks * rows * length) < 0.05


def test_recordings_are_cut_only_once_none_is_left_to_begin():
    steps, _ = run(Slices([[length] for length in range(30, 330, 10)]), 2, 2, 5)
    begins = [
        (n, row.records[0][1]) for n, step in enumerate(steps) for row in step if row.is_first and row.records
    ]
    assert min(n for n, first in begins if first) >= max(n for n, first in begins if not first)


@pytest.mark.parametrize("recordings", [1, 8])
def test_the_first_batch_needs_no_pass(recordings):
    source = Slices([[20_000]] * recordings)
    steps, _ = run(source, 1, 4, 5, most=1)
    assert all(len(row.records) == 5 for row in steps[0]) and source.read < 1000


def test_a_position_of_format_1_resumes():
    saved = json.loads((Path(__file__).parents[1] / "fixtures" / "rows-state-v1.json").read_text())
    steps, _ = run(Slices([[9], [40], [5, 17]]), 2, 2, 3, start=Position(**saved["position"]))
    assert json.loads(json.dumps([[row[:2] for row in step] for step in steps])) == saved["rest"]
    saved["position"]["shards"]["version"] = 2
    with pytest.raises(ValueError, match="Upgrade"):
        run(Slices([[9]]), 1, 1, 1, start=Position(**saved["position"]))
