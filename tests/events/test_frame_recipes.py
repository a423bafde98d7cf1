"""torchvision's and Albumentations' steps on event frames, against those libraries themselves."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from tests.events.files import SENSOR, random_events
from tests.events.test_tasks import epochs, equal, first, outline, scene  # noqa: F401 (a fixture)

E = fd.events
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


def test_a_recipe_beside_the_task_is_refused():
    with pytest.raises(TypeError, match="augment_frames"):
        epochs(PAIRS, E.Classification(E.ToImage(SENSOR)), augment=v2.RandomHorizontalFlip())
