"""Small cases worked out by hand. `test_against_tonic.py` runs the same steps beside Tonic."""

import numpy as np
import pytest
import torch

import flash_data as fd
from tests.events.files import SENSOR, events_of, random_events
from tests.events.test_tasks import Stepwise, epochs, equal, first

E = fd.events
EVENTS = events_of([0, 100, 200, 300, 400, 1000], x=[1, 1, 2, 1, 1, 2], p=[1, 1, 0, 1, 0, 0])
PAIRS = [(random_events(200 + 50 * n, n), n % 3) for n in range(5)]


@pytest.mark.parametrize(
    ("step", "times"),
    [
        (E.Decimation(2), [100, 400, 1000]),
        (E.DropPixel([(1, 0), (900, 900)]), [200, 1000]),
        (E.DropPixel(hot_pixel_frequency=3000), [200, 1000]),
        (E.DropPixel(hot_pixel_frequency=5000), EVENTS["t"].tolist()),
        (E.RandomDropPixel(1), []),
    ],
)
def test_pixels_are_thinned(step, times):
    assert step(EVENTS)["t"].tolist() == times and not len(step(EVENTS[:0]))


def test_whole_pixels_are_dropped_from_events_and_frames():
    y, x = np.mgrid[:30, :40].reshape(2, -1).repeat(2, 1)
    events, step, rng = events_of(np.arange(len(x)), x, y), E.RandomDropPixel(0.25), np.random.default_rng(0)
    image = E.ToImage(SENSOR)
    for result in (image(step(events, rng)), step(image(events), rng)):
        assert np.unique(result).tolist() == [0, 2] and 0.2 < (result[1] == 0).mean() < 0.3
    assert E.DropPixel([(3, 2)])(torch.ones(2, 4, 5)).eq(0).nonzero().tolist() == [[0, 2, 3], [1, 2, 3]]


def test_event_drop_takes_each_of_its_four_ways():
    events, rng, ways = random_events(20_000), np.random.default_rng(0), []
    for _ in range(100):
        kept = E.EventDrop(SENSOR)(events, rng)
        gap = np.diff(kept["t"], prepend=0, append=200_100).max()
        lost = 1 - len(kept) / len(events)
        ways.append("none" if not lost else "time" if gap > 19_000 else "area" if lost < 0.07 else "random")
    assert all(15 <= ways.count(way) <= 35 for way in ("none", "time", "area", "random"))


def test_downsampled_pixels_fire_at_a_threshold():
    step = E.EventDownsampling((4, 1, 2), (2, 1), "integrator", dt=0.25, noise_threshold=2)
    assert step(EVENTS).tolist() == [(0, 0, 0, 1), (1, 0, 1000, 0)] and not len(step(EVENTS[:0]))
    step = E.EventDownsampling((4, 1, 2), (2, 1), "differentiator", dt=0.5, noise_threshold=2)
    assert step(EVENTS).tolist() == [(1, 0, 500, 0)]


def test_the_other_representations():
    hats = E.ToAveragedTimesurface((3, 3, 2), 3, 3, time_window=250, tau=100)(EVENTS)
    assert hats.shape == (1, 2, 3, 3)
    np.testing.assert_allclose(
        hats[0, :, 1], [[0, 1, np.exp(-2) / 3], [0, 1 + (np.exp(-1) + np.exp(-2)) / 3, 0]], 1e-6
    )
    np.testing.assert_allclose(E.ToBinaRep(1, 3)(np.array([5, 0, 1]).reshape(3, 1, 1, 1)), 5 / 7, 1e-6)
    assert E.NumpyAsType(int)(EVENTS).tolist() == list(map(list, EVENTS.tolist()))
    sparse = E.ToSparseTensor(SENSOR, n_time_bins=2)(EVENTS)
    assert sparse.is_sparse and np.array_equal(sparse.to_dense(), E.ToFrame(SENSOR, n_time_bins=2)(EVENTS))
    with pytest.raises(fd.DataError, match="takes 8 frames, not 3"):
        E.ToBinaRep()(np.ones((3, 2, 4, 4)))


@pytest.mark.parametrize(
    "steps",
    [
        {
            "transform": [E.Decimation(2), E.DropPixel(hot_pixel_frequency=6)],
            "augment_frames": E.RandomDropPixel(0.3),
        },
        {"augment_events": [E.EventDrop(), E.RandomDropPixel(0.3)]},
        {"transform": E.EventDownsampling(SENSOR, (4, 3), dt=10), "representation": E.ToImage()},
        {"representation": [E.ToFrame(SENSOR, n_time_bins=8), E.ToBinaRep(2, 4), E.NumpyAsType("float16")]},
        {"representation": E.ToAveragedTimesurface(SENSOR, time_window=50_000, tau=9000)},
        {"representation": E.NumpyAsType("float32"), "lengths": True},
    ],
)
def test_a_batch_gives_what_its_samples_give_alone(steps):
    steps = {"representation": E.ToImage(SENSOR), **steps}
    batches = epochs(PAIRS, E.Classification(**steps))
    assert equal(batches, epochs(PAIRS, Stepwise(**steps))) and batches[0][0][0].any()


def test_sparse_frames_and_labels_reach_the_model():
    source = fd.as_source([{"events": events, "label": label - 1} for events, label in PAIRS])
    task = E.Classification(E.ToSparseTensor(SENSOR, n_time_bins=2))
    frames, labels = first(source.map(E.ToOneHotEncoding(2)).map(E.Repeat(3)), task, device="cpu")
    assert frames.is_sparse and frames.sum() == sum(len(events) for events, _ in PAIRS)
    assert labels[:3].tolist() == [[[-1, -1]] * 3, [[1, 0]] * 3, [[0, 1]] * 3]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_a_point_cloud_reaches_the_model_in_the_type_that_was_asked_for(dtype):
    events = events_of(2**30 + np.arange(50))
    points, _ = first([(events, 0)], E.Classification(E.NumpyAsType(dtype)), device="cpu")
    assert points.numpy().dtype == dtype and points[0].tolist() == list(map(list, events.tolist()))
    counts = E.Classification([E.ToImage(SENSOR), E.NumpyAsType("int32")])
    assert first([(events, 0)], counts, device="cpu")[0].dtype == torch.float32
    with pytest.raises(fd.DataError, match="do not fit into int16"):
        E.NumpyAsType("int16")(events)


def as_table(events):
    return np.stack([events[field].astype(np.int64) for field in "xytp"], 1)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache": "memory"}])
@pytest.mark.parametrize(
    "steps",
    [
        {"representation": E.NumpyAsType("int64")},
        {"representation": [E.NumpyAsType("int64"), np.copy]},
        {"representation": [as_table, E.NumpyAsType("int64")]},
        {"representation": E.NumpyAsType("int64"), "augment_frames": torch.clone},
        {"representation": as_table},
    ],
)
def test_times_of_day_reach_the_model_exactly_or_are_refused(steps, options, sequences):
    events = events_of(49_599_300_523 + 50 * np.arange(100))
    source = E.Sliced([(events, 0)], E.SliceByTimeBins(1))
    source = E.Sequences(source, 1) if sequences else source
    try:
        batch = first(source, E.Classification(**steps), 1, train=True, device="cpu", **options)
    except ValueError as error:
        assert steps["representation"] is as_table and 'NumpyAsType("int64")' in str(error)
    else:
        points = batch["frames"][0, 0] if sequences else batch[0][0]
        assert points.tolist() == as_table(events).tolist()
