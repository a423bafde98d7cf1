"""Training and evaluation reach the model on one scale."""

import albumentations as A
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Detection
from flash_data.vision.recipes import floats
from tests.vision.recipes.support import PHOTO, batches, levels_apart, theirs

GREY = [{"image": torch.full((3, 16, 16), 153, dtype=torch.uint8), "label": 0, "boxes": [], "labels": []}]
TO_FLOAT, NORMALIZE = v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.2], [0.1])
NORMALISED = v2.Compose([TO_FLOAT, NORMALIZE])
ASKED = {"mean": [0.2] * 3, "std": [0.1] * 3}


def unchanged(image):
    return image


def both_stages(task, samples=GREY, **options):
    return [batches(task, samples, train=train, **options)[0][0] for train in (True, False)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"transforms": TO_FLOAT, **ASKED}, 4),
        ({"transforms": lambda image: image / 255, **ASKED}, 4),
        ({"transforms": lambda image: (image / 255 - 0.2) * 10, **ASKED}, 4),
        ({"transforms": NORMALISED}, 4),
        ({"transforms": NORMALISED, **ASKED}, 4),
        ({"transforms": NORMALISED, "recipe": v2.Resize(8)}, 4),
        ({"transforms": A.Compose([A.Normalize(0.2, 0.1)])}, 4),
        ({"transforms": v2.ToDtype(torch.float32)}, 153),
        ({"recipe": TO_FLOAT}, 0.6),
        ({"recipe": TO_FLOAT, **ASKED}, 4),
        ({"recipe": NORMALISED}, 4),
        ({"recipe": NORMALISED, "mean": 0.5}, 4),
        ({"recipe": NORMALISED, "eval_recipe": v1.ToTensor()}, 4),
        ({"recipe": [TO_FLOAT, unchanged, NORMALIZE]}, 4),
        ({"recipe": [NORMALISED, unchanged]}, 4),
        ({"recipe": [NORMALISED, v2.CenterCrop(4)]}, 4),
        ({"recipe": A.Compose([A.HorizontalFlip(), A.Normalize(0.2, 0.1), A.ToTensorV2()])}, 4),
        ({"recipe": [v2.ToDtype(torch.float32), v2.Normalize([51], [25.5])]}, 4),
        ({"eval_recipe": NORMALISED}, 4),
    ],
)
def test_every_stage_has_the_same_scale(settings, expected):
    means = [float(images.mean()) for images in both_stages(Classification(8, **settings))]
    assert means == pytest.approx([expected] * 2, abs=1e-3)


@pytest.mark.parametrize("augment", [TO_FLOAT, NORMALISED])
def test_so_has_an_augment_and_a_detection_task(augment):
    for task in (Classification(8, **ASKED), Detection(8, crop=False, color=False, **ASKED)):
        assert [float(x.mean()) for x in both_stages(task, augment=augment)] == pytest.approx(
            [4, 4], abs=1e-3
        )


def test_two_different_normalisations_are_refused_or_named(caplog):
    with pytest.raises(ValueError, match=r"Training normalises with mean \[0.2.*evaluation with mean \[0.5"):
        Classification(recipe=NORMALISED, eval_recipe=[TO_FLOAT, v2.Normalize([0.5], [0.5])])
    both_stages(Classification(8, recipe=NORMALISED, mean=0.5))
    assert caplog.text.count("Every stage uses your Normalize") == 1


def test_a_scale_that_cannot_be_read_is_warned_of(caplog):
    floats._warn_of_unknown_scale.cache_clear()
    both_stages(Classification(8, recipe=[TO_FLOAT, unchanged]))
    assert "another scale" not in caplog.text
    both_stages(Classification(8, recipe=[TO_FLOAT, lambda image: image * 9]))
    assert "evaluation is on another scale" in caplog.text


def test_one_channel_and_the_dtype_hold_in_evaluation_too():
    steps = [v2.PILToTensor(), v2.Resize((8, 8)), v2.Grayscale(), v2.ToDtype(torch.bfloat16, scale=True)]
    for images in both_stages(Classification(8, crop=False, recipe=steps), [(PHOTO, 0)]):
        assert images.dtype == torch.bfloat16 and levels_apart(images, theirs(steps)) < 1.5


def test_what_is_copied_to_the_device_is_uint8():
    task = Classification(
        recipe=[v2.CenterCrop(8), NORMALISED, v2.RandomErasing()], mix=v2.MixUp(num_classes=2)
    )
    with fd.Loader(GREY, task=task) as loader:
        assert next(iter(loader))[0].dtype == torch.uint8
    on_device = ["ToDtype", "Normalize", "RandomErasing", "MixUp", "on_device"]
    assert task.explain() == [
        *((name, "native") for name in ("decode", "CenterCrop", "collate")),
        *((name, "device") for name in on_device),
    ]
