"""Class names travel through every format that we write, so that labels keep their meaning."""

import gzip
import tarfile

import pytest
import webdataset

import flash_data as fd
from tests.support.servers import FileServer

TRAIN = ["cat", "dög", *(f"class {number}" for number in range(200)), "fox"]


def write(path, classes):
    source = fd.as_source([{"label": label, "name.txt": name} for label, name in enumerate(classes)])
    source.classes = classes
    fd.pack.DatasetWriter(path, num_workers=0, progress=False, shard_bytes=100_000).from_source(source)
    return str(path).replace("%02d", "*")


@pytest.mark.parametrize("form", ["", ".beton", ".tar", "-%02d.tar"])
def test_validation_follows_the_classes_of_training(tmp_path, form):
    train, val = write(tmp_path / f"train{form}", TRAIN), write(tmp_path / f"val{form}", ["fox", "dög"])
    assert fd.as_source(train).classes == TRAIN
    samples = fd.DataModule(train, val).source("val")
    found = {sample["name.txt"]: sample.get("label", sample.get("cls")) for sample in samples}
    assert found == {"fox": TRAIN.index("fox"), "dög": 1}


def test_shards_tell_their_classes_when_compressed_or_remote(tmp_path):
    write(tmp_path / "a.tar", TRAIN)
    (tmp_path / "b.tgz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    with FileServer(tmp_path) as server:
        for place in (tmp_path, server.url):
            for name in ("a.tar", "b.tgz"):
                assert fd.WebDataset(f"{place}/{name}").classes == TRAIN


def test_shards_of_other_classes_are_not_read_as_one(tmp_path):
    both = [write(tmp_path / "a-%02d.tar", TRAIN), write(tmp_path / "b-%02d.tar", ["fox"])]
    with pytest.raises(fd.DataError, match=r"other classes.*fd\.Mix"):
        fd.Loader(both)
    assert fd.WebDataset(both, classes=["one"]).classes == ["one"]
    assert fd.Mix(both).classes == TRAIN


def test_other_readers_pass_over_the_names(tmp_path):
    shard = write(tmp_path / "a.tar", ["cat", "dog"])
    with tarfile.open(shard) as tar:
        assert len(tar.getnames()) == 4
    assert [sample["cls"] for sample in webdataset.WebDataset(shard, shardshuffle=False)] == [b"0", b"1"]
