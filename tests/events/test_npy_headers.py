"""Our reader of `.npy` headers, against NumPy's. NumPy's own is not safe on threads."""

import ast
import io
import itertools
import threading

import numpy as np
import pytest

import flash_data as fd
from flash_data.codecs.npy import read_header

TYPES = [
    *("?", "u1", ">i2", "<f2", "c16", "S3", "U5", "V4", "M8[us]", "m8[25s]"),
    [("x", "<i2"), ('it\'s (a, ) "True" 3L\\\n', "u1", (2, 3))],
    [("é", [("inner", ">f4"), (("title", "name"), "i1")])],
    np.dtype([("a", "u1"), ("b", "<i8")], align=True),
]


def with_header(text):
    return io.BytesIO(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode())


def test_headers_are_read_as_numpy_wrote_them():
    cases = itertools.product(TYPES, [(), (0,), (3,), (2, 3, 4)], "CF", [(1, 0), (2, 0), (3, 0)])
    for dtype, shape, order, version in [*cases, ([("时间", "<i8")], (2,), "C", (3, 0))]:
        array, file = np.zeros(shape, dtype, order), io.BytesIO()
        np.lib.format.write_array(file, array, version)
        file.seek(0)
        assert read_header(file) == (shape, order == "F" and len(shape) > 1, array.dtype)
        assert len(file.read()) == array.nbytes


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': [(u'x', '<i2')], 'fortran_order': False, 'shape': (2L, 3L), }\n",
        '{"shape":(2,3),"fortran_order":False,"descr":[("x","int16",),]}',
    ],
)
def test_headers_of_python_2_and_of_other_writers(text):
    assert read_header(with_header(text)) == ((2, 3), False, np.dtype([("x", "<i2")]))


def test_bad_headers_are_refused():
    shapes = [
        "(-1,)",
        "(1.5,)",
        "(True,)",
        "3",
        f"({10**30},)",
        "(" * 5000,
        "'" * 5001,
        "(" + "1," * 99 + ")",
    ]
    types = ["'2f4'", "'f4,f4'", "''", "'<U99999999999999'", "3", "[('a',)]", "[('a', 'f4', (-1,))]", "None"]
    texts = [f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}" for shape in shapes]
    texts += [f"{{'descr': {kind}, 'fortran_order': False, 'shape': ()}}" for kind in types]
    files = [*map(with_header, [*texts, "", "[]", "{}"]), io.BytesIO(b"\x93NUMPY\2\0\xff\xff\xff\xff")]
    for file in files:
        with pytest.raises(fd.DataError, match="not an npy file"):
            read_header(file)
    with pytest.raises(fd.DataError, match="pickled"):
        read_header(with_header("{'descr': '|O', 'fortran_order': False, 'shape': ()}"))


def test_loading_never_runs_pythons_parser_on_a_thread(tmp_path, monkeypatch):
    events = np.array([(1, 1, 1000 * t, 1) for t in range(4)], [(name, "<i8") for name in "xytp"])
    boxes = np.array([(900, 1, 1, 2, 2, 0)], [(name, "<i8") for name in ("t", *"xywh", "class_id")])
    (tmp_path / "data").mkdir()
    for number in range(2):
        np.save(tmp_path / f"data/a{number}.npy", events)
        np.savez(tmp_path / f"data/b{number}.npz", events=events)
        for name in "ab":
            np.save(tmp_path / f"data/{name}{number}_bbox.npy", boxes)
    recordings = fd.events.Recordings(tmp_path / "data", sensor_size=(8, 8, 2))
    slicer, task = fd.events.SliceByTime(1000, start_time=0), fd.events.Detection(fd.events.ToImage())
    parse, parsed = ast.parse, []

    def recording_parse(source, *arguments, **options):
        if threading.current_thread() is not threading.main_thread() or "descr" in str(source)[:20]:
            parsed.append(source)
        return parse(source, *arguments, **options)

    monkeypatch.setattr(ast, "parse", recording_parse)
    for source in (
        recordings,
        fd.events.Sequences(fd.events.Sliced(recordings, slicer), 4),
        *(fd.events.Sliced(recordings, slicer, metadata_path=tmp_path / "index") for _ in range(2)),
    ):
        assert list(fd.Loader(source, 2, task=task, num_workers=2, executor="thread", device="cpu"))
    assert not parsed
