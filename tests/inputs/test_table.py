import io
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from pyarrow import feather

import flash_data as fd
from flash_data.core.batch import Batch
from flash_data.sources.tables import indexed as table_indexed
from flash_data.sources.tables import streamed as table_streamed
from tests.inputs.support import interrupted, loader, values
from tests.support.servers import FileServer


def rows(start, stop):
    numbers = np.arange(start, stop)
    vectors = np.stack([numbers, -numbers], 1).astype(np.float32)
    return pa.table({"n": numbers, "x": list(vectors), "text": [f"row {n}" for n in numbers]})


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "arrow": lambda table, path: feather.write_feather(table, path, "uncompressed", chunksize=7),
    "feather": lambda table, path: feather.write_feather(table, path, "lz4"),
    "arrows": write_stream,
}


def write(folder, kind="parquet", size=50):
    for name, table in (
        ("a", rows(0, size)),
        ("b", rows(size, size).cast(rows(0, 1).schema)),
        ("c", rows(size, 2 * size)),
    ):
        WRITERS[kind](table, str(folder / f"{name}.{kind}"))


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_files_give_each_row_once_by_column(tmp_path, kind, stream):
    write(tmp_path, kind)
    source = pickle.loads(pickle.dumps(fd.Table(tmp_path, stream=stream)))
    assert isinstance(source, fd.Table) and isinstance(source, fd.IndexedSource) != bool(stream)
    assert [row["n"] for row in source] == list(range(100))
    batches = list(loader(source, 16))
    assert sorted(values(batches, "n")) == list(range(100))
    for batch in batches:
        assert torch.equal(batch["x"], torch.stack([batch["n"], -batch["n"]], 1).float())
        assert batch["text"] == [f"row {n}" for n in batch["n"]]
    assert list(next(iter(fd.Table(tmp_path, columns=["text", "n"], stream=stream)))) == ["text", "n"]


def test_paths_are_told_by_content(tmp_path):
    write(tmp_path)
    (tmp_path / "_SUCCESS").touch()
    nameless = (tmp_path / "a.parquet").rename(tmp_path / "data")
    assert len(fd.as_source(nameless)) == len(fd.as_source(tmp_path)) == 50


def test_arrow_files_are_mapped_not_read(tmp_path):
    write(tmp_path, "arrow", 2000)
    before = pa.total_allocated_bytes()
    source = fd.Table(tmp_path)
    assert isinstance(source.get_batch([3999, 0]), Batch)
    assert pa.total_allocated_bytes() - before < 4000


def test_large_parquet_streams(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(table_indexed, "MEMORY_LIMIT", 2000)
    assert isinstance(fd.Table(tmp_path), fd.ShardedSource)
    assert len(loader(fd.Table(tmp_path), 10)) == 10
    assert len(fd.Table(tmp_path, stream=False)) == 100


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows"])
def test_remote_files_stream(tmp_path, kind):
    write(tmp_path, kind)
    with FileServer(tmp_path) as server:
        source = fd.as_source(f"{server.url}/{{a,b,c}}.{kind}")
        assert isinstance(source, fd.ShardedSource)
        assert sorted(values(loader(source), "n")) == list(range(100))


def test_storage_options_reach_the_requests(tmp_path):
    write(tmp_path)
    with FileServer(tmp_path) as server:
        source = fd.Table(f"{server.url}/a.parquet", storage_options={"headers": {"X-Reader": "tests"}})
        assert len(list(source)) == 50
        assert {seen.headers.get("X-Reader") for seen in server.requests} == {"tests"}


@pytest.mark.parametrize(("kind", "footers"), [("parquet", 64), ("parquet", 1), ("arrow", 0), ("arrows", 0)])
def test_streamed_files_resume_inside_a_row_group(tmp_path, monkeypatch, kind, footers):
    write(tmp_path, kind)
    monkeypatch.setattr(table_streamed, "_BLOCK_ROWS", 3)
    monkeypatch.setattr(table_streamed, "_SHARD_BYTES", 1000)
    monkeypatch.setattr(table_streamed, "_MOST_FOOTERS", footers)
    for steps in (3, 11, 17):
        straight, resumed = interrupted(
            lambda: fd.Table(tmp_path, stream=True), steps, "n", batch_size=4, shuffle_window=16
        )
        assert straight == resumed and sorted(straight) == list(range(100))


@pytest.mark.parametrize("stream", [False, True])
def test_nulls_and_ragged_lists_reach_the_samples_and_the_batch(tmp_path, stream):
    table = pa.table({"count": [1, 2, None, 4], "tokens": [[1], [2], [3, 4], []]})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    source = fd.Table(tmp_path, stream=stream)
    (batch,) = loader(source, train=False, task=list)
    assert [row["count"] for row in batch] == [1, 2, None, 4]
    assert [row["tokens"].tolist() for row in batch] == [[1], [2], [3, 4], []]
    (batch,) = loader(source, train=False)
    assert batch["count"] == [1, 2, None, 4]
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1], [2], [3, 4], []]


@pytest.mark.parametrize("stream", [False, True])
def test_partition_folders_become_columns(tmp_path, stream):
    table = pa.table({"n": [0, 1], "year": [2020, 2021], "city": ["São Paulo", "7"]})
    pq.write_to_dataset(table, tmp_path, ["year", "city"])
    assert list(fd.Table(tmp_path, stream=stream)) == table.to_pylist()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_file_is_named_and_can_be_skipped(tmp_path, kind):
    write(tmp_path, kind)
    cut = tmp_path / f"c.{kind}"
    cut.write_bytes(cut.read_bytes()[:333])
    for stream in (False, True):
        with pytest.raises(fd.DataError, match=f"c.{kind}"):
            list(fd.Table(tmp_path, stream=stream))
    batches = loader(fd.Table(tmp_path, stream=True), on_error="skip")
    assert sorted(values(batches, "n")) == list(range(50)) and len(batches.skipped) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_files_that_do_not_fit_together_are_named(tmp_path, stream):
    pq.write_table(rows(0, 2), tmp_path / "a.parquet")
    pq.write_table(rows(2, 4).drop_columns("x"), tmp_path / "b.parquet")
    with pytest.raises(fd.DataError, match=r"b.parquet.*no column 'x'"):
        list(fd.Table(tmp_path, stream=stream))
    assert len(list(fd.Table(tmp_path, columns=["n"], stream=stream))) == 4
    with pytest.raises(fd.DataError, match="choose from n, x, text"):
        fd.Table(tmp_path, columns=["y"], stream=stream)


@pytest.mark.parametrize("name", ["{}-00000", "mnist-{}", "smoke_test_{}_0"])
def test_a_folder_of_splits_is_not_read_as_one(tmp_path, name):
    pq.write_table(rows(0, 2), tmp_path / f"{name.format('train')}.parquet")
    assert len(fd.as_source(tmp_path)) == 2
    pq.write_table(rows(0, 2), tmp_path / f"{name.format('test')}.parquet")
    with pytest.raises(fd.DataError, match="several splits"):
        fd.as_source(tmp_path)


def test_tables_in_memory():
    frame = pd.DataFrame({"n": [1, 2], "label": pd.Categorical(["b", "a"])}, index=[7, 3])
    assert list(fd.as_source(frame)) == [{"n": 1, "label": "b"}, {"n": 2, "label": "a"}]
    assert fd.as_source(frame).make_reader().labels().tolist() == ["b", "a"]
    assert fd.as_source(rows(0, 5).to_batches()[0])[-1]["text"] == "row 4"


@pytest.fixture(scope="module")
def pictures():
    stream = io.BytesIO()
    Image.new("RGB", (4, 3), "red").save(stream, "PNG")
    features = datasets.Features(
        {
            "image": datasets.Image(),
            "label": datasets.ClassLabel(names=["cat", "dog"]),
            "x": datasets.Value("float64"),
            "grid": datasets.Array2D((2, 2), "int32"),
        }
    )
    columns = {
        "image": [{"bytes": stream.getvalue(), "path": None}] * 6,
        "label": [0, 0, 0, 0, 1, 1],
        "x": np.arange(6) / 2,
        "grid": np.arange(24).reshape(6, 2, 2),
    }
    return datasets.Dataset.from_dict(columns, features)


def test_hugging_face_in_memory_saved_and_exported(pictures, tmp_path):
    pictures.save_to_disk(tmp_path / "saved", num_shards=2)
    pictures.to_parquet(tmp_path / "all.parquet")
    for data in (
        pictures,
        tmp_path / "saved",
        tmp_path / "all.parquet",
        fd.Table(tmp_path / "all.parquet", stream=True),
    ):
        source = fd.as_source(data)
        assert source.classes == ["cat", "dog"]
        assert isinstance(next(iter(source))["image"], fd.EncodedImage)
        (batch,) = loader(source, train=False)
        assert batch["image"].shape == (6, 3, 3, 4)
        assert batch["grid"].flatten().tolist() == list(range(24))


def test_hugging_face_selections_and_formats_are_kept(pictures):
    chosen = pictures.shuffle(0).select([4, 1, 3]).with_format("torch", columns=["x", "label", "grid"])
    source = pickle.loads(pickle.dumps(fd.as_source(chosen)))
    for ours, theirs in zip(source, chosen, strict=True):
        torch.testing.assert_close(ours, theirs)
    assert source.make_reader().labels().tolist() == [row["label"] for row in chosen]
    assert list(fd.Table(chosen, columns=["x"])[0]) == ["x"]
    assert fd.as_source(pictures.with_format("pandas"))[3]["x"] == 1.5


def test_a_hugging_face_transform_runs_by_the_batch(pictures):
    sizes = []

    def widths(batch):
        sizes.append(len(batch["image"]))
        return {"width": [image.width for image in batch["image"]]}

    assert values(loader(pictures.with_transform(widths), 3), "width") == [4] * 6
    assert sizes == [3, 3]
