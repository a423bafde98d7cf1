"""Tables whose files differ in their types, or change while they are read."""

import itertools
import json
import os
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flash_data as fd
from flash_data.io import local

FORMATS = ("parquet", "arrow", "arrows")


def write(path, table, rows=50):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        return pq.write_table(table, path, row_group_size=rows)
    with (pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream)(path, table.schema) as writer:
        writer.write_table(table, rows)


def write_parts(folder, columns, suffix="parquet"):
    for number, column in enumerate(columns):
        write(folder / f"{number:03}.{suffix}", pa.table({"id": [number] * len(column), "x": column}))
    return folder


def values(source):
    """Each row's value in Python, with "nan" for NaN. A dtype counts where it is the same for all rows."""
    found = [sample["x"] for sample in source]
    assert len({value.dtype for value in found if hasattr(value, "dtype")}) <= 1
    plain = [value.tolist() if hasattr(value, "dtype") else value for value in found]
    return ["nan" if value != value else value for value in plain]


DIFFERING = {
    "null and float": ([None], [0.5], ["nan", 0.5]),
    "null and int": ([None], [2], [None, 2]),
    "null and text": ([None], ["a"], [None, "a"]),
    "null and list": ([None], [[1.5]], [None, [1.5]]),
    "empty and full lists": ([[]], [[1.5]], [[], [1.5]]),
    "int and float": ([None, 1], [0.5], ["nan", 1.0, 0.5]),
    "widths": (pa.array([1], "int8"), [1 << 40], [1, 1 << 40]),
    "signs": (pa.array([200], "uint8"), pa.array([-1], "int8"), [200, -1]),
    "floats": (pa.array([0.5], "float32"), [0.1], [0.5, 0.1]),
    "units": (pa.array([2], pa.timestamp("ms")), pa.array([3], pa.timestamp("us")), [2000, 3]),
    "lists": (pa.array([[1, 2]], pa.list_(pa.int32(), 2)), [[0.5, 1]], [[1.0, 2.0], [0.5, 1.0]]),
    "categories": (pa.array(["a"]).dictionary_encode(), pa.array(["b"], "large_string"), ["a", "b"]),
}


@pytest.mark.parametrize("kind", DIFFERING)
def test_a_column_has_one_type_whichever_file_a_row_is_in(tmp_path, kind):
    first, second, expected = DIFFERING[kind]
    for suffix, stream, turned in itertools.product(FORMATS, (False, True), (False, True)):
        paths = sorted(write_parts(tmp_path / suffix, [first, second], suffix).iterdir(), reverse=turned)
        assert values(fd.Table(paths, stream=stream)) == (
            expected[-1:] + expected[:-1] if turned else expected
        )


@pytest.mark.parametrize("stream", [False, True])
def test_types_and_classes_that_cannot_be_joined_are_refused(tmp_path, stream):
    write_parts(tmp_path / "types", [[1], ["a"]])
    write_parts(tmp_path / "rounded", [[0.5], [(1 << 60) + 1]])
    for number, names in enumerate((["cat", "dog"], ["dog", "cat"])):
        info = json.dumps({"info": {"features": {"x": {"_type": "ClassLabel", "names": names}}}})
        table = pa.table({"id": [number], "x": [0]}, metadata={"huggingface": info})
        write(tmp_path / f"classes/{number:03}.parquet", table)
    for folder in tmp_path.iterdir():
        with pytest.raises(fd.DataError, match=r"001\.parquet.*'x'.*columns="):
            list(fd.Table(folder, stream=stream))
        assert [sample["id"] for sample in fd.Table(folder, columns=["id"], stream=stream)] == [0, 1]


@pytest.mark.parametrize(("usual", "odd"), [([1], [0.5]), ([None], [0.5]), ([{"a": 1}], [{"a": 1, "b": 2}])])
def test_of_many_files_one_that_is_wider_than_those_looked_at_is_refused(tmp_path, usual, odd):
    paths = sorted(write_parts(tmp_path, [usual, odd, *[usual] * 64]).iterdir())
    with pytest.raises(fd.DataError, match=r"001\.parquet.*list this file first"):
        list(fd.Table(paths, stream=True))
    assert values(fd.Table([paths[1], paths[0], *paths[2:]], stream=True))[0] == odd[0]


@pytest.mark.parametrize("kind", ["null and float", "int and float", "widths", "null and text"])
def test_windows_join_types_too(tmp_path, kind):
    first, second, expected = DIFFERING[kind]
    first, expected = (first[1:], expected[1:]) if kind == "int and float" else (first, expected)
    for suffix, turned in itertools.product(FORMATS[:2], (False, True)):
        paths = sorted(write_parts(tmp_path / suffix, [first, second], suffix).iterdir(), reverse=turned)
        source = fd.episodes.Windows(paths, episode_column="id")
        assert values(source) == (expected[::-1] if turned else expected)


@pytest.mark.skipif(local._guard is None, reason="without the C extension, a cut file ends the process")
@pytest.mark.parametrize("change", ["cut", "rewritten"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_changes_at_any_moment_is_named_or_read_as_it_was(tmp_path, suffix, stream, change):
    path, other = tmp_path / f"data.{suffix}", tmp_path / f"other.{suffix}"
    rows = np.arange(1, 1 + 4 * 400).reshape(4, 400)
    write(other, pa.table({"x": (-rows).tolist()}), 2)

    def run(moment):
        """The change comes with the reader's `moment`-th call, on whichever thread. Gives all the calls."""
        write(path, pa.table({"x": rows.tolist()}), 2)
        os.utime(path, (1, 1))
        calls, found = [], []

        def hook(frame, *_):
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            if ("sources/tables" in file or "io/local" in file) and (calls or name in ("chunks", "load")):
                if len(calls) == moment:
                    with open(path, "r+b") as file:
                        file.truncate(600) if change == "cut" else file.write(other.read_bytes())
                calls.append(name)

        source, earlier = fd.Table(path, stream=stream), (sys.gettrace(), threading.gettrace())
        sys.settrace(hook)
        threading.settrace(hook)
        try:
            for batch in fd.Loader(source, 2, train=False, num_workers=0):
                found += batch["x"].tolist()
            assert found == rows.tolist()
        except fd.DataError as error:
            assert error.file == str(path) and "changed while" in str(error)
            assert found == rows.tolist()[: len(found)]
        finally:
            sys.settrace(earlier[0])
            threading.settrace(earlier[1])
        return calls

    last_calls = {
        name: moment for moment, name in enumerate(run(None)) if name[0] not in "<_" or "__" in name
    }
    assert len(last_calls) > 5
    for moment in last_calls.values():
        run(moment)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_image_that_is_stored_as_a_path_lies_beside_its_own_file(suffix, stream, tmp_path):
    features = {"info": {"features": {"x": {"_type": "Image"}}}}
    column = pa.array([{"path": "0.png"}] * 3, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    for name in "ab":
        table = pa.table({"x": column}, metadata={"huggingface": json.dumps(features)})
        write(tmp_path / name / f"rows.{suffix}", table, rows=2)
        (tmp_path / name / "0.png").write_text(name)
    assert [row["x"].data for row in fd.Table(tmp_path, stream=stream)] == [b"a"] * 3 + [b"b"] * 3
