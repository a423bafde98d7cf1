import collections
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import flash_data as fd
from flash_data.events.formats.recording import Recording
from tests.events import files
from tests.events.files import SENSOR, events_of, random_events, same, write, write_classes

E = fd.events
FIXTURE = Path(__file__).parents[1] / "fixtures" / "slices-v1.index"


class Listed(fd.Task):
    def collate(self, samples):
        return samples


class TonicLike:
    """A data set as Tonic's are: `(events, target)` pairs in a type of their own, and a `sensor_size`."""

    sensor_size = SENSOR
    classes = ("a", "b", "c")

    def __init__(self, recordings):
        self.data = [
            events.astype([("x", "i8"), ("y", "i8"), ("t", "i8"), ("p", "?")]) for events in recordings
        ]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return (self.data[index], {"imu": [1.0]}) if index % 2 else self.data[index], index % 3


def plain(samples):
    return [(s["recording"], s["start"], s["end"], s["label"], s["events"].tobytes()) for s in samples]


def epoch(source, batch_size=16, **options):
    loader = fd.Loader(source, batch_size, task=Listed(), executor="thread", **options)
    return [sample for batch in loader for sample in batch]


def test_folders_give_labels(tmp_path):
    recordings = write_classes(tmp_path / "digits", 7)
    write(tmp_path / "digits" / "0" / "._000.bin", b"junk")
    write(tmp_path / "digits" / "README.txt", b"text")
    source = E.Recordings(tmp_path / "digits")
    assert [set(sample) for sample in source] == [{"events", "label"}] * 7
    assert [sample["label"] for sample in source] == [0, 0, 0, 1, 1, 2, 2]
    assert all(same(sample["events"], own) for sample, own in zip(source, recordings.values(), strict=True))
    shutil.rmtree(tmp_path / "digits" / "1")
    assert [sample["label"] for sample in E.Recordings(f"{tmp_path}/digits/*/*.bin")] == [0, 0, 0, 2, 2]
    assert E.Recordings(tmp_path / "digits" / "2")[0]["label"] == -1
    (tmp_path / "digits" / "0").rename(tmp_path / "digits" / "zero")
    assert E.Recordings(tmp_path / "digits").classes == ["2", "zero"]
    assert E.Recordings(tmp_path / "digits", classes=["zero", "1", "2"])[0]["label"] == 2
    with pytest.raises(fd.DataError, match=r"\['2'\] are not among"):
        len(E.Recordings(tmp_path / "digits", classes=["zero"]))
    with pytest.raises(fd.DataError, match="no event recordings"):
        len(E.Recordings(f"{tmp_path}/digits/*.txt"))


def test_recordings_in_tar_shards(tmp_path):
    events = random_events(500)
    members = {}
    for label, (name, writer) in enumerate(files.WRITERS.items()):
        members |= {name: writer(events), f"{name.partition('.')[0]}.cls": str(label).encode()}
    members["5/boxed.dat"], members["5/boxed.bbox.npy"] = (
        files.dat_bytes(events),
        files.box_bytes([[500, 1, 2, 3, 4, 1]]),
    )
    members["7/plain.bin"] = files.bin_bytes(events)
    source = E.Recordings(files.write_tar(tmp_path / "shard.tar", members).parent)
    samples = list(source)
    assert [sample["label"] for sample in samples] == [*range(len(files.WRITERS)), -1, 7]
    assert all(same(sample["events"], events) for sample in samples)
    assert samples[-2]["boxes"].tolist() == [[1, 2, 4, 6]]
    task = E.Classification(E.ToImage(SENSOR))
    frames, _ = next(iter(fd.Loader(tmp_path / "shard.tar", 20, task=task, train=False)))
    assert frames.sum((1, 2, 3)).tolist() == [500] * len(samples)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """The same 35 recordings behind each kind of source."""
    folder = tmp_path_factory.mktemp("kinds")
    recordings = write_classes(folder / "bin", 35)
    names = list(recordings)
    for name, events in recordings.items():
        write(folder / "raw" / name.replace(".bin", ".raw"), files.evt2_bytes(events))
    for shard, part in enumerate([names[:20], names[20:]]):
        files.write_tar(folder / f"{shard}.tar", {name: files.bin_bytes(recordings[name]) for name in part})
    sources = {
        "bin": E.Recordings(folder / "bin"),
        "raw": E.Recordings(folder / "raw"),
        "tar": E.Recordings(f"{folder}/{{0..1}}.tar"),
        "tonic": TonicLike(recordings.values()),
    }
    return sources, list(recordings.values())


@pytest.mark.parametrize("kind", ["bin", "raw", "tar", "tonic"])
@pytest.mark.parametrize(
    "slicer", [E.SliceByTime(70_000, 9000, reset_time=True), E.SliceByEventBins(3)], ids=repr
)
def test_streamed_and_indexed_slices_are_the_slicers(kinds, tmp_path, small_pieces, kind, slicer):
    sources, recordings = kinds
    streamed, indexed = (
        E.Sliced(sources[kind], slicer),
        E.Sliced(sources[kind], slicer, metadata_path=tmp_path),
    )
    stored = plain(streamed)
    assert [row[-1] for row in stored] == [part.tobytes() for own in recordings for part in slicer(own)]
    assert [row[1:3] for row in stored] == [row[1:3] for row in plain(E.Sliced(sources["tonic"], slicer))]
    assert plain(indexed) == stored
    assert plain([pickle.loads(pickle.dumps(indexed))[-2]]) == stored[-2:-1]
    assert sorted(plain(epoch(streamed))) == sorted(stored)
    assert isinstance(streamed, E.Sliced)
    assert not hasattr(streamed, "__len__")


@pytest.mark.parametrize("kind", ["bin", "raw", "tar", "tonic"])
def test_the_source_protocol(kinds, tmp_path, small_pieces, kind):
    source, slicer = kinds[0][kind], E.SliceByTime(90_000)
    fd.testing.check_source(E.Sliced(source, slicer))
    if kind in ("bin", "tar"):
        fd.testing.check_source(source)
        fd.testing.check_source(E.Sliced(source, slicer, metadata_path=tmp_path))


@pytest.mark.parametrize("kind", ["bin", "tar"])
@pytest.mark.parametrize("indexed", [False, True])
def test_split_keeps_recordings_whole(kinds, tmp_path, kind, indexed):
    source, slicer, index = kinds[0][kind], E.SliceByTime(60_000), tmp_path if indexed else None
    before = [E.Sliced(part, slicer, metadata_path=index) for part in source.split(0.6, 0.4)]
    for parts in (before, E.Sliced(source, slicer, metadata_path=index).split(0.6, 0.4)):
        first, second = (collections.Counter(sample["recording"] for sample in epoch(part)) for part in parts)
        assert first and second and not first.keys() & second.keys()
        assert list((first + second).values()) == [4] * 35


def test_streaming_starts_at_once_decodes_once_and_mixes(tmp_path, small_pieces, monkeypatch):
    for number in range(4):
        write(tmp_path / f"{number}.raw", files.evt2_bytes(random_events(20_000, number)))
    decoded, original = [], Recording._checked

    def counting(self, cursor):
        for piece in original(self, cursor):
            decoded.append(len(piece[0]))
            yield piece

    monkeypatch.setattr(Recording, "_checked", counting)
    loader = fd.Loader(
        E.Sliced(tmp_path, E.SliceByTime(1000)), 16, task=Listed(), shuffle_window=32, num_workers=0
    )
    batches = iter(loader)
    assert len({sample["recording"] for sample in next(batches)}) > 1
    assert sum(decoded) < 40_000
    assert sum(map(len, batches)) == 800 - 16
    assert sum(decoded) == 80_000


def test_groups_of_small_files_mix_classes_anew_each_epoch(tmp_path):
    write_classes(tmp_path, 96, events=10)
    loader = fd.Loader(
        E.Sliced(tmp_path, E.SliceByEventBins(1)), 12, task=Listed(), shuffle_window=24, num_workers=0
    )
    first, second = ([{sample["recording"] for sample in batch} for batch in loader] for _ in range(2))
    assert first != second
    assert sum(len({name[0] for name in batch}) for batch in first) >= 2.5 * len(first)


@pytest.mark.parametrize("slicer", [E.SliceByTime(9000, 2000), E.SliceByTimeBins(20)], ids=repr)
def test_resuming_inside_long_recordings(tmp_path, small_pieces, slicer):
    for number in range(3):
        write(tmp_path / f"{number}.raw", files.evt3_bytes(random_events(1500, number)))

    def loader():
        return fd.Loader(E.Sliced(tmp_path, slicer), 4, task=Listed(), shuffle_window=12, num_workers=0)

    whole, first = [plain(batch) for batch in loader()], loader()
    for step, _ in enumerate(first, 1):
        if step % 4 == 1 and step < len(whole):
            (second := loader()).load_state_dict(first.state_dict())
            assert [plain(batch) for batch in second] == whole[step:]


@pytest.mark.parametrize("shape", ["whole", "streamed", "indexed"])
def test_a_damaged_recording_is_named_or_skipped_alone(tmp_path, shape):
    write_classes(tmp_path / "data", 150, events=10)
    write(tmp_path / "data" / "1" / "004.bin", b"1234567")
    source = E.Recordings(tmp_path / "data")
    if shape != "whole":
        index = tmp_path / "index" if shape == "indexed" else None
        source = E.Sliced(source, E.SliceByEventBins(2), metadata_path=index)
    with pytest.raises(fd.DataError, match=r"1/004\.bin.*cut short"):
        epoch(source)
    assert len(epoch(source, on_error="skip")) == 149 * (1 if shape == "whole" else 2)
    assert not (tmp_path / "index").exists()


def test_intervals_and_boxes_follow_their_slice(tmp_path):
    write(tmp_path / "a_td.dat", files.dat_bytes(events_of(np.arange(400))))
    write(tmp_path / "a_labels.csv", b"class,startTime_usec,endTime_usec\r\n4,40,210\r\n9,260,300\r\n")
    boxes = [[250, 5, 6, 7, 8, 2], [99, 1, 2, 3, 4, 0], [100, 2, 2, 3, 4, 1]]
    write(tmp_path / "a_bbox.npy", files.box_bytes(boxes, time="ts"))
    for index in (None, tmp_path / "index"):
        slices = list(E.Sliced(tmp_path, E.SliceByTime(100, reset_time=True), metadata_path=index))
        assert [s["label"] for s in slices] == [4, 4, -1, -1]
        assert [s["intervals"].tolist() for s in slices[2:]] == [[[4, 0, 10], [9, 60, 100]], []]
        assert [s["labels"].tolist() for s in slices] == [[0], [1], [2], []]
        assert [s["box_times"].tolist() for s in slices] == [[99], [0], [50], []]
        assert slices[2]["boxes"].tolist() == [[5, 6, 12, 14]]
        assert len(list(E.Sliced(tmp_path, E.SliceByEventCount(100), drop_unlabelled=True))) == 3
    gestures = E.Sliced(tmp_path, E.SliceAtLabels())
    assert [(s["label"], len(s["events"])) for s in gestures] == [(4, 170), (9, 40)]
    assert [(s["label"], s["start"]) for s in E.Sliced(gestures, E.SliceByTime(120))] == [
        (4, 40),
        (4, 160),
        (9, 260),
    ]
    ends = [(s["events"]["t"][-1], s["box_times"][-1]) for s in E.Sliced(tmp_path, E.SliceAtLabels(30))]
    assert ends == [(99, 99), (100, 100), (250, 250)]


def test_the_index_is_used_again_and_never_stale(tmp_path, monkeypatch):
    path = write(tmp_path / "data" / "a.dat", files.dat_bytes(events_of(np.arange(100))))

    def sliced(window=10):
        return E.Sliced(tmp_path / "data", E.SliceByTime(window), metadata_path=tmp_path / "index")

    assert (len(sliced()), len(sliced(20))) == (10, 5)
    with monkeypatch.context() as patch:
        patch.setattr(Recording, "pieces", None)
        patch.setattr(np, "__version__", "99.0")  # an upgrade refills caches, but not indexes
        assert len(sliced()) == 10
    write(path, files.dat_bytes(events_of(np.arange(150))))
    assert len(sliced()) == 15
    before = path.stat()
    write(path, files.dat_bytes(events_of(2 * np.arange(150))))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fd.DataError, match="has changed"):
        sliced()[3]
    assert len(sliced()) == 30
    for stored in (tmp_path / "index").iterdir():
        stored.write_bytes(stored.read_bytes()[:50])
    assert len(sliced()) == 30


def test_an_older_index_is_built_again_and_a_newer_refused(tmp_path):
    write(tmp_path / "a.raw", files.evt2_bytes(events_of(np.arange(25))))
    source = E.Sliced(tmp_path / "a.raw", E.SliceByTime(10), metadata_path=tmp_path)
    shutil.copy(FIXTURE, source.make_reader()._path)
    assert [sample["events"]["t"][-1] for sample in source] == [9, 19, 24]
    with source.make_reader()._path.open("wb") as file:
        np.savez(file, version=2)
    with pytest.raises(fd.DataError, match="format version 2"):
        len(E.Sliced(tmp_path / "a.raw", E.SliceByTime(10), metadata_path=tmp_path))


def test_other_sources_are_checked_or_sorted():
    dataset = TonicLike([events_of([1, 2]), events_of([9, 3, 5])])
    with pytest.raises(fd.DataError, match=r"sample '1'.*not sorted"):
        list(E.Sliced(dataset, E.SliceByEventCount(2)))
    source = E.Sliced(dataset, E.SliceByEventCount(2), sort=True)
    assert [sample["events"]["t"].tolist() for sample in source] == [[1, 2], [3, 5], [9]]
    assert (source.sensor_size, source.classes) == (SENSOR, dataset.classes)
