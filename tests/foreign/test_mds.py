"""Files that Mosaic's own writer made."""

import gzip
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import flash_data as fd
from tests.foreign.support import flip, write_mds
from tests.foreign.write_fixtures import COUNT, FIXTURES, encoded, every_encoding, picture

MOSAIC = FIXTURES / "mosaic"


def same(found, given, encoding):
    if isinstance(given, list):
        return len(found) == len(given) and all(
            same(*pair, encoding) for pair in zip(found, given, strict=True)
        )
    if "jpeg" in encoding or "png" in encoding:
        given = Image.open(io.BytesIO(given)) if isinstance(given, bytearray) else given
        return np.allclose(found.decode().permute(1, 2, 0), np.asarray(given), atol=3 * ("jpeg" in encoding))
    if isinstance(given, np.ndarray):
        return found.dtype == given.dtype and found.flags.writeable and np.array_equal(found, given)
    return type(found) is type(given) and found == given


def edited(tmp_path, change, name="plain"):
    folder = shutil.copytree(MOSAIC / name, tmp_path / name)
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def test_every_encoding_gives_back_what_was_written():
    samples = list(fd.MDS(MOSAIC / "encodings"))
    assert [sample["__key__"] for sample in samples] == ["0", "1"]
    for n, sample in enumerate(samples):
        assert [
            name for name, given in every_encoding(n).items() if not same(sample[name], given, name)
        ] == []


@pytest.mark.parametrize(
    "path",
    [
        "plain",
        "br",
        "bz2",
        "gz",
        "snappy",
        "zstd",
        "merged",
        "plain/index.json",
        "merged/*/index.json",
        "plain/*",
    ],
)
def test_a_plain_path_trains_a_classifier(path):
    with fd.Loader(
        str(MOSAIC / path), 4, task=fd.vision.Classification(8), train=False, num_workers=0
    ) as loader:
        assert len(loader) == 2
        assert [label for _, labels in loader for label in labels.tolist()] == list(range(COUNT))
    assert [sample["x"].data for sample in fd.MDS(MOSAIC / path.removesuffix("*"))][-1].startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["br", "bz2", "gz", "snappy", "zstd"])
def test_garbled_compression_is_a_data_error(tmp_path, name):
    path = shutil.copytree(MOSAIC / name, tmp_path / name) / f"shard.00001.mds.{name}"
    path.write_bytes(path.read_bytes()[:12].ljust(path.stat().st_size, b"\xfe"))
    with pytest.raises(fd.DataError, match=r"shard\.00001"):
        list(fd.MDS(path.parent))


def test_the_tests_own_writer_is_mosaics(tmp_path):
    images = [sample["x"].data for sample in fd.MDS(MOSAIC / "merged/0")]
    for path in write_mds(tmp_path, [3], images.__getitem__).iterdir():
        assert path.read_bytes() == (MOSAIC / "merged/0" / path.name).read_bytes()


def test_a_list_of_folders_is_numbered_through():
    source = fd.MDS([MOSAIC / "merged/1", MOSAIC / "merged/0"])
    assert [(sample["__key__"], sample["y"]) for sample in source][2:4] == [("2", 5), ("3", 0)]


def test_the_folder_that_mosaic_has_unpacked_into(tmp_path):
    packed = shutil.copytree(MOSAIC / "gz", tmp_path / "local") / "shard.00000.mds.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert [sample["y"] for sample in fd.MDS(packed.parent)] == list(range(COUNT))


def test_a_pickled_column_is_refused_unless_left_out():
    with pytest.raises(fd.DataError, match=r"index\.json: column 'object' is pickled.*columns=\['n'\]"):
        fd.as_source(MOSAIC / "pickled")
    (sample,) = fd.MDS(MOSAIC / "pickled", columns=["n"])
    assert sample["n"] == 7 and "object" not in sample
    with pytest.raises(fd.DataError, match=r"no column 'm'.*n, object"):
        fd.MDS(MOSAIC / "pickled", columns="m")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shard: shard["raw_data"].update(basename="../plain/shard.00000.mds"), "leads out"),
        (lambda shard: shard["raw_data"].update(basename="/shard.00000.mds"), "leads out"),
        (lambda shard: shard["raw_data"].update(basename="gone.mds"), "gone.mds: no such file"),
        (lambda shard: shard.update(format="json"), "json, not MDS"),
        (lambda shard: shard.update(samples=3), "5 samples, but index.json says 3"),
        (lambda shard: shard.update(samples="4"), "not an index"),
        (lambda shard: shard.update(compression="rar", raw_data={"basename": "a"}), "not an index"),
        (lambda shard: shard.pop("column_sizes"), "not an index"),
        (lambda shard: shard.update(column_encodings=["ndarray:object", "int"]), "unknown encoding"),
        (lambda shard: shard.update(column_encodings=["json", "int"]), "sample '0': column 'x' is no json"),
        (lambda shard: shard.update(column_sizes=[None, 4], column_encodings=["png", "int32"]), "add up to"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, change, message):
    with pytest.raises(fd.DataError, match=message):
        list(fd.as_source(edited(tmp_path, change)))


def test_damage_in_any_encoding_gives_values_or_a_data_error(tmp_path):
    source, causes = fd.MDS(MOSAIC / "encodings"), set()
    (number, position, sound), _ = source.read(source.shards()[0])
    for at in range(len(sound)):
        try:
            source.decode((number, position, sound[:at] + bytes([sound[at] ^ 0xD5]) + sound[at + 1 :]))
        except fd.DataError as error:
            causes.add(error.cause.partition(" is no")[0])
    assert {f"column {name!r}" for name in ("pil", "ndarray", "list[png]", "str_decimal", "json")} <= causes


def test_a_damaged_sample_costs_only_itself(tmp_path):
    path = write_mds(tmp_path, [3], lambda n: encoded(picture(n))) / "shard.00000.mds"
    flip(path, int.from_bytes(path.read_bytes()[8:12], "little"))
    task = fd.vision.Classification(8)
    with fd.Loader(tmp_path, 3, task=task, train=False, on_error="skip", num_workers=0) as loader:
        assert [labels.tolist() for _, labels in loader] == [[0, 2]]


@pytest.mark.parametrize("path", ["", "plain/shard.00000.mds", "zstd/shard.00000.mds.zstd"])
def test_a_path_without_its_index_says_what_to_give(path):
    with pytest.raises(fd.DataError, match=r"Fix: give the folder"):
        fd.as_source(MOSAIC / path)


def test_a_count_that_looks_like_gzip(tmp_path):
    count = 0x088B1F
    assert (write_mds(tmp_path, [count]) / "shard.00000.mds").read_bytes().startswith(b"\x1f\x8b\x08")
    assert next(iter(fd.as_source(tmp_path)))["y"] == 0
