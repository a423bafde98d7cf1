import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Mosaic, Segmentation
from tests.support.shards import write_samples
from tests.vision.objects import MAPPED, first_batch, shown
from tests.vision.pictures import encode, photo

PLAIN = {"size": None, "flip": False}
TRANSFORMS = {
    "v2": v2.Compose(
        [v2.RandomResize(140, 200), v2.RandomCrop(190, pad_if_needed=True), v2.RandomHorizontalFlip()]
    ),
    "albumentations": A.Compose(
        [A.Rotate(30, p=1), A.RandomCrop(190, 190, pad_if_needed=True), A.HorizontalFlip()]
    ),
}


def assert_labels_match(batch, ignore_index=255):
    images, labels = batch[:2]
    colours = torch.stack(list(map(shown, images)))
    assert labels.shape == colours.shape and set(labels.unique().tolist()) == {0, 1, 2, 3, ignore_index}
    assert (labels.where(labels != ignore_index, 0) != colours).sum() < 0.06 * (colours > 0).sum()


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 160},
        {"size": (150, 250), "crop": False, "ignore_index": -100},
        {"size": None, "max_side": 180},
        {"recipe": TRANSFORMS["v2"]},
        {"recipe": [v1.RandomRotation(30), v1.RandomResizedCrop(150, (0.5, 1))]},
        {"recipe": [Mosaic(160), v2.CenterCrop(220)]},
    ],
)
def test_labels_follow_the_pixels(options, train):
    batch = first_batch(MAPPED, Segmentation(**options), train)
    assert (batch[0].dtype, batch[1].dtype) == (torch.float32, torch.int64)
    assert_labels_match(batch, options.get("ignore_index", 255))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("slot", ["recipe", "augment", "transform"])
@pytest.mark.parametrize("field", [None, "classes"])
def test_labels_follow_users_transforms_and_their_padding_is_ignored(name, slot, field):
    given = {slot: TRANSFORMS[name]}
    task = Segmentation(None, mask=field, **given if slot == "recipe" else {"recipe": []})
    samples = [{"photo": sample["image"], field or "seg.png": sample["mask"]} for sample in MAPPED]
    data = fd.DataModule(
        samples, task=task, num_workers=0, **given if slot in ("augment", "transform") else {}
    )
    batch = next(iter(data.train_dataloader()))
    assert batch[0].shape[2:] == (190, 190)
    assert_labels_match(batch)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_labels_follow_with_no_task(name):
    mapped = list(fd.as_source(MAPPED).map(TRANSFORMS[name]))
    for sample in mapped:
        image = torch.as_tensor(sample["image"])
        colours = shown(image if len(image) == 3 else image.permute(2, 0, 1))
        assert (sample["mask"] != colours).float().mean() < 0.02
    assert any(sample["mask"].any() for sample in mapped)


@pytest.mark.parametrize("step", ["prepare", "augment", "finish", "collate"])
@pytest.mark.parametrize("train", [True, False])
def test_a_subclass_and_a_cache_give_the_same(step, train):
    def own(self, *arguments):
        return getattr(Segmentation, step)(self, *arguments)

    expected = first_batch(MAPPED, Segmentation(96), train)
    for task, cache in ((type("Own", (Segmentation,), {step: own})(96), None), (Segmentation(96), "memory")):
        torch.testing.assert_close(first_batch(MAPPED, task, train, cache=cache), expected, atol=0.01, rtol=0)


IDS = (np.arange(24 * 32).reshape(24, 32) % 5).astype(np.uint8)
FORMS = {
    "16 bits": (encode(Image.fromarray(IDS.astype(np.uint16) * 1000), "PNG"), 1000),
    "grey": (encode(Image.fromarray(IDS), "PNG"), 1),
    "grey as RGB": (encode(Image.fromarray(IDS).convert("RGB"), "PNG"), 1),
    "PIL": (Image.fromarray(IDS), 1),
    "tensor": (torch.from_numpy(IDS).long()[None] * 70_000, 70_000),
    "array": (IDS[:, :, None], 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_stored_numbers_are_the_classes(form):
    value, factor = FORMS[form]
    labels = first_batch([(photo(32, 24), value)], Segmentation((48, 80)), train=False)[1][0]
    assert np.array_equal(labels[::2, :64:2], IDS.astype(int) * factor) and (labels[:, 64:] == 255).all()


def test_a_png_beside_a_photo_in_a_shard(tmp_path):
    shard = write_samples(tmp_path / "a.tar", [{"jpg": encode(photo(32, 24)), "png": FORMS["grey"][0]}])
    data = fd.DataModule(val=shard, task=Segmentation(None), num_workers=0)
    assert np.array_equal(next(iter(data.val_dataloader()))[1][0], IDS)
    plain = fd.DataModule(val=[(photo(32, 24), IDS * 0 + 255)], task=Segmentation(None), num_workers=0)
    assert np.asarray(data.show_batch("val")).std() != np.asarray(plain.show_batch("val")).std()


def test_predicting_needs_no_labels():
    data = fd.DataModule(predict=[{"image": photo(32, 16)}], task=Segmentation(32), num_workers=0)
    _, labels, keys = next(iter(data.predict_dataloader()))
    assert labels[0, :, 0].tolist() == [0] * 16 + [255] * 16 and keys == [0]


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"mask": photo(32, 24)}, "holds colours"),
        ({"mask": IDS[:9]}, "has the shape"),
        ({"mask": IDS / 2}, "whole number"),
        ({"label": 3}, "no label map"),
        ({"seg": IDS, "gt": IDS}, "several label maps"),
    ],
)
def test_a_bad_label_map_is_named(sample, cause):
    with pytest.raises(fd.DataError, match=cause):
        first_batch([{"image": photo(32, 24), **sample}], Segmentation())
