"""A Plan's `output_sizes` foretells the sizes in its batches."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd
from flash_data.augment.geometry import Border
from flash_data.codecs import images, images_pillow
from flash_data.core.plan import Setting
from flash_data.core.task import in_stage
from flash_data.loading.run.work import CompiledTask
from flash_data.support.randomness import for_repeats
from flash_data.vision import Classification, Detection, Mosaic, NearestSize, Segmentation, Views
from tests.vision.pictures import encode, photo, turned


def sample(width, height, orientation=1):
    stored = (height, width) if orientation > 4 else (width, height)
    return {
        "image": fd.EncodedImage(encode(photo(*stored), exif=turned(orientation)), exif=True),
        "label": 0,
        "mask": fd.EncodedImage(encode(Image.new("L", (width, height), 1), "PNG")),
        "boxes": [[2, 3, 20, 22], [15, 12, 29, 28]],
        "labels": [0, 1],
        "iscrowd": [0, 1],
        "masks": [[[2, 3, 20, 3, 20, 22]], [[15, 12, 29, 12, 29, 28]]],
    }


def narrower(image, *targets):
    return v2.Pad((0, 3))(image, *targets)


SAMPLES = [sample(64, 40), sample(33, 70), sample(48, 48), sample(40, 64, 6), sample(90, 31)]
SEEDS = np.random.default_rng(0).integers(1 << 63, size=len(SAMPLES)).astype(np.uint64)
NEAREST = NearestSize([(16, 16), (12, 24), (24, 12), (48, 24)])
DRAWN = v2.RandomShortestSize([16, 20, 24, 28], 50)
NATIVE = {
    "nearest": [NEAREST, v2.RandomHorizontalFlip(), v2.ColorJitter(0.2)],
    "drawn": [v2.ColorJitter(0.2), DRAWN],
    "settling": [v2.RandomZoomOut(), v2.RandomRotation(20), v2.RandomResize(20, 40), v2.Pad(2), DRAWN],
    "choice": [v2.RandomChoice([NEAREST, DRAWN, v2.RandomCrop(30)])],
}
RECIPES = NATIVE | {"written": [DRAWN, narrower, v2.RandomResize(20, 40), v2.ToImage()]}
TASKS = {
    "Classification": lambda recipe: Classification(recipe=recipe),
    "max_side": lambda recipe: Detection(recipe=recipe, max_side=88),
    "Detection": lambda recipe: Detection(recipe=[v2.RandomIoUCrop(), v2.Pad(12), *recipe], drop_crowd=True),
    "Segmentation": lambda recipe: Segmentation(recipe=recipe),
    "Views": lambda recipe: Views([recipe, v2.Resize((8, 8))]),
}


def plan_for(task, stage="train", augment=None):
    return CompiledTask(in_stage(task, stage), Setting(augment=augment)).plan


def real_size(plan, given, seed, prepared):
    """Alone in its batch, a sample is not padded."""
    batch = plan.layout(plan.through_ops([given], for_repeats(seed[None], plan.repeats), prepared=prepared))
    if isinstance(batch, dict):
        batch = batch.get("views") or [batch["pixel_values"]]
    return list(batch[0][0].shape[-2:])


def check(plan, prepared):
    samples = plan.for_cache(SAMPLES) if prepared else SAMPLES
    found = plan.output_sizes(samples, SEEDS, prepared)
    assert found.dtype.kind == "i"
    assert found.tolist() == [real_size(plan, *pair, prepared) for pair in zip(samples, SEEDS, strict=True)]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS)
def test_with_recipes(task, recipe, prepared):
    check(plan_for(TASKS[task](RECIPES[recipe])), prepared)


class OwnPrepare(Classification):
    def prepare(self, sample):
        sample = super().prepare(sample)
        return {**sample, "image": sample["image"][:, :25]}


class OwnAugment(Classification):
    def augment(self, sample, rng):
        sample["image"].add_(1)
        return {**sample, "image": sample["image"][:, : rng.integers(5, 25)]}


class OwnSteps(OwnPrepare, OwnAugment):
    def collate(self, samples):
        return [[sample["image"] for sample in samples]]


class OwnPlan(Classification):
    def make_plan(self, setting):
        plan = super().make_plan(setting)
        return replace(plan, ops=[*plan.ops, Border((1, 2, 3, 4))])


class OwnViews(Views):
    def collate(self, samples):
        return super().collate(samples)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize(
    "task",
    [
        Classification((10, 12), repeats=2),
        Classification(None, max_side=50),
        Detection(None),
        Detection((20, 30), keep_ratio=True),
        Segmentation(None, max_side=50),
        Segmentation(24),
        *(kind(recipe=NEAREST) for kind in (OwnPrepare, OwnAugment, OwnSteps, OwnPlan)),
        OwnViews([DRAWN, NEAREST]),
    ],
)
def test_with_arguments_and_subclasses(task, stage, prepared):
    check(plan_for(task, stage), prepared)


@pytest.mark.parametrize("task", [Classification(recipe=DRAWN), Views([DRAWN])])
def test_with_the_loaders_augment(task):
    def cut(sample, rng):
        return {**sample, "image": sample["image"][:, : rng.integers(10, 30)]}

    check(plan_for(task, augment=cut), False)


@pytest.mark.parametrize("recipe", NATIVE)
@pytest.mark.parametrize("task", TASKS)
def test_native_steps_decode_nothing(task, recipe, monkeypatch):
    plan = plan_for(TASKS[task](NATIVE[recipe]))
    monkeypatch.delattr(images, "render")
    monkeypatch.delattr(images_pillow, "stored_values")
    assert plan.output_sizes(SAMPLES, SEEDS, False).shape == (len(SAMPLES), 2)


def test_a_step_that_works_in_place_leaves_the_samples_as_they_were():
    plan = plan_for(OwnSteps(recipe=NEAREST))
    samples = plan.for_cache(SAMPLES)
    before = pickle.loads(pickle.dumps(samples))
    plan.output_sizes(samples, SEEDS, True)
    assert all(torch.equal(new["image"], old["image"]) for new, old in zip(samples, before, strict=True))


def test_a_damaged_header_is_a_data_error():
    samples = [{"image": fd.EncodedImage(b"\xff\xd8 and no more"), "label": 0}]
    with pytest.raises(fd.DataError):
        plan_for(Classification(recipe=NEAREST)).output_sizes(samples, SEEDS[:1], False)


class Nameless(OwnSteps):
    def finish(self, sample):
        return {"pixels": sample["image"].flatten()}


@pytest.mark.parametrize(
    "task, cause",
    [
        (Detection(recipe=v2.RandomApply([Mosaic(16)])), "Mosaic takes partners"),
        (Classification(recipe=DRAWN, repeats=3), "repeats of a sample have drawn different sizes"),
        (Nameless(), "no one image"),
    ],
)
def test_a_size_that_cannot_be_known_is_refused(task, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        plan_for(task).output_sizes(SAMPLES, SEEDS, False)
    assert not isinstance(caught.value, fd.DataError)
