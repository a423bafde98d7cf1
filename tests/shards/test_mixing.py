"""Shards that are sorted by class are mixed or refused, and other data is never refused."""

import random

import pytest

import flash_data as fd
from tests.support.ranks import run_ranks
from tests.support.servers import FileServer
from tests.support.shards import write_shards


class Labels(fd.ShardedSource):
    def __init__(self, *lists):
        self.lists = lists

    def shards(self):
        return list(range(len(self.lists)))

    def read(self, shard):
        return ({"cls": label} for label in self.lists[shard])


def classes_a_batch(source, batch_size=64, **options):
    options = {"shuffle_window": 128, **options}
    with fd.Loader(source, batch_size, task=list, num_workers=0, **options) as loader:
        counts = [len({sample["cls"] for sample in batch}) for batch in loader]
    return sum(counts) / len(counts)


def write_sorted(folder, **options):
    """2 shards of 1,000 samples, in 10 classes."""
    return write_shards(folder, [1000, 1000], lambda n: {"cls": n // 200, "bin": bytes(100)}, **options)


@pytest.mark.parametrize("storage", ["gz", "xz", "command", "no ranges", "own reader"])
def test_what_cannot_be_mixed_is_refused_and_a_larger_window_helps(tmp_path, storage):
    paths = write_sorted(tmp_path, compression=storage if len(storage) == 2 else "")
    with FileServer(tmp_path, ranges=False) as server:
        source = {
            "command": [f"pipe:cat {path}" for path in paths],
            "no ranges": f"{server.url}/shard-00000{{0,1}}.tar",
            "own reader": Labels(*([label] * 200 for label in range(10))),
        }.get(storage, paths)
        with pytest.raises(fd.DataError, match=r"sorted by class.*uncompressed.*shuffle_window"):
            classes_a_batch(source, on_error="skip")
        assert classes_a_batch(source, shuffle_window=81_920) > 9.5
        assert classes_a_batch(source, shuffle=False) < 2
        assert classes_a_batch(source, train=False) < 2


def test_the_same_shards_uncompressed_are_mixed(tmp_path):
    assert classes_a_batch(write_sorted(tmp_path)) > 9.5


@pytest.mark.parametrize("batch_size", [1, 2, 3, 16, 200])
@pytest.mark.parametrize("weights", [[1, 1], [99, 1], [1] * 10, [1 / n for n in range(1, 2000)]], ids=len)
def test_data_in_random_order_is_never_refused(batch_size, weights):
    for seed in range(12):
        labels = random.Random(seed).choices(range(len(weights)), weights, k=batch_size * 9 + seed)
        classes_a_batch(Labels(labels), batch_size, shuffle_window=1, seed=seed)


@pytest.mark.parametrize("compression", ["", "gz"])
@pytest.mark.parametrize("classes", [16, 128])
def test_classes_that_take_turns_are_not_refused(tmp_path, classes, compression):
    """Every lane begins at the first class, so the first batches hold few."""
    options = {"compression": compression}
    paths = write_shards(tmp_path, [128] * 8, lambda n: {"cls": n % classes, "bin": bytes(4000)}, **options)
    assert classes_a_batch(paths, 32, shuffle_window=64) < 0.8 * min(classes, 28)


def test_batches_that_are_grouped_by_class_on_request_are_not_refused():
    source = Labels(list(range(10)) * 200)
    assert classes_a_batch(source, 16, shuffle_window=2000, group_by=lambda sample: sample["cls"]) < 2


def test_a_stream_keeps_its_own_order_with_one_warning(caplog):
    stream = fd.Stream(lambda: ({"cls": n // 200} for n in range(2000)))
    assert classes_a_batch(stream) < 2
    assert caplog.text.count("sorted by class") == 1


def test_ranks_judge_the_global_batch_and_stop_together():
    def rank():
        in_turn = [n // 500 for n in range(2000)]
        classes_a_batch(Labels(in_turn, [0, 1, 2, 3] * 500))  # the second rank makes up for the first
        steps = 0
        with pytest.raises(fd.DataError, match="sorted by class"):
            for _ in fd.Loader(Labels(in_turn, [9] * 2000), 32, num_workers=0, shuffle_window=64):
                steps += 1
        return steps

    first, second = run_ranks(rank, 2, timeout=60)
    assert first == second
