"""Files that TensorFlow, TFDS and the tfrecord package made."""

import bz2
import shutil

import numpy as np
import pytest
import torch
from tfrecord import TFRecordWriter

import flash_data as fd
from flash_data.core.reader import Epoch
from tests.foreign.support import flip, loader, noise, shard_files, write_tfrecord
from tests.foreign.write_fixtures import CORNERS, COUNT, FIXTURES
from tests.support.numbers import batches, flat
from tests.support.servers import FileServer

TENSORFLOW = FIXTURES / "tensorflow"
TFDS_TRAIN = str(TENSORFLOW / "tfds/*-train.*")
BOXES = np.array(CORNERS) * [16, 8, 16, 8]


def batch_of(source, task):
    with fd.Loader(source, COUNT, task=task, train=False, num_workers=0) as data:
        return next(iter(data))


def write_records(path, payloads):
    lengths = [len(payload).to_bytes(8, "little") for payload in payloads]
    parts = (part for pair in zip(lengths, payloads, strict=True) for part in pair)
    path.write_bytes(b"".join(part + TFRecordWriter.masked_crc(part) for part in parts))
    return path


def example(**features):
    return TFRecordWriter.serialize_tf_example(features)


@pytest.mark.parametrize("path", ["plain", "gzip", "zlib", "plain/train-*", "gzip/train-00000-of-00001"])
def test_imagenets_classic_files_are_told_by_content_and_count_from_0(path):
    images, labels = batch_of(str(TENSORFLOW / path), fd.vision.Classification(8))
    assert labels.tolist() == list(range(COUNT))
    assert images[:, 0, 0, 0].tolist() == [40 * n for n in range(COUNT)]


def test_the_stored_features_are_kept():
    sample = list(fd.TFRecord(TENSORFLOW / "plain"))[1]
    assert sample["image/class/label"].tolist() == [2] and sample["image/class/synset"] == b"n1"
    assert (sample["label"], sample["__key__"]) == (1, "train-00000-of-00001:224")


def test_first_label():
    assert [sample["label"] for sample in fd.TFRecord(TENSORFLOW / "plain", first_label=0)][:2] == [1, 2]
    with pytest.raises(fd.DataError, match=r"label is 1, not 2 or more"):
        list(fd.TFRecord(TENSORFLOW / "plain", first_label=2))
    assert next(iter(fd.TFRecord(TENSORFLOW / "objects.record", first_label=1)))["labels"].tolist() == [1, 0]


@pytest.mark.parametrize("remote", [False, True])
def test_tfds_gives_a_length_and_class_names(remote):
    with FileServer(TENSORFLOW) as server:
        source = fd.as_source(f"{server.url}/tfds/*-train.*" if remote else TFDS_TRAIN)
        assert source.classes == list("abcdef") and len(loader(source, 2)) == 3
        assert sorted(batch_of(source, fd.vision.Classification(8))[1].tolist()) == list(range(COUNT))


def test_tfds_counts_show_a_file_that_ends_between_records(tmp_path):
    path = shutil.copytree(TENSORFLOW / "tfds", tmp_path / "tfds") / "toy-test.tfrecord-00001-of-00002"
    path.write_bytes(b"")
    with pytest.raises(fd.DataError, match="has 0 samples, but is said to have 1"):
        list(fd.TFRecord(tmp_path / "tfds/*-test.*"))


def test_detection_finds_the_boxes_of_tfds_and_of_the_object_detection_api():
    task = fd.vision.Detection((8, 16))
    _, targets = batch_of(TFDS_TRAIN, task)
    assert sorted(len(target["boxes"]) for target in targets) == [0, 0, 1, 1, 2, 2]
    _, (own,) = batch_of(TENSORFLOW / "objects.record", task)
    assert own["image_id"] == 42
    for target in (*targets, own):
        count = len(target["boxes"])
        np.testing.assert_allclose(target["boxes"], BOXES[:count])
        assert target["labels"].tolist() == [2, 1][:count]


def test_segmentation_finds_the_mask_of_tfds():
    _, maps = batch_of(TFDS_TRAIN, fd.vision.Segmentation((8, 16)))
    assert [torch.unique(each).tolist() for each in maps] == [[s["label"]] for s in fd.TFRecord(TFDS_TRAIN)]


def test_companions_are_left_out(tmp_path):
    write_tfrecord(tmp_path, [2, 2])
    for name in ("graph.pbtxt", "train-00000-of-00002.idx", "LICENSE"):
        (tmp_path / name).write_text("0 16\n")
    for path in (tmp_path, tmp_path / "*"):
        assert len(list(fd.as_source(path))) == 4


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["train-{:05}-of-00003", "x-train.tfrecord-{:05}-of-00003", "{}_of_3.tfrec"])
def test_a_missing_file_is_refused_unless_the_user_left_it_out(tmp_path, name, first, lost):
    names = [name.format(first + number) for number in range(3)]
    for folder in ("whole", "data"):
        for path, new in zip(shard_files(write_tfrecord(tmp_path / folder, [2, 2, 2])), names, strict=True):
            path.rename(path.with_name(f"{new}~"))
        for new in names:
            (tmp_path / folder / f"{new}~").rename(tmp_path / folder / new)
    (tmp_path / "data" / names.pop(lost)).unlink()
    with FileServer(tmp_path) as server:
        for top in (tmp_path, server.url):
            for urls in (f"{top}/data/", f"{top}/data/*", f"{top}/*/*of*", [f"{top}/whole/", f"{top}/data/"]):
                with pytest.raises(fd.DataError, match=r"data/.*: it is missing.* 3 files, and 2"):
                    fd.TFRecord(urls)
            chosen = [f"{top}/data/{each}" for each in names]
            for urls in (chosen, f"{top}/data/{{{','.join(names)}}}", [f"{url}*" for url in chosen]):
                assert len(list(fd.TFRecord(urls))) == 4


@pytest.mark.parametrize("copy", ["train-00001-of-00002.gz", "train-00002-of-00003"])
def test_a_second_copy_of_a_numbered_file_is_refused(tmp_path, copy):
    shutil.copy(shard_files(write_tfrecord(tmp_path, [2, 2]))[1], tmp_path / copy)
    with pytest.raises(fd.DataError, match=f"{copy}: it may hold the same samples"):
        fd.as_source(tmp_path)


def test_a_set_may_be_spread_over_folders(tmp_path):
    for number, path in enumerate(shard_files(write_tfrecord(tmp_path, [2, 2]))):
        (tmp_path / f"disk{number}").mkdir()
        path.rename(tmp_path / f"disk{number}" / path.name)
    assert len(list(fd.as_source(tmp_path / "*/train*"))) == 4


@pytest.mark.parametrize(
    "splits",
    [
        "[" * 200_000,
        "[]",
        "[7]",
        '[{"name": "test", "shardLengths": [1, 1, 1]}]',
        *(f'[{{"name": "test", "shardLengths": [1, {count}]}}]' for count in (-1, "1e999", 10**30, "null")),
    ],
    ids=lambda text: text[-20:],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, splits):
    folder = shutil.copytree(TENSORFLOW / "tfds", tmp_path / "tfds")
    count = len(list(fd.TFRecord(folder / "*-test.*")))
    (folder / "dataset_info.json").write_text(f'{{"splits": {splits}}}')
    with pytest.raises(fd.DataError, match=r"dataset_info\.json: it does not describe.*length="):
        fd.TFRecord(folder / "*-test.*")
    assert len(list(fd.TFRecord(folder / "*-test.*", length=count))) == count


def test_values(tmp_path):
    written = {"a": ([-1, 2**62], "int"), "b": ([0.5], "float"), "c": ([b"x", b""], "byte"), "d": ([], "int")}
    unpacked = bytes.fromhex("0a0d 0a0b 0a0161 1206 1a04 0801 0802")  # {"a": [1, 2]}, a tag for each number
    first, second, empty = fd.TFRecord(write_records(tmp_path / "a", [example(**written), unpacked, b""]))
    assert [first[name].tolist() for name in "abd"] == [[-1, 2**62], [0.5], []] and first["c"] == [b"x", b""]
    assert (first["a"].dtype, first["b"].dtype) == (np.int64, np.float32)
    assert second["a"].tolist() == [1, 2] and set(empty) == {"__key__", "__url__"}


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_length_that_looks_like_compression(tmp_path, length):
    payloads = (example(data=(bytes(size), "byte")) for size in range(length - 40, length))
    path = write_records(tmp_path / "a", [next(payload for payload in payloads if len(payload) == length)])
    assert len(list(fd.as_source(path))) == 1


def test_other_compression_is_read_by_name(tmp_path):
    (path := tmp_path / "a.tfrecord.bz2").write_bytes(
        bz2.compress((TENSORFLOW / "objects.record").read_bytes())
    )
    assert len(list(fd.as_source(path))) == 1


def test_other_messages_are_refused(tmp_path):
    with pytest.raises(fd.DataError, match="SequenceExample"):
        list(fd.as_source(TENSORFLOW / "sequences.tfrecord"))
    for payload in (b"plain text", b"\x09" + bytes(8)):
        with pytest.raises(fd.DataError, match=r"sample 'a:0'.*tf\.train\.Example"):
            list(fd.TFRecord(write_records(tmp_path / "a", [payload])))


def test_a_damaged_record_costs_only_itself(tmp_path):
    flip(shard_files(write_tfrecord(tmp_path, [3], noise))[0], 4000)
    with loader(fd.TFRecord(tmp_path), train=False, on_error="skip") as data:
        assert batches(data) == [[0, 2]]
        assert "checksum" in str(data.skipped[0])


def test_parts_with_empty_examples_and_zeros(tmp_path):
    payloads = [example(n=(n, "int"), x=(b"\0\0\0\0\n" * n, "byte")) if n % 3 else b"" for n in range(40)]
    source = fd.TFRecord(write_records(tmp_path / "a", payloads))
    for parts in (2, 5, 11, 64, 301):
        reader = source.make_reader().for_epoch(Epoch(cut=parts))
        chunks = [chunk for part in range(parts) for chunk in reader.chunks(part, None)]
        assert [record for chunk in chunks for record in chunk.records] == list(
            source.read(source.shards()[0])
        )


def test_records_inside_a_record_are_not_taken_for_samples(tmp_path):
    inner = shard_files(write_tfrecord(tmp_path / "inner", [40], noise))[0].read_bytes()
    path = shard_files(write_tfrecord(tmp_path / "outer", [9], lambda n: inner))[0]
    assert sorted(flat(batches(loader(fd.TFRecord(path))))) == list(range(9))
    for compress in (False, True):  # here the first records do not give it away
        write_tfrecord(tmp_path / "late", [60], lambda n: inner if n > 8 else b"", compress)
        data = loader(fd.TFRecord(tmp_path / "late"), on_error="skip")
        if compress:
            assert sorted(flat(batches(data))) == list(range(60))
        else:
            with pytest.raises(fd.DataError, match=r"holds records itself.*compress"):
                batches(data)
