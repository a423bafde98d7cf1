import random

import pytest

import flash_data as fd
from flash_data.core.reader import Chunk, Epoch, Traits
from flash_data.sources.base import BackedSource
from tests.cache.support import Parts, PartsReader, assert_same, read, row


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Gives the shards opened since it was last called."""
    log = tmp_path / "log"
    monkeypatch.setenv("SHARD_LOG", str(log))

    def take():
        log.touch()
        shards = log.read_text().split()
        log.unlink()
        return sorted(set(map(int, shards)))

    return take


def described(source, shard, cursor=None):
    return [
        (
            chunk.cursor,
            list(chunk.sizes),
            [(source.make_reader().locate(r), source.make_reader().group_key(r)) for r in chunk.records],
        )
        for chunk in source.make_reader().chunks(shard, cursor)
    ]


def test_a_wholly_cached_shard_is_not_read_again(tmp_path, opened):
    assert read(Parts().cache(tmp_path / "c"))[1] == (0, 40)
    assert opened() == [0, 1, 2, 3]
    samples, figures = read(Parts().cache(tmp_path / "c"))
    assert figures == (40, 0)
    assert set(opened()) <= {1}  # the empty one
    assert_same(samples, [row(i) for i in range(40)])


@pytest.mark.parametrize("cursor", [None, {"at": 5}, {"at": 3}])
def test_cursors_sizes_and_names_are_the_same_cold_and_warm(cursor):
    plain, source = Parts(), Parts().cache()
    for _ in ("cold", "warm"):
        assert described(source, 3, cursor) == described(plain, 3, cursor)
        assert source.make_reader().fingerprint() == plain.make_reader().fingerprint()
        records = [record for chunk in source.make_reader().chunks(3, cursor) for record in chunk.records]
        assert [sample["i"] for sample in source.make_reader().load(records)] == list(
            range(40 - len(records), 40)
        )
        list(source)


def test_records_can_be_loaded_on_a_host_without_the_entries():
    warm = Parts().cache()
    list(warm)
    records = [
        record
        for shard in (3, 0)
        for chunk in warm.make_reader().chunks(shard, None)
        for record in chunk.records
    ]
    loaded = Parts().cache().make_reader().load(records[::-3])
    assert [sample["i"] for sample in loaded] == [*range(20, 40), *range(13)][::-3]


def test_a_passing_fault_that_shifts_records_gives_no_wrong_sample():
    class Flaky(Parts):
        fails = True

        def chunks(self, index, cursor):
            records = [0, fd.DataError("timed out"), 1, 2] if self.fails else [0, 1, 2]
            yield Chunk(records, [1] * len(records))

    inner = Flaky([3])
    source = inner.cache()
    for inner.fails in (True, False, True):
        records = [
            r for r in next(source.make_reader().chunks(0, None)).records if not isinstance(r, Exception)
        ]
        assert [sample["i"] for sample in source.make_reader().load(records)] == [0, 1, 2]


def test_a_source_whose_order_changes_is_cached_by_content():
    class Reshuffled(PartsReader):
        number = 0

        def for_epoch(self, epoch):
            view = Reshuffled(self.source)
            view.number = epoch.number
            return view

        def chunks(self, index, cursor):
            yield Chunk(random.Random(self.number).sample(range(30), 30), [1] * 30)

    source = BackedSource(Reshuffled(Parts())).cache()
    for number in range(3):
        records = next(source.make_reader().for_epoch(Epoch(number=number)).chunks(0, None)).records
        assert [sample["i"] for sample in source.make_reader().load(records)] == random.Random(number).sample(
            range(30), 30
        )
    assert read(source)[1] == (120, 0)


def test_a_random_read_is_refused():
    class Noisy(fd.ShardedSource):
        def shards(self):
            return [0]

        def read(self, shard):
            return (random.random() for _ in range(20))

    with pytest.raises(ValueError, match="augment="):
        list(Noisy().cache())


def test_finished_batches_are_refused_by_name():
    class Batches(Parts):
        def make_reader(self):
            reader = PartsReader(self)
            reader.traits = lambda: Traits(batched=True)
            return reader

    with pytest.raises(TypeError, match="Batches makes finished batches"):
        Batches().cache()


def test_a_warm_cache_needs_no_worker_processes():
    source = Parts([13, 7]).cache()
    assert source.make_reader().traits().user_code
    list(source)
    assert not source.make_reader().traits().user_code
