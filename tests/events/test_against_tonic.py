"""Runs Tonic beside us where it happens to be installed. It is no dependency, not even of the tests."""

import numpy as np
import pytest

import flash_data as fd
from tests.events import files
from tests.events.files import SENSOR, random_events

pytestmark = pytest.mark.slow
THEIR_TYPE = [(field, "i8") for field in "xytp"]
RECORDINGS = [
    random_events(50 + 97 * seed, seed, duration=1000 + 7919 * seed, start=(0, 313, 10**15)[seed % 3])
    for seed in range(30)
]
NO_TAIL = {"keep_tail": False}


@pytest.fixture(scope="module")
def tonic():
    return pytest.importorskip("tonic")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("SliceByTime", args) for args in [(900,), (900, 250), (777.7, 33.3), (500, 0, True), (900, -100)]),
        *(("SliceByTimeBins", args) for args in [(3,), (7, 0.1), (10, 0.5)]),
        *(("SliceByEventCount", args) for args in [(100,), (100, 30), (100, 30, True)]),
        *(("SliceByEventBins", args) for args in [(3,), (7, 0.1), (10, 0.5)]),
    ],
)
def test_slicers(tonic, name, arguments):
    ours, theirs = getattr(fd.events, name)(*arguments, **NO_TAIL), getattr(tonic.slicers, name)(*arguments)
    for events in RECORDINGS:
        expected = theirs.slice(events.astype(THEIR_TYPE), None)[0]
        assert [part.tolist() for part in ours(events)] == [part.tolist() for part in expected]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("Denoise", (time,)) for time in (500, 10_000.5)),
        *(("RefractoryPeriod", (5000,)), ("CropTime", (400, 9000)), ("CenterCrop", (SENSOR, (13, 8)))),
        *(("Downsample", (0.001, 0.3)), ("Downsample", (1, 1, SENSOR, (12, 21))), ("MergePolarities", ())),
        *(("RandomFlipLR", (SENSOR, 1)), ("RandomFlipUD", (SENSOR, 1)), ("RandomFlipPolarity", (1,))),
        *(("RandomTimeReversal", (1,)), ("TimeSkew", (1.3, 7)), ("TimeAlignment", ())),
        *(("Decimation", (2,)), ("DropPixel", ([(3, 4), (39, 29), (7, 7)],)), ("DropPixel", (None, 1800))),
        *(("DropPixel", (None, 20)), ("RandomDropPixel", (0, SENSOR)), ("RandomDropPixel", (1, SENSOR))),
        ("NumpyAsType", (int,)),
    ],
)
def test_transforms(tonic, name, arguments):
    ours, theirs = getattr(fd.events, name)(*arguments), getattr(tonic.transforms, name)(*arguments)
    for events in RECORDINGS:
        assert ours(events).tolist() == theirs(events.astype(THEIR_TYPE)).tolist()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("ToFrame", {way: 333}) for way in ("time_window", "event_count")),
        *(("ToFrame", {way: 5, "overlap": 0.2}) for way in ("n_time_bins", "n_event_bins")),
        *(("ToVoxelGrid", {"n_time_bins": 5}), ("ToTimesurface", {"dt": 9000, "tau": 20_000})),
    ],
)
def test_representations(tonic, name, arguments):
    ours = getattr(fd.events, name)(SENSOR, **arguments, **NO_TAIL)
    theirs = getattr(tonic.transforms, name)(SENSOR, **arguments)
    for events in RECORDINGS:
        np.testing.assert_allclose(ours(events), theirs(events.astype(THEIR_TYPE)), rtol=0, atol=1e-5)


def test_each_of_its_transforms_is_here(tonic):
    names = {
        name
        for name, kind in vars(tonic.transforms).items()
        if getattr(kind, "__module__", "") == "tonic.transforms"
    }
    assert len(names) > 30 and names <= set(fd.events.__all__)


@pytest.mark.parametrize("threshold", [0, 1, 3])
@pytest.mark.parametrize(
    ("method", "bins"), [("integrator", 2), ("differentiator", 2), ("differentiator", 4)]
)
def test_downsampling(tonic, method, bins, threshold):
    arguments = SENSOR, (7, 4), method, 2, threshold, bins
    ours, theirs = (
        fd.events.EventDownsampling(*arguments, **NO_TAIL),
        tonic.transforms.EventDownsampling(*arguments),
    )
    for events in RECORDINGS[4:20]:
        assert ours(events).tolist() == theirs(events.astype(THEIR_TYPE))[list("xytp")].tolist()


@pytest.mark.parametrize("decay", ["exp", "lin"])
def test_averaged_time_surfaces(tonic, decay):
    arguments = SENSOR, 5, 12, 20_000, 9000, decay
    ours, theirs = (
        fd.events.ToAveragedTimesurface(*arguments),
        tonic.transforms.ToAveragedTimesurface(*arguments),
    )
    for events in RECORDINGS[::3]:  # it holds times as float32, so they must be small
        np.testing.assert_allclose(ours(events), theirs(events.astype(THEIR_TYPE)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ToBinaRep", (2, 4)), ("DropPixel", ([(3, 4)],)), ("DropPixel", (None, 2)), ("NumpyAsType", (float,))],
)
def test_steps_on_frames(tonic, name, arguments):
    for events in RECORDINGS:
        frames = fd.events.ToFrame(SENSOR, n_time_bins=8)(events)
        ours = getattr(fd.events, name)(*arguments)(frames)
        np.testing.assert_allclose(ours, getattr(tonic.transforms, name)(*arguments)(frames), rtol=1e-6)


def test_sparse_frames_and_labels(tonic):
    ours = fd.events.ToSparseTensor(SENSOR, n_time_bins=4, **NO_TAIL)(RECORDINGS[9])
    theirs = tonic.transforms.ToSparseTensor(SENSOR, n_time_bins=4)(RECORDINGS[9].astype(THEIR_TYPE))
    assert ours.indices().equal(theirs.indices()) and ours.values().equal(theirs.values())
    for name in ("Repeat", "ToOneHotEncoding"):
        for label in (2, [0, 3]):
            assert np.array_equal(
                getattr(fd.events, name)(4)(label), getattr(tonic.transforms, name)(4)(label)
            )


@pytest.mark.parametrize(
    ("name", "arguments"), [("EventDrop", (SENSOR,)), ("RandomDropPixel", (0.1, SENSOR))]
)
def test_random_drops_keep_the_same_shares(tonic, name, arguments):
    np.random.seed(0)
    events = random_events(2000, start=0).astype(THEIR_TYPE)
    ours, theirs = (
        np.sort([len(step(events)) / len(events) for _ in range(2000)])
        for step in (getattr(fd.events, name)(*arguments), getattr(tonic.transforms, name)(*arguments))
    )
    assert np.abs(ours - theirs).mean() < 0.02 and abs((ours == 1).mean() - (theirs == 1).mean()) < 0.05


def test_its_data_set_is_a_source(tonic, tmp_path, monkeypatch):
    recordings = files.write_classes(tmp_path / "NMNIST" / "Test", 6, events=500)
    monkeypatch.setattr(tonic.datasets.NMNIST, "_check_exists", lambda self: True)  # or it would download
    dataset = tonic.datasets.NMNIST(str(tmp_path), train=False)
    task = fd.events.Classification(
        tonic.transforms.ToImage(SENSOR), transform=tonic.transforms.CropTime(max=10**9)
    )
    frames, labels = next(iter(fd.Loader(dataset, 6, task=task, train=False, num_workers=0)))
    assert sorted(labels.tolist()) == [0, 0, 1, 1, 2, 2]
    assert frames.sum() == sum(map(len, recordings.values()))
    sliced = fd.events.Sliced(dataset, fd.events.SliceByTime(50_000))
    assert sum(len(sample["events"]) for sample in sliced) == frames.sum()
    assert sliced.sensor_size == (34, 34, 2)
    with pytest.raises(ValueError, match="cannot follow"):
        fd.events.Detection(fd.events.ToImage(), augment_events=tonic.transforms.RandomFlipLR(SENSOR))
