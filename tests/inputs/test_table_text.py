"""CSV, TSV and JSON Lines, as programs and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import pickle
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

import flash_data as fd
from flash_data.sources.tables import indexed, text
from tests.inputs.support import interrupted, loader, values
from tests.support.servers import FileServer

ROWS = [
    {"id": "001", "label": "NA", "weight": 1.5, "count": 12, "day": "2024-05-01", "note": 'a "b"; c, d'},
    {"id": "010", "label": "None", "weight": -0.25, "count": None, "day": "2024-05-13", "note": "x\ny"},
    {
        "id": "100",
        "label": "cat",
        "weight": 1250.0,
        "count": -3,
        "day": "2024-06-02",
        "note": "déjà vu à Noël",
    },
]


def plain(source):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in source]


def read(tmp_path, content, name="a.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return plain(fd.Table(tmp_path / name, **options))


def saved(grid, delimiter, end="\r\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end).writerows(grid)
    return out.getvalue()


LAYOUTS = {
    "clean": lambda grid: grid,
    "title": lambda grid: [["Report, May"], *grid],
    "padded title": lambda grid: [["Report"] + [""] * 5, [""] * 6, *grid],
    "notes": lambda grid: [["Report"], ["Exported", "May"], [], *grid],
    "comments": lambda grid: [["# by us"], ["Source:", "us"], *grid],
    "empty rows": lambda grid: [[], *grid[:2], [], [""] * 6, ["  "], *grid[2:], [""] * 6],
    "empty columns": lambda grid: [["", *row[:2], "", *row[2:], ""] for row in grid],
    "index": lambda grid: [[number or "", *row] for number, row in enumerate(grid)],
    "index twice": lambda grid: [[n or "", n or "Unnamed: 0", *row] for n, row in enumerate(grid)],
    "spaces": lambda grid: [[f" {cell} " for cell in row] for row in grid],
    "joined": lambda grid: [*grid[:2], grid[0], *grid[2:]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_spreadsheets_file_gives_the_clean_rows(tmp_path, layout):
    dialects = [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")]
    for (delimiter, point), encoding, stated in itertools.product(dialects, ["utf-8-sig", "utf-16"], [0, 1]):
        rows = [row | {"weight": str(row["weight"]).replace(".", point)} for row in ROWS]
        grid = [list(ROWS[0]), *(["" if cell is None else cell for cell in row.values()] for row in rows)]
        content = f"sep={delimiter}\r\n" * stated + saved(LAYOUTS[layout](grid), delimiter)
        assert read(tmp_path, content.encode(encoding)) == ROWS, (delimiter, point, encoding, stated)


@pytest.mark.parametrize("name", ["a.CSV", "a.Tsv", "a.txt", "a.jsonl", "a.NDJSON", "a.json", "export"])
def test_names_compressions_and_urls(tmp_path, name):
    grid = [list(ROWS[0]), *(row.values() for row in ROWS)]
    content = saved(grid, "\t" if "Tsv" in name else ",", "\n")
    content = "\n\n".join(map(json.dumps, ROWS)) if "json" in name.lower() else content
    assert read(tmp_path, content, name) == ROWS
    for end, pack in {".gz": gzip.compress, ".bz2": bz2.compress, ".XZ": lzma.compress}.items():
        assert "." not in name or read(tmp_path, pack(content.encode()), name + end) == ROWS
    with FileServer(tmp_path) as server:
        assert plain(fd.Table(f"{server.url}/{name}?token=secret")) == ROWS


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["1", "NA", "", "#DIV/0!"], [1, None, None, None]),
        (["NA", "None", "null"], ["NA", "None", "null"]),
        (["1", "007"], ["1", "007"]),
        (["1", "18446744073709551615"], ["1", "18446744073709551615"]),
        (["TRUE", "false"], [True, False]),
        (["1e-3", "+2", ".5", "\N{MINUS SIGN}4", "-inf"], [0.001, 2.0, 0.5, -4.0, -np.inf]),
        (["1,234.5", "2"], [1234.5, 2.0]),
        (["1.234,5", "2"], [1234.5, 2.0]),
        (["1"] * 200_000 + ["1.5"], [1.0] * 200_000 + [1.5]),
        (["1"] * 200_000 + ["x"], ["1"] * 200_000 + ["x"]),
    ],
)
def test_all_of_a_columns_cells_decide_its_type(tmp_path, cells, wanted):
    (tmp_path / "a.csv").write_text(saved([["n", "value"], *enumerate(cells)], ","))
    table = fd.Table(tmp_path / "a.csv")
    column = table.get_batch(np.arange(len(table))).columns["value"]
    found = column.tolist() if isinstance(column, np.ndarray) else [np.asarray(v).tolist() for v in column]
    assert found == wanted and type(found[0]) is type(wanted[0])


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.csv", "1,2,3\n4,5,6\n", {"f0": 1, "f1": 2, "f2": 3}),
        ("a.data", "5.1,setosa\n7.0,other\n", {"f0": 5.1, "f1": "setosa"}),
        ("a.csv", "a.jpg,cat\nb.jpg,dog\n", {"f0": "a.jpg", "f1": "cat"}),
        ("a.csv", "a.jpg,\nb.jpg,dog\nc.jpg,dog\n", {"f0": "a.jpg", "f1": None}),
        ("a.tsv", "ham\tHello\nspam\tBuy\nham\tBye\n", {"f0": "ham", "f1": "Hello"}),
        ("a.csv", "9f3a77c1,cat\n0b12e4aa,dog\n", {"f0": "9f3a77c1", "f1": "cat"}),
        ("a.txt", "2007_000027\n2007_000032\n", {"f0": "2007_000027"}),
        ("a.txt", "my photos/a 1.jpg  3 \r\nb.PNG 4\r\n", {"f0": "my photos/a 1.jpg", "f1": 3}),
        ("a.txt", "cat\ndog\n", {"f0": "cat"}),
        ("a.csv", "x y\n1 2.5\n", {"x": 1, "y": 2.5}),
        ("a.txt", 'a.jpg 1 "b c"\n', {"f0": "a.jpg", "f1": 1, "f2": "b c"}),
        ("a.txt", "x y\n1 2\n", {"x": 1, "y": 2}),
        ("a.csv", "question,answer\nWhy,So\nHow,Thus\n", {"question": "Why", "answer": "So"}),
        ("a.csv", "text\nA; b\nC d\nE f\nG\nH\n", {"text": "A; b"}),
        ("a.csv", "id,tags\n1,a;b\n2,c;d\n", {"id": 1, "tags": "a;b"}),
        ("a.csv", "land,2019,2020\nChad,5,6\nPeru,7,8\n", {"land": "Chad", "2019": 5, "2020": 6}),
        ("a.csv", ",0,1\n0,5,6\n1,7,8\n", {"0": 5, "1": 6}),
        ("a.csv", "0,1\n0.5,6\n1.5,8\n", {"0": 0.5, "1": 6}),
        ("a.csv", "filename, 0, 1\na.jpg, 0, 1\n", {"filename": "a.jpg", "0": 0, "1": 1}),
        ("a.csv", ",size\na.jpg,5\n", {"f0": "a.jpg", "size": 5}),
        ("a.tsv", 'n\ttext\n1\t"Go," I said\n2\t"open\n3\tx\n', {"n": 1, "text": '"Go," I said'}),
        ("a.jsonl", '{"a": NaN, "b": "a: NaN"}\n{"a": "x"}\n', {"a": None, "b": "a: NaN"}),
        ("a.jsonl", '{"a": {"days": ["2024-05-01"]}}', {"a": {"days": ["2024-05-01"]}}),
    ],
)
def test_the_first_sample(tmp_path, name, content, first):
    assert read(tmp_path, content, name)[0] == first


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a,b\n1,2\n3\n4,5\n", "row 3, '3', has 1 cells"),
        ("a.csv", "a,b\n1,2\n3,4,5\n", "has 3 cells, where the first row has 2"),
        ("a.csv", 'a,b\n1,"x\n2,y\n3,"z"\n', "in the row '1,\"x', a quote"),
        ("a.csv", 'a,b\n1, "x"\n', "a quote"),
        ("a.csv", 'a,b\n1,"1,234"\n', "'1,234' may have a decimal comma or a mark for thousands"),
        ("a.csv", 'a,b\n1,"1,5"\n', "'1,5' may have a decimal comma or the comma of a list"),
        ("a.csv", "a;b\n1;1.234\n2;12\n", "'1.234' may have a decimal point or"),
        ("a.tsv", "a\tb\n1,5\t1.234\n", "'1.234' may have a decimal point or"),
        ("a.csv", "a,b\nx,1\ny,2\nTotal,3\n", "is a total"),
        ("a.csv", "a,b\nkg,m\n1,2\n3,4\n", "second row"),
        ("a.csv", "0,1\n2,3\n", "may be the columns' names or a sample"),
        ("a.csv", "cat,1\ndog,2\n", "may be the columns' names or a sample"),
        ("a.csv", "value\n1,5\n2,5\n", "fewer cells"),
        ("a.csv", "a,a\n1,2\n", "two columns are called 'a'"),
        ("a.csv", " \n", "empty"),
        ("a.jsonl", "", "empty"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "line 2"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}', "changed from number to string"),
        ("a.jsonl", '{"a": 18446744073709551615}', "beyond 64 bits"),
        ("a.jsonl", '{"a": ' + "[" * 5000 + "]" * 5000 + "}", "nested more than"),
        ("a.json", '[{"a": 1}]', "JSON list"),
        ("a.json", '{"a": {"0": 1}}', "one JSON object"),
        ("a.csv", "<!DOCTYPE html>\n<p>Sign in</p>", "web page"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        ("a.bin", b"\0\1\2\3" * 9, "none of the formats"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_cause(tmp_path, name, content, cause):
    with pytest.raises(fd.DataError, match=cause) as caught:
        read(tmp_path, content, name)
    assert caught.value.file.endswith(name)


def test_the_advice_works(tmp_path):
    assert read(tmp_path, 'a,b\n1,"1,234"\n', columns=["a"]) == [{"a": 1}]
    assert read(tmp_path, 'a,b\n1,"a ""b"", c"\n') == [{"a": 1, "b": 'a "b", c'}]
    assert len(read(tmp_path, "name,n\ncat,1\ndog,2\n")) == 2
    pd.DataFrame({"a": [1, 2]}).to_json(tmp_path / "a.json", orient="records", lines=True)
    assert plain(fd.Table(tmp_path / "a.json")) == [{"a": 1}, {"a": 2}]


def test_another_format_is_not_called_damaged(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = [1]
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as file:
        file.writestr("xl/workbook.xml", "")
    for name, kind in {"a.h5": "HDF5", "a.xlsx": "Excel"}.items():
        for stream in (None, True, False):
            with pytest.raises(fd.DataError, match=kind):
                fd.Table(tmp_path / name, stream=stream)


def test_files_share_their_types(tmp_path):
    (tmp_path / "a.csv").write_text("id,x,y\n12,1,\n")
    (tmp_path / "b.tsv").write_text("y\tid\tx\nq\t007\t1.5\n")
    assert plain(fd.Table(tmp_path)) == [{"id": "12", "x": 1.0, "y": None}, {"id": "007", "x": 1.5, "y": "q"}]
    with pytest.raises(fd.DataError, match="'id' is string, not int64"):
        list(fd.Table(tmp_path, stream=True))
    assert plain(fd.Table([tmp_path / "b.tsv", tmp_path / "a.csv"], stream=True))[1]["id"] == "12"


def test_a_folder_prefers_parquet_and_holds_one_split(tmp_path):
    for name in ("Train.csv", "valid.csv"):
        (tmp_path / name).write_text("a\n1\n")
    with pytest.raises(fd.DataError, match="several splits") as caught:
        fd.Table(tmp_path)
    assert len(fd.Table(caught.value.fix.rpartition(" ")[2])) == 1
    pd.DataFrame({"a": [7]}).to_parquet(tmp_path / "rows.parquet")
    assert plain(fd.Table(tmp_path)) == [{"a": 7}]


def test_large_tables_are_read_a_file_at_a_time_and_resume(tmp_path, monkeypatch):
    for part in range(3):
        lines = (json.dumps({"n": n}) for n in range(30 * part, 30 * part + 30))
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(indexed, "MEMORY_LIMIT", 100)
    source = pickle.loads(pickle.dumps(fd.Table(tmp_path)))
    assert isinstance(source, fd.ShardedSource) and sorted(values(loader(source), "n")) == list(range(90))
    straight, resumed = interrupted(lambda: fd.Table(tmp_path).map(lambda row: row["n"]), 5, batch_size=4)
    assert straight == resumed
    monkeypatch.setattr(text, "MOST_BYTES", 100)
    with pytest.raises(fd.DataError, match="limit for one file"):
        fd.Table(tmp_path)
