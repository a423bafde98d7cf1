import io

import h5py
import numpy as np
import pytest

import flash_data as fd
from flash_data.events.formats.annotations import parse_intervals
from flash_data.events.formats.base import join
from flash_data.events.formats.recording import Recording
from flash_data.support import buffers
from tests.events import files
from tests.events.files import WRITERS, events_of, random_events, same, write

EVENTS = random_events(1000, duration=3000)
HEADER_SIZES = {"dvs128.aedat": (128, 128, 2), "davis.aedat": (240, 180, 2), "gesture.aedat": (128, 128, 2)}
HEADER_SIZES |= dict.fromkeys(["nmnist.bin", "table.npy", "fields.npz", "dsec.h5"])


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_its_events_and_its_sensor(tmp_path, name):
    path = write(tmp_path / name, WRITERS[name](EVENTS))
    assert same(fd.events.read(path), EVENTS)
    assert fd.events.Recordings(path).sensor_size == HEADER_SIZES.get(name, files.SENSOR)


@pytest.mark.parametrize("name", WRITERS)
def test_pieces_are_bounded_and_each_cursor_starts_again_at_its_piece(tmp_path, small_pieces, name):
    recording = Recording(str(write(tmp_path / name, WRITERS[name](EVENTS))))
    pieces = list(recording.pieces())
    assert name == "stream.es" or max(len(events) for events, _ in pieces) <= 200
    done = 0
    for events, cursor in pieces:
        assert same(join([part for part, _ in recording.pieces(cursor)]), EVENTS[done:])
        done += len(events)
    assert done == len(EVENTS)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name):
    data = WRITERS[name](EVENTS)
    lengths = [0, 17, len(data) - 21] if name == "dv.aedat4" else [0, 17, len(data) - 1, len(data) - 3]
    for length in lengths:
        with pytest.raises(fd.DataError, match=name):
            fd.events.read(write(tmp_path / name, data[:length]))


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith((".npz", ".bin"))])
def test_as_source_tells_recordings_by_content(tmp_path, name):
    path = write(tmp_path / "walking" / name, WRITERS[name](EVENTS))
    assert same(fd.as_source(path)[0]["events"], EVENTS)
    assert fd.as_source(tmp_path).classes == ["walking"]


def test_as_source_does_not_take_other_bytes_for_nmnist(tmp_path):
    assert len(fd.as_source(write(tmp_path / "a.bin", files.bin_bytes(EVENTS)))) == 1
    with pytest.raises(fd.DataError, match="not in a format"):
        fd.as_source(write(tmp_path / "weights.bin", np.random.default_rng(0).bytes(5000)))


@pytest.mark.parametrize(
    ("name", "wrap"),
    [("cd.dat", 32), ("evt2.raw", 34), ("evt21.raw", 34), ("evt3.raw", 24), ("gesture.aedat", 31)],
)
def test_times_go_on_after_the_clock_wraps(tmp_path, name, wrap):
    events = random_events(200, start=(1 << wrap) - 100_000)
    assert same(fd.events.read(write(tmp_path / name, WRITERS[name](events))), events)


def test_a_word_of_evt21_gives_its_events_from_left_to_right(tmp_path, small_pieces):
    words = [
        1 << 60 | 1,
        8 << 60 | 2 << 32,
        1 << 60 | 5 << 54 | 32 << 43 | 7 << 32 | 0x80000005,
        *[0xFFFFFFFF | 6 << 54] * 9,
    ]
    events = fd.events.read(write(tmp_path / "a.raw", b"% evt 2.1\n" + np.array(words, "<u8").tobytes()))
    assert events.tolist() == [(x, 7, 133, 1) for x in (32, 34, 63)] + [(x, 0, 134, 0) for x in range(32)] * 9


def test_a_format_reads_files_of_any_name(tmp_path):
    percent = events_of([1, 2], x=ord("%"), y=ord(" "))
    for name, events in {"0/a.nmnist": EVENTS, "1/b": percent, "1/c.dat": EVENTS}.items():
        write(tmp_path / "digits" / name, files.bin_bytes(events))
    for name in ("README.md", "0/.DS_Store"):
        write(tmp_path / "digits" / name, b"notes")
    source = fd.events.Recordings(tmp_path / "digits", format="nmnist")
    assert [sample["label"] for sample in source] == [0, 1, 1]
    assert same(source[1]["events"], percent) and same(source[2]["events"], EVENTS)
    shard = files.write_tar(tmp_path / "a.tar", {"a.nmnist": files.bin_bytes(EVENTS), "a.cls": b"3"})
    assert same(next(iter(fd.events.Recordings(shard, format="nmnist")))["events"], EVENTS)
    bare = write(tmp_path / "bare.raw", files.evt2_bytes(EVENTS, b"% Date 2020\n"))
    assert same(fd.events.read(bare, format="evt2"), EVENTS)
    with pytest.raises(fd.DataError, match=r"a\.npy.*not in the format 'nmnist'"):
        fd.events.read(write(tmp_path / "a.npy", files.npy_bytes(EVENTS)), format="nmnist")


def test_overflow_marks_in_bin_files_add_to_the_time(tmp_path):
    path = write(tmp_path / "a.bin", files.bin_bytes(events_of([5, 0, 7], y=[1, 240, 2])))
    for events in (fd.events.read(path), fd.events.Recordings(path)[0]["events"]):
        assert events.tolist() == [(0, 1, 5, 1), (0, 2, 8199, 1)]


def test_data_that_begins_like_a_comment_is_not_header(tmp_path):
    events = events_of([0x0A2025 << 6, 0x0A2026 << 6])  # its first bytes are "% \n"
    assert same(fd.events.read(write(tmp_path / "a.raw", files.evt2_bytes(events))), events)


def test_long_headers_windows_line_ends_and_any_suffix(tmp_path):
    header = b"% note " + b"x" * 90 + b"\r\n"
    data = files.evt2_bytes(EVENTS, b"% evt 2.0\r\n" + header * 3000 + b"% plugin_name hal_plugin_gen41\r\n")
    source = fd.events.Recordings(write(tmp_path / "recording.part1", data))
    assert same(source[0]["events"], EVENTS)
    assert source.sensor_size == (1280, 720, 2)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.raw", b"% format EVT4;height=4;width=4\n" + bytes(8), "'evt4' is not supported"),
        ("a.raw", b"% Date 2020\n" + b"\x80" * 8, "names no encoding"),
        ("a.raw", b"% evt 2.0\n% geometry 999999x5\n" + bytes(8), "999999 x 5"),
        ("a.aedat", b"#!AER-DAT1.0\r\n", "AEDAT '1.0'"),
        ("a.aedat", files.aedat2_bytes(EVENTS, "Mystery"), "Pass sensor_size"),
        ("a.dat", b"x,y,t,p\n", "Not an event recording"),
        ("a.npy", files.npy_bytes(np.array([{}], object)), "pickled"),
        ("a.npy", files.npy_bytes(np.zeros((5, 3))), "no table of events"),
        ("a.npy", files.npy_bytes(np.array([[1, 2, 3, 0], [2, 3, 4, 1]])), "columns="),
        ("a.npy", files.npy_bytes(events_of([1], p=2)), "polarity bool"),
        ("a.npy", files.npy_bytes(events_of([1], x=-1)), "x=-1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, data, message):
    with pytest.raises(fd.DataError, match=f"{name}.*{message}"):
        fd.events.read(write(tmp_path / name, data))


def test_an_unnamed_chip_is_told_by_the_sensor_size(tmp_path):
    path = write(tmp_path / "a.aedat", files.aedat2_bytes(EVENTS, "Mystery"))
    assert same(fd.events.read(path, sensor_size=(128, 128, 2)), EVENTS)


@pytest.mark.parametrize("polarity", [lambda p: p.astype(bool), lambda p: p, lambda p: 2 * p - 1])
def test_polarity_may_be_bool_or_signed(tmp_path, polarity):
    fields = {"x": EVENTS["x"], "y": EVENTS["y"], "ts": EVENTS["t"], "polarity": polarity(EVENTS["p"])}
    np.savez(tmp_path / "a.npz", label=7, sensor_size=(40, 30), **fields)
    source = fd.events.Recordings(tmp_path)
    assert same(source[0]["events"], EVENTS)
    assert (source[0]["label"], source.sensor_size) == (7, (40, 30, 2))


@pytest.mark.parametrize("order", ["C", "F"])
def test_plain_arrays_in_other_units(tmp_path, small_pieces, order):
    x, y, t, p = files.columns(EVENTS)
    np.save(path := tmp_path / "a.npy", np.array(np.stack([x, y, p, t / 1000], 1), order=order))
    with pytest.raises(fd.DataError, match="time_unit"):
        fd.events.read(path)
    assert same(fd.events.read(path, time_unit="ms"), EVENTS)
    assert np.array_equal(fd.events.read(path, time_unit="ms", columns="yxpt")["x"], y)


def test_faulty_coordinates_and_times_name_the_recording(tmp_path, small_pieces):
    path = write(tmp_path / "wide.dat", files.dat_bytes(events_of([1, 2], x=[39, 40])))
    with pytest.raises(fd.DataError, match=r"wide.dat.*x=40.*40 x 30"):
        fd.events.read(path)
    assert len(fd.events.read(path, sensor_size=(41, 30))) == 2
    for place in (5, 61):  # within a piece, and between two
        events = events_of(np.arange(100) + 1, x=np.arange(100) % 40)
        events["t"][place] = 0
        np.save(path := tmp_path / "late.npy", events)
        with pytest.raises(fd.DataError, match=f"late.npy.*t={place} is followed by t=0.*sort=True"):
            fd.events.read(path)
        assert same(fd.events.read(path, sort=True), events[np.argsort(events["t"])])


def test_shd_files_hold_many_recordings(tmp_path):
    with h5py.File(path := tmp_path / "shd.h5", "w") as file:
        times = file.create_dataset("spikes/times", (3,), h5py.vlen_dtype("f2"))
        units = file.create_dataset("spikes/units", (3,), h5py.vlen_dtype("u2"))
        for n in range(3):
            times[n], units[n] = np.arange(n + 2, dtype="f2") / 4, np.arange(n + 2, dtype="u2") + 690
        file["labels"], file["extra/keys"] = np.array([1, 0, 1], "u2"), np.array([b"zero", b"one"])
    source = fd.as_source(path)
    assert (len(source), source.classes, source.sensor_size) == (3, ["zero", "one"], (700, 1, 1))
    assert source[1]["events"].tolist() == [(690, 0, 0, 1), (691, 0, 250_000, 1), (692, 0, 500_000, 1)]
    task = fd.events.Classification(fd.events.ToFrame(time_window=250_000), lengths=True)
    frames, labels, lengths = next(iter(fd.Loader(source, 3, task=task, train=False)))
    assert (frames.shape, labels.tolist(), lengths.tolist()) == ((3, 4, 1, 700), [1, 0, 1], [2, 3, 4])
    assert len(list(fd.events.Sliced(source, fd.events.SliceByEventCount(1)))) == 9
    with pytest.raises(fd.DataError, match="Recordings"):
        fd.events.read(path)


def test_a_missing_hdf5_filter_is_named(tmp_path):
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        for field in "xytp":
            file.create_dataset(f"events/{field}", (4,), "u2", compression=300, allow_unknown_filter=True)
    with pytest.raises(fd.DataError, match=r"filter 300.*hdf5plugin"):
        fd.events.read(write(tmp_path / "a.h5", stream.getvalue()))


@pytest.mark.parametrize("name", ["evt3.raw", "dv.aedat4", "stream.es", "dsec.h5", "fields.npz"])
def test_urls(name, small_pieces):
    import fsspec

    with fsspec.open(url := f"memory://events/{name}", "wb") as file:
        file.write(WRITERS[name](EVENTS))
    assert same(fd.events.read(url), EVENTS)


@pytest.mark.parametrize(
    "text",
    [
        "class,startTime_usec,endTime_usec\n1,80048239,85092709\n11,89431170,95231007\n",
        "\ufeffGestures;;\r\nEnd;Start;Label\r\n95231007;89431170;11\r\n\r\n85.092.709;80.048.239;1\r\n",
        "class,start,end\n# by hand\n#2,5,9\n1,80048239,85092709\n11,89431170,95231007",
        "1\t80048239.0\t85092709\n11\t89431170\t95231007",
    ],
)
def test_label_intervals_as_people_save_them(text):
    intervals = parse_intervals(text.encode(), "a.csv")["intervals"]
    assert intervals.tolist() == [[1, 80048239, 85092709], [11, 89431170, 95231007]]


@pytest.mark.parametrize(
    "text",
    ["", "a,b,c\n1,2,3", "class,start_ms,end_ms\n1,2,3"]
    + [f"class;start;end\n{row}" for row in ("1;2", "1;3;2", "1;1.000;2.000", "1;8E+07;9E+07", "x;1;2")]
    + [f"class;start;end\n{error};1;2" for error in ("#N/A", "#NV", "#DIV/0!", "#NAME?", "#¡REF!", "####")],
)
def test_unclear_label_intervals_are_refused(text):
    with pytest.raises(fd.DataError, match=r"a\.csv"):
        parse_intervals(text.encode(), "a.csv")


def test_memory_is_used_again_only_when_no_view_is_left():
    first = buffers.empty(100_000, files.EVENT)
    address, view = first.ctypes.data, first[5:10].view(np.uint8)[3:]
    del first
    second = buffers.empty(100_000, files.EVENT)
    assert second.ctypes.data != address
    del view
    assert buffers.empty(100_000, files.EVENT).ctypes.data == address


@pytest.mark.timeout(60, method="thread")  # a library that spins never sees a signal
def test_damage_to_an_aedat4_table_is_refused_or_harmless(tmp_path):
    data, refused = WRITERS["dv.aedat4"](EVENTS), 0
    for at in range(len(data) - 150, len(data)):
        damaged = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        try:
            assert same(fd.events.read(write(tmp_path / f"{at}.aedat4", damaged)), EVENTS)
        except fd.DataError:
            refused += 1
    assert refused > 50


def test_an_aedat4_recording_that_was_never_closed(tmp_path):
    data = WRITERS["dv.aedat4"](EVENTS)
    table = int.from_bytes(data[54:62], "little")
    unclosed = data[:54] + b"\xff" * 8 + data[62:table]
    assert same(fd.events.read(write(tmp_path / "whole.aedat4", unclosed)), EVENTS)
    with pytest.raises(fd.DataError, match="cut short"):
        fd.events.read(write(tmp_path / "cut.aedat4", unclosed[:-9]))
