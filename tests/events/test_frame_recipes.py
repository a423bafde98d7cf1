"""torchvision's and Albumentations' steps on event frames, against those libraries themselves."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import flash_data as fd
from tests.events.files import SENSOR, random_events
from tests.events.test_sequences import SLICER, folder  # noqa: F401 (a fixture)
from tests.events.test_tasks import Stepwise, epochs, equal, first, outline, scene  # noqa: F401 (a fixture)

E, During = fd.events, fd.vision.During
PAIRS = [(random_events(3000, n, duration=100_000 + 50_000 * n), n) for n in range(3)]
WITH_BOXES = A.BboxParams("pascal_voc")


def places(task):
    return {place for name, place in task.explain() if name != "on_device"}


@pytest.mark.parametrize(
    "representation",
    [E.ToFrame(SENSOR, 50_000), E.ToStackedHistogram(SENSOR, 2), E.ToVoxelGrid(SENSOR, 3)],
    ids=["int16 of several lengths", "uint8", "float32"],
)
@pytest.mark.parametrize(
    ("steps", "place"),
    [
        ([v2.RandomHorizontalFlip(1), v2.CenterCrop((21, 50)), v1.Pad((1, 2, 3, 4))], "native"),
        ([v2.RandomApply([v2.RandomVerticalFlip(1)], 1), v1.RandomRotation((17, 17))], "native"),
        ([v2.RandomAffine((30, 30), scale=(1.3, 1.3)), v2.CenterCrop(9)], "native"),
        ([v2.CenterCrop(20), v2.Resize(13), v2.RandomHorizontalFlip(1)], "python"),
        ([v2.Pad(2, fill=3), v2.ToDtype(torch.float32), v2.Normalize([1], [4])], "python"),
    ],
)
def test_frames_become_what_torchvision_makes_of_them(representation, steps, place):
    task = E.Classification(representation, augment_frames=v2.Compose(steps))
    frames, _ = first(PAIRS, task, train=True, shuffle=False)
    assert places(task) == {"native", place}
    for found, (events, _) in zip(frames, PAIRS, strict=True):
        expected = v2.Compose(steps)(torch.from_numpy(representation(events)))
        assert found.dtype == expected.dtype
        assert (found[: len(expected)] != expected).float().mean() < 0.003  # on the edge of two pixels


def test_albumentations_gets_the_planes_as_channels():
    to_frame = E.ToFrame(SENSOR, n_time_bins=3)
    task = E.Classification(to_frame, augment_frames=A.Compose([A.Transpose(p=1), A.CenterCrop(20, 10)]))
    frames, _ = first(PAIRS, task, train=True, shuffle=False)
    assert np.array_equal(frames, [to_frame(events).swapaxes(2, 3)[..., 10:30, 10:20] for events, _ in PAIRS])


@pytest.mark.parametrize(
    ("steps", "slack"),
    [
        ([v1.RandomHorizontalFlip(), v2.RandomCrop(26), v2.SanitizeBoundingBoxes()], 0),
        (v2.RandomAffine(30, (0.1, 0.1)), 1.5),
        ([E.RandomFrameCrop(28), v2.Resize(56, v2.InterpolationMode.NEAREST), E.RandomFrameCrop(54)], 0),
        (v2.Compose([v2.RandomZoomOut(), v2.RandomVerticalFlip(), v2.Resize((120, 160))]), 3),
        (A.Compose([A.RandomCrop(26, 26), A.RandomRotate90()], bbox_params=WITH_BOXES), 1e-4),
        (fd.vision.During(v2.RandomHorizontalFlip(1), start=1), 0),
    ],
)
def test_boxes_with_their_labels_and_times_stay_on_their_events(scene, steps, slack):  # noqa: F811
    task = E.Detection(E.ToFrame(n_time_bins=2, dtype="float32"), augment_frames=steps)
    once, again = epochs(scene, task, shuffle=False)
    assert not equal(once, again) and equal(epochs(scene, task, shuffle=False, cache="memory"), [once, again])
    for images, targets in once + again:
        for image, target in zip(images, targets, strict=True):
            assert target["box_times"].tolist() == [1000 * target["labels"].item() + 500]
            assert (target["boxes"][0] - outline(image)).abs().max() <= slack


def test_a_resize_in_the_representation_holds_for_evaluation_and_has_a_way_back(scene):  # noqa: F811
    batch = first(scene, E.Detection([E.ToImage(), v2.Resize((60, 80))]))
    assert batch[1][0]["boxes"].tolist() == [[24, 20, 44, 36]]
    assert np.allclose(fd.vision.Detection.to_original(batch)[0]["boxes"], [[12, 10, 22, 18]], atol=1e-3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"augment_frames": v1.RandomPerspective()}, "cannot move boxes"),
        ({"augment_frames": A.Compose([A.HorizontalFlip()])}, "bbox_params"),
        ({"augment_frames": fd.vision.Letterbox(32)}, "is for photos"),
        ({"augment_frames": [fd.vision.Mosaic(32)]}, "is for photos"),
        ({"representation": v1.Compose([E.ToImage(), torch.from_numpy, v1.CenterCrop(8)])}, "cannot follow"),
    ],
)
def test_what_boxes_cannot_follow_is_refused(steps, message):
    with pytest.raises((TypeError, ValueError), match=message):
        E.Detection(**{"representation": E.ToImage(), **steps})


@pytest.mark.parametrize(
    "step",
    [v2.CenterCrop(8), v1.RandomHorizontalFlip(), v2.Compose([v2.Pad(1)]), A.Compose([A.HorizontalFlip()])],
)
@pytest.mark.parametrize("kind", [E.Classification, E.Detection])
def test_a_recipe_on_events_is_refused(folder, kind, step):  # noqa: F811
    task, slices = kind(E.ToImage(SENSOR)), E.Sliced(folder, SLICER)
    for mistake in (
        lambda: kind(E.ToImage(), transform=step),
        lambda: kind(E.ToImage(), augment_events=v2.Compose([E.DropEvent(0.1), step])),
        lambda: kind([step, E.ToImage()]),
        lambda: epochs(slices, task, augment=step),
        lambda: next(iter(fd.DataModule(slices, task=task, transform=step).train_dataloader())),
        lambda: epochs(slices.map(step), task),
        lambda: epochs(E.Recordings(folder).map(step), task),
        lambda: epochs(slices.map(lambda sample: np.ones((3, 2, 30, 40), "int16")).map(step), None),
        lambda: next(iter(fd.DataModule(PAIRS, transform=step, num_workers=0).train_dataloader())),
    ):
        with pytest.raises(TypeError, match="augment_frames="):
            mistake()


def noisy(frames):
    return frames + torch.randint_like(frames, 3)


def in_albumentations(*steps):
    return A.Compose(steps, bbox_params=WITH_BOXES)


CROP, FLIP = v2.CenterCrop((20, 26)), v2.RandomHorizontalFlip(1)
SCALED = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [2])]
NEAREST = v2.Resize((60, 80), v2.InterpolationMode.NEAREST)
# The task's arguments, and what torchvision does to get evaluation's frames and boxes.
FOLLOWED = {
    "centre crop": ({"augment_frames": [FLIP, CROP]}, [CROP]),
    "random crop": ({"augment_frames": v2.Compose([v2.RandomCrop((20, 26), padding=2), FLIP])}, [CROP]),
    "cut boxes": ({"augment_frames": v2.RandomCrop((8, 4))}, [v2.CenterCrop((8, 4))]),
    "larger crop": ({"augment_frames": v2.RandomCrop(44, padding=8)}, [v2.CenterCrop(44)]),
    "resize": (
        {"augment_frames": [v2.Resize(45), FLIP, v2.RandomCrop(41, padding=1), v2.Pad(2)]},
        [v2.Resize(45), v2.CenterCrop(41), v2.Pad(2)],
    ),
    "scale": ({"augment_frames": [noisy, v2.RandomRotation(20), *SCALED, noisy]}, SCALED),
    "choice": ({"augment_frames": v2.RandomChoice([v2.Compose([v2.Pad(3), CROP]), CROP])}, [CROP]),
    "same size": (
        {
            "augment_frames": [
                v2.RandomResizedCrop((30, 40)),
                v2.RandomApply([v2.Resize((30, 40))]),
                During([v2.Pad(2), v2.RandomCrop((30, 40))], stop=1),
            ]
        },
        [],
    ),
    "v1": ({"augment_frames": v1.Compose([v1.RandomVerticalFlip(), v1.RandomCrop((20, 26))])}, [CROP]),
    "albumentations": (
        {
            "augment_frames": in_albumentations(
                A.Resize(60, 80, 0), A.HorizontalFlip(p=1), A.RandomCrop(20, 26), A.Normalize(0.5, 2)
            )
        },
        [NEAREST, CROP, *SCALED],
    ),
    "weighted": (
        {"augment_frames": in_albumentations(A.OneOf([A.Resize(60, 80, 0, p=0.01)], p=1))},
        [NEAREST],
    ),
    "our frame crop": ({"augment_frames": [E.RandomRotation(9), E.RandomFrameCrop((26, 20), 3)]}, [CROP]),
    "our event crop": ({"augment_events": [E.RandomFlipLR(p=1), E.RandomCrop(target_size=(26, 20))]}, [CROP]),
    "both": ({"augment_events": E.CenterCrop(size=(26, 20)), "augment_frames": SCALED}, [CROP, *SCALED]),
}
COUNTS = E.ToStackedHistogram(n_time_bins=2)


@pytest.mark.parametrize("case", FOLLOWED)
@pytest.mark.parametrize("kind", [E.Classification, E.Detection])
@pytest.mark.parametrize("in_sequences", [False, True])
def test_evaluation_follows_the_size_and_scale_of_training(scene, kind, in_sequences, case):  # noqa: F811
    arguments, steps = FOLLOWED[case]
    source = E.Sequences(scene, 4, random_share=0) if in_sequences else scene

    def frames(task, **options):
        batch = first(source, task, 1 if in_sequences else 4, device="cpu", **options)
        return batch["frames"][0] if in_sequences else torch.stack(list(batch[0]))

    task, plain = kind(COUNTS, **arguments), frames(kind(COUNTS)).byte()
    expected = v2.Compose([v2.Identity(), *steps])(plain).float()
    assert frames(task, train=True).shape == expected.shape
    for cache in (None, "memory"):
        assert torch.allclose(frames(task, cache=cache), expected, atol=1e-6)
    if kind is E.Detection and not in_sequences:
        oracle = v2.Compose([*steps, v2.ClampBoundingBoxes()])
        for found, given in zip(first(scene, task, 4)[1], first(scene, kind(COUNTS), 4)[1], strict=True):
            boxes = tv_tensors.BoundingBoxes(given["boxes"], format="XYXY", canvas_size=(30, 40))
            assert torch.allclose(found["boxes"], oracle(plain[0], boxes)[1], atol=1e-3)


def test_evaluation_has_its_own_cache_where_it_crops_events(scene, tmp_path):  # noqa: F811
    for size in (20, 10):
        task = Stepwise(COUNTS, augment_events=E.RandomCrop(target_size=size))
        assert first(scene, task, cache=tmp_path)[0].shape[-2:] == (size, size)


@pytest.mark.parametrize(
    "step",
    [
        lambda frames: frames / 255,
        lambda frames: frames[..., :8, :8],
        v2.Compose([FLIP, v2.Lambda(lambda frames: frames / 255)]),
        v2.RandomResizedCrop(16),
        [v2.RandomResize(30, 40), CROP],
        During(CROP, start=1),
        During(SCALED, start=1),
    ],
)
def test_only_evaluation_refuses_what_it_cannot_follow(scene, step):  # noqa: F811
    task = E.Classification(COUNTS, augment_frames=step)
    first(scene, task, train=True)
    with pytest.raises(ValueError, match="representation="):
        first(scene, task, on_error="skip")
