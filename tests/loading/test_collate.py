"""The default collate loses no field, and nobody's collate is passed over in silence."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import flash_data as fd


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


def test_a_task_is_refused_where_it_would_not_be_run():
    with pytest.raises(ValueError, match="finished batches"):
        fd.Loader(DataLoader(range(4), 2), task=sum)

    class Doubling(fd.Task):
        def on_device(self, batch):
            return 2 * batch

    assert batch_of([1, 2], task=Doubling(), device="cpu").tolist() == [2, 4]
    assert batch_of([1, 2], task=Doubling(), device=None).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"Doubling\.on_device.*device=None"):
        fd.Loader([1, 2], task=Doubling())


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


ITEMS = {
    "text": str,
    "numbers": int,
    "rows": lambda n: [n, 0.5],
    "objects": lambda n: {"id": n, "tags": ["a"] * n},
}
HOLDERS = {
    "field": (lambda value: {"x": value}, lambda batch: batch["x"]),
    "nested": (lambda value: {"json": {"x": value}}, lambda batch: batch["json"]["x"]),
    "target": (lambda value: (0, value), lambda batch: batch[1]),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)
def test_lists_of_data_have_an_entry_for_each_sample_whatever_shares_their_batch(item, holder):
    put, get = HOLDERS[holder]
    lists = [
        size and [item(place + n) for n in range(size)] for place, size in enumerate([1, 2, 2, 2, 2, 3, None])
    ]
    lists += [[], []]
    for size in (1, 2, 3):
        batches = fd.Loader(list(map(put, lists)), size, train=False, num_workers=0)
        assert [entry for batch in batches for entry in get(batch)] == lists


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "make", [lambda size: (1,) * size, lambda size: [torch.ones(2)] * size], ids=["tuple", "views"]
)
def test_what_is_joined_place_by_place_is_as_from_torch_or_refused(make, holder):
    put, get = HOLDERS[holder]
    even = [put(make(2))] * 3
    assert plain(list(get(batch_of(even)))) == plain(list(get(default_collate(even))))
    for odd in (make(3), make(0), None):
        with pytest.raises(ValueError, match="different lengths"):
            batch_of([*even, put(odd)])
