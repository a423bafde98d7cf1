"""Skipping, outages and resuming, alone and crossed with filters, caches and mixes."""

import collections
import itertools
import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flash_data as fd
from tests.support.numbers import Shards, batches, flat
from tests.support.ranks import run_ranks
from tests.support.servers import FileServer
from tests.support.shards import uncounted, write_shards


def numbers(samples):
    return [sample["cls"] for sample in samples]


def failing(bad):
    def check(number):
        if number in bad:
            raise fd.DataError("damaged")
        return number

    return check


class Lossy(Shards):
    """Shards that fail after `read` of their samples."""

    def __init__(self, counts, lost, read=0, length=None):
        super().__init__(counts, length)
        self.lost, self.readable = lost, read

    def read(self, shard):
        for place, number in enumerate(shard):
            if self.shards().index(shard) in self.lost and place == self.readable:
                raise fd.DataError("gone")
            yield number


def skipping(source, size=50, **options):
    return fd.Loader(source, size, on_error="skip", num_workers=0, **options)


@pytest.mark.parametrize("length", [None, 20_000])
def test_one_lost_shard_is_allowed_and_more_count_by_their_share(length):
    counts = [200] * 100
    assert len(set(flat(batches(skipping(Lossy([5000] * 4, {1}, length=length)))))) == 15_000
    assert len(set(flat(batches(skipping(Lossy(counts, range(30), 199, length)))))) == 19_970
    assert len(set(flat(batches(skipping(Lossy(counts, range(5), 0, length), max_skipped=0.05))))) == 19_000
    for budget in (0.01, 500):
        with pytest.raises(fd.DataError, match="lost samples in this epoch, past the budget"):
            list(skipping(Lossy(counts, range(5), 0, length), max_skipped=budget))
    with pytest.raises(fd.DataError, match="budget of 0"):
        list(skipping(Lossy(counts, {7}, 0, length), max_skipped=0))


def test_lost_shards_of_a_weighted_mix_count_too():
    with pytest.raises(fd.DataError, match="past the budget"):
        list(skipping(fd.Mix([Lossy([300] * 20, range(15)), Shards([300] * 20)], [1, 1])))


@pytest.mark.parametrize("kind", ["indexed", "shards", "counted", "stream"])
@pytest.mark.parametrize("first", [0, 29_750])
def test_faults_within_the_budget_may_lie_anywhere(kind, first):
    source = {
        "indexed": fd.as_source(range(30_000)),
        "shards": Shards([10_000] * 3),
        "counted": Shards([10_000] * 3, 30_000),
        "stream": fd.Stream(lambda: iter(range(30_000))),
    }[kind].map(failing(range(first, first + 250)))
    assert len(set(flat(batches(skipping(source, 100, shuffle=False))))) == 29_750


def test_the_budget_is_shared_by_the_ranks():
    def rank():
        within = flat(batches(skipping(Shards([6000, 6000, 6000]).map(failing(range(150))), shuffle=False)))
        with pytest.raises(fd.DataError, match="past the budget"):
            list(skipping(Lossy([200] * 100, range(8))))
        return within

    assert len(set(itertools.chain(*run_ranks(rank, 2)))) == 17_850


@pytest.mark.parametrize(
    "source", [fd.as_source(range(400)), Shards([100] * 4, 400), Lossy([100] * 4, {2}, 3, 400)]
)
def test_drop_last_means_full_batches_whatever_is_skipped(source):
    loader = skipping(source.map(failing({5, 6, *range(32, 70)})), 16, drop_last=True, shuffle=False)
    assert [len(batch) for batch in loader] == [16] * 25


class Fussy(fd.DataError):
    def __init__(self, number, reason):
        super().__init__(f"{reason} {number}")


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("where", ["map", "filter"])
def test_any_subclass_of_data_error_is_skipped(executor, where):
    class Local(Fussy):
        pass

    def check(number):
        if number in (3, 40):
            raise (Fussy if number == 3 else Local)(number, "bad")
        return number if where == "map" else True

    source = getattr(Shards(), where)(check)
    loader = fd.Loader(source, 8, on_error="skip", executor=executor, num_workers=1)
    assert len(flat(batches(loader))) == 101 and len(loader.skipped) == 2
    with pytest.raises(Fussy, match="bad"):
        list(fd.Loader(source, 8, executor=executor, num_workers=1))


@pytest.mark.parametrize("kind", ["tar", "own shards", "indexed"])
@pytest.mark.parametrize("size", [8, 12])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda n: n % 2, lambda n: n % 10),
        (lambda n: n % 2, lambda n: 1 - n % 2),
        (lambda n: n % 5 != 1, lambda n: n % 5 != 2),
    ],
)
def test_a_changed_filter_is_refused(tmp_path, kind, size, on_error, old, new):
    tar = fd.WebDataset(write_shards(tmp_path, [200] * 3)).map(lambda sample: sample["cls"])
    source = {"tar": tar, "own shards": Shards([200] * 3), "indexed": fd.as_source(range(600))}[kind]
    first = fd.Loader(source.filter(old), 8, num_workers=0, shuffle_window=64)
    seen = flat(batches(first, 15))
    same, other = (
        fd.Loader(source.filter(keep), size, num_workers=0, shuffle_window=64, on_error=on_error)
        for keep in (old, new)
    )
    same.load_state_dict(first.state_dict()), other.load_state_dict(first.state_dict())
    assert sorted(seen + flat(batches(same))) == list(filter(old, range(600)))
    with pytest.raises(fd.DataError, match="their filter"):
        next(iter(other))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Eight shards of 30 samples, of which the sixth is cut short. `down` are those that answer 503."""
    folder = tmp_path_factory.mktemp("outages")
    paths = write_shards(folder, [30] * 8, lambda n: {"cls": n, "bin": bytes(300)})
    os.truncate(paths[5], 20_000)
    with FileServer(
        folder, fault=lambda seen: 503 if Path(seen.path).name in server.down else None
    ) as server:
        server.down = set()
        yield server


@settings(max_examples=30)
@given(
    mix=st.sampled_from([None, "union", "first", "stream"]),
    steps=st.permutations(["filter", "cache", None, None]),
    outages=st.lists(st.sets(st.integers(0, 7), max_size=2), min_size=2, max_size=2),
    sizes=st.lists(st.integers(2, 9), min_size=2, max_size=2),
    window=st.integers(8, 90),
    seed=st.integers(0, 999),
)
def test_filters_caches_mixes_skips_outages_and_resumes_together(
    server, mix, steps, outages, sizes, window, seed
):
    rng = random.Random(seed)
    damaged, same_size = set(rng.sample(range(240), 3)), rng.random() < 0.5
    if mix in ("first", "stream"):  # these promise no repeats only where no further shard fails
        outages[1] &= outages[0]

    def derived(source, steps):
        for step in steps:
            source = (
                source.filter(lambda s: s["cls"] % 7)
                if step == "filter"
                else source.cache()
                if step
                else source
            )
        return source

    def loader(size, down):
        server.down = {f"shard-{number:06}.tar" for number in down}
        parts = ["{0..7}"] if mix is None else ["{0..3}", "{4..7}"]
        sources = [
            derived(uncounted(f"{server.url}/shard-00000{p}.tar", storage_options={"retries": 0}), steps[:2])
            for p in parts
        ]
        if mix == "stream":
            sources.append(fd.Stream(lambda: ({"cls": 7 * n + 701} for n in range(20))))
        source = (
            sources[0] if mix is None else fd.Mix(sources, [1, 2] if mix == "first" else None, until="first")
        )
        source = derived(source, [step for step in steps[2:] if step == "filter" or mix != "stream"])
        source = source.map(lambda sample: failing(damaged)(sample["cls"]))
        return fd.Loader(
            source,
            size,
            seed=seed,
            shuffle_window=window,
            num_workers=0,
            on_error="skip",
            max_skipped=999,
            train=False,
            shuffle=True,
        )

    first = loader(sizes[0], outages[0])
    run = [(batch.tolist(), json.dumps(first.state_dict())) for batch in first]
    whole = [number for batch, _ in run for number in batch]
    assert len(whole) == len(set(whole)) and not damaged & set(whole)
    if mix != "first":
        readable = {n for n in range(240) if n % 7 and n // 30 not in {5, *outages[0]}} - damaged
        assert readable <= set(whole)
    if len(run) < 2:
        return
    done = rng.randrange(1, len(run))
    second = loader(sizes[0] if same_size else sizes[1], outages[1])
    second.load_state_dict(json.loads(run[done - 1][1]))
    rest = batches(second)
    seen = collections.Counter(flat([batch for batch, _ in run[:done]], rest))
    assert max(seen.values()) == 1
    if mix != "first":
        assert {n for n in whole if n // 30 not in outages[1]} <= set(seen)
    if same_size and outages[0] == outages[1]:
        assert rest == [batch for batch, _ in run[done:]]


class Numbered(fd.ShardedSource):
    def shards(self):
        return [range(20), range(20, 25), range(25, 64)]

    def read(self, shard):
        return iter(shard)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "make",
    [lambda: fd.as_source(range(64)), Numbered, lambda: fd.Stream(lambda: iter(range(64)))],
    ids=["indexed", "sharded", "stream"],
)
def test_a_batch_that_is_filled_up_is_the_same_after_a_resume(make, size, drop_last):
    def checked(number):
        if number % 9 == 4 or 30 < number < 42:
            raise fd.DataError("damaged")
        return number

    def loader():
        options = {"drop_last": drop_last, "on_error": "skip", "shuffle_window": 16}
        return fd.Loader(make().map(checked), size, task=list, num_workers=0, **options)

    running = loader()
    steps = [(batch, running.state_dict()) for batch in running]
    assert len(steps) == 64 // size
    for stop in range(1, len(steps), 5 if size == 1 else 1):
        resumed = loader()
        resumed.load_state_dict(steps[stop - 1][1])
        assert list(resumed) == [batch for batch, _ in steps[stop:]]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("length", [63, 65, 100])
def test_a_wrong_length_is_refused_though_nothing_was_skipped(length, on_error):
    with pytest.raises(fd.DataError, match=f"given as {length}, but it holds 64"):
        list(fd.Loader(fd.Stream(lambda: iter(range(64)), length=length), 10, on_error=on_error))


@pytest.mark.parametrize("place", ["filter", "map before it"])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_bug_in_a_filter_names_its_sample(keyed, place):
    samples = [{"__key__": f"k{n}", "n": n} for n in range(50)]
    source = fd.Stream(lambda: iter(samples)) if keyed else fd.as_source(samples)

    def buggy(sample):
        return 1 / (sample["n"] - 37)

    source = source.filter(buggy) if place == "filter" else source.map(buggy).filter(bool)
    with pytest.raises(ZeroDivisionError) as raised:
        list(fd.Loader(source, 4, num_workers=0))
    assert f"sample {'k37' if keyed else 37!r}" in raised.value.__notes__[0]
