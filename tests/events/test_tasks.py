import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.vision.results import to_original
from flash_data.vision.tasks.layouts import LAYOUTS, images_of, targets_of
from tests.events import files
from tests.events.files import SENSOR, events_of, write, write_classes
from tests.events.test_sources import TonicLike
from tests.support.ranks import run_ranks

E = fd.events
AUGMENTATIONS = [
    {},
    {"augment_frames": [E.RandomRotation(30), E.RandomFrameCrop(12)]},
    {"augment_events": [E.RandomFlipLR(), E.DropEvent(0.2), E.RandomCrop(target_size=14)]},
    {"augment_events": E.Compose([E.TimeSkew((0.5, 2))]), "augment_frames": E.RandomRotation(30)},
]


class Stepwise(E.Classification):
    def finish(self, sample):
        return super().finish(sample)


class StepwiseDetection(E.Detection):
    def finish(self, sample):
        return super().finish(sample)


def equal(a, b):
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(equal(a[name], b[name]) for name in a)
    return a == b if isinstance(a, str) else a.dtype == b.dtype and torch.equal(a, b)


def epochs(source, task, count=2, batch_size=4, **options):
    loader = fd.Loader(source, batch_size, task=task, **{"num_workers": 0, **options})
    return [list(loader) for _ in range(count)]


def first(source, task, batch_size=16, **options):
    return epochs(source, task, 1, batch_size, **{"train": False, **options})[0][0]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_classes(folder, 10)
    return E.Recordings(folder, sensor_size=SENSOR)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Eight slices, in each of which events fill exactly the box that comes last."""
    folder, events, boxes = tmp_path_factory.mktemp("scene"), [], []
    for number in range(8):
        y, x = np.mgrid[10 : 18 + number % 2 * 2, 12 + number // 2 * 2 : 22 + number // 2 * 2].reshape(2, -1)
        events.append(events_of(number * 1000 + np.arange(len(x)), x, y))
        boxes += [
            [number * 1000, 0, 0, 5, 5, 9],
            [number * 1000 + 500, x[0], y[0], 10, np.ptp(y) + 1, number],
        ]
    write(folder / "a_td.dat", files.dat_bytes(np.concatenate(events)))
    write(folder / "a_bbox.npy", files.box_bytes(boxes))
    return E.Sliced(folder, E.SliceByTime(1000, start_time=0))


@pytest.mark.parametrize("augmentations", AUGMENTATIONS)
@pytest.mark.parametrize("sliced", [False, True])
def test_batches_depend_on_no_path_worker_or_cache(digits, tmp_path, augmentations, sliced):
    source = E.Sliced(digits, E.SliceByTime(120_000)) if sliced else digits
    arguments = {"transform": [E.Denoise(90_000), E.Downsample(spatial_factor=0.5)], "lengths": True}
    to_frame = E.ToFrame(time_window=50_000)
    task = E.Classification(to_frame, **arguments, **augmentations)
    expected = epochs(source, task)
    assert equal(epochs(source, task, num_workers=2), expected)
    assert equal(epochs(source, task, cache=tmp_path), expected)
    assert equal(epochs(source, Stepwise(to_frame, **arguments, **augmentations)), expected)
    once, again = epochs(source, task, shuffle=False, cache=tmp_path)
    assert equal(once, again) == (not augmentations)
    plain = E.Classification(to_frame, **arguments)
    evaluated = epochs(source, task, 1, train=False)
    assert equal(epochs(source, task, 1, train=False, cache=tmp_path), evaluated)
    assert evaluated[0][0][0].shape[2:] == expected[0][0][0].shape[2:]
    if evaluated[0][0][0].shape[2:] == first(source, plain)[0].shape[2:]:
        assert equal(evaluated, epochs(source, plain, 1, train=False))


def test_a_disk_cache_is_used_and_follows_arguments_and_files(tmp_path, monkeypatch):
    path = write(tmp_path / "a.dat", files.dat_bytes(events_of(np.arange(50))))

    def total(end, sliced=False):
        source = E.Sliced(path, E.SliceByTime(999)) if sliced else E.Recordings(path)
        task = E.Classification(E.ToImage(), transform=E.CropTime(max=end))
        return first(source, task, cache=tmp_path / "cache")[0].sum()

    assert (total(9), total(99), total(99, sliced=True)) == (10, 50, 50)
    with monkeypatch.context() as patch:
        patch.setattr("flash_data.events.formats.recording.Recording._checked", None)
        assert (total(9), total(99, sliced=True)) == (10, 50)
    write(path, files.dat_bytes(events_of(np.arange(60))))
    assert (total(99), total(99, sliced=True)) == (60, 60)


@pytest.mark.parametrize("step", ["prepare", "augment"])
def test_frames_are_made_where_a_subclasss_own_step_leaves_events(step):
    source = TonicLike([events_of([1, 2], x=3)] * 2)
    own = {
        "prepare": lambda self, pair: {"events": source.data[0]},
        "augment": lambda self, sample, rng: sample,
    }
    kind = type("Own", (E.Classification,), {step: own[step]})
    task = kind(E.ToImage(), augment_events=E.RandomFlipPolarity(0))
    for train in (False, True):
        assert first(source, task, train=train)[0][:, 1, 0, 3].tolist() == [2, 2]


def test_padding_lengths_and_time_first():
    dataset = TonicLike([events_of(np.arange(count)) for count in (25, 7, 0)])
    task = E.Classification(E.ToFrame(SENSOR, time_window=10), lengths=True, batch_first=False)
    frames, labels, lengths = first(dataset, task, device="cpu")
    assert (frames.shape, frames.dtype, frames.is_contiguous()) == ((3, 3, 2, 30, 40), torch.float32, True)
    assert frames.sum((2, 3, 4)).T.tolist() == [[10, 10, 5], [7, 0, 0], [0, 0, 0]]
    assert (labels.tolist(), lengths.tolist()) == ([0, 1, 2], [3, 1, 1])


def test_an_empty_slice_has_as_many_frames_as_a_full_one():
    source = E.Sliced(TonicLike([events_of([0, 99, 200, 299])]), E.SliceByTime(100))
    for augmentations in ({}, {"augment_events": E.RandomFlipLR()}):
        task = Stepwise(E.ToFrame(time_window=25), **augmentations)
        batches = epochs(source, task, 1, 1, shuffle=False)[0]
        assert [(frames.shape, frames.sum()) for frames, _ in batches] == [
            ((1, 4, 2, 30, 40), n) for n in (2, 0, 2)
        ]


def test_users_callables_get_copies_tensors_and_seeded_generators(digits):
    from torchvision.transforms import v2

    def only_on(events):
        events["p"] = 1
        return events

    def scaled(frames):
        return frames.float() * torch.rand(())

    representation = [E.ToFrame(n_time_bins=2), lambda frames: frames.clip(0, 1)]
    task = E.Classification(representation, transform=only_on, augment_frames=[v2.CenterCrop(8), scaled])
    expected = epochs(digits, task)
    frames = expected[0][0][0]
    assert (frames.shape, frames[:, :, 0].any(), 0 < frames.max() < 1) == ((4, 2, 2, 8, 8), False, True)
    assert equal(epochs(digits, task, num_workers=1, executor="auto"), expected)
    assert ("scaled", "python") in task.explain()


def test_a_bad_sample_is_named_by_its_recording(tmp_path):
    write_classes(tmp_path, 5)
    write(tmp_path / "1" / "wide.bin", files.bin_bytes(events_of([1, 2], x=[0, 77])))
    task = E.Classification(E.ToImage(SENSOR))
    for source in (E.Recordings(tmp_path), E.Sliced(tmp_path, E.SliceByTime(50_000))):
        with pytest.raises(fd.DataError, match=r"wide\.bin.*x=77"):
            first(source, task, 64)
    with pytest.raises(ValueError, match="sensor_size"):
        first(tmp_path, E.Classification(E.ToImage()))


def test_a_size_given_once_holds_for_earlier_steps(digits):
    task = E.Classification(E.ToImage(SENSOR), augment_events=E.RandomFlipLR(p=1))
    unsized = E.Recordings(digits.make_reader().paths)
    assert torch.equal(first(unsized, task, train=True, shuffle=False)[0], first(unsized, task)[0].flip(-1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": E.DropEvent(0.1)}, "augment_events"),
        ({"augment_events": E.RandomRotation(5)}, "augment_frames"),
        ({"augment_frames": E.RandomFlipLR()}, "takes events"),
        ({"transform": E.ToImage()}, "representation"),
        ({"transform": E.Denoise}, "list of them"),
        ({"lengths": True}, "no time axis"),
    ],
)
def test_steps_in_the_wrong_place_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        E.Classification(E.ToImage(), **arguments)


def outline(image):
    y, x = image.sum(0).nonzero().T
    return torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).float()


@pytest.mark.parametrize(
    ("steps", "slack"),
    [
        (lambda: {"augment_events": [E.RandomFlipLR(), E.RandomFlipUD(), E.RandomCrop(target_size=26)]}, 0),
        (lambda: {"transform": [E.Downsample(spatial_factor=0.5), E.CenterCrop(size=(16, 12))]}, 0),
        (lambda: {"augment_frames": E.RandomFrameCrop((30, 24), padding=1)}, 0),
        (lambda: {"augment_frames": E.RandomRotation(40)}, 1.5),
    ],
)
def test_boxes_stay_on_their_events(scene, tmp_path, steps, slack):
    task = E.Detection(E.ToFrame(n_time_bins=2), **steps())
    batches = epochs(scene, task)
    assert equal(epochs(scene, StepwiseDetection(E.ToFrame(n_time_bins=2), **steps())), batches)
    assert equal(epochs(scene, task, cache=tmp_path), batches)
    for images, targets in batches[0] + batches[1]:
        assert images.shape[:2] == (4, 4)
        for image, target in zip(images, targets, strict=True):
            assert (target["boxes"].dtype, target["boxes"].shape) == (torch.float32, (1, 4))
            assert (target["boxes"][0] - outline(image)).abs().max() <= slack


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_the_way_back(scene, layout):
    task = E.Detection(E.ToStackedHistogram(n_time_bins=3), transform=E.Downsample(1, 0.5), layout=layout)
    batch = first(scene, task, device="cpu")
    assert (images_of(batch).shape, images_of(batch).dtype) == ((8, 6, 15, 20), torch.float32)
    assert [target["labels"].tolist() for target in targets_of(batch)] == [[n] for n in range(8)]
    assert torch.allclose(to_original(batch)[0]["boxes"], torch.tensor([[12.0, 10, 22, 18]]), atol=1e-4)
    assert task.make_plan(fd.protocol.Setting()).draw(batch, None).getcolors(1 << 16)


def test_which_boxes_of_a_slice_count(scene, digits):
    def labels(**options):
        batch = first(scene, E.Detection(E.ToImage(), **options), train=True, shuffle=False)
        return batch[1][1]["labels"].tolist()

    assert (labels(), labels(boxes="all")) == ([1], [9, 1])
    assert labels(augment_events=E.RandomTimeReversal(1)) == [9]
    with pytest.raises(ValueError, match="would empty whole slices"):
        labels(transform=E.CropTime(max=1400))
    assert labels(transform=E.CenterCrop(size=20), boxes="all") == [1]
    with pytest.raises(fd.DataError, match=r"000\.bin.*no boxes"):
        first(digits, E.Detection(E.ToImage()))


@pytest.mark.parametrize("cache", [None, "memory"])
def test_predictions_carry_their_keys(digits, cache):
    def batch(source, task):
        module = fd.DataModule(predict=source, task=task, batch_size=2, num_workers=0, cache=cache)
        module.setup("predict")
        return next(iter(module.predict_dataloader()))

    assert batch(digits, E.Classification(E.ToImage()))[2] == ["0/000.bin", "0/003.bin"]
    _, targets = batch(E.Sliced(digits, E.SliceByTimeBins(2)), E.Detection(E.ToImage()))
    assert [(target["key"], len(target["boxes"])) for target in targets] == [
        ("0/000.bin#0", 0),
        ("0/000.bin#1", 0),
    ]


@pytest.mark.parametrize(
    "representation", [E.ToFrame(n_time_bins=3), E.ToStackedHistogram(), E.ToVoxelGrid()]
)
def test_pictures_show_on_in_red_and_off_in_blue(representation):
    task = E.Classification(representation)
    source = E.Sliced(TonicLike([events_of([1, 2], x=[20, 30], y=20, p=[1, 0])]), E.SliceByTime(99))
    picture = task.make_plan(fd.protocol.Setting()).draw(first(source, task, device="cpu"), ["a"])
    assert [picture.getpixel((4 + int(6.4 * (x + 0.5)), 135)) for x in (20, 25, 30)] == [
        (255, 0, 0),
        (255, 255, 255),
        (0, 0, 255),
    ]


def test_two_ranks_share_the_slices_of_one_recording(scene):
    def seen():
        loader = fd.Loader(scene, 2, task=E.Detection(E.ToImage()), num_workers=0)
        return [[target["labels"].item() for target in targets] for _, targets in loader]

    ranks = run_ranks(seen, 2)
    assert len(ranks[0]) == len(ranks[1]) == 2
    assert sorted(label for steps in ranks for step in steps for label in step) == list(range(8))
