"""What is known of a slice reaches the steps and the batch: its window, sensor, labels and split."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import flash_data as fd
from flash_data.vision.tasks.layouts import LAYOUTS
from tests.events import files
from tests.events.files import SENSOR, events_of, random_events, write
from tests.events.test_tasks import Stepwise, epochs, equal, first

E = fd.events
BY_50 = E.SliceByTime(50_000, start_time=0)
BURSTS = events_of(np.r_[40_000:50_000:1000, 50_000:60_000:1000, 150_000])


class Camera(torch.utils.data.Dataset):
    def __init__(self, size, events=None, count=4):
        self.sensor_size, self.count = size, count
        self.events = events_of([0, 9], x=size[0] - 1, y=size[1] - 1) if events is None else events

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.events, index


@pytest.mark.parametrize("reset_time", [False, True])
@pytest.mark.parametrize(
    "representation",
    [
        E.ToFrame(n_time_bins=5, span="slice"),
        E.ToFrame(time_window=10_000, span="slice"),
        E.ToStackedHistogram(n_time_bins=5, span="slice"),
    ],
)
def test_bins_cover_the_slices_window(representation, reset_time):
    slices = E.Sliced(
        Camera((4, 4, 1), BURSTS, 1), E.SliceByTime(50_000, start_time=0, reset_time=reset_time)
    )
    expected = [[0, 0, 0, 0, 10], [10, 0, 0, 0, 0], [0] * 5, [1, 0, 0, 0, 0]]
    for source, task, options in [
        (slices, E.Classification(representation), {}),
        (slices.map(dict), E.Classification(representation, transform=E.TimeAlignment()), {}),
        (slices, Stepwise(representation, transform=E.TimeSkew(1, 777)), {}),
        (slices, E.Classification(representation, augment_events=E.RandomFlipLR()), {"cache": "memory"}),
    ]:
        for (batch,) in epochs(source, task, shuffle=False, **options):
            assert batch[0].flatten(2).sum(2).tolist() == expected


def test_voxels_and_surfaces_cover_the_slices_window():
    slices = E.Sliced(Camera((4, 4, 2), events_of([62_500]), 1), BY_50)
    voxels, _ = first(slices, E.Classification(E.ToVoxelGrid(n_time_bins=3, span="slice")))
    assert voxels[1].flatten(1).sum(1).tolist() == [0.5, 0.5, 0]
    surfaces, _ = first(slices, E.Classification(E.ToTimesurface(dt=25_000, tau=12_500, span="slice")))
    np.testing.assert_allclose(surfaces[1].flatten(1).sum(1), np.exp([-1, -3]), rtol=1e-5)
    with pytest.raises(ValueError, match="needs samples with a window"):
        E.ToVoxelGrid(SENSOR, span="slice")(BURSTS)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda slices: slices, {}),
        (lambda slices: slices.map(dict), {"cache": "memory"}),
        (lambda slices: E.Sequences(slices, 1), {}),
    ],
)
@pytest.mark.parametrize("before", [None, np.copy, E.RandomFlipLR()])
@pytest.mark.parametrize(
    ("representation", "transform", "advice"),
    [
        (E.ToFrame(n_time_bins=5, start_time=0, end_time=50_000), None, 'span="slice"'),
        (E.ToFrame(time_window=10_000, end_time=50_000), None, 'span="slice"'),
        (E.ToFrame(n_time_bins=5, start_time=0), None, 'span="slice"'),
        (E.ToStackedHistogram(start_time=0, end_time=50_000), None, 'span="slice"'),
        (E.ToImage(), E.CropTime(max=49_999), "reset_time=True"),
    ],
)
def test_fixed_times_that_would_blank_slices_are_refused(
    representation, transform, advice, before, wrap, options
):
    task = E.Classification(representation, transform=transform, augment_events=before)

    def counts(reset_time):
        slicer = E.SliceByTime(50_000, start_time=0, reset_time=reset_time)
        source = wrap(E.Sliced(Camera((4, 4, 2), BURSTS, 1), slicer))
        (batches,) = epochs(source, task, 1, 1, shuffle=False, **options)
        return [int((batch["frames"] if isinstance(batch, dict) else batch[0]).sum()) for batch in batches]

    assert counts(reset_time=True) == np.bincount(BURSTS["t"] // 50_000).tolist()
    with pytest.raises(ValueError, match=advice):
        counts(reset_time=False)


def test_a_crop_in_time_may_not_empty_early_slices_either():
    camera = Camera((4, 4, 2), events_of(np.arange(400)))
    task = E.Classification(E.ToImage(), transform=E.CropTime(min=200))
    with pytest.raises(ValueError, match="give the slicer start_time"):
        first(E.Sliced(camera, E.SliceByTime(100)), task)
    frames, _ = first(E.Sliced(camera, E.SliceByTime(100, start_time=200)), task)
    assert set(frames.flatten(1).sum(1).tolist()) == {100}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda camera: camera,
        lambda camera: ConcatDataset([Subset(camera, [0, 1]), camera]),
        lambda camera: fd.as_source(camera).map(tuple).cache().split(0.5, 0.5)[0].filter(bool),
        lambda camera: fd.Sampled(fd.as_source(camera), [1, 2, 3, 4]),
        lambda camera: fd.Mix([camera, E.Sliced(camera, BY_50)], weights=[1, 2]),
        lambda camera: E.Sliced(fd.Mix([camera, camera]), BY_50),
    ],
)
def test_the_sensors_size_reaches_the_task_through_wrappers(wrap):
    assert first(wrap(Camera((7, 5, 2))), E.Classification(E.ToImage()))[0].shape[1:] == (2, 5, 7)


@pytest.mark.parametrize("options", [{}, {"cache": "memory"}])
@pytest.mark.parametrize(
    "join",
    [
        fd.Mix,
        lambda cameras: E.Sliced(fd.Mix(cameras), BY_50),
        lambda cameras: fd.Mix([E.Sliced(camera, BY_50) for camera in cameras]).map(dict),
        lambda cameras: E.Sequences(fd.Mix([E.Sliced(camera, BY_50) for camera in cameras]), 1),
    ],
)
def test_each_part_of_a_mix_keeps_its_own_sensor(join, options):
    source = join([Camera((8, 8, 2)), Camera((32, 16, 2))])
    task = E.Classification(E.ToImage(), transform=E.Downsample(target_size=(4, 4)))
    for (batch,) in epochs(source, task, batch_size=8, **options):
        frames = batch["frames"][:, 0] if isinstance(batch, dict) else batch[0]
        assert frames[:, 1, 3, 3].tolist() == [2] * 8


@pytest.mark.parametrize(
    ("steps", "least", "most"),
    [
        ({"augment_frames": E.RandomFrameCrop(padding=4)}, 96, 100),
        ({"augment_frames": E.RandomFrameCrop(50)}, 50, 50),
        ({"augment_frames": E.RandomDropPixel(0.5)}, 30, 70),
        ({"augment_events": [E.SpatialJitter(), E.RandomFlipUD()]}, 95, 100),
        ({"augment_events": E.DropEventByArea(area_ratio=0.2)}, 80, 80),
        ({"augment_events": E.RandomCrop(target_size=50)}, 50, 50),
        ({"transform": [E.CenterCrop(size=50), E.Downsample(spatial_factor=2)]}, 50, 50),
    ],
)
def test_spatial_steps_act_along_a_sensor_of_one_row(steps, least, most):
    cochlea = Camera((100, 1, 1), events_of(np.arange(100), x=np.arange(100)), 16)
    frames, _ = first(cochlea, E.Classification(E.ToFrame(n_time_bins=2), **steps), train=True)
    kept = frames.flatten(1).sum(1)
    assert frames.ndim == 4 and least <= kept.min() <= kept.max() <= most


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """Slice 0 has boxes at two times, slice 1 is not labelled, and slice 2 has only a tiny box."""
    folder = tmp_path_factory.mktemp("street")
    write(folder / "a_td.dat", files.dat_bytes(random_events(50, duration=149_000)))
    boxes = [(10, 1, 1, 9, 9, 0), (20, -30, 20, 40, 50, 1), (20, 0, 0, 3, 25, 2), (20, 45, 5, 9, 9, 3)]
    write(folder / "a_bbox.npy", files.box_bytes([*boxes, (120_000, 5, 5, 2, 2, 4)]))
    return E.Sliced(folder, BY_50)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [[1, 2], [], [4]]),
        ({"boxes": "all"}, [[0, 1, 2], [], [4]]),
        ({"min_side": 10}, [[1], [], []]),
        ({"min_diagonal": 15}, [[2], [], []]),
        ({"min_side": 5, "transform": E.Downsample(spatial_factor=0.5)}, [[1], [], []]),
    ],
)
def test_prophesees_protocol(street, options, labels):
    task = E.Detection(E.ToImage(), **options)
    for ((_, targets),) in epochs(street, task, train=False, cache="memory"):
        assert [target["labels"].tolist() for target in targets] == labels
        assert [bool(target["is_labelled"]) for target in targets] == [True, False, True]
        assert [(t["recording"], t["start"]) for t in targets] == [("a_td.dat", n * 50_000) for n in range(3)]
    if options == {"boxes": "all"}:
        assert targets[0]["boxes"][1].tolist() == [0, 20, 10, 30]
        assert targets[0]["box_times"].tolist() == [10, 20, 20]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_keeps_the_boxes_times(street, layout):
    batch = first(street, E.Detection(E.ToImage(), boxes="all", layout=layout))
    targets = batch.get("labels", batch) if isinstance(batch, dict) else batch[1]
    times = (
        torch.cat([t["box_times"] for t in targets]) if isinstance(targets, list) else targets["box_times"]
    )
    assert times[times >= 0].tolist() == [10, 20, 20, 120_000]


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twenty")
    members = {f"r{n:02}.dat": files.dat_bytes(random_events(10 + n, n)) for n in range(20)}
    for name, data in members.items():
        write(folder / "files" / name, data)
    files.write_tar(folder / "all.tar", members)
    return folder


@pytest.mark.parametrize("name", ["files", "all.tar"])
@pytest.mark.parametrize(
    "split",
    [
        lambda slices: slices.split(0.6, 0.4),
        lambda slices: slices.map(dict).split(0.8, 0.2, seed=3)[0].split(0.5, 0.5),
        lambda slices: slices.filter(bool).cache().split(0.6, 0.4),
    ],
)
def test_an_index_does_not_change_a_split(twenty, tmp_path, name, split):
    streamed, indexed = (
        [
            {sample["recording"] for sample in part}
            for part in split(E.Sliced(twenty / name, BY_50, **options))
        ]
        for options in ({}, {"metadata_path": tmp_path})
    )
    assert streamed == indexed and all(streamed) and not streamed[0] & streamed[1]


def test_a_part_does_not_open_the_recordings_of_another(tmp_path):
    for number in range(8):
        write(tmp_path / f"{number}.dat", files.dat_bytes(random_events(10)))
    train, val = E.Sliced(tmp_path, BY_50).split(0.5, 0.5)
    expected = [(sample["recording"], sample["start"]) for sample in train]
    write(tmp_path / next(iter(val))["recording"], b"damaged")
    assert [(sample["recording"], sample["start"]) for sample in train] == expected


def test_min_events_leaves_sparse_slices_out(twenty, tmp_path):
    def listed(least=0, **options):
        slices = E.Sliced(twenty / "files", BY_50, **options)
        return [(s["recording"], s["start"]) for s in slices if len(s["events"]) >= least]

    assert len(listed(metadata_path=tmp_path)) > len(listed(6)) > 0
    assert listed(min_events=6) == listed(min_events=6, metadata_path=tmp_path) == listed(6)


@pytest.mark.parametrize("name", ["files", "all.tar"])
def test_labels_come_from_a_function_or_a_mapping(twenty, name):
    parity, names = [n % 2 for n in range(20)], ["even", "odd"]
    mapping = {f"r{n:02}": names[n % 2] for n in range(20)}
    for options in (
        {"labels": lambda path: int(path.removesuffix(".dat")[-2:]) % 2},
        {"labels": mapping, "classes": names},
    ):
        source = E.Recordings(twenty / name, **options)
        assert [sample["label"] for sample in source] == parity
        assert [sample["label"] for sample in E.Sliced(source, E.SliceByTimeBins(1))] == parity
    with pytest.raises(fd.DataError, match=r"r01.*no entry"):
        list(E.Recordings(twenty / name, labels={"r00": 1}))


def test_other_labels_get_another_cache(twenty, tmp_path):
    task = E.Classification(E.ToImage())
    one, two = (
        first(
            E.Recordings(twenty / "files", labels=dict.fromkeys(map("r{:02}".format, range(20)), n)),
            task,
            cache=tmp_path,
        )
        for n in (1, 2)
    )
    assert equal(one[0], two[0]) and equal(one[1] + 1, two[1])
    assert E.Recordings(twenty / "files", labels=lambda path: path[-6]).classes == ["0", "1"]
