import albumentations as A
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Detection
from tests.vision.pictures import encode, photo
from tests.vision.test_tasks import SCENES, assert_boxes_cover_shapes, fused, step_by_step

PLAIN = {"size": None, "crop": False, "flip": False, "color": False}


def albumentations(box_format, **options):
    steps = [A.VerticalFlip(p=0.5), A.RandomRotate90(p=1), A.RandomCrop(80, 80)]
    return A.Compose(steps, bbox_params=A.BboxParams(box_format, min_area=30, **options))


TRANSFORMS = {
    "v2": v2.Compose([v2.RandomVerticalFlip(), v2.RandomCrop(80), v2.SanitizeBoundingBoxes(3)]),
    "v2 to float": v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]),
    "pascal_voc": albumentations("pascal_voc", label_fields=["classes"]),
    "coco": albumentations("coco"),
    "yolo": albumentations("yolo"),
}


def first_batch(task, **options):
    return next(iter(fd.Loader(SCENES, 24, task=task, shuffle=False, num_workers=0, **options)))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_boxes_follow_the_users_transform(name):
    plain = first_batch(Detection(**PLAIN))
    for batch in (
        first_batch(Detection(size=None, recipe=TRANSFORMS[name]), device="cpu"),
        first_batch(Detection(**PLAIN), augment=TRANSFORMS[name]),
    ):
        assert_boxes_cover_shapes(batch)
        assert batch[1][3]["boxes"].tolist() != plain[1][3]["boxes"].tolist()


def test_a_deterministic_transform_reaches_encoded_images_and_their_boxes():
    data = fd.DataModule(
        val=SCENES, task=Detection(None), transform=v2.Resize((70, 90)), batch_size=24, num_workers=0
    )
    batch = next(iter(data.val_dataloader()))
    assert batch[0][0].shape == (3, 70, 90)
    assert_boxes_cover_shapes(batch)


@pytest.mark.parametrize("name", ["v2", "coco"])
def test_crowd_flags_stay_with_their_boxes(name):
    crowded = [{**sample, "iscrowd": [label == 1 for label in sample["json"]["labels"]]} for sample in SCENES]
    targets = fused(Detection(recipe=[TRANSFORMS[name], v2.Resize((64, 64))]), crowded)[1]
    labels, flags = (torch.cat([target[field] for target in targets]) for field in ("labels", "iscrowd"))
    assert flags.any() and torch.equal(flags == 1, labels == 1)


def test_albumentations_draws_from_the_samples_seed():
    task = Detection(recipe=TRANSFORMS["coco"])
    torch.testing.assert_close(fused(task, SCENES), step_by_step(task, SCENES, "train"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose([v1.RandomResizedCrop(32), v1.ToTensor(), v1.Normalize([2] * 3, [1] * 3)]),
        v2.Compose(
            [v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, True), v2.Normalize([2] * 3, [1] * 3)]
        ),
        A.Compose([A.RandomResizedCrop((32, 32)), A.Normalize([2] * 3, [1] * 3), A.ToTensorV2()]),
    ],
)
def test_a_whole_classification_recipe(transform):
    images, labels = first_batch(Classification(size=None, recipe=transform), device="cpu")
    assert images.shape == (24, 3, 32, 32) and -2.001 <= images.min() < images.max() <= -0.999
    assert labels.tolist() == list(range(24))


def test_transforms_that_would_leave_boxes_behind_are_refused():
    for transform in (
        v1.RandomPerspective(),
        A.HorizontalFlip(),
        A.Compose([A.OneOf([A.HorizontalFlip()])]),
    ):
        with pytest.raises(TypeError, match="boxes"):
            Detection(recipe=transform)
    assert_boxes_cover_shapes(fused(Detection(recipe=A.Compose([A.RandomGamma(p=1)])), SCENES))


def test_map_does_not_pass_an_encoded_image_by():
    image, resize = fd.EncodedImage(encode(photo(40, 20))), v2.Resize((10, 10))
    objects = {"boxes": [[4, 4, 20, 10]], "labels": [1]}
    samples = [image, (image, 3), {"jpg": image, "cls": 3}, {"jpg": image, "json": objects}, (image, objects)]
    bare, pair, labelled, boxed, boxed_pair = fd.as_source(samples).map(resize)
    assert {i.shape for i in (bare, pair[0], labelled["jpg"], boxed["jpg"], boxed_pair[0])} == {(3, 10, 10)}
    assert pair[1] == 3 and set(labelled) == {"jpg", "cls"}
    assert boxed["boxes"].tolist() == boxed_pair[1]["boxes"].tolist() == [[1, 2, 5, 5]]
    _, targets = next(iter(fd.Loader([boxed], task=Detection(10), train=False)))
    assert targets[0]["boxes"].tolist() == [[1, 2, 5, 5]]
    data = fd.DataModule(samples[2:3], transform=resize, num_workers=0)
    assert next(iter(data.train_dataloader()))["jpg"].shape == (1, 3, 10, 10)


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_the_default_task_stacks_pil_images(mode):
    picture = photo(40, 20).convert(mode)
    expected = v2.PILToTensor()(picture).expand(2, -1, -1, -1)
    assert next(iter(fd.Loader([(picture, 0)] * 2, num_workers=0)))[0].equal(expected)
    assert next(iter(fd.Loader([{"x": picture}] * 2, num_workers=0)))["x"].equal(expected)
