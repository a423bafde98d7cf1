import datetime
import decimal
import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import flash_data as fd
from flash_data.sources.tables.columns import ArrowColumns


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def maybe(values):
    return st.none() | values


small = st.integers(-100, 100)
KINDS = [
    (pa.int8(), maybe(small)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), small.map(float)),
    (pa.bool_(), maybe(st.booleans())),
    (pa.string(), maybe(st.text(max_size=4))),
    (pa.string_view(), st.text(max_size=20)),
    (pa.large_binary(), st.binary(max_size=2)),
    (pa.list_(pa.int32()), maybe(st.lists(maybe(small), max_size=3))),
    (pa.large_list(pa.list_(pa.int16())), st.lists(st.lists(small, max_size=2), max_size=2)),
    (pa.list_(pa.int64(), 2), maybe(st.lists(small, min_size=2, max_size=2))),
    (pa.list_(pa.string()), st.lists(st.text(max_size=2), max_size=2)),
    (pa.dictionary(pa.int8(), pa.string()), maybe(st.sampled_from(["a", "b"]))),
    (
        pa.struct({"a": pa.int32(), "b": pa.list_(pa.bool_())}),
        maybe(st.fixed_dictionaries({"a": maybe(small), "b": st.lists(st.booleans(), max_size=2)})),
    ),
    (pa.null(), st.none()),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@given(data=st.data())
def test_gathers_what_arrow_holds_from_sliced_chunks(kind, values, data):
    parts = data.draw(st.lists(st.lists(values, min_size=2, max_size=12), min_size=1, max_size=3))
    column = pa.chunked_array([pa.array(part, kind)[1:] for part in parts])
    rows = data.draw(st.lists(st.integers(0, len(column) - 1), min_size=1, max_size=8))
    expected = column.to_pylist()
    assert plain(ArrowColumns(pa.table({"c": column})).take(rows)["c"]) == [expected[row] for row in rows]


@pytest.mark.parametrize("width", [3, 2000])
def test_even_lists_are_one_fresh_array(width):
    values = np.arange(6 * width, dtype=np.float32).reshape(6, width)
    column = pa.chunked_array([pa.array(list(values[:2])), pa.array(list(values[2:]))])
    got = pickle.loads(pickle.dumps(ArrowColumns(pa.table({"x": column})))).take([5, 0, 5])["x"]
    np.testing.assert_array_equal(got, values[[5, 0, 5]], strict=True)
    assert got.flags.writeable


def test_special_types():
    tensors = np.arange(12).reshape(2, 2, 3)
    table = pa.table(
        {
            "gap": [1.5, None],
            "day": [datetime.date(1970, 1, 3), datetime.date(1970, 1, 1)],
            "price": [decimal.Decimal("1.25"), decimal.Decimal("2.50")],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        }
    )
    got = ArrowColumns(table).take([1, 0])
    np.testing.assert_array_equal(got["gap"], [np.nan, 1.5])
    assert got["day"].tolist() == [0, 2] and got["price"].tolist() == [2.5, 1.25]
    np.testing.assert_array_equal(got["tensor"], tensors[::-1])


def test_images_stay_encoded(tmp_path):
    stream = io.BytesIO()
    Image.new("RGB", (4, 3)).save(stream, "PNG")
    png = stream.getvalue()
    (tmp_path / "a.png").write_bytes(png)
    pairs = [{"bytes": png, "path": None}, {"bytes": None, "path": "a.png"}, {"bytes": None, "path": "b.png"}]
    table = pa.table({"raw": [png] * 3, "pair": pairs, "blob": [b"abc"] * 3})
    columns = ArrowColumns(table, file=str(tmp_path / "t.parquet"))
    got = columns.take([0, 1])
    assert [image.data for image in got["raw"] + got["pair"]] == [png] * 4
    assert got["blob"] == [b"abc"] * 2
    with pytest.raises(fd.DataError, match=r"Column 'pair'.*b\.png"):
        columns.take([2])


def test_offsets_that_point_outside_are_refused():
    offsets = pa.py_buffer(np.array([0, 10**9, 2], np.int32))
    column = pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, offsets], children=[pa.array([1, 2])])
    columns = ArrowColumns(pa.table({"c": column}))
    with pytest.raises(fd.DataError, match=r"Column 'c'.*outside"):
        columns.take([0])
    for row in (-1, 2):
        with pytest.raises(IndexError):
            columns.take([row])
