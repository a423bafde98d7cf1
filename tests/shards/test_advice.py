"""Each refusal to open or write shards, followed by what it advises."""

import ast
import gzip
import json
import shutil
import subprocess
import zipfile
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flash_data as fd
from flash_data.pack import DatasetWriter, IntField, JSONField, Packed
from tests.foreign.support import shard_files, write_mds, write_tfrecord
from tests.foreign.test_tfrecord import example, write_records
from tests.support.servers import FileServer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@contextmanager
def refused(match, kind=fd.DataError):
    with pytest.raises(kind, match=match) as caught:
        yield caught


def write(path, samples, **options):
    return DatasetWriter(path, num_workers=0, progress=False, **options).from_source(samples)


def shard(kind, path, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind is fd.TFRecord:
        return write_records(path, [example(label=(label, "int"))])
    write(path.with_name("draft.tar"), [{"label": label}])
    return path.with_name("draft.tar").rename(path)


def labels(source):
    return [sample.get("cls", sample.get("label", sample.get("y"))) for sample in source]


def advised(caught):
    return caught.value.fix.partition("such as ")[2]


@pytest.mark.parametrize(
    ("kind", "name", "splits"),
    [
        (fd.WebDataset, "{split}-{n:06}.tar", ["train", "val", "test"]),
        (fd.WebDataset, "{n}_{split}.tar.gz", ["Training", "Validation"]),
        (fd.WebDataset, "coco-{split}2017-{n}.TAR", ["train", "trainval"]),
        (fd.WebDataset, "{split}/{n}.tar", ["Train", "valid"]),
        (fd.TFRecord, "pets_{split}_{n}.record", ["train", "eval"]),
        (fd.TFRecord, "{split}-{n:05}-of-00002", ["train", "validation"]),
        (fd.TFRecord, "toy-{split}.tfrecord-{n:05}-of-00002", ["train", "train_extra", "test"]),
        (fd.TFRecord, "toy-{split}.tfrecord-{n:05}-of-00002", ["train", "unlabelled"]),
        (fd.TFRecord, "{split}/pets{n}.tfrecord", ["train", "valid", "test"]),
    ],
)
@pytest.mark.parametrize("has_companions", [False, True])
def test_the_advised_pattern_opens_one_split(tmp_path, kind, name, splits, has_companions):
    for number, split in enumerate(splits):
        for n in range(2):
            path = shard(kind, tmp_path / name.format(split=split, n=n), 10 * number + n)
            for other in (f"{path}.idx", f"{path}.index", f"{path}.md5", f"{split}.txt", "README"):
                if has_companions:
                    (tmp_path / other).write_text("0 16\n")
    with FileServer(tmp_path) as server:
        for root in (tmp_path, f"{server.url}/"):
            with refused("several splits") as caught:
                kind(root)
            assert labels(kind(advised(caught))) == [0, 1]
    assert len(labels(kind(tmp_path / "**"))) == 2 * len(splits)  # a pattern is meant


def test_lists_of_splits_do_not_make_a_folder_several(tmp_path):
    shard(fd.WebDataset, tmp_path / "all.tar", 3)
    for name in ("train.txt", "val.txt"):
        (tmp_path / name).write_text("000000000\n")
    assert labels(fd.WebDataset(tmp_path)) == [3]


@pytest.mark.parametrize("is_merged", [False, True])
def test_mds_splits(tmp_path, is_merged):
    merged = []
    for split, count in (("train", 2), ("val", 1)):
        (listed,) = json.loads((write_mds(tmp_path / split, [count]) / "index.json").read_text())["shards"]
        listed["raw_data"]["basename"] = f"{split}/shard.00000.mds"
        merged.append(listed)
    if is_merged:
        (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": merged}))
        assert labels(fd.MDS(tmp_path / "index.json")) == [0, 1, 0]
    with refused("several splits") as caught:
        fd.MDS(tmp_path)
    assert labels(fd.MDS(advised(caught))) == [0, 1]


def test_mds_in_subfolders(tmp_path):
    for name in "01":
        write_mds(tmp_path / "data" / name, [1])
    for wrong in ("data", "data/0/shard.00000.mds"):
        with refused("give the folder that holds index.json") as caught:
            fd.MDS(tmp_path / wrong)
        assert labels(fd.MDS(tmp_path / advised(caught))) == [0, 0]


def test_the_advised_columns_leave_out_every_pickle(tmp_path):
    index = write_mds(tmp_path, [0]) / "index.json"
    listed = json.loads(index.read_text())
    listed["shards"][0] |= {"column_names": list("abc"), "column_encodings": ["pkl", "pkl", "int"]}
    listed["shards"][0]["column_sizes"] = [None, None, 8]
    index.write_text(json.dumps(listed))
    with refused("pickled") as caught:
        fd.MDS(tmp_path)
    columns = ast.literal_eval(caught.value.fix.partition("columns=")[2].partition(", or")[0])
    assert columns == ["c"] and not list(fd.MDS(tmp_path, columns=columns))


@pytest.mark.parametrize("kind", [fd.WebDataset, fd.TFRecord])
def test_shards_in_subfolders(tmp_path, kind):
    shard(kind, tmp_path / "a/b/0.tar", 3)
    (tmp_path / "LICENSE").write_text("MIT")
    with refused(r"use \*\*"):
        kind(tmp_path)
    assert labels(kind(tmp_path / "**")) == [3]


def test_a_compressed_copy(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(
        gzip.compress(shard(fd.WebDataset, tmp_path / "a.tar", 3).read_bytes())
    )
    with refused(r"looks like a copy.*such as \*\.tar"):
        fd.WebDataset(tmp_path)
    assert labels(fd.WebDataset(tmp_path / "*.tar")) == [3]


def test_files_that_are_no_tar(tmp_path):
    path = shard(fd.WebDataset, tmp_path / "a.tar", 3)
    (tmp_path / "list").write_text(f"{path}\n")
    with refused("pass its lines as a list"):
        list(fd.WebDataset(tmp_path / "list"))
    assert labels(fd.WebDataset((tmp_path / "list").read_text().splitlines())) == [3]
    pq.write_table(pa.table({"label": [3]}), tmp_path / "table")
    with refused("read it with fd.Table"):
        list(fd.WebDataset(tmp_path / "table"))
    assert labels(fd.Table(tmp_path / "table")) == [3]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.tar")
    with refused("a zip archive"):
        list(fd.WebDataset(tmp_path / "a.zip"))
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path / "unpacked")
    assert labels(fd.WebDataset(tmp_path / "unpacked")) == [3]


@pytest.mark.skipif(not shutil.which("lz4"), reason="needs lz4")
def test_lz4(tmp_path):
    subprocess.run(["lz4", "-q", shard(fd.WebDataset, tmp_path / "a.tar", 3), tmp_path / "b"], check=True)
    with refused("lz4") as caught:
        list(fd.WebDataset(tmp_path / "b"))
    assert labels(fd.WebDataset(caught.value.fix.split('"')[1].replace("FILE", str(tmp_path / "b")))) == [3]


def test_an_empty_shard(tmp_path):
    shard(fd.WebDataset, tmp_path / "0.tar", 3)
    (tmp_path / "1.tar").touch()
    with refused("1.tar.*or delete it"):
        list(fd.WebDataset(tmp_path))
    (tmp_path / "1.tar").unlink()
    assert labels(fd.WebDataset(tmp_path)) == [3]


def test_shards_with_other_classes(tmp_path):
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog"])):
        write(
            tmp_path / f"{name}.tar",
            fd.WebDataset(shard(fd.WebDataset, tmp_path / "in/0.tar", 0), classes=classes),
        )
    with refused("join them with fd.Mix, or pass classes="):
        list(fd.WebDataset(tmp_path))
    assert labels(fd.WebDataset(tmp_path, classes=["x"])) == [0, 0]
    mix = fd.Mix([fd.WebDataset(tmp_path / f"{name}.tar") for name in "ab"])
    assert sorted(mix.classes[label] for label in labels(mix)) == ["cat", "dog"]


def test_a_label_below_the_first(tmp_path):
    path = write_records(
        tmp_path / "a", [example(label=(0, "int"), **{"image/class/synset": (b"n", "byte")})]
    )
    with refused("pass first_label=0"):
        list(fd.TFRecord(path))
    assert labels(fd.TFRecord(path, first_label=0)) == [0]


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("train-{0..9}.tar", "train-%06d.tar", "train-%06d.tar"),
        ("a.tar.gz", "end a.tar.gz in .tar", "a.tar"),
        ("a.parquet", "ends in .beton", "a.beton"),
    ],
)
def test_names_to_write_to(tmp_path, wrong, advice, right):
    with refused(advice, ValueError):
        write(tmp_path / wrong, [{"label": 3}])
    write(tmp_path / right, [{"label": 2}])
    with refused("overwrite=True", FileExistsError):
        write(tmp_path / right, [{"label": 3}])
    write(tmp_path / right, [{"label": 3}], overwrite=True)
    assert labels(fd.as_source(tmp_path / right.replace("%06d", "*"))) == [3]


@pytest.mark.parametrize(
    ("samples", "advice"),
    [([], "pass `fields`"), ([{"label": 3}, {"label": 3, "odd": 1}], "name those to keep in `fields`")],
)
def test_fields_that_cannot_be_inferred(tmp_path, samples, advice):
    source = fd.as_source([*samples, {}]).filter(bool)
    with refused(advice):
        write(tmp_path / "pack", source)
    write(tmp_path / "pack", source, fields={"label": IntField()})
    assert labels(Packed(tmp_path / "pack")) == [3] * len(samples)


def test_a_field_that_a_beton_file_cannot_hold(tmp_path):
    fields = {"a_name_of_more_than_16_letters": JSONField()}
    with refused("write a pack", ValueError):
        write(tmp_path / "a.beton", [(3,)], fields=fields)
    assert write(tmp_path / "a", [(3,)], fields=fields) == 1


def first_batch(source, task=None):
    with fd.Loader(source, 1, task=task, num_workers=0) as loader:
        return next(iter(loader))


def pointed_to(root):
    """For each kind of data, a file to replace and how to open it."""
    write(root / "pack", [{"label": 3}])
    (root / "photos/cat").mkdir(parents=True)
    yield root / "a.tar", lambda top: fd.WebDataset(f"{top}/a.tar")
    yield root / "a.beton", lambda top: Packed(f"{top}/a.beton")
    yield root / "a.parquet", lambda top: fd.Table(f"{top}/a.parquet")
    yield root / "a.csv", lambda top: fd.Table(f"{top}/a.csv")
    yield root / "a.json", lambda top: fd.vision.Coco(f"{top}/photos/", f"{top}/a.json")
    yield root / "photos/cat/a.jpg", lambda top: fd.vision.ImageFolder(f"{top}/photos/")
    yield next((root / "pack").glob("*.arrow")), lambda top: Packed(f"{top}/pack")
    yield shard_files(write_tfrecord(root / "tf", [1]))[0], lambda top: fd.TFRecord(f"{top}/tf/")
    yield shard_files(write_mds(root / "mds", [1]))[0], lambda top: fd.MDS(f"{top}/mds/")
    yield root / "mds/index.json", lambda top: fd.MDS(f"{top}/mds/")
    for name in ("a.aedat4", "a.bin", "a.h5", "a.npy", "a.raw"):
        yield root / name, lambda top, name=name: [fd.events.read(f"{top}/{name}")]


@pytest.mark.parametrize("is_remote", [False, True])
def test_git_lfs_pointers_are_called_so(tmp_path, is_remote):
    wrong = {}
    with FileServer(tmp_path) as server:
        for path, source in pointed_to(tmp_path):
            path.write_text(POINTER)
            task = fd.vision.Classification(8) if path.suffix == ".jpg" else None
            with refused(path.name) as caught:
                first_batch(source(server.url if is_remote else tmp_path), task)
            if "Git LFS pointer" not in caught.value.cause:
                wrong[path.name] = caught.value.cause
    assert not wrong, "\n".join(map(str, wrong.items()))
