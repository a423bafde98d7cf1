"""The parts of a split share no sample, episode or recording, however the source was wrapped or written."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import ConcatDataset, Subset

import flash_data as fd
from flash_data.pack import DatasetWriter

GROUPS, LENGTH = 24, 4


def windows(first=0):
    episodes = np.arange(GROUPS).repeat(LENGTH)
    table = pa.table({"run": episodes, "action": episodes + float(first)})
    return fd.episodes.Windows(table, delta_steps={"action": [0, 1]}, episode_column="run")


def of_window(sample):
    return {"whose": int(sample["action"][0])}


def slices(folder, **options):
    for number in range(GROUPS):
        events = np.zeros(LENGTH, [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "i1")])
        events["x"], events["t"] = number, np.arange(LENGTH)
        np.save(folder / f"{number}.npy", events)
    recordings = fd.events.Recordings(folder, sensor_size=(GROUPS, 1, 2))
    source = fd.events.Sliced(recordings, fd.events.SliceByEventCount(1), **options)
    return source.map(lambda sample: {"whose": int(sample["events"]["x"][0])})


def plain(first=0, count=GROUPS):
    return [{"whose": first + number} for number in range(count)]


class Shards(fd.ShardedSource):
    def shards(self):
        return [0, 12]

    def read(self, shard):
        return iter(plain(shard, 12))


def shuffled(dataset):
    return Subset(dataset, np.random.default_rng(0).permutation(len(dataset)).tolist())


SOURCES = {
    "episodes": lambda _: windows().map(of_window),
    "filtered episodes": lambda _: windows().map(of_window).filter(bool),
    "a part of episodes": lambda _: windows().split(0.9)[0].map(of_window),
    "shuffled subset": lambda _: shuffled(windows().map(of_window)),
    "concatenated": lambda _: ConcatDataset([windows().map(of_window), plain(100)]),
    "oversampled": lambda _: Subset(plain(), [*range(GROUPS)] * 3),
    "one dataset twice": lambda _: ConcatDataset([plain()] * 2),
    "mix": lambda _: fd.Mix([windows().map(of_window), shuffled(windows(100).map(of_window)), plain(200)]),
    "mix of one dataset twice": lambda _: fd.Mix([plain()] * 2),
    "mix that repeats": lambda _: fd.Mix([plain(), fd.as_source(plain(100, 96)).filter(bool)], [1, 1]),
    "mix that repeats shards": lambda _: fd.Mix([Shards(), plain(100, 96)], [1, 1]),
    "slices": slices,
    "indexed slices": lambda folder: slices(folder, metadata_path=folder / "index"),
}
WRITTEN = [(), ("a",), ("a.beton",), ("a-%d.tar",), ("a.tar", "b"), ("a", "b.tar", "c.tar")]


def owners(source):
    return [sample.get("json", sample)["whose"] for sample in source]


@pytest.mark.parametrize("name", SOURCES)
def test_parts_share_nothing(tmp_path, name):
    (tmp_path / "data").mkdir()
    original = fd.as_source(SOURCES[name](tmp_path / "data"))
    for number, paths in enumerate(WRITTEN):
        source = original
        for path in paths:
            path = tmp_path / str(number) / path
            DatasetWriter(path, num_workers=0, progress=False, shard_bytes=20_000).from_source(source)
            source = fd.as_source(str(path).replace("%d", "*"))
            source = source.map(lambda sample: {"whose": sample.get("json", sample)["whose"]})
        parts = [set(owners(part)) for part in source.split(0.4, 0.3, 0.3)]
        assert all(parts) and set.union(*parts) == set(owners(original)), paths
        assert not any(one & other for one, other in itertools.combinations(parts, 2)), paths


def test_a_subset_of_plain_samples_is_split_by_index():
    parts = fd.as_source(Subset(plain(0, 50), range(20))).split(0.8, 0.2)
    assert list(map(list, parts)) == list(map(list, fd.as_source(plain(0, 20)).split(0.8, 0.2)))


def test_no_part_of_a_few_scattered_episodes_is_empty():
    source = fd.as_source(Subset(windows().map(of_window), [0, 4, 1, 5]))
    for seed in range(4):
        assert sorted(map(owners, source.split(0.9, 0.1, seed=seed))) == [[0, 0], [1, 1]]


@pytest.mark.parametrize("size", [60, 1100])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("habit", ["steady", "shuffles", "augments", "augments rarely"])
def test_a_stream_is_split_cleanly_or_refused(size, keyed, habit):
    generator = random.Random(0)

    def samples():
        order = generator.sample(range(size), size) if habit == "shuffles" else range(size)
        for number in order:
            share = {"augments": 1, "augments rarely": 0.05}.get(habit, 0)
            noise = generator.random() if generator.random() < share else 0.0
            yield {"whose": number, "noise": noise} | ({"__key__": str(number)} if keyed else {})

    parts = fd.Stream(samples).split(0.7, 0.3)
    if habit.startswith("augments") and not keyed:
        with pytest.raises(ValueError, match=r"Cannot split.*__key__"):
            next(iter(parts[0]))
    else:
        assert sorted(owners(parts[0]) + owners(parts[1])) == list(range(size))
