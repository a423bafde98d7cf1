"""Which files are recordings, which are their labels, and the advice that a refusal gives."""

import io
import re

import fsspec
import h5py
import numpy as np
import pytest

import flash_data as fd
from flash_data.events.formats import is_recording_name, surely_events
from tests.events import files
from tests.events.files import SENSOR, events_of, npy_bytes, random_events, same, write, write_classes

E = fd.events
EVENTS = random_events(60)
INTERVALS = b"class,startTime_usec,endTime_usec\n4,0,9\n"


def text_bytes(events, header="x,y,t,p\n", separator=","):
    return (header + "".join(separator.join(map(str, event)) + "\n" for event in events.tolist())).encode()


def hdf5_bytes(arrays):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return stream.getvalue()


def npz_bytes(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


KINDS = {
    ".bin": files.bin_bytes,
    ".RAW": files.evt2_bytes,
    ".dat": files.dat_bytes,
    ".npy": npy_bytes,
    ".npz": files.npz_bytes,
    ".h5": files.dsec_bytes,
    ".CSV": text_bytes,
    ".txt": lambda events: text_bytes(events, "", " "),
}
STRAYS = {
    "README.txt": b"Recorded in 2019.\n",
    "LICENSE": b"MIT",
    "notes.txt": b"",
    "calib.txt": b"335.4 335.3 129.9 99.2\n",
    "extrinsics.txt": b"1 0 0 5\n0 1 0 7\n0 0 1 9\n0 0 0 1\n",
    "calibration.npy": npy_bytes(np.eye(4)),
    "cameraMatrix.npy": npy_bytes(np.eye(3)),
    "calib.npz": npz_bytes(K=np.eye(3), D=np.zeros(5)),
    "calib.bin": np.linspace(9, 1, 20).tobytes(),
    "params.npy": npy_bytes(np.array({"gain": 1})),
    "rectify_map.h5": hdf5_bytes({"rectify_map": np.zeros((3, 4, 2))}),
    "config.yaml": b"gain: 1\n",
    "config.dat": b"gain 1\n",
    "IMU.CSV": b"t,x,y,z\n1,0.1,0.2,9.8\n",
    "imu/0001.npy": npy_bytes(np.ones((9, 7))),
    "timestamps.txt": b"100\n200\n",
    "events_timestamps.npy": npy_bytes(np.arange(9)),
    "images.txt": b"0.0 images/frame_00000000.png\n",
    "labels.csv": b"1,walk,0,100\n",
    "labels/0001.txt": b"0 0.5 0.5 0.2 0.2\n",
    "train.txt": b"walk/001\n",
    "depth_0001.npy": npy_bytes(np.ones((4, 5, 1))),
    f"cache/{'a1' * 16}/index-{'0' * 16}.bin": bytes(40),
}


@pytest.mark.parametrize("place", ["", "walk/", "extras/"])
@pytest.mark.parametrize("suffix", KINDS)
def test_what_lies_beside_recordings_is_left_out(tmp_path, suffix, place):
    for name in ("run/001", "walk/001", "walk/calibration_run"):
        write(tmp_path / f"{name}{suffix}", KINDS[suffix](EVENTS))
    for name, data in STRAYS.items():
        write(tmp_path / f"{place}{name}", data)
    (tmp_path / "empty").mkdir()
    format = {".bin": "nmnist", ".txt": "text", ".npy": "npy"}.get(suffix)
    for source in (E.Recordings(tmp_path), E.Recordings(tmp_path, format=format)):
        assert source.classes == ["run", "walk"]
        assert [(sample["label"], same(sample["events"], EVENTS)) for sample in source] == [
            (label, True) for label in (0, 1, 1)
        ]


@pytest.mark.parametrize(
    "names", [("a", "b"), ("events_1", "events_2"), ("imu_1", "imu_2"), ("flow/a", "flow/b")]
)
@pytest.mark.parametrize("damage", ["empty", "garbage", "cut"])
@pytest.mark.parametrize("suffix", KINDS)
def test_a_damaged_recording_is_never_left_out(tmp_path, suffix, damage, names):
    sound = KINDS[suffix](EVENTS)
    write(tmp_path / f"{names[0]}{suffix}", sound)
    write(
        tmp_path / f"{names[1]}{suffix}",
        {"empty": b"", "garbage": b"<html>404\n\n", "cut": sound[:-3]}[damage],
    )
    source = E.Recordings(tmp_path)
    assert len(source) == 2
    with pytest.raises(fd.DataError, match=re.escape(names[1] + suffix)):
        source[1]


@pytest.mark.parametrize("text", [b"t,x\n1,5\n2,6\n", b",x_px,y_px,time_us,pol\n0,5,6,1,0\n1,7,8,2,1\n"])
def test_a_class_that_is_named_like_side_files_stays(tmp_path, text):
    for name in ("boxes", "cups"):
        write(tmp_path / name / "a.csv", text)
    assert [sample["label"] for sample in E.Recordings(tmp_path)] == [0, 1]


def test_other_arrays_and_tables_beside_plainly_named_recordings(tmp_path):
    write(tmp_path / "events.txt", KINDS[".txt"](EVENTS))
    write(tmp_path / "K.npy", npy_bytes(np.eye(3)))
    write(tmp_path / "subjects.csv", b"name,age\nAda,36\n")
    assert [same(sample["events"], EVENTS) for sample in E.Recordings(tmp_path)] == [True]
    write(tmp_path / "other.npz", files.npz_bytes(EVENTS)[:-30])
    with pytest.raises(fd.DataError, match=r"other\.npz"):
        list(E.Recordings(tmp_path))


@pytest.mark.parametrize("shards", [False, True])
def test_a_cache_and_an_index_in_the_data_folder_change_nothing(tmp_path, shards):
    recordings = {f"{label}/{label}.bin": files.bin_bytes(EVENTS) for label in (0, 2)}
    if shards:
        files.write_tar(tmp_path / "0.tar", recordings)
    for name, data in {} if shards else recordings.items():
        write(tmp_path / name, data)
    for _ in range(2):
        source = E.Recordings(tmp_path, sensor_size=SENSOR)
        assert len(E.Sliced(source, E.SliceByEventBins(2), metadata_path=tmp_path / "slices")) == 4
        task = E.Classification(E.ToImage())
        with fd.Loader(source, 2, task=task, cache=tmp_path / "cache", num_workers=0) as loader:
            assert [sorted(labels.tolist()) for _, labels in loader] == [[0, 2]]
        assert any(tmp_path.glob("cache/*/*.bin"))


@pytest.mark.parametrize(
    "splits", [("Train", "Test"), ("ibmGestureTrain", "ibmGestureTest"), ("training", "VAL")]
)
@pytest.mark.parametrize("layout", ["{}/3/a.npy", "3/{}/a.npy", "{}/a.npy", "set_{}.npy"])
def test_several_splits_are_refused_and_the_advised_path_opens(tmp_path, splits, layout):
    for split, count in zip(splits, (60, 30), strict=True):
        write(tmp_path / layout.format(split), npy_bytes(EVENTS[:count]))
    with pytest.raises(fd.DataError, match="several splits") as raised:
        len(E.Recordings(tmp_path))
    advised = E.Recordings(raised.value.fix.rpartition("such as ")[2])
    assert [len(sample["events"]) for sample in advised] == [60]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "x,y,p,t\n656,479,0,6437104\n", True),
        ("a.CSV", '"X";"Y";"Time (ms)";"Polarity"\n33;39;0,5;TRUE\n', True),
        ("a.tsv", "Camera 2\n\ttimestamp_us\tx\ty\tpol\n0\t5\t33\t39\t-1\n", True),
        ("a.txt", "# t x y p\n0.5 33 39 1\n", True),
        ("events.txt", "240 180\n0.000100 96 133 0\n0.000200 127 171 1\n", True),
        ("a.csv", "1,96,133,0\n2,127,171,1\n", False),
        ("a.csv", "x,y,t,p\n0.25,0.5,0.0,101.3\n", False),  # a field of pressures
        ("a.csv", "x,y,time,label\n1,2,3,0\n", False),
        ("a.csv", "x_min,y_min,time,p_value\n1,2,3,0\n", False),
        ("events.csv", "id,user,day,clicked\n1,20,3,0\n2,21,3,1\n", False),
        ("events.txt", "0 0.5 0.5 0.2 0.2\n", False),
        ("event_1.txt", "0 1 1 1 1\n", False),
        ("a.txt", "", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_which_text_is_surely_events(name, text, expected, encoding):
    assert is_recording_name(name)
    assert surely_events(name, text.encode(encoding)) is expected


@pytest.mark.parametrize("given", ["folder", "file", "glob", "memory folder", "memory file"])
@pytest.mark.parametrize("case", [str.lower, str.upper, lambda suffix: suffix[:-3] + suffix[-3:].upper()])
@pytest.mark.parametrize("name", ["Drive_td.dat.h5", "Drive_TD.DAT", "Drive.bin", "Drive_events.h5"])
def test_label_files_are_found_in_any_case(tmp_path, name, case, given):
    root = f"memory://{tmp_path.name}" if "memory" in given else str(tmp_path)
    members = {
        name: KINDS[name[name.rindex(".") :].lower()](EVENTS),
        "Drive" + case("_bbox.npy"): files.box_bytes([[500, 1, 2, 3, 4, 1]]),
        "Drive" + case("_labels.csv"): INTERVALS,
        "Drive2_labels.csv": INTERVALS.replace(b"4,", b"5,"),
    }
    for member, data in members.items():
        with fsspec.open(f"{root}/{member}", "wb") as file:
            file.write(data)
    (sample,) = E.Recordings(
        {"folder": root, "file": f"{root}/{name}", "glob": f"{root}/D*"}[given.split()[-1]]
    )
    assert (sample["boxes"].tolist(), sample["intervals"].tolist()) == ([[1, 2, 4, 6]], [[4, 0, 9]])


def test_a_sample_in_a_shard_has_labels_in_any_case_and_other_members(tmp_path):
    members = {"a.NPY": npy_bytes(EVENTS), "a.LABELS.CSV": INTERVALS, "a.calib.npy": npy_bytes(np.eye(3))}
    (sample,) = E.Recordings(files.write_tar(tmp_path / "a.tar", members))
    assert same(sample["events"], EVENTS) and sample["intervals"].tolist() == [[4, 0, 9]]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_hdf5_states_its_sensor_in_arrays(tmp_path, shape):
    arrays = {f"events/{field}": EVENTS[field] for field in "xytp"}
    arrays |= {"events/width": np.full(shape, 304), "events/height": np.full(shape, 240)}
    assert E.Recordings(write(tmp_path / "a_td.dat.h5", hdf5_bytes(arrays))).sensor_size == (304, 240, 2)


@pytest.mark.parametrize("order", [b"legacy", b"little"])
@pytest.mark.parametrize("system", [b"", b"% system_ID 49\n", b"% system_ID 64\n"])
@pytest.mark.parametrize("format", [b"% evt 2.1\n", b"% format EVT21;height=30;width=40\n", b""])
def test_evt21_without_a_stated_order_of_halves(tmp_path, order, system, format):
    words = files.evt21_bytes(EVENTS, order).removeprefix(order)
    path = write(tmp_path / "a.raw", b"% date 2022\n" + system + format + b"% end\n" + words)
    assert same(E.read(path, format=None if format else "evt21"), EVENTS)


def first_frames(source, **steps):
    task = E.Classification(E.ToFrame(SENSOR, n_time_bins=1), **steps)
    with fd.Loader(source, 1, task=task, train=False, num_workers=0) as loader:
        return next(iter(loader))[0]


@pytest.mark.parametrize("form", ["ours", "wide", "dict", "file", "sliced"])
@pytest.mark.parametrize("step", [None, E.TimeAlignment()], ids=repr)
def test_polarities_one_and_two_are_refused_until_one_is_subtracted(tmp_path, form, step):
    def source(polarities):
        events = events_of([0, 10, 20, 30], p=polarities)
        if form == "file":
            return E.Recordings(write(tmp_path / "a.npy", npy_bytes(events)))
        if form == "sliced":
            return E.Sliced([(events, 0)], E.SliceByTime(100))
        wide = events.astype([(field, "i8") for field in "xytp"])
        return [({"ours": events, "wide": wide, "dict": {field: wide[field] for field in "xytp"}}[form], 0)]

    with pytest.raises(fd.DataError, match="subtract 1"):
        first_frames(source([1, 2, 2, 2]), transform=step)
    assert first_frames(source([0, 1, 1, 1]), transform=step).sum((0, 1, 3, 4)).tolist() == [1, 3]


def test_the_advice_for_unsorted_times_fits_the_place(tmp_path):
    events = events_of([10, 30, 20, 40])
    path, slicer = write(tmp_path / "a.npy", npy_bytes(events)), E.SliceByEventCount(4)
    for source in (E.Recordings(path), E.Sliced(E.Recordings(path), slicer)):
        with pytest.raises(
            fd.DataError, match=r"Fix: Pass sort=True to fd.events.Recordings or fd.events.read.$"
        ):
            first_frames(source, transform=E.SortByTime())
    assert E.Recordings(path, sort=True)[0]["events"]["t"].tolist() == [10, 20, 30, 40]
    with pytest.raises(fd.DataError, match=r"Fix: Pass sort=True to fd.events.Sliced.$"):
        first_frames(E.Sliced([(events, 0)], slicer), transform=E.SortByTime())
    assert first_frames(E.Sliced([(events, 0)], slicer, sort=True)).sum() > 0
    with pytest.raises(fd.DataError, match=r"Fix: Put fd.events.SortByTime\(\) before this step.$"):
        first_frames([(events, 0)])
    assert first_frames([(events, 0)], transform=E.SortByTime()).sum() > 0


def test_another_librarys_slicer_is_named():
    slicer = type("SliceByTime", (), {"__module__": "tonic.slicers"})()
    with pytest.raises(TypeError, match=r"fd.events.SliceByTime\(50_000\), not a tonic.slicers.SliceByTime"):
        E.Sliced([(EVENTS, 0)], slicer)
    assert len(list(E.Sliced([(EVENTS, 0)], E.SliceByTime(50_000)))) == 4


PLAIN = np.stack([EVENTS[field] for field in "xytp"], 1)
SIZED = {"sensor_size": SENSOR}
HALF = events_of([1, 2], [3, 4], [5, 6])
ADVICE = [
    ("a.raw", files.evt3_bytes(EVENTS, b"% date 2020\n% end\n"), {}, '"evt3"', {"format": "evt3"}, EVENTS),
    ("a.raw", files.evt3_bytes(EVENTS), {"format": "evt2"}, "Leave format= out", {}, EVENTS),
    ("a.npy", npy_bytes(EVENTS), {"format": "text"}, "format= out", {}, EVENTS),
    ("a.ev", files.bin_bytes(EVENTS), {}, 'such as "nmnist"', {"format": "nmnist"}, EVENTS),
    ("a.dat", text_bytes(EVENTS), {}, 'or "text"', {"format": "text"}, EVENTS),
    ("a.raw", files.evt2_bytes(EVENTS, b""), {}, "pass format=", {"format": "evt2"}, EVENTS),
    ("a.aedat", files.aedat2_bytes(EVENTS, "Mine"), {}, "128, 128", {"sensor_size": (128, 128)}, EVENTS),
    ("a.dat", files.dat_bytes(EVENTS), {"sensor_size": (30, 40)}, "width, height", SIZED, EVENTS),
    ("a.dat", files.dat_bytes(EVENTS, b"% geometry 9000x5000\n"), {}, "sensor_size=", SIZED, EVENTS),
    ("a.txt", text_bytes(HALF, ""), {}, "columns=", {"columns": "xytp"}, HALF),
    ("a.npy", npy_bytes(PLAIN / [1, 1, 1e3, 1]), {}, "time_unit=", {"time_unit": "ms"}, EVENTS),
    ("a.npy", npy_bytes(PLAIN * [1, 1, 10**13, 1]), {}, "time_unit=", {"time_unit": "ns"}, None),
    ("a.csv", b"x;y;t;p\n3;5;0,001;1\n4;6;0,002;1\n", {}, "time_unit=", {"time_unit": "ms"}, HALF),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "data", "wrong", "advice", "right", "events"), ADVICE, ids=[a[3] for a in ADVICE]
)
def test_advice_about_options_works(tmp_path, name, data, wrong, advice, right, events):
    path = write(tmp_path / name, data)
    with pytest.raises(fd.DataError, match=f"Fix: .*{advice}"):
        E.Recordings(path, **wrong)[0]
    for given in (path, tmp_path):
        (sample,) = E.Recordings(given, **right)
        assert same(sample["events"], events) if events is not None else len(sample["events"]) == len(EVENTS)


def test_advice_about_folders_and_labels_works(tmp_path):
    write(tmp_path / "odd" / "a.ev", files.bin_bytes(EVENTS))
    with pytest.raises(fd.DataError, match=r"no event recordings.*a\.ev.*format="):
        len(E.Recordings(tmp_path / "odd"))
    assert len(E.Recordings(tmp_path / "odd", format="nmnist")) == 1
    write(tmp_path / "data/walk/run_1.csv", text_bytes(EVENTS))
    write(tmp_path / "data/walk/subjects.csv", b"name,age\nAda,36\n")
    with pytest.raises(fd.DataError, match=r"subjects\.csv.*leave it out with a glob"):
        list(E.Recordings(tmp_path / "data"))
    assert len(list(E.Recordings(tmp_path / "data/*/run_*"))) == 1
    write_classes(root := tmp_path / "set", 2)
    with pytest.raises(fd.DataError, match="Add them to classes="):
        len(E.Recordings(root, classes=["1"]))
    with pytest.raises(fd.DataError, match=r"Add one\. -1 means no label"):
        len(E.Recordings(root, labels={"000": "cat"}))
    with pytest.raises(ValueError, match="or pass classes="):
        len(E.Recordings(root, labels={"000": "cat", "001": 0}))
    mended = {
        (1, 0): {"classes": ["1", "0"]},
        (0, -1): {"labels": {"000": "cat", "001": -1}},
        (2, 0): {"labels": {"000": "cat", "001": 0}, "classes": ["dog", "fox", "cat"]},
    }
    for labels, options in mended.items():
        assert tuple(sample["label"] for sample in E.Recordings(root, **options)) == labels
