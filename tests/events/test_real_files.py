"""Recordings that cameras wrote, and frames that Tonic made from them."""

import csv

import numpy as np
import pytest

import flash_data as fd

NMNIST = (34, 34, 2)
# Events, first and last time, sums of x and y, ON events; then the sensor.
ANSWERS = {
    "evt2.raw": (539481, 1317888, 1367888, 171811022, 110162026, 367855, (640, 480, 2)),
    "evt3.raw": (219596, 11718656, 11727457, 159113225, 85638051, 115532, (1280, 720, 2)),
    "sample.aedat4": (111954, 1605537493718345, 1605537494308262, 18342405, 15105898, 55023, (320, 240, 2)),
    "ncars.dat": (2009, 0, 99952, 93457, 40463, 1350, None),
    "dvs.es": (473225, 0, 999000, 72946016, 56007796, 270001, (320, 240, 2)),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_recordings_of_cameras(real_data, tmp_path, name):
    source = fd.as_source(real_data / "events" / name)
    events = source[0]["events"]
    sums = (events[field].sum() for field in "xyp")
    assert (len(events), events["t"][0], events["t"][-1], *sums, source.sensor_size) == ANSWERS[name]
    slicer = fd.events.SliceByTimeBins(7)
    for sliced in (
        fd.events.Sliced(source, slicer),
        fd.events.Sliced(source, slicer, metadata_path=tmp_path),
    ):
        assert b"".join(sample["events"].tobytes() for sample in sliced) == events.tobytes()


def test_every_nmnist_recording(real_data):
    with (real_data / "events" / "nmnist-expected.csv").open() as file:
        expected = {name: tuple(map(int, numbers)) for name, *numbers in list(csv.reader(file))[1:]}
    source = fd.events.Recordings(real_data / "events" / "nmnist" / "{Train,Test}")
    found = {
        source.make_reader().locate(index)[1]: (
            sample["label"],
            len(sample["events"]),
            *sample["events"]["t"][[0, -1]],
        )
        for index, sample in enumerate(source)
    }
    assert found == expected


def test_results_equal_tonics(real_data):
    tonic = np.load(real_data / "events" / "nmnist-tonic.npz")
    paths = [real_data / "events" / "nmnist" / name for name in tonic["files"]]
    denoise, to_frame = fd.events.Denoise(10000), fd.events.ToFrame(NMNIST, n_time_bins=3, keep_tail=False)
    slicer, recordings = fd.events.SliceByTime(50_000, keep_tail=False), list(map(fd.events.read, paths))
    assert [len(denoise(events)) for events in recordings] == tonic["denoised_counts"].tolist()
    assert np.array_equal(
        [to_frame(denoise(events)) for events in recordings], tonic["denoised_frames_3_bins"]
    )
    assert [len(slicer(events)) for events in recordings] == tonic["slices_50ms"].tolist()
    source = fd.events.Recordings(paths)
    assert sum(1 for _ in fd.events.Sliced(source, slicer)) == 598
    for name, task in (
        ("denoised_frames_3_bins", fd.events.Classification(to_frame, transform=denoise)),
        ("image", fd.events.Classification(fd.events.ToImage(NMNIST))),
    ):
        frames = np.concatenate([frames for frames, _ in fd.Loader(source, 32, task=task, train=False)])
        assert frames.dtype == tonic[name].dtype
        assert np.array_equal(frames, tonic[name])
