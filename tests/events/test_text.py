import pytest

import flash_data as fd
from flash_data.events.formats.annotations import parse_intervals
from flash_data.events.formats.base import join
from flash_data.events.formats.recording import Recording
from tests.events.files import random_events, same, write, write_tar

EXPECTED = [(33, 39, 0, 1), (158, 145, 11, 1), (88, 143, 1500, 0)]
PLAIN = "t,x,y,p\n0,33,39,1\n11,158,145,1\n1500,88,143,0\n"


@pytest.mark.parametrize(
    ("data", "options"),
    [
        *((PLAIN.encode(encoding), {}) for encoding in ("ascii", "utf-8-sig", "utf-16")),
        *((f"\ufeff{PLAIN}".encode(encoding), {}) for encoding in ("utf-16-be", "utf-32-le", "utf-32-be")),
        *((PLAIN.replace("\n", end).encode(), {}) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,,\n")),
        *((PLAIN.replace(",", sign).encode(), {}) for sign in (";", "\t", " ", ", ", "|")),
        (f"Camera 2, left\n# notes\n{PLAIN}".strip().encode(), {}),
        (PLAIN[8:].encode(), {"columns": "txyp"}),
        (
            b"240 180\n0.000000 33 39 1\n0.000011 158 145 1\n0.001500 88 143 -1\n",
            {"columns": "txyp", "time_unit": "s"},
        ),
        (b'"X";"Y";"Time (ms)";"Polarity"\n33;39;0;TRUE\n158;145;0,011;TRUE\n88;143;1,5;FALSE\n', {}),
        (b",timestamp,x,y,polarity\n0,0,33,39,True\n1,11,158,145,True\n2,1500,88,143,False\n", {}),
    ],
)
def test_text_as_people_save_it(tmp_path, data, options):
    assert fd.events.read(write(tmp_path / "events.csv", data), **options).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "1600,3,4\n", "Line 5 is no event"),
        (PLAIN + "1,600,3,4,1\n", "Line 5 is no event"),
        (PLAIN.replace(",", ";") + "1,600;3;4;1\n", "Line 5 is no event"),
        *((PLAIN.replace("\n0,", f"\n{cell},"), "Line 2 is no event") for cell in ("n/a", "NaN", "#DIV/0!")),
        (PLAIN.replace("\n11,", "\n#N/A,"), "Line 3 is no event"),
        (PLAIN + "1.23E+08,3,4,1\n", "may have been rounded"),
        (PLAIN.replace("11,", "0.5,"), "time_unit"),
        ("1,2,3,0\n2,3,4,1\n", "columns="),
        ("Notes on the recording.\n", "no table of events"),
    ],
)
def test_doubtful_text_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(fd.DataError, match=f"events.txt.*{message}"):
        fd.events.read(write(tmp_path / "events.txt", text.encode()))


@pytest.mark.parametrize(
    ("title", "micro", "encoding"),
    [
        *(("Küche", "µ", encoding) for encoding in ("utf-8", "utf-8-sig", "cp1252", "cp850", "mac_roman")),
        *(
            ("Камера", "μ", encoding)
            for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
        ),
        ("Камера", "µ", "cp1251"),
        ("相机", "μ", "gbk"),
        ("カメラ", "μ", "shift_jis"),
    ],
)
@pytest.mark.parametrize("count", [1, 9000])
def test_titles_and_units_in_any_encoding(tmp_path, title, micro, encoding, count):
    events = random_events(count)
    rows = "".join("{}|{}|{}|{}\n".format(*event) for event in events.tolist())
    text = f"{title}\nx|y|time ({micro}s)|p\n{rows}# {title}\n"
    assert same(fd.events.read(write(tmp_path / "a.txt", text.encode(encoding))), events)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_long_text_is_read_in_pieces_that_start_again(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("flash_data.events.formats.text._BLOCK_BYTES", 334)
    events = random_events(300)
    text = "x y t p\r\n" + "".join("{} {} {} {}\r\n".format(*event) for event in events.tolist())
    recording, done = Recording(str(write(tmp_path / "a.txt", text.encode(encoding)))), 0
    for piece, cursor in recording.pieces():
        assert len(piece) < 50 and same(join([part for part, _ in recording.pieces(cursor)]), events[done:])
        done += len(piece)
    assert done == len(events)


def test_text_in_folders_and_shards(tmp_path):
    members = {
        "walk/a.csv": PLAIN.encode(),
        "walk/a_labels.csv": b"class,startTime_usec,endTime_usec\n4,0,9\n",
    }
    for name, data in (members | {"README.txt": b"Notes"}).items():
        write(tmp_path / "set" / name, data)
    (sample,) = fd.events.Recordings(tmp_path / "set")
    assert sample["events"].tolist() == EXPECTED and sample["intervals"].tolist() == [[4, 0, 9]]
    for suffix in ("csv", "txt"):
        shard = write_tar(tmp_path / f"{suffix}.tar", {f"a.{suffix}": PLAIN.encode("utf-16"), "a.cls": b"2"})
        (sample,) = fd.events.Recordings(shard)
        assert sample["events"].tolist() == EXPECTED and sample["label"] == 2


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_label_files_in_any_encoding_and_with_any_separator(line_end, separator, encoding):
    rows = [["note", " class", "start", "end"], [], ['"a, b; c|d|e"', "4", "0", '"9"  '], ["", ""]]
    rows.append(["café", "5", '"1,000,000"', "2000000"])
    text = line_end.join([f"sep={separator}", *map(separator.join, rows)])
    intervals = parse_intervals(text.encode(encoding), "a.csv")["intervals"]
    assert intervals.tolist() == [[4, 0, 9], [5, 1_000_000, 2_000_000]]


@pytest.mark.parametrize("header", ["", "class;start;end\n"])
def test_commas_that_group_digits_are_no_separators(header):
    intervals = parse_intervals(f"{header}1;1,000,000;2,000,000".encode(), "a.csv")["intervals"]
    assert intervals.tolist() == [[1, 1_000_000, 2_000_000]]
