"""Training and evaluation reach the model on one scale."""

import albumentations as A
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Detection, Segmentation, Views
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
        ({"recipe": lambda image: image / 255, "eval_recipe": [], **ASKED}, 4),
        ({"recipe": NORMALISED, **ASKED}, 4),
        ({"recipe": v2.ToDtype(torch.float32)}, 153),
        ({"recipe": TO_FLOAT}, 0.6),
        ({"recipe": TO_FLOAT, **ASKED}, 4),
        ({"recipe": NORMALISED}, 4),
        ({"recipe": NORMALISED, "eval_recipe": v1.ToTensor()}, 4),
        ({"recipe": [TO_FLOAT, unchanged, NORMALIZE], "eval_recipe": []}, 4),
        ({"recipe": [NORMALISED, unchanged], "eval_recipe": []}, 4),
        ({"recipe": [NORMALISED, v2.CenterCrop(8)]}, 4),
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


def test_two_different_normalisations_are_refused():
    with pytest.raises(ValueError, match=r"Training normalises with mean \[0.2.*evaluation with mean \[0.5"):
        Classification(recipe=NORMALISED, eval_recipe=[TO_FLOAT, v2.Normalize([0.5], [0.5])])
    for slot in ("recipe", "eval_recipe"):
        with pytest.raises(ValueError, match=r"Normalize has mean \[0.2.*the Task has mean \[0.5"):
            Classification(mean=0.5, **{slot: NORMALISED})
    with pytest.raises(ValueError, match="Leave out one"):
        both_stages(Classification(8, mean=0.5), augment=NORMALISED)
    for batch in batches(Detection(layout="detr", recipe=NORMALISED), GREY, train=False):
        assert float(batch["pixel_values"].mean()) == pytest.approx(4)  # the layout's own is only a default


def ninefold(image):
    return image / 255 * 9


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"recipe": ninefold}, {}),
        ({}, {"augment": lambda sample: {**sample, "image": ninefold(sample["image"])}}),
    ],
)
def test_a_scale_that_cannot_be_read_needs_an_eval_recipe(settings, options):
    with pytest.raises(ValueError, match=r"scale.*eval_recipe="):
        both_stages(Classification(8, **settings), **options)
    found = both_stages(Classification(8, eval_recipe=ninefold, **settings), **options)
    assert [float(images.mean()) for images in found] == pytest.approx([5.4, 5.4])


def test_mean_and_std_hold_for_a_source_of_floats():
    unit, normalised = ([(torch.full((3, 8, 8), value), 0)] for value in (0.6, 4.0))
    for task, samples in ((Classification(8, **ASKED), unit), (Classification(8), normalised)):
        assert [float(images.mean()) for images in both_stages(task, samples)] == pytest.approx([4, 4])
    with pytest.raises(ValueError, match="leave out mean= and std="):
        both_stages(Classification(8, **ASKED), normalised)


@pytest.mark.parametrize("kind", [Classification, Detection, Segmentation, Views])
@pytest.mark.parametrize(
    ("recipe", "in_training", "in_evaluation"),
    [
        ([v2.Resize(8)], False, False),
        ([TO_FLOAT], True, False),
        (NORMALISED, True, True),
        ([v2.Grayscale()], True, True),
        ([v2.ToDtype(torch.bfloat16, scale=True)], True, True),
        (A.Compose([A.Normalize(0.2, 0.1)]), False, True),
    ],
)
def test_a_loader_needs_a_device_for_what_was_asked(kind, recipe, in_training, in_evaluation):
    task = Views([recipe], eval_recipes=[[]]) if kind is Views else kind(recipe=recipe)
    assert [needs_device(task, train) for train in (True, False)] == [in_training, in_evaluation]
    assert kind is Views or (needs_device(kind(**ASKED), False) and not needs_device(kind(), True))


def test_and_for_mixing_and_erasing():
    for task in (Classification(mix=v2.MixUp(num_classes=2)), Classification(recipe=v2.RandomErasing())):
        assert needs_device(task, True) and not needs_device(task, False)


def needs_device(task, train):
    try:
        fd.Loader(GREY, task=task, train=train).close()
    except ValueError as error:
        return "device=None" in str(error)
    return False


def test_one_channel_and_the_dtype_hold_in_evaluation_too():
    steps = [v2.PILToTensor(), v2.Resize((8, 8)), v2.Grayscale(), v2.ToDtype(torch.bfloat16, scale=True)]
    for images in both_stages(Classification(8, crop=False, recipe=steps), [(PHOTO, 0)]):
        assert images.dtype == torch.bfloat16 and levels_apart(images, theirs(steps)) < 1.5


def test_what_is_copied_to_the_device_is_uint8():
    task = Classification(
        recipe=[v2.CenterCrop(8), NORMALISED, v2.RandomErasing()], mix=v2.MixUp(num_classes=2)
    )
    with fd.Loader(GREY, task=task, device=None) as loader:
        assert next(iter(loader))[0].dtype == torch.uint8
    on_device = ["ToDtype", "Normalize", "RandomErasing", "MixUp", "on_device"]
    assert task.explain() == [
        *((name, "native") for name in ("decode", "CenterCrop", "collate")),
        *((name, "device") for name in on_device),
    ]
