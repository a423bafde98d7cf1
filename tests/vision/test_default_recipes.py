"""The Tasks' arguments are a recipe, and a picture keeps its bands and dtype through it."""

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Detection, Segmentation, Views
from tests.vision.pictures import encode

TARGETS = {"label": 0, "boxes": [[2, 2, 20, 12], [4, 4, 8, 8]], "labels": [1, 2]}


def first_batch(task, image, train=False, **more):
    samples = [{"image": image, **TARGETS, **more}] * 2
    with fd.Loader(samples, 2, task=task, train=train, num_workers=0, device="cpu") as loader:
        return next(iter(loader))


@pytest.mark.parametrize(("bands", "dtype"), [(4, torch.uint8), *((n, torch.float32) for n in (2, 3, 4, 13))])
@pytest.mark.parametrize("kind", [Classification, Detection, Segmentation, Views])
def test_every_band_is_resized_as_torchvision_does(bands, dtype, kind):
    image = torch.rand(bands, 24, 32, generator=torch.Generator().manual_seed(0))
    image = v2.functional.to_dtype(image, dtype, scale=True)
    steps = [v2.Resize((12, 20)), v2.RandomHorizontalFlip(1), v2.CenterCrop(10)]
    task = Views([steps]) if kind is Views else kind(recipe=steps)
    batch = first_batch(task, image, train=True, mask=np.zeros((24, 32), np.uint8))
    found = batch["views"][0] if kind is Views else batch[0]
    wanted = v2.functional.to_dtype(v2.Compose(steps)(image), scale=True)
    torch.testing.assert_close(found[0], wanted, atol=1.01 / 255, rtol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest", "nearest-exact"])
@pytest.mark.parametrize("antialias", [False, True])
def test_floats_are_cropped_after_their_resize_as_torchvision_does(mode, antialias):
    image = torch.rand(4, 37, 53, generator=torch.Generator().manual_seed(0))
    resize = v2.Resize(20, v2.InterpolationMode(mode), antialias=antialias)
    steps = [v2.CenterCrop((31, 44)), resize, v2.CenterCrop(15)]
    images, _ = first_batch(Classification(recipe=steps), image, train=True)
    torch.testing.assert_close(images[0], v2.Compose(steps)(image), atol=1e-4, rtol=0)


def test_a_tiffs_further_band_is_kept_and_its_alpha_is_not():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    for mode, bands in (("RGBX", 4), ("RGBA", 3)):
        file = encode(Image.frombytes(mode, (8, 8), pixels.tobytes()), "TIFF")
        images, _ = first_batch(Classification(None), fd.EncodedImage(file))
        np.testing.assert_array_equal((images[0] * 255).round().permute(1, 2, 0), pixels[:, :, :bands])


def test_colour_steps_refuse_other_bands():
    with pytest.raises(ValueError, match="4 bands"):
        first_batch(Classification(8, color=True), torch.rand(4, 24, 32), train=True)


@pytest.mark.parametrize(
    ("kind", "argument"),
    [
        *(
            (kind, {name: True})
            for kind in (Classification, Detection, Segmentation)
            for name in ("crop", "flip", "color")
        ),
        (Classification, {"scale": (0.5, 1)}),
        (Classification, {"ratio": (1, 1)}),
        (Detection, {"keep_ratio": True}),
    ],
)
def test_an_argument_that_a_recipe_would_void_is_refused(kind, argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))}="):
        kind(recipe=[v2.Resize((8, 8))], **argument)


@pytest.mark.parametrize("kind", [Classification, Detection, Segmentation])
def test_a_step_cannot_be_both_switched_off_and_in_the_recipe(kind):
    steps = {"crop": v2.RandomCrop(8), "flip": v2.RandomHorizontalFlip(), "color": v2.ColorJitter(0.1)}
    for name, step in steps.items():
        kind(recipe=[v2.Resize(8)], **{name: False})
        with pytest.raises(ValueError, match=f"{name}=False"):
            kind(recipe=v2.Compose([v2.Resize(8), step]), **{name: False})


@pytest.mark.parametrize("kind", [Classification, Detection, Segmentation])
@pytest.mark.parametrize("slot", ["transforms", "recipe"])
def test_the_arguments_in_an_earlier_releases_checkpoint_still_load(kind, slot):
    step = {"class_path": "torchvision.transforms.v2.RandomInvert", "init_args": {"p": 1.0}}
    saved = {"crop": True, "flip": True, "color": False, "transforms": None, "recipe": None, slot: step}
    parser = ArgumentParser()
    parser.add_argument("--task", type=fd.Task)
    config = parser.parse_object(
        {"task": {"class_path": f"flash_data.vision.{kind.__name__}", "init_args": saved}}
    )
    steps = [name for name, _ in parser.instantiate_classes(config).task.explain()]
    assert steps[1] == "RandomInvert" and ("flip" in steps) == (slot == "transforms")
    with pytest.raises(TypeError, match="recipe="):
        kind(transforms=v2.RandomInvert())


@pytest.mark.parametrize(
    ("layout", "size", "expected"),
    [
        ("detr", (300, 400), (800, 1066)),
        ("detr", (100, 400), (333, 1333)),
        ("rt_detr", (300, 400), (640, 640)),
    ],
)
def test_detrs_layouts_evaluate_at_their_models_size(layout, size, expected):
    batch = first_batch(Detection(layout=layout), np.zeros((*size, 3), np.uint8))
    assert batch["pixel_values"].shape[2:] == expected


def test_yolos_masks_number_the_objects_with_the_smaller_on_top():
    masks = np.zeros((2, 16, 32), np.uint8)
    masks[0, 4:8, 4:8], masks[1, 2:12, 2:20] = 1, 1
    batch = first_batch(Detection(None, layout="yolo"), np.zeros((16, 32, 3), np.uint8), masks=masks)
    np.testing.assert_array_equal(batch["masks"][1], np.where(masks[0], 1, 2 * masks[1]))


@pytest.mark.parametrize("lengths", [(3, 3), (3, 5)])
def test_kept_fields_have_one_entry_for_each_sample(lengths):
    image = np.zeros((8, 8, 3), np.uint8)
    samples = [{"image": image, "json": {"ids": list(range(n)), "similarity": n / 8}} for n in lengths]
    task = Views([[]], keep=["ids", "json.similarity"])
    (batch,) = fd.Loader(samples, 2, task=task, train=False, num_workers=0)
    assert batch["ids"] == [list(range(n)) for n in lengths]
    assert batch["json.similarity"].tolist() == [n / 8 for n in lengths]


@pytest.mark.parametrize("train", [False, True])
def test_views_of_different_sizes_reach_an_own_collate(train):
    class Listed(Views):
        def collate(self, samples):
            return [tuple(sample["views"][0].shape) for sample in samples]

    samples = [np.zeros((32, width, 3), np.uint8) for width in (32, 64)]
    (batch,) = fd.Loader(samples, 2, task=Listed([v2.Resize(16)]), train=train, num_workers=0)
    assert sorted(batch) == [(3, 16, 16), (3, 16, 32)]
