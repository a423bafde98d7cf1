"""filter, split, Sampled and Mix."""

from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import flash_data as fd
from flash_data.core.batch import Batch
from tests.inputs.support import Counting, by_rank, interrupted, loader, values
from tests.support.numbers import Shards
from tests.support.shards import write_shards

SHAPES = {
    "indexed": lambda: fd.as_source(range(103)),
    "sharded": Shards,
    "stream": lambda: fd.Stream(Counting(103)),
}


class Episodes(fd.IndexedSource):
    """Ten episodes of ten steps."""

    classes = ("even", "odd")
    fps = 30

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index

    def make_reader(self):
        return GroupedReader(self)


class GroupedReader(fd.protocol.IndexedSourceReader):
    def groups(self):
        return np.arange(0, 100, 10)

    def blocks(self):
        return np.arange(0, 100, 5), 1

    def labels(self):
        return np.arange(100) % 2


def plus(amount):
    return lambda n: n + amount


@pytest.mark.parametrize("shape", SHAPES)
def test_filter(shape):
    def make():
        return SHAPES[shape]().map(plus(1)).filter(lambda n: n % 3 == 0).map(plus(-1))

    wanted = list(range(2, 103, 3))
    assert list(make()) == values(loader(make(), train=False)) == wanted
    straight, resumed = interrupted(make, 5, batch_size=4, shuffle_window=8)
    assert straight == resumed and sorted(straight) == wanted
    assert not hasattr(make(), "__len__")


def test_filter_passes_on_a_bad_sample_but_not_a_bug():
    def checked(n):
        if n == 7:
            raise fd.DataError("unlucky")
        return n

    source = fd.as_source(range(20)).map(checked).filter(lambda n: n % 2)
    batches = loader(source, on_error="skip")
    assert sorted(values(batches)) == [1, 3, 5, 9, 11, 13, 15, 17, 19]
    assert [error.sample for error in batches.skipped] == [7]
    with pytest.raises(fd.DataError, match="sample 7"):
        list(loader(source))
    with pytest.raises(ZeroDivisionError):
        list(loader(Shards().filter(lambda n: 1 / n), on_error="skip"))


@pytest.mark.parametrize("shape", SHAPES)
def test_split_is_disjoint_whole_and_stable(shape):
    parts = [list(part) for part in SHAPES[shape]().split(0.6, 0.2, 0.2)]
    assert sorted(n for part in parts for n in part) == list(range(103))
    assert 50 < len(parts[0]) < 75
    assert parts[1] != list(SHAPES[shape]().split(0.6, 0.2, 0.2, seed=1)[1])
    straight, resumed = interrupted(
        lambda: SHAPES[shape]().split(0.6, 0.4)[0], 6, batch_size=4, shuffle_window=8
    )
    assert straight == resumed and sorted(straight) == parts[0]
    again = [list(part) for part in SHAPES[shape]().split(0.5, 0.5)[0].split(0.5, 0.5)]
    assert min(map(len, again)) > 12
    odd = SHAPES[shape]().filter(lambda n: n % 2).split(0.6, 0.4)[0]
    assert list(odd) == [n for n in parts[0] if n % 2]


def test_a_sample_keeps_its_side_when_shards_are_rewritten(tmp_path):
    def held_out(name, counts):
        return [
            sample["cls"]
            for sample in fd.WebDataset(write_shards(tmp_path / name, counts)).split(0.8, 0.2)[1]
        ]

    assert held_out("a", [60, 40]) == [n for n in held_out("b", [10, 50, 90]) if n < 100] != []


def test_split_keeps_episodes_blocks_labels_and_attributes():
    train, val = Episodes().map(plus(0)).split(0.8, 0.2)
    assert (len(train), len(val)) == (80, 20)
    assert set(Counter(n // 10 for n in val).values()) == {10}
    assert val.make_reader().groups().tolist() == [0, 10] and val.make_reader().labels().tolist() == [
        n % 2 for n in val
    ]
    assert (val.classes, val.fps) == (("even", "odd"), 30)
    assert all(len({n // 5 for n in batch.tolist()}) == 1 for batch in loader(train, 5))
    assert [len(part) for part in Episodes().split(0.99, 0.01)] == [90, 10]


@pytest.mark.parametrize("fractions", [(), (0.8, 0.3), (80, 20), (1, 0), ([0.8, 0.2],), (float("nan"),)])
def test_split_refuses_other_fractions(fractions):
    with pytest.raises(ValueError, match="fractions"):
        Shards().split(*fractions)


def test_split_refuses_what_it_would_get_wrong():
    with pytest.raises(ValueError, match="cannot be split into 3"):
        fd.as_source(range(2)).split(0.3, 0.3, 0.4)
    with pytest.raises(ValueError, match="Split it first"):
        fd.Sampled(Episodes()).split(0.5, 0.5)
    with pytest.raises(TypeError, match="batches"):
        fd.as_source(DataLoader(range(9))).split(0.5, 0.5)


def test_balanced_sampling():
    labels = pa.table({"label": [0] * 90 + [5] * 10})
    batches = loader(fd.Sampled(labels, num_samples=2000), 100)
    first = values(batches, "label")
    assert len(batches) == 20 and 900 < first.count(5) < 1100
    assert values(batches, "label") != first
    fixed = loader(fd.Sampled(labels), train=False)
    assert values(fixed, "label") == values(fixed, "label")


def test_sampling_by_weight():
    counts = Counter(values(loader(fd.Sampled(range(4), [0, 1, 3, 0], num_samples=2000), 100)))
    assert counts.keys() == {1, 2} and 420 < counts[1] < 580


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        (range(2), [1], "one number for each"),
        (range(2), [1, -1], "not negative"),
        (range(2), [0, 0], "above 0"),
        (range(2), "balanced", "targets"),
        (range(2), "even", '"balanced" or'),
        (Shards(), "balanced", "random access"),
    ],
)
def test_sampled_refuses(source, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.Sampled(source, weights)


def small(shape):
    """The numbers 1000 to 1019."""
    sources = {"indexed": fd.as_source(range(20)), "sharded": Shards([20]), "stream": fd.Stream(Counting(20))}
    return sources[shape].map(plus(1000))


PAIRS = [(first, second) for first in SHAPES for second in SHAPES]
BOTH = [*range(103), *range(1000, 1020)]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_an_unweighted_mix_has_each_sample_once(first, second):
    def make():
        return fd.Mix([SHAPES[first](), small(second)])

    assert isinstance(make(), fd.IndexedSource) == (first == second == "indexed")
    assert list(make()) == BOTH
    straight, resumed = interrupted(make, 9, batch_size=4, shuffle_window=32)
    assert straight == resumed != BOTH and sorted(straight) == BOTH
    assert sorted(n for part in by_rank(make, train=False) for n in part) == BOTH
    train, val = make().split(0.7, 0.3)
    assert sorted(values(loader(train)) + values(loader(val))) == BOTH


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("until", ["all", "first"])
def test_a_weighted_mix_keeps_its_shares_and_its_rule(first, second, until):
    def make():
        return fd.Mix([SHAPES[first](), small(second)], [3, 1], until=until)

    straight, resumed = interrupted(make, 13, batch_size=4, shuffle_window=16)
    assert straight == resumed
    assert 0.2 < np.mean([n >= 1000 for n in straight]) < 0.3
    if until == "all":
        assert sorted(set(straight)) == BOTH and len(straight) < 170
    else:
        assert len(set(straight)) == len(straight) > 70


def test_a_long_mix_resumes_in_a_later_round():
    def make():
        return fd.Mix([Shards([700, 300]), small("stream"), small("sharded")], [2, 1, 1])

    straight, resumed = interrupted(make, 150)
    assert straight == resumed and len(set(straight)) == 1020


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5)), min_size=1, max_size=4), st.booleans())
def test_an_indexed_mix_repeats_a_sources_samples_evenly(sources, shuffle):
    starts = np.cumsum([0] + [size for size, _ in sources])
    mix = fd.Mix([range(a, b) for a, b in pairwise(starts)], [weight for _, weight in sources])
    counts = np.bincount(values(loader(mix, 64, shuffle=shuffle)), minlength=starts[-1])
    for part, (_, weight) in zip(np.split(counts, starts[1:-1]), sources, strict=True):
        assert part.min() >= 1 and np.ptp(part) <= 1
        assert abs(part.sum() - counts.sum() * weight / sum(weight for _, weight in sources)) <= 2


def test_a_mix_with_a_stream_that_splits_itself():
    def make():
        own = fd.Stream(lambda rank, world_size: range(1000 + rank, 1020, world_size))
        return fd.Mix([Shards([50]), own, fd.Stream(range(50, 103), sharded=False)])

    assert sorted(n for part in by_rank(make, ranks=3) for n in part) == BOTH


def test_an_endless_source_and_an_empty_one():
    endless = fd.Stream(lambda: count(5000))
    assert len(list(fd.Mix([small("sharded"), endless], [1, 1], until="first"))) in range(37, 44)
    assert len(list(islice(fd.Mix([small("sharded"), endless], [1, 1]), 500))) == 500
    assert sorted(fd.Mix([Shards(), Shards([0])], [1, 1])) == list(range(103))
    assert list(fd.Mix([range(3), endless], [1, 0])) == [0, 1, 2]


def test_a_fault_in_one_source_costs_only_its_shard():
    class Damaged(Shards):
        def read(self, shard):
            yield from shard[:5] if shard.start == 0 else shard
            if shard.start == 0:
                raise fd.DataError("cut short")

    batches = loader(fd.Mix([Damaged([10, 10]), small("stream")]), on_error="skip")
    assert sorted(values(batches)) == [*range(5), *range(10, 20), *range(1000, 1020)]
    assert len(batches.skipped) == 1


def test_tables_stay_columns_and_loaders_stay_batches():
    mix = fd.Mix([pa.table({"n": [0, 1], "s": ["a", "b"]}), pa.table({"n": [2], "s": ["c"]})])
    batch = mix.get_batch([2, 0, 1])
    assert isinstance(batch, Batch)
    assert batch.columns["n"].tolist() == [2, 0, 1] and batch.columns["s"] == ["c", "a", "b"]
    loaders = [DataLoader(range(12), 3), DataLoader(range(12, 20), 2)]
    assert sorted(n for part in by_rank(lambda: fd.Mix(loaders)) for n in part) == list(range(20))
    with pytest.raises(TypeError, match="finished batches"):
        fd.Mix([loaders[0], range(3)])


class Tallied(fd.IndexedSource):
    loads = 0

    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 10

    def __getitem__(self, index):
        Tallied.loads += 1
        return self.first + index


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_mix_caches_each_source(on_disk, tmp_path):
    batches = loader(
        fd.Mix([Tallied(0), Tallied(10)]), cache=tmp_path if on_disk else "memory", cache_key="k"
    )
    assert sorted(values(batches)) == list(range(20))
    before = Tallied.loads
    assert sorted(values(batches)) == list(range(20)) and Tallied.loads == before


def test_classes_are_kept_where_sources_agree(caplog):
    other = Episodes()
    assert fd.Mix([Episodes(), other, range(3)]).classes == ["even", "odd"]
    other.classes = ["odd", "even"]
    assert fd.Mix([Episodes(), other]).classes == ["even", "odd"]


def test_a_bug_in_a_filter_names_its_sample():
    with pytest.raises(ZeroDivisionError) as raised:
        list(fd.as_source(range(20)).filter(lambda number: 1 / (number - 7)))
    assert raised.value.__notes__ == ["While filtering sample 7."]
