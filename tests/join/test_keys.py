"""Keys and sides as people save them, and what is refused."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

import flash_data as fd
from tests.join.support import FORMATS, epoch, loader, pairs, tars, write_side, write_sides
from tests.support.shards import write_samples

KEYS, TEXTS = ["000000", "000001", "000002"], ["a", "b", "c"]
SKIP = {"on_error": "skip"}


@pytest.fixture
def source(tmp_path):
    return tars(tmp_path, [3])[0]


@pytest.fixture(params=["{stem}", "shard-000000"])
def stem(request, tmp_path):
    return f"{tmp_path}/{request.param}"


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([0, 1, 2], pa.uint8()),
        pa.array([0, 1, 2, None]),
        pa.array([*KEYS, None, None]),
        pa.array(KEYS, pa.large_string()),
        pa.array(KEYS).dictionary_encode(),
        pa.array(KEYS, pa.binary()),
    ],
    ids=lambda keys: str(keys.type),
)
def test_types_of_keys(tmp_path, source, stem, keys):
    pq.write_table(pa.table({"id": keys, "txt": (TEXTS * 2)[: len(keys)]}), tmp_path / "shard-000000.parquet")
    assert pairs([source.join(f"{stem}.parquet", on="id")]) == list(zip(KEYS, TEXTS, strict=True))


@pytest.mark.parametrize("missing", ["none", "drop"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["0", "1", "2"], "not spelt"),
        (["000000000", "000000001"], "not spelt"),
        (["000000.jpg"], "not spelt"),
        (["photos/000000"], "not spelt"),
        (["a photo of a cat"], "not spelt"),
        ([0.0, 1.0], "neither text nor an integer"),
        ([None, None], "all its keys are null"),
    ],
)
def test_keys_that_would_all_be_missing_are_refused(tmp_path, source, stem, keys, cause, missing):
    write_side(tmp_path / "shard-000000.parquet", [{"__key__": key, "txt": "a"} for key in keys])
    with pytest.raises(fd.DataError, match=f"shard-000000.parquet.*{cause}.*Fix"):
        epoch(source.join(f"{stem}.parquet", missing=missing), **SKIP)


def test_numbers_and_names_are_not_compared():
    numbers, names = pa.table({"__key__": [1, 2], "x": [3, 4]}), pa.table({"__key__": ["001", "b"]})
    assert fd.Table(numbers).join(numbers)[1]["x"] == 4
    for source, side in ((numbers, names), (names, numbers)):
        with pytest.raises(fd.DataError, match="not spelt"):
            epoch(fd.Table(source).join(side, missing="none"), **SKIP)


def test_a_sparse_side_is_no_mistake(source):
    side = pa.table({"__key__": ["900000", "other/key.jpg"], "txt": ["a", "b"]})
    assert dict(epoch(source.join(side, missing="none"))) == dict.fromkeys(KEYS)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("twice", [[13, 13, 14], [13, 14, 13]])
def test_a_duplicate_is_never_skipped(tmp_path, format, twice):
    source, keys = tars(tmp_path)
    side, _ = write_sides(tmp_path, format, keys, True)
    damaged = write_side(
        side.format(stem="shard-000001"), [{"__key__": f"{n:06d}", "txt": "a"} for n in twice]
    )
    for path in (side, damaged):
        with pytest.raises(fd.DataError, match=r"shard-000001.*sample '000013': the side has this key twice"):
            epoch(source.join(path, missing="none"), **SKIP)


def test_a_duplicate_in_another_file_of_the_table(tmp_path, source):
    files = [write_side(tmp_path / f"{n}.jsonl", [{"__key__": 1, "txt": "a"}]) for n in range(2)]
    with pytest.raises(fd.DataError, match="sample 1: the side has this key twice"):
        source.join(files)


@pytest.mark.parametrize("per_shard", [True, False])
def test_a_missing_row_is_named_and_can_be_skipped(tmp_path, per_shard):
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path, "jsonl", keys, per_shard, lambda n: n != 14)
    name = "shard-000001" if per_shard else "all"
    with pytest.raises(
        fd.DataError, match=rf"shard-000001.tar, sample '000014'.*{name}.jsonl.*Fix: .*missing="
    ):
        epoch(source.join(side))
    with loader(source.join(side), **SKIP) as batches:
        assert dict(pairs(batches)) == captions and [error.sample for error in batches.skipped] == ["000014"]


def test_a_sample_that_cannot_tell_its_key_can_be_skipped(tmp_path):
    source, keys = tars(tmp_path, fields=lambda n: {"cls": "damaged" if n == 5 else n})
    side, captions = write_sides(tmp_path, "jsonl", keys, True)
    del captions["000005"]
    with loader(source.map(dict).join(side), **SKIP) as batches:
        assert dict(pairs(batches)) == captions and [error.sample for error in batches.skipped] == ["000005"]


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"PAR1 cut")])
def test_a_lost_side_file_is_a_lost_shard(tmp_path, shard, damage):
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path, "parquet", keys, True)
    damage(tmp_path / f"shard-{shard:06d}.parquet")
    with pytest.raises(fd.DataError, match=f"shard-{shard:06d}.parquet"):
        epoch(source.join(side, missing="none"))
    found = epoch(source.join(side, missing="none"), train=False, **SKIP)
    assert dict(found).keys() == captions.keys() - set(keys[f"shard-{shard:06d}"])


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_first_file_does_not_hide_the_fields(tmp_path, format):
    source, keys = tars(tmp_path)
    side, _ = write_sides(tmp_path, format, keys, True, lambda n: n >= 13)
    assert next(iter(source.join(side, missing="none")))["txt"] is None


def test_a_later_file_must_agree_with_the_first(tmp_path):
    source, _ = tars(tmp_path, [1, 1])
    write_side(tmp_path / "shard-000000.jsonl", [{"__key__": "000000", "score": 0.5, "txt": "a"}])

    def second(**fields):
        write_side(tmp_path / "shard-000001.jsonl", [{"__key__": "000001", **fields}])
        with loader(source.join(tmp_path / "{stem}.jsonl"), task=None, train=False) as batches:
            return next(iter(batches))

    batch = second(score=1)
    assert batch["score"].tolist() == [0.5, 1.0] and batch["txt"] == ["a", None]
    with pytest.raises(fd.DataError, match=r"shard-000001.jsonl.*'score'"):
        second(score="high")
    with pytest.raises(fd.DataError, match=r"shard-000001.jsonl.*it has labels"):
        second(label=1)


def test_json_lines_from_windows(tmp_path, source, stem):
    lines = [f'{{"__key__": "{key}", "txt": "é"}}' for key in KEYS]
    (tmp_path / "shard-000000.jsonl").write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    assert dict(epoch(source.join(f"{stem}.jsonl"))) == dict.fromkeys(KEYS, "é")


def test_img2dataset(tmp_path):
    for shard in range(2):
        rows = [
            {"key": f"{shard:05d}{n:04d}", "caption": f"{shard} {n}", "width": 8 if n % 2 else None}
            for n in range(4)
        ]
        write_side(tmp_path / f"{shard:05d}.parquet", rows)
        write_samples(
            tmp_path / f"{shard:05d}.tar", [{"__key__": row["key"], "bin": b""} for row in rows[1::2]]
        )
    joined = fd.as_source(f"{tmp_path}/{{00000..00001}}.tar").join(tmp_path / "{stem}.parquet", on="key")
    with loader(joined, task=None, train=False) as batches:
        (batch,) = batches
    assert batch["caption"] == ["0 1", "0 3", "1 1", "1 3"] and batch["width"].tolist() == [8] * 4


@pytest.mark.parametrize(
    ("name", "stem"), [("a.tar.gz", "a"), ("a.tgz", "a"), ("v1.2 [x].tar", "v1.2 [x]"), ("a.b.TAR", "a.b")]
)
def test_stems(tmp_path, name, stem):
    shard = write_samples(tmp_path / name, [{"__key__": "k", "cls": 1}], compression="gz" * ("gz" in name))
    for format in ("jsonl", "tar"):
        write_side(tmp_path / "side" / f"{stem}.{format}", [{"__key__": "k", "txt": "a"}])
        assert epoch(fd.WebDataset([shard]).join(f"{tmp_path}/side/{{stem}}.{format}")) == [("k", "a")]


def test_a_tar_side_cuts_names_as_its_source_does(tmp_path):
    shard = write_samples(tmp_path / "a.tar", [{"__key__": "k.1", "cls": 1}])
    side = write_side(tmp_path / "b.tar", [{"__key__": "k.1", "txt": "a"}])
    assert epoch(fd.WebDataset(shard, dots="key").join(side)) == [("k.1", "a")]


def test_refusals(tmp_path, source):
    side = write_side(tmp_path / "side.jsonl", [{"__key__": "000000", "txt": "a"}])
    twins = fd.WebDataset([write_samples(tmp_path / name / "0.tar", [{"cls": 1}]) for name in "ab"])
    write_side(tmp_path / "empty" / "shard-000000.jsonl", [])
    runs = pa.table({"run": [0, 0], "speed": [1.0, 2.0]})
    calls = {
        "would share the side": lambda: twins.join("{stem}.jsonl"),
        "not read in shards": lambda: fd.as_source([{"__key__": "a"}]).join("{stem}.jsonl"),
        "missing must be": lambda: source.join(side, missing="skip"),
        "no column 'id'.*__key__, txt": lambda: source.join(side, on="id"),
        "takes no on=": lambda: source.join(tmp_path / "a" / "0.tar", on="id"),
        "no such file": lambda: source.join(tmp_path / "typo" / "{stem}.jsonl", missing="none"),
        "has no rows": lambda: source.join(tmp_path / "empty" / "{stem}.jsonl", missing="none"),
        "A side is a path": lambda: source.join(fd.Table(side).map(dict)),
        "Finished batches": lambda: fd.as_source(DataLoader(range(4))).join(side),
        "Robot episodes": lambda: fd.episodes.Windows(runs, fps=2, episode_column="run").join(side),
        "has no '__key__'": lambda: epoch(fd.as_source([(1, 2)]).join(side, missing="drop"), **SKIP),
    }
    for message, call in calls.items():
        with pytest.raises((fd.DataError, TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tables_files_have_their_own_sides_whatever_its_size(tmp_path, stream):
    for name in "ab":
        pq.write_table(pa.table({"__key__": [f"{name}1", f"{name}2"]}), tmp_path / f"{name}.parquet")
        (tmp_path / f"{name}.csv").write_text(f"key,caption\n{name}2,{name} two\n{name}1,{name} one\n")
    joined = fd.Table(f"{tmp_path}/*.parquet", stream=stream).join(f"{tmp_path}/{{stem}}.csv", on="key")
    assert [sample["caption"] for sample in joined] == ["a one", "a two", "b one", "b two"]
