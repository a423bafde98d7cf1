"""A join gives what a dict of the side's rows would, in the order of the source."""

import contextlib
import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.core.reader import Epoch
from flash_data.io.local import Extent
from tests.foreign.support import write_mds, write_tfrecord
from tests.join.support import (
    COUNTS,
    FORMATS,
    epoch,
    keys_by_stem,
    loader,
    pairs,
    tars,
    write_side,
    write_sides,
)
from tests.support.shards import write_samples
from tests.vision.pictures import encode, photo

MISSING = ["raise", "none", "drop"]
EXECUTORS = [{}, {"executor": "thread", "num_workers": 2}, {"executor": "process", "num_workers": 1}]


class Lines(fd.ShardedSource):
    def __init__(self, keys):
        self.keys = keys

    def shards(self):
        return [f"/data/{stem}.lines" for stem in self.keys]

    def read(self, shard):
        return [key.encode() for key in self.keys[shard[6:-6]]]

    def decode(self, record):
        return {"__key__": record.decode()}


def renamed(sample):
    return {**sample, "__key__": f"k{sample['__key__']}"}


def mds(folder):
    source = fd.MDS(write_mds(folder / "mds", COUNTS, compress=True, encoding="bytes"))
    return source, keys_by_stem(stem="shard.{:05d}", key="{}")


def tfrecord(folder):
    source, keys = fd.TFRecord(str(write_tfrecord(folder / "records", COUNTS))), {}
    for sample in source:
        keys.setdefault(sample["__url__"].rpartition("/")[2], []).append(sample["__key__"])
    return source, keys


def table(folder, stream=False):
    for stem, keys in keys_by_stem().items():
        write_side(folder / "table" / f"{stem}.parquet", [{"__key__": key, "x": 1} for key in keys])
    return fd.Table(folder / "table", stream=stream), keys_by_stem()


def mix(folder, weights=None):
    first, keys = tars(folder)
    other = write_samples(folder / "other.tar", [{"__key__": f"{n:06d}", "cls": n} for n in range(50, 60)])
    return fd.Mix([first, other], weights), keys | {"other": [f"{n:06d}" for n in range(50, 60)]}


def image_folder(folder):
    names = [f"{kind}/{n}.jpg" for kind in ("cat", "dog") for n in range(5)]
    for name in names:
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "photos" / name).write_bytes(encode(photo(16, 16)))
    return fd.vision.ImageFolder(folder / "photos"), {"": names}


def pack(folder):
    fd.pack.DatasetWriter(folder / "pack").from_source(tars(folder)[0])
    return fd.as_source(folder / "pack"), keys_by_stem()


def derived(change, key="{:06d}"):
    return lambda folder: (change(tars(folder)[0]), keys_by_stem(key=key))


SHARDED = {
    "tar": tars,
    "tar.gz": lambda folder: tars(folder, compression="gz"),
    "mds": mds,
    "tfrecord": tfrecord,
    "streamed table": lambda folder: table(folder, stream=True),
    "own": lambda folder: (Lines(keys_by_stem()), keys_by_stem()),
    "mapped": derived(lambda source: source.map(renamed), "k{:06d}"),
    "filtered": derived(lambda source: source.filter(lambda sample: sample["cls"] % 4)),
    "split": derived(lambda source: source.split(0.7, 0.3)[0]),
    "cached": derived(lambda source: source.cache()),
    "mix": mix,
    "weighted mix": lambda folder: mix(folder, [1, 1]),
}
OTHERS = {
    "table": table,
    "image folder": image_folder,
    "pack": pack,
    "stream": lambda folder: (
        fd.Stream(lambda: ({"__key__": f"{n:06d}"} for n in range(30))),
        keys_by_stem(),
    ),
}
KINDS = [*itertools.product(SHARDED, [True, False]), *itertools.product(OTHERS, [False])]


def steps(source):
    with contextlib.suppress(TypeError):
        return len(loader(source))


def check(folder, source, keys, format, per_shard, missing, options):
    keep = (lambda n: True) if missing == "raise" else (lambda n: n % 3 and n not in (13, 14))
    side, captions = write_sides(folder / f"side-{missing}", format, keys, per_shard, keep)
    joined = source.join(side, missing=missing)
    expected = [(key, captions.get(key)) for key, _ in epoch(source)]
    assert any(text for _, text in expected)
    if missing == "drop":
        found, expected = epoch(joined, **options), [pair for pair in expected if pair[1]]
        assert steps(joined) is None and set(found) <= set(captions.items())
        if getattr(source.make_reader(), "weights", None) is None:
            assert sorted(found) == sorted(expected)
    else:
        assert epoch(joined, **options) == expected and steps(joined) == steps(source)
        assert joined.make_reader().fingerprint() == source.make_reader().fingerprint()


@pytest.mark.parametrize("per_shard", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_of_side(tmp_path, format, per_shard):
    source, keys = tars(tmp_path)
    for turn, missing in enumerate(MISSING, FORMATS.index(format)):
        check(tmp_path, source, keys, format, per_shard, missing, EXECUTORS[turn % 3])


@pytest.mark.parametrize(("kind", "per_shard"), KINDS)
def test_each_kind_of_source(tmp_path, kind, per_shard):
    source, keys = (SHARDED | OTHERS)[kind](tmp_path)
    for turn, missing in enumerate(MISSING, KINDS.index((kind, per_shard))):
        check(tmp_path, source, keys, "jsonl", per_shard, missing, EXECUTORS[turn % 3])


@pytest.mark.parametrize("per_shard", [True, False])
def test_what_follows_a_join_sees_its_fields(tmp_path, per_shard):
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path, "parquet", keys, per_shard)
    scores = pa.table({"id": list(captions), "score": np.arange(30) / 30, "cls": [7] * 30})
    joined = source.join(side).join(scores, on="id")
    best = joined.filter(lambda sample: sample["score"] >= 0.5 and sample["txt"] != "caption 29")
    upper = best.map(lambda sample: {**sample, "txt": f"{sample['txt']} {sample['cls']}"})
    assert sorted(epoch(upper, **EXECUTORS[2])) == [(f"{n:06d}", f"caption {n} 7") for n in range(15, 29)]
    assert sorted(epoch(fd.Mix([joined, joined]))) == sorted([*captions.items()] * 2)
    assert set(next(iter(joined))) == {"__key__", "__url__", "cls", "txt", "score"}
    assert epoch(pickle.loads(pickle.dumps(joined))) == epoch(joined)


@pytest.mark.parametrize("missing", ["none", "drop"])
@pytest.mark.parametrize(("make", "per_shard"), [(tars, True), (tars, False), (table, False)])
def test_splits_are_those_of_the_source(tmp_path, make, per_shard, missing):
    source, keys = make(tmp_path)
    side, captions = write_sides(tmp_path, "jsonl", keys, per_shard, lambda n: n % 5)
    parts = source.join(side, missing=missing).split(0.5, 0.5)
    for part, plain in zip(parts, source.split(0.5, 0.5), strict=True):
        expected = {
            (key, captions.get(key)) for key, _ in epoch(plain) if missing == "none" or key in captions
        }
        assert set(epoch(part)) == expected


@pytest.mark.parametrize("missing", ["none", "drop"])
@pytest.mark.parametrize(("make", "per_shard"), [(tars, True), (tars, False), (table, False)])
def test_resume(tmp_path, make, per_shard, missing):
    source, keys = make(tmp_path)
    side, captions = write_sides(tmp_path, "jsonl", keys, per_shard, lambda n: n % 5)
    joined = source.join(side, missing=missing)
    # Without "drop", even a state of the source alone fits.
    with loader(joined if missing == "drop" else source, shuffle_window=8) as first:
        before = [(key, captions.get(key)) for key, _ in pairs(itertools.islice(first, 3))]
        state = json.loads(json.dumps(first.state_dict()))
    with loader(joined, shuffle_window=8) as same, loader(joined, 3) as other:
        same.load_state_dict(state)
        other.load_state_dict(state)
        whole = epoch(joined, shuffle_window=8)
        assert before + pairs(same) == whole
        assert sorted(before + pairs(other)) == sorted(whole)


def test_a_resume_is_refused_if_other_samples_are_dropped(tmp_path):
    source, keys = tars(tmp_path)
    side, _ = write_sides(tmp_path, "jsonl", keys, True, lambda n: n % 2)
    with loader(source.join(side, missing="drop")) as first:
        next(iter(first))
        state = first.state_dict()
    write_sides(tmp_path, "jsonl", keys, True, lambda n: n % 2 == 0)
    with loader(source.join(side, missing="drop")) as second, pytest.raises(fd.DataError, match="no longer"):
        second.load_state_dict(state)
        list(second)


def test_photos_keep_their_fast_path(tmp_path):
    source, keys = tars(tmp_path, [4, 4], lambda n: {"jpg": encode(photo(320, 240, n), quality=98), "cls": 0})
    for stem, some in keys.items():
        rows = [{"__key__": key, "cls": int(key), "bin": bytes(50_000)} for key in some]
        write_side(tmp_path / "side" / f"{stem}.tar", rows)
    for missing in MISSING:
        reader = source.join(tmp_path / "side" / "{stem}.tar", missing=missing).make_reader()
        view = reader.for_epoch(Epoch(by_reference=True))
        records = [record for chunk in view.chunks(0, None) for record in chunk.records]
        assert reader.reads_anywhere() and isinstance(reader.load(records), fd.Batch)
        assert all(Extent in map(type, half) for half in records[-1])

    options = {"task": fd.vision.Classification(16), "device": "cpu", "batch_size": 8}
    with loader(source, **options) as plain:
        ((images, _),) = plain
    with loader(source.join(tmp_path / "side" / "{stem}.tar"), **options, **EXECUTORS[2]) as joined:
        ((same, labels),) = joined
    assert torch.equal(images, same) and labels.tolist() == [
        int(key) for key, _ in epoch(source, batch_size=8)
    ]


def test_labels_of_the_side_replace_what_was_known(tmp_path):
    source, keys = image_folder(tmp_path)
    captioned = source.join(pa.table({"__key__": keys[""], "txt": ["a"] * 10}))
    assert captioned.classes == ["cat", "dog"] and captioned.labels.tolist() == [0] * 5 + [1] * 5
    relabelled = source.join(pa.table({"__key__": keys[""], "label": range(10)}))
    assert relabelled.classes is None and relabelled.labels is None and relabelled[7]["label"] == 7
    with pytest.raises(ValueError, match="balanced"):
        fd.Sampled(relabelled)

    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["small", "large"]}}}}
    named = pa.table({"__key__": keys[""], "label": [1] * 10}, metadata={"huggingface": json.dumps(features)})
    assert source.join(named).classes == ["small", "large"]


def test_masks_of_the_side_replace_what_was_known(tmp_path):
    mask = encode(Image.new("L", (16, 16)), "PNG")
    for name, data in {"images/a.jpg": encode(photo(16, 16)), "masks/a.png": mask}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(data)
    source = fd.vision.Paired({"image": "images", "mask": "masks"}, root=tmp_path, classes=["sky", "sea"])
    keys = [source[0]["__key__"]]
    kept = source.join(pa.table({"__key__": keys, "txt": ["a"]})).make_info()
    replaced = source.join(pa.table({"__key__": keys, "mask": [mask]})).make_info()
    assert kept == source.make_info() and kept.facts
    assert replaced.classes is None and not replaced.facts


def test_an_image_of_the_side_replaces_the_samples(tmp_path):
    source, keys = image_folder(tmp_path)
    joined = source.join(pa.table({"__key__": keys[""], "image": [encode(photo(24, 8))] * 10}))
    with loader(joined, task=fd.vision.Classification(None), train=False) as batches:
        assert next(iter(batches))[0].shape == (4, 3, 8, 24)


def test_a_map_cannot_change_the_side(tmp_path):
    def grow(sample):
        sample["vector"] += 1
        return sample

    source, keys = tars(tmp_path, [3])
    write_side(
        tmp_path / "shard-000000.parquet", [{"__key__": k, "vector": [0]} for k in keys["shard-000000"]]
    )
    joined = source.join(tmp_path / "{stem}.parquet").map(grow).filter(lambda sample: True)
    assert [sample["vector"].tolist() for sample in joined] == [[1]] * 3


def test_sources_as_sides(tmp_path):
    import datasets

    source, keys = tars(tmp_path)
    tar, captions = write_sides(tmp_path, "tar", keys, False)
    rows = [{"__key__": key, "txt": text, "other": 1} for key, text in captions.items()]
    files = [write_side(tmp_path / "parts" / f"{n}.parquet", rows[n::2]) for n in range(2)]
    chosen = fd.Table(files, columns=["__key__", "txt"], stream=True)
    shuffled = datasets.Dataset.from_list(rows).shuffle(seed=0)
    for side in (files, tmp_path / "parts", f"{tmp_path}/parts/{{0..1}}.parquet", chosen, shuffled):
        assert dict(epoch(source.join(side))) == captions
    assert "other" not in next(iter(source.join(chosen)))
    assert next(iter(source.join(fd.WebDataset(tar, raw=["txt"]))))["txt"] == b"caption 0"
