"""The default collate loses no field, and nobody's collate is passed over in silence."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import flash_data as fd
from flash_data.core import collate


def batch_of(samples, **options):
    return next(iter(fd.Loader(samples, 64, train=False, num_workers=0, **options)))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return (
        (str(value.dtype), repr(value.tolist()))
        if isinstance(value, torch.Tensor | np.ndarray)
        else repr(value)
    )


@pytest.mark.parametrize("odd", [{"a": 1}, {"a": 1, "b": 2, "c": 3}, {"a": 1, "c": 3}])
@pytest.mark.parametrize("place", [0, 2])
def test_a_sample_with_other_fields_is_named_or_skipped(odd, place):
    samples = [{"a": 0, "b": 2}] * 3
    samples.insert(place, odd)
    with pytest.raises(fd.DataError, match=f"sample {place}: it has (no|a) field '[bc]'"):
        batch_of(samples)
    assert batch_of(samples, on_error="skip")["b"].tolist() == [2, 2, 2]


def test_json_of_any_shape_is_batched():
    documents = [
        {"error": None, "width": 1, "score": 1, "tags": ["a"], "exif": {"iso": 100}, "id": 7},
        {"error": None, "width": None, "score": 0.5, "tags": [], "exif": {"lens": "x"}, "id": "x", "late": 1},
    ]
    for order in itertools.permutations(documents):
        batch = batch_of([{"json": document} for document in order])["json"]
        for name in ("error", "width", "tags", "id", "late"):
            assert batch[name] == [document.get(name) for document in order]
        assert batch["score"].tolist() == [document["score"] for document in order]
        assert batch["exif"]["iso"] == [document["exif"].get("iso") for document in order]


def test_what_torch_can_collate_comes_out_as_from_torch():
    sample = {"a": (1, 2.5, "x"), "b": [np.float32(1), np.ones(2)], "c": {"d": True, "e": torch.ones(1)}}
    assert plain(batch_of([sample] * 3)) == plain(default_collate([sample] * 3))


@pytest.mark.parametrize("size", [2, 3, 6])
def test_a_table_batches_alike_streamed_and_mapped(tmp_path, size):
    counts = pa.array([1, 2, 3, 2**63, 5, 6], pa.uint64())
    table = pa.table(
        {
            "struct": pa.StructArray.from_arrays([counts, pa.array(["a", None, *"cdef"])], ["count", "name"]),
            "null": pa.array([1, 2, None, 4, 5, 6], pa.int16()),
            "ragged": [[1], [2], [3, 4], [], [5], None],
            "words": [["a"], ["b"], [], ["c", "d"], ["e"], ["f"]],
            "objects": [[{"x": n}] * (n % 3) for n in range(6)],
            "flag": [True, False, None, True, True, False],
        }
    )
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    mapped, streamed = (
        plain(list(fd.Loader(fd.Table(tmp_path, stream=stream), size, train=False)))
        for stream in (False, True)
    )
    assert mapped == streamed and mapped[0]["struct"]["count"][0] == "torch.uint64"


def test_a_collate_or_on_device_that_is_not_run_is_mentioned(caplog):
    list(fd.Loader(DataLoader(range(4), 2), task=sum))
    assert "(sum) is not used" in caplog.text

    class Doubling(fd.Task):
        def on_device(self, batch):
            return 2 * batch

    assert (
        batch_of([1, 2], task=Doubling(), device="cpu").tolist() == [2, 4] and "Doubling" not in caplog.text
    )
    list(fd.Loader(range(4), 1, task=Doubling(), num_workers=0))
    assert caplog.text.count("Doubling.on_device") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        [[[1.0, 2.0]], [[1.0, 2.0], [3.0, 4.0]], []],
        [[1, None], [2, 3]],
        [[2, 3], [1, None]],
        [[[1, 2], [3, 4]], [[1], [2, 3]]],
        [[], []],
    ],
)
def test_nested_lists_keep_an_entry_for_each_sample(tmp_path, column, stream):
    def listed(value):
        return (
            list(map(listed, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()
        )

    pq.write_table(pa.table({"x": column, "objects": [{"x": x} for x in column]}), tmp_path / "t.parquet")
    (batch,) = fd.Loader(fd.Table(tmp_path, stream=stream), 3, train=False)
    assert listed(batch["x"]) == listed(batch["objects"]["x"]) == column


def test_lists_that_come_in_two_forms_are_mentioned(caplog):
    collate._warn_of_two_forms.cache_clear()
    assert batch_of([{"tags": ["a"]}, {"tags": ["b", "c"]}])["tags"] == [["a"], ["b", "c"]]
    assert "transposed" in caplog.text
