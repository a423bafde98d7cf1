"""NearestSize, against torchvision's resize and centre crop."""

from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pytorch_lightning import LightningModule
from pytorch_lightning.cli import LightningCLI
from torchvision import tv_tensors
from torchvision.transforms import v2

import flash_data as fd
from flash_data.codecs import images
from flash_data.vision import Classification, Detection, NearestSize, Segmentation, Views
from tests.vision.pictures import encode, photo, turned
from tests.vision.recipes.support import batches, levels_apart, ours, python_steps, theirs

SIZES = [(32, 32), (24, 48), (48, 24)]
NEAREST = NearestSize(SIZES)
WIDE, TALL = photo(100, 60, 1), photo(45, 120, 2)
# What it stands for on each of those.
FOR_WIDE = [v2.Resize((28, 48)), v2.CenterCrop((24, 48))]
FOR_TALL = [v2.Resize((64, 24)), v2.CenterCrop((48, 24))]
TO_TENSOR, FLIP = v2.PILToTensor(), v2.RandomHorizontalFlip(1)
TO_FLOATS = [TO_TENSOR, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]


@pytest.mark.parametrize(
    "sizes, image, wanted",
    [
        ([(20, 20), (20, 40)], (100, 140), (20, 20)),
        ([(20, 20), (20, 40)], (100, 145), (20, 40)),  # nearer to 1 than to 2, but not by the logarithm
        ([(20, 20), (40, 20)], (145, 100), (40, 20)),
        ([(10, 30), (30, 90), (20, 20)], (14, 40), (10, 30)),
        ([(10, 30), (30, 90), (20, 20)], (20, 60), (30, 90)),
        ([(21, 33), (33, 21)], (50, 50), (21, 33)),
        ([(33, 21), (21, 33)], (50, 50), (33, 21)),
        (np.array(SIZES), (1, 3000), (24, 48)),
    ],
)
def test_the_nearest_ratio_wins_then_the_nearest_area_then_the_first(sizes, image, wanted):
    assert ours([NearestSize(sizes)], Image.new("RGB", image[::-1])).shape[2:] == wanted


@pytest.mark.parametrize("image, same", [(WIDE, FOR_WIDE), (TALL, FOR_TALL)])
@pytest.mark.parametrize(
    "before, after",
    [
        ([], [TO_TENSOR]),
        ([FLIP, v2.ColorJitter((0.7, 0.7))], [TO_TENSOR]),
        ([], [FLIP, v2.RandomInvert(1), *TO_FLOATS]),
        ([ImageOps.flip], [TO_TENSOR]),
        (TO_FLOATS, []),
    ],
)
def test_the_pixels_are_torchvisions(image, same, before, after):
    natively = before not in ([ImageOps.flip], TO_FLOATS)
    found = ours(v2.Compose([*before, NEAREST, *after]), image, natively=natively)
    assert levels_apart(found, theirs([*before, *same, *after], image)) < 1.5


def test_the_pixels_are_the_same_without_the_extension(monkeypatch):
    monkeypatch.setattr(images, "_native", None)
    assert levels_apart(ours([NEAREST], WIDE, natively=False), theirs([*FOR_WIDE, TO_TENSOR], WIDE)) < 1


def test_it_goes_by_what_earlier_steps_have_left():
    before = v2.Resize((120, 45))
    assert levels_apart(ours([before, NEAREST], WIDE), theirs([before, *FOR_TALL, TO_TENSOR], WIDE)) < 1


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("train", [True, False])
def test_a_turned_photo_is_sized_upright_in_every_stage(train, cache):
    data = encode(TALL.transpose(Image.Transpose.ROTATE_90), exif=turned(6), quality=98, subsampling=0)
    task = Classification(recipe=[NEAREST, v2.RandomErasing(0)])
    samples = [{"image": fd.EncodedImage(data), "label": 0}]
    ((found, _),) = batches(task, samples, train=train, cache=cache)
    assert levels_apart(found, theirs([*FOR_TALL, TO_TENSOR], TALL)) < 2
    assert ("NearestSize", "native") in task.explain() and not python_steps(task)


@pytest.mark.parametrize("argument", ["recipe", "eval_recipe"])
def test_boxes_masks_and_keypoints_follow(argument):
    masks = np.zeros((1, 120, 45), np.uint8)
    masks[0, 30:75, 15:30] = 1
    sample = {"image": TALL, "boxes": [[15, 30, 30, 75]], "labels": [1], "masks": masks}
    sample["keypoints"] = [[[15, 30, 2], [15, 3, 2]]]
    task = Detection(layout="padded", **{argument: NEAREST})
    ((found, targets),) = batches(task, [sample], train=False)
    assert found.shape == (1, 3, 48, 24)
    assert targets["boxes"][0, 0].tolist() == pytest.approx([8, 8, 16, 32])
    assert targets["keypoints"][0, 0, 0].tolist() == pytest.approx([8, 8, 2])
    assert targets["keypoints"][0, 0, 1, 2] == 0
    assert targets["masks"][0, 0, 8:32, 8:16].all() and targets["masks"].sum() == 24 * 8


@pytest.mark.parametrize("train", [True, False])
def test_a_label_map_follows(train):
    ids = np.add.outer(np.arange(120) // 15, np.arange(45) // 15).astype(np.uint8)
    ((_, labels),) = batches(Segmentation(recipe=NEAREST), [(TALL, ids)], train=train)
    assert labels.equal(v2.Compose(FOR_TALL)(tv_tensors.Mask(ids[None])).long())


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    "task",
    [
        Classification(recipe=NEAREST),
        Views([NEAREST]),
        Segmentation(recipe=NEAREST),
        *(Detection(recipe=NEAREST, layout=layout) for layout in ("padded", "detr", "yolo")),
    ],
)
def test_a_batch_of_several_sizes_is_refused_and_not_skipped(task, train):
    targets = {"label": 0, "boxes": [], "labels": []}
    samples = [{"image": one, "mask": np.ones(one.size[::-1], np.uint8), **targets} for one in (WIDE, TALL)]
    with pytest.raises(ValueError, match=r'batch_by=fd\.Buckets\("size"\)') as caught:
        batches(task, samples, train=train, on_error="skip")
    assert not isinstance(caught.value, fd.DataError)


def test_torchvisions_detectors_get_a_list_of_several_sizes():
    samples = [{"image": image, "boxes": [], "labels": []} for image in (WIDE, TALL)]
    ((found, _),) = batches(Detection(recipe=NEAREST), samples)
    assert [image.shape[1:] for image in found] == [(24, 48), (48, 24)]


def test_from_yaml(tmp_path):
    step = "{class_path: flash_data.vision.NearestSize, init_args: {sizes: [[32, 32], [24, 48]]}}"
    task = f"{{class_path: flash_data.vision.Classification, init_args: {{recipe: [{step}]}}}}"
    (tmp_path / "config.yaml").write_text(f"data: {{train: {tmp_path}/photos, task: {task}}}")
    (tmp_path / "photos/cat").mkdir(parents=True)
    WIDE.save(tmp_path / "photos/cat/0.jpg")
    options = {"run": False, "seed_everything_default": False, "trainer_defaults": {"logger": False}}
    with mock.patch("sys.argv", ["train", "--config", str(tmp_path / "config.yaml")]):
        datamodule = LightningCLI(LightningModule, fd.DataModule, **options).datamodule
    with datamodule.train_dataloader() as loader:
        assert next(iter(loader))[0].shape == (1, 3, 24, 48)


@pytest.mark.parametrize(
    "sizes",
    [[], [[]], 64, None, "64", (64, 48), [(64, 0)], [(64, 48.0)], [(1, 2, 3)], [(8, 8), 8], [(True, 2)]],
)
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match=r"list of \(height, width\) pairs"):
        NearestSize(sizes)
