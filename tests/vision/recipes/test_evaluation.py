"""Without an `eval_recipe`, evaluation has training's size and kind of fit, or asks for one."""

import albumentations as A
import cv2
import numpy as np
import pytest
import pytorch_lightning as pl
import timm.data
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import (
    Classification,
    CopyPaste,
    Detection,
    During,
    Letterbox,
    Mosaic,
    Segmentation,
    Views,
)
from tests.vision.pictures import photo
from tests.vision.recipes.support import batches, levels_apart

PHOTOS = [photo(96, 64, 1), photo(60, 90, 2)]
BICUBIC, FLIP = v1.InterpolationMode.BICUBIC, v2.RandomHorizontalFlip()
FLOATS = [v1.ToTensor(), v1.Normalize([0.4] * 3, [0.5] * 3)]


def albumentations(*steps):
    return A.Compose(steps, bbox_params=A.BboxParams("pascal_voc"))


def letterboxed(size, fill=0, centering=(0.5, 0.5)):
    return lambda image: ImageOps.pad(image, size, Image.BILINEAR, (fill,) * 3, centering)


def sample_of(image):
    width, height = image.size
    objects = {"boxes": [[8, 8, width - 8, height - 8]], "labels": [1]}
    return {"image": image, "label": 0, "mask": np.ones((height, width), np.uint8), **objects}


def seen(task, image, **options):
    return batches(task, [sample_of(image)], **options)[0][0][0]


def by_its_library(steps, image):
    for step in steps:
        image = step(image=np.asarray(image))["image"] if isinstance(step, A.Compose) else step(image)
    return image if torch.is_tensor(image) else v1.ToTensor()(np.array(image))


# Training's recipe, and the evaluation that its users write beside it.
PHOTO_RECIPES = {
    "timm": (timm.data.create_transform(28, True, auto_augment="rand-m9"), [timm.data.create_transform(28)]),
    "timm, bicubic": (
        timm.data.create_transform(28, True, interpolation="bicubic", re_prob=0.5),
        [timm.data.create_transform(28, interpolation="bicubic")],
    ),
    "timm, kept ratio": (
        timm.data.create_transform(32, True, train_crop_mode="rkrc"),
        [timm.data.create_transform(32, crop_pct=1)],
    ),
    "v1 resized crop": ([v1.RandomResizedCrop(28), *FLOATS], [v1.Resize(32), v1.CenterCrop(28), *FLOATS]),
    "v2 resized crop": (
        [v2.RandomResizedCrop(28), FLIP, v2.RandAugment()],
        [v1.Resize(32), v1.CenterCrop(28)],
    ),
    "function first": (
        [lambda image: image.convert("RGB"), v1.RandomResizedCrop(28), *FLOATS],
        [v1.Resize(32), v1.CenterCrop(28), *FLOATS],
    ),
    "optional function": (
        [v1.Resize((20, 30)), v1.RandomApply([ImageOps.mirror]), *FLOATS],
        [v1.Resize((20, 30)), *FLOATS],
    ),
    "lanczos": ([v1.Resize((20, 30), v1.InterpolationMode.LANCZOS)], [v1.Resize((20, 30), BICUBIC)]),
    "cifar": (
        v1.Compose([v1.RandomCrop(32, 4, padding_mode="reflect"), *FLOATS]),
        [v1.CenterCrop(32), *FLOATS],
    ),
    "padding after Normalize": ([*FLOATS, v1.Pad(9)], [*FLOATS, v1.Pad(9)]),
    "grey": ([v1.Resize(20), v1.Grayscale(3)], [v1.Resize(20), v1.Grayscale(3)]),
    "albumentations resized crop": (
        A.Compose([A.RandomResizedCrop((56, 56)), A.ShiftScaleRotate(), A.OneOf([A.Blur(), A.CLAHE()])]),
        [A.Compose([A.SmallestMaxSize(64), A.CenterCrop(56, 56)])],
    ),
}
# These hold for boxes and label maps too.
RECIPES = {
    "no geometry": ([FLIP, v2.ColorJitter(0.4)], []),
    "stretch": ([v2.RandomRotation(9), v2.Resize((24, 40), BICUBIC)], [v1.Resize((24, 40), BICUBIC)]),
    "shorter side": (v2.Resize(32, max_size=40), [v1.Resize(32, max_size=40)]),
    "longer side": (v2.Resize(None, max_size=48), [v2.Resize(None, max_size=48)]),
    "crop": (v2.RandomCrop((20, 30)), [v1.CenterCrop((20, 30))]),
    "side and crop": (v2.Compose([v2.Resize(40), v2.RandomCrop(32)]), [v1.Resize(40), v1.CenterCrop(32)]),
    "letterbox": ([FLIP, Letterbox(48)], [letterboxed((48, 48), 114)]),
    "sides": (v2.RandomShortestSize([24, 30], 99), [v1.Resize(30)]),
    "choice": (
        v2.RandomChoice([v2.Resize(20), v2.Compose([v2.RandomCrop(30), v2.Resize(20)])]),
        [v1.Resize(20)],
    ),
    "during": ([During(v2.RandomCrop(50), stop=3), v2.Resize((20, 20))], [v1.Resize((20, 20))]),
    "albumentations stretch": (
        albumentations(A.RandomCrop(50, 50, p=0.5), A.Resize(24, 40)),
        [A.Compose([A.Resize(24, 40)])],
    ),
    "albumentations side and crop": (
        albumentations(A.SmallestMaxSize(40, interpolation=cv2.INTER_AREA), A.RandomCrop(30, 32)),
        [A.Compose([A.SmallestMaxSize(40, interpolation=cv2.INTER_AREA), A.CenterCrop(30, 32)])],
    ),
    "albumentations letterbox": (
        albumentations(
            A.LongestMaxSize(48), A.PadIfNeeded(48, 48, position="top_left", fill=99), A.HorizontalFlip()
        ),
        [A.Compose([A.LongestMaxSize(48), A.PadIfNeeded(48, 48, position="top_left", fill=99)])],
    ),
    "albumentations multiples": (
        albumentations(A.PadIfNeeded(None, None, 32, 50)),
        [A.Compose([A.PadIfNeeded(None, None, 32, 50)])],
    ),
}
# Where the scale is random, evaluation shows the whole image.
OBJECT_RECIPES = {
    "resized crop of objects": (v2.RandomResizedCrop(48), [letterboxed((48, 48), 0, (0, 0))]),
    "jitter": ([v2.ScaleJitter((48, 48)), v2.RandomCrop(48, pad_if_needed=True)], [letterboxed((48, 48))]),
    "any side": ([v2.RandomResize(48, 99), FLIP, v2.RandomCrop(48)], [letterboxed((48, 48))]),
    "mosaic": (
        [Mosaic(48), v2.RandomAffine(0, scale=(0.5, 1.5)), v2.CenterCrop(48)],
        [letterboxed((48, 48), 114)],
    ),
    "mosaic that stops": (
        [During(Mosaic(48), stop=9), During(Letterbox(48), start=9), v2.CenterCrop(48)],
        [letterboxed((48, 48), 114)],
    ),
}
SSD = [During([v2.RandomZoomOut(), v2.RandomIoUCrop()], stop=5), v2.Resize((30, 30)), CopyPaste(p=0.5)]
CASES = [
    *((Classification, name) for name in PHOTO_RECIPES),
    *((kind, name) for kind in (Classification, Detection, Segmentation) for name in RECIPES),
    *((kind, name) for kind in (Detection, Segmentation) for name in OBJECT_RECIPES),
]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_evaluation_is_what_users_would_write(kind, name):
    recipe, expected = (PHOTO_RECIPES | RECIPES | OBJECT_RECIPES)[name]
    for image in PHOTOS:
        found = seen(kind(recipe=recipe), image, train=False)
        assert levels_apart(found, by_its_library(expected, image)) < 4
        assert name == "sides" or found.shape == seen(kind(recipe=recipe), image).shape


@pytest.mark.parametrize("recipe", [SSD, *(recipe for recipe, _ in OBJECT_RECIPES.values())])
def test_boxes_lead_back_to_the_original(recipe):
    samples = list(map(sample_of, PHOTOS))
    (batch,) = batches(Detection(recipe=recipe), samples, train=False)
    for target, sample in zip(Detection.to_original(batch), samples, strict=True):
        assert target["boxes"].numpy() == pytest.approx(np.array(sample["boxes"]), abs=0.01)


def test_a_subclass_and_an_augment_are_followed_too():
    class Own(Classification):
        def prepare(self, sample):
            return super().prepare(sample)

    assert seen(Own(recipe=v2.RandomResizedCrop(20)), PHOTOS[0], train=False).shape == (3, 20, 20)
    options = {"train": False, "augment": v2.RandomResizedCrop(20)}
    assert seen(Classification(recipe=FLIP), PHOTOS[0], **options).shape == (3, 20, 20)


class OwnCrop(v2.RandomCrop):
    pass


GROWING = [During(v2.Resize((16, 16)), stop=2), During(v2.Resize((32, 32)), start=2)]
UNKNOWN = {
    "mirror": {"recipe": [ImageOps.mirror, v1.Resize((20, 20)), v1.ToTensor()]},
    "<lambda>": {"recipe": [v1.RandomResizedCrop(20), v1.ToTensor(), lambda image: image * 2 - 1]},
    "Lambda": {
        "recipe": [During(v1.Lambda(abs), start=5), v2.RandomResizedCrop(20), v2.ToDtype(torch.uint8)]
    },
    "OwnCrop": {"recipe": OwnCrop(20)},
    "Normalize": {"recipe": A.Compose([A.Normalize(normalization="image")])},
    "Crop": {"recipe": A.Compose([A.Crop(0, 0, 9, 9)])},
    "in epoch 2": {"recipe": GROWING},
    "has size=": {"recipe": v2.RandomResizedCrop(20), "size": 32},
}


@pytest.mark.parametrize("cause", UNKNOWN)
def test_what_cannot_be_known_is_asked_for_by_evaluation_alone(cause):
    task = Classification(**UNKNOWN[cause])
    assert task.explain() and seen(task, PHOTOS[0]).ndim == 3
    with pytest.raises(ValueError, match=f"{cause}.*eval_recipe="):
        fd.Loader(PHOTOS, task=task, train=False, device="cpu")
    task = Classification(**UNKNOWN[cause], eval_recipe=v2.Resize((8, 8)))
    assert seen(task, PHOTOS[0], train=False).shape == (3, 8, 8)


def test_views_that_change_their_size_ask_too():
    with pytest.raises(ValueError, match="eval_recipes="):
        fd.Loader(PHOTOS, task=Views([GROWING]), train=False, device="cpu")
    assert batches(Views([[OwnCrop(20)]]), PHOTOS, train=False)[0]["views"][0].shape == (2, 3, 20, 20)


class Model(pl.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.shapes, self.layer = recipe, [], torch.nn.Linear(1, 1)

    def configure_task(self, stage):
        return Classification(recipe=self.recipe)

    def training_step(self, batch):
        self.shapes.append(batch[0].shape[-2:])

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_under_a_trainer():
    def trainer():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return pl.Trainer(max_epochs=1, num_sanity_val_steps=0, accelerator="cpu", **quiet)

    samples, options = fd.as_source(list(map(sample_of, PHOTOS))), {"batch_size": 2, "num_workers": 0}
    data = fd.DataModule(samples, samples, test=samples, predict=samples, **options)
    model = Model(v2.RandomResizedCrop(20))
    for run in (trainer().fit, trainer().test, trainer().predict):
        run(model, datamodule=data)
    assert model.shapes == [(20, 20)] * 4

    model = Model(OwnCrop(20))
    trainer().fit(model, fd.DataModule(samples, **options))
    with pytest.raises(ValueError, match="eval_recipe="):
        trainer().fit(model, data)
    assert model.shapes == [(20, 20)]
