import logging

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.events.columns import Events
from flash_data.events.representations import say_once
from flash_data.support.randomness import generators
from tests.events.files import SENSOR, events_of, random_events, same

E = fd.events
SMALL = (4, 3, 2)
FEW = events_of([10, 20, 30, 45, 50, 70], [0, 1, 1, 2, 3, 1], [0, 0, 0, 1, 2, 0], [1, 0, 1, 1, 0, 0])
EVENTS = random_events(5000)
REPRESENTATIONS = [
    *(E.ToFrame(SENSOR, **way) for way in ({"time_window": 30_000}, {"event_count": 700, "overlap": 100})),
    *(E.ToFrame(SENSOR, **way) for way in ({"n_time_bins": 3}, {"n_event_bins": 4})),
    *(E.ToImage(SENSOR), E.ToVoxelGrid(SENSOR, 4), E.ToStackedHistogram(SENSOR, 3)),
    E.ToTimesurface(SENSOR, 40_000, 30_000),
]
TRANSFORMS = [
    *(E.Denoise(10_000), E.RefractoryPeriod((100, 90_000)), E.CropTime(500, 9000), E.CenterCrop(SENSOR, 9)),
    *(E.Downsample(0.5, 0.5), E.MergePolarities(), E.TimeAlignment(), E.SortByTime()),
    *(E.RandomCrop(SENSOR, (9, 7)), E.RandomFlipLR(SENSOR), E.RandomFlipUD(SENSOR), E.RandomFlipPolarity()),
    *(E.RandomTimeReversal(), E.TimeSkew((0.5, 2), (0, 9)), E.SpatialJitter(SENSOR), E.TimeJitter(900)),
    *(
        E.UniformNoise(SENSOR, (5, 50)),
        E.DropEvent((0.1, 0.6)),
        E.DropEventByTime(),
        E.DropEventByArea(SENSOR),
    ),
]


def rng(seed=0):
    return np.random.default_rng(seed)


def name(step):
    return type(step).__name__


@pytest.mark.parametrize(
    ("step", "field", "expected"),
    [
        (E.CropTime(20, 50), "t", [20, 30, 45, 50]),
        (E.CenterCrop(SMALL, (2, 1)), "x", [1]),
        (E.Downsample(0.33, 0.5), "t", [3, 6, 9, 14, 16, 23]),
        (E.Downsample(spatial_factor=(0.5, 1)), "x", [0, 0, 0, 1, 1, 0]),
        (E.Downsample(sensor_size=SMALL, target_size=(3, 2)), "y", [0, 0, 0, 0, 1, 0]),
        (E.MergePolarities(), "p", [0] * 6),
        (E.RandomFlipPolarity(1), "p", [0, 1, 0, 0, 1, 1]),
        (E.RandomFlipLR(SMALL, 1), "x", [3, 2, 2, 1, 0, 2]),
        (E.RandomFlipUD(SMALL, 1), "y", [2, 2, 2, 1, 0, 2]),
        (E.RandomFlipUD(SMALL, 0), "y", [0, 0, 0, 1, 2, 0]),
        (E.RandomTimeReversal(1), "t", [0, 20, 25, 40, 50, 60]),
        (E.RandomTimeReversal(1), "p", [1, 1, 0, 0, 1, 0]),
        (E.TimeSkew(1.55, 3), "t", [18, 34, 49, 72, 80, 111]),
        (E.Compose([E.CropTime(30), E.TimeAlignment()]), "t", [0, 15, 20, 40]),
    ],
    ids=repr,
)
def test_the_events_that_tonic_gives(step, field, expected):
    assert step(FEW)[field].tolist() == expected


@pytest.mark.parametrize("count", [40, 3000])
def test_filters_against_plain_loops(count):
    events, last, near, rested = random_events(count, size=(30, 30, 2), duration=60 * count), {}, [], []
    for x, y, t, _ in events.tolist():
        neighbours = (x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)
        near.append(any(t - last.get(pixel, 0) < 900 for pixel in neighbours))
        rested.append(t - last.get((x, y), -9000) > 9000)
        last[x, y] = t
    assert 0 < sum(near) < count
    assert same(E.Denoise(900)(events), events[near])
    assert same(E.RefractoryPeriod(9000)(events), events[rested])


@pytest.mark.parametrize("step", TRANSFORMS + REPRESENTATIONS, ids=name)
def test_a_batch_equals_its_samples_one_by_one_and_the_input_is_untouched(step):
    parts = [random_events(count, seed) for seed, count in enumerate([0, 3000, 1, 0, 50, 900, 0])]
    seeds, batch = np.arange(7, dtype=np.uint64) * np.uint64(10**17), Events.of(parts)
    (result,) = step.apply(fd.Batch({"events": batch}, 7), seeds).settled().columns.values()
    for sample, own in enumerate(generators(seeds)):
        assert same(step(parts[sample], own), result[sample])
    assert batch.values.tobytes() == b"".join(part.tobytes() for part in parts)


@pytest.mark.parametrize("step", [step for step in TRANSFORMS if step.is_random], ids=name)
def test_random_steps_follow_their_generator(step):
    assert len({step(EVENTS, rng(seed)).tobytes() for seed in range(8)}) > 1
    results = []
    for _ in range(2):
        np.random.seed(3)
        results.append(step(EVENTS))
    assert same(*results)
    assert (np.diff(results[0]["t"]) >= 0).all()


def test_what_random_steps_draw():
    events = events_of(np.arange(20_000) * 1000 + 10_000, 20, 15)
    shaken = E.SpatialJitter(SENSOR, var_x=9, var_y=4, sigma_xy=3)(events, rng())
    assert np.allclose(np.cov(shaken["x"], shaken["y"]), [[9, 3], [3, 4]], atol=0.35)
    assert np.std(E.TimeJitter(50)(events, rng())["t"] - events["t"]) == pytest.approx(50, rel=0.03)
    assert len(E.TimeJitter(50)(events_of([0] * 1000), rng())) == pytest.approx(500, abs=60)
    thinned = E.DropEvent(0.25)(events, rng())
    assert len(thinned) == 15_000
    assert thinned["t"].mean() == pytest.approx(events["t"].mean(), rel=0.01)
    assert np.diff(E.DropEventByTime(0.25)(events, rng())["t"]).max() == pytest.approx(5e6, rel=0.001)
    noisy = E.UniformNoise(SENSOR, 50_000)(events, rng())
    assert len(noisy) == 70_000
    assert E.ToImage(SENSOR, dtype="int32")(noisy).min() > 0
    holed = E.ToImage(SENSOR)(E.DropEventByArea(SENSOR, 0.5)(noisy, rng())).sum(0) == 0
    assert (holed.sum(), holed.any(0).sum()) == (20 * 15, 20)
    corners = {E.RandomCrop(SMALL, (3, 2))(FEW[3:4], rng(seed))[0].item()[:2] for seed in range(30)}
    assert corners == {(2, 1), (1, 1), (2, 0), (1, 0)}


@pytest.mark.parametrize("step", REPRESENTATIONS, ids=name)
def test_empty_and_foreign_input_give_the_usual_frames(step):
    usual, empty = step(EVENTS), step(EVENTS[:0])
    assert (empty.dtype, empty.shape[1:], empty.any()) == (usual.dtype, usual.shape[1:], False)
    assert len(empty) in (1, len(usual))
    for polarity, dtype in ((EVENTS["p"], "?"), (2 * EVENTS["p"] - 1, "i8")):
        other = np.zeros(len(EVENTS), [("t", "u8"), ("y", ">u2"), ("x", "f4"), ("p", dtype)])
        other["t"], other["x"], other["y"], other["p"] = EVENTS["t"], EVENTS["x"], EVENTS["y"], polarity
        assert same(step(other), usual)
    assert same(step(events_of(EVENTS["t"], EVENTS["x"], EVENTS["y"], 2 * EVENTS["p"] - 1)), usual)


@pytest.mark.parametrize("step", REPRESENTATIONS, ids=name)
@pytest.mark.parametrize(("x", "y"), [(40, 0), (0, 30), (-1, 0), (0, -32768)])
def test_coordinates_outside_the_sensor_are_errors(step, x, y):
    with pytest.raises(fd.DataError, match=f"x={x}, y={y}.*outside"):
        step(events_of([1, 2], [0, x], [0, y]))


@pytest.mark.parametrize("step", [E.Denoise(5), E.RefractoryPeriod(5), *REPRESENTATIONS[:4]], ids=name)
def test_unsorted_times_are_errors_until_sorted(step):
    with pytest.raises(fd.DataError, match="t=70 is followed by t=50"):
        step(FEW[::-1])
    assert same(step(E.SortByTime()(FEW[::-1])), step(FEW))
    with pytest.raises(fd.DataError, match="x=-3"):
        step(events_of([1], -3))


def test_counts_against_numpy():
    x, y, t, p = (EVENTS[field].astype(int) for field in "xytp")
    expected = np.zeros((3, 2, 30, 40), np.int16)
    np.add.at(expected, ((t - t[0]) * 3 // (t[-1] - t[0] + 1), p, y, x), 1)
    assert same(E.ToFrame(SENSOR, n_time_bins=3)(EVENTS), expected)
    assert np.array_equal(E.ToImage(SENSOR)(EVENTS), expected.sum(0))
    assert np.array_equal(E.ToImage((40, 30, 1))(EVENTS)[0], expected.sum((0, 1)))
    stacked = expected.swapaxes(0, 1).reshape(6, 30, 40).clip(0, 2).astype(np.uint8)
    assert same(E.ToStackedHistogram(SENSOR, 3, count_cutoff=2)(EVENTS), stacked)
    for way in ({"time_window": 7777}, {"event_count": 333}, {"n_event_bins": 7}):
        assert np.array_equal(E.ToFrame(SENSOR, **way)(EVENTS).sum(0), expected.sum(0))


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ({"time_window": 25}, [3, 2]),
        ({"time_window": 25, "include_incomplete": True}, [3, 2, 1]),
        ({"time_window": 25, "start_time": 0, "end_time": 120}, [2, 2, 2, 0]),
        ({"event_count": 4}, [4]),
        ({"n_time_bins": 4}, [2, 1, 2, 0]),
        ({"n_event_bins": 4}, [1, 1, 1, 1]),
    ],
)
def test_the_frames_that_tonic_gives(way, expected):
    assert E.ToFrame(SMALL, **way, keep_tail=False)(FEW).sum((1, 2, 3)).tolist() == expected


def test_counts_never_wrap(caplog):
    say_once.cache_clear()
    events = events_of(np.arange(40_000))
    with caplog.at_level(logging.WARNING, "flash_data"):
        assert E.ToImage(SMALL, dtype="int32")(events).max() == 40_000
        assert not caplog.text
        assert E.ToImage(SMALL, dtype="uint8")(events).max() == 255
    assert "uint8" in caplog.text
    for step in (E.ToImage(SMALL), E.ToFrame(SMALL, n_time_bins=1)):
        with pytest.raises(fd.DataError, match="int32"):
            step(events)


def test_voxel_grids():
    tonic = E.ToVoxelGrid(SMALL, 3, keep_tail=False)(FEW)[:, 0]
    assert {tuple(at): tonic[tuple(at)] for at in np.argwhere(tonic).tolist()} == {
        (0, 0, 0): 1,
        (0, 0, 1): -0.5,
        (1, 0, 1): 0.5,
        (1, 1, 2): 0.25,
        (2, 1, 2): 0.75,
        (2, 2, 3): -1,
    }
    grid, counts = E.ToVoxelGrid(SENSOR, 4)(EVENTS), E.ToImage(SENSOR)(EVENTS)
    assert np.allclose(grid.sum((0, 1)), counts[1] - counts[0], atol=1e-5)
    assert E.ToVoxelGrid(SMALL, 3)(FEW[:1])[:, 0, 0, 0].tolist() == [1, 0, 0]


def test_time_surfaces():
    surfaces = E.ToTimesurface(SMALL, dt=25, tau=50)(FEW)
    assert np.allclose(-50 * np.log(surfaces[:, 0, 0, 1]), [15, 40, 15], atol=1e-3)
    assert np.allclose(-50 * np.log(surfaces[:, 1, 0, 0]), [25, 50, 75], atol=1e-3)
    assert np.count_nonzero(surfaces, (1, 2, 3)).tolist() == [3, 5, 5]
    assert same(E.ToTimesurface(SMALL, 25, 50, keep_tail=False)(FEW), surfaces[:2])


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_rotation_equals_torchvisions(dtype):
    from torchvision.transforms.v2.functional import rotate

    frames = torch.from_numpy(rng().integers(1, 999, (3, 2, 30, 40))).to(dtype)
    for degrees in (0, 17, -112):
        ours = E.RandomRotation((degrees, degrees))(frames)
        assert ours.dtype == dtype
        assert (ours != rotate(frames, degrees)).float().mean() < 0.003  # places on the edge of two pixels


def test_frame_crops_reach_every_place():
    frames = np.arange(1, 13).reshape(1, 3, 4)
    padded = np.pad(frames, [(0, 0), (1, 1), (1, 1)])
    expected = {padded[:, y : y + 4, x : x + 5].tobytes() for y in range(2) for x in range(2)}
    assert {
        E.RandomFrameCrop((5, 4), padding=1)(frames, rng(seed)).tobytes() for seed in range(30)
    } == expected


def test_mistakes_say_what_to_do():
    with pytest.raises(ValueError, match=r"Pass sensor_size="):
        E.ToImage()(FEW)
    with pytest.raises(ValueError, match="one of time_window"):
        E.ToFrame(SMALL, time_window=5, n_time_bins=2)
    with pytest.raises(ValueError, match="width, height, polarities"):
        E.ToImage((2, 34, 34))
    with pytest.raises(fd.DataError, match="structured array"):
        E.Denoise(5)(np.zeros((5, 4)))
    with pytest.raises(fd.DataError, match="GiB"):
        E.ToFrame((1280, 720, 2), time_window=1)(events_of([0, 10**6]))
