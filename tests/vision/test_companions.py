"""A library's transform moves all that belongs to a picture, in every slot, or it is refused."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Detection, Segmentation
from tests.vision.pictures import encode

RNG = np.random.default_rng(0)
PHOTO, CLEAN = RNG.integers(0, 256, (2, 12, 20, 3), np.uint8)
CLASSES = RNG.integers(0, 5, (12, 20), np.uint8)
DEPTH = RNG.random((12, 20), np.float32) * 80

# Each is a mirror and then the middle 8 x 10, which NumPy does by `expected`.
MOVING = {
    "v2": v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((8, 10))]),
    "albumentations": A.Compose(
        [A.HorizontalFlip(p=1), A.CenterCrop(8, 10)], bbox_params=A.BboxParams("pascal_voc")
    ),
}
FORMS = {
    "file": lambda pixels: fd.EncodedImage(encode(Image.fromarray(pixels), "PNG")),
    "PIL": Image.fromarray,
    "array": np.copy,
    "tensor": lambda pixels: torch.from_numpy(np.moveaxis(pixels, -1, 0) if pixels.ndim == 3 else pixels),
}
SLOTS = ("map", "transform", "augment")


def expected(pixels):
    return pixels[:, ::-1][2:10, 5:15]


def first_batch(sample, slot, transform, task=None):
    source = fd.as_source([sample] * 2)
    options = {"train": source.map(transform)} if slot == "map" else {"train": source, slot: transform}
    return next(iter(fd.DataModule(**options, task=task, num_workers=0).train_dataloader()))


@pytest.mark.parametrize("library", MOVING)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slot", SLOTS)
def test_photos_and_maps_move_together_and_keep_their_layout(library, form, slot):
    given = {"image": PHOTO, "clean": CLEAN, "mask": CLASSES}
    sample = {name: FORMS[form](pixels) for name, pixels in given.items()} | {"depth": DEPTH, "id": 7}
    batch = first_batch(sample, slot, MOVING[library])
    for name, pixels in (given | {"depth": DEPTH}).items():
        wanted = expected(pixels)
        if pixels.ndim == 3 and form != "array":
            wanted = wanted.transpose(2, 0, 1)
        np.testing.assert_array_equal(batch[name][0].squeeze(0), wanted, name)
    assert batch["id"].tolist() == [7, 7]


@pytest.mark.parametrize("library", MOVING)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slot", [*SLOTS, "recipe"])
def test_targets_move_alike_in_every_slot(library, form, slot):
    def batch_of(kind, **targets):
        recipe = MOVING[library] if slot == "recipe" else []
        task = kind(None, recipe=recipe)
        sample = {"image": FORMS[form](PHOTO), **targets}
        return first_batch(
            sample, *(("augment", None) if slot == "recipe" else (slot, MOVING[library])), task
        )

    images, labels = batch_of(Segmentation, mask=FORMS[form](CLASSES))
    np.testing.assert_array_equal((images[0] * 255).round().permute(1, 2, 0), expected(PHOTO))
    np.testing.assert_array_equal(labels[0], expected(CLASSES))
    _, targets = batch_of(Detection, boxes=[[6, 3, 9, 8]], labels=[2], masks=(CLASSES == 1)[None])
    torch.testing.assert_close(targets[0]["boxes"], torch.tensor([[6.0, 1, 9, 6]]))
    np.testing.assert_array_equal(targets[0]["masks"][0], expected(CLASSES == 1))


@pytest.mark.parametrize("library", MOVING)
@pytest.mark.parametrize("slot", SLOTS)
def test_a_deep_picture_keeps_its_numbers_without_a_task(library, slot):
    millimetres = (DEPTH * 800).astype(np.uint16)
    for given in (FORMS["file"](millimetres), millimetres, torch.from_numpy(millimetres.astype(np.int32))):
        found = first_batch({"image": given}, slot, MOVING[library])["image"][0]
        assert not found.is_floating_point()
        np.testing.assert_array_equal(found.squeeze(0), expected(millimetres))


@pytest.mark.parametrize("resize", [v2.Resize((5, 7)), A.Compose([A.Resize(5, 7)])])
@pytest.mark.parametrize("form", FORMS)
def test_a_second_photo_is_filtered_and_a_map_is_not(resize, form):
    sample = {"image": PHOTO, "clean": PHOTO, "mask": CLASSES * 50}
    batch = first_batch({name: FORMS[form](pixels) for name, pixels in sample.items()}, "augment", resize)
    assert batch["clean"].equal(batch["image"])
    assert not (batch["mask"] % 50).any()


@pytest.mark.parametrize("resize", [v2.Resize((5, 7)), A.Compose([A.Resize(5, 7)])])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slot", SLOTS)
def test_a_grey_pair_stays_a_pair(resize, form, slot):
    for grey in (PHOTO[:, :, 0].copy(), (DEPTH * 800).astype(np.uint16))[: 1 if form == "PIL" else 2]:
        batch = first_batch({name: FORMS[form](grey) for name in ("noisy", "clean")}, slot, resize)
        assert batch["noisy"].shape[-2:] == (5, 7)
        np.testing.assert_array_equal(batch["clean"], batch["noisy"])


def test_albumentations_own_declaration_holds():
    transform = A.Compose([A.InvertImg(p=1)], additional_targets={"clean": "mask"})
    batch = first_batch({"image": PHOTO, "clean": PHOTO}, "augment", transform)
    np.testing.assert_array_equal(batch["image"][0], 255 - PHOTO)
    np.testing.assert_array_equal(batch["clean"][0], PHOTO)


def test_16_bits_are_not_scaled_as_32():
    sample = {"image": FORMS["file"]((DEPTH * 800).astype(np.uint16))}
    with pytest.raises(fd.DataError, match="int32"):
        first_batch(sample, "augment", v2.ToDtype(torch.float32, scale=True))


@pytest.mark.parametrize("slot", SLOTS)
@pytest.mark.parametrize(
    ("transform", "other", "words"),
    [
        (v1.RandomHorizontalFlip(1), {"mask": CLASSES}, "v2"),
        (v1.RandomHorizontalFlip(1), {"clean": CLEAN}, "v2"),
        (A.HorizontalFlip(p=1), {"boxes": [[1, 1, 5, 5]], "labels": [0]}, "bbox_params"),
        (v2.RandomHorizontalFlip(1), {"small": CLEAN[:6, :10]}, "sizes differ"),
        (v2.RandomHorizontalFlip(1), {"flow": np.stack([DEPTH, DEPTH])}, "vectors"),
        (v2.RandomHorizontalFlip(1), {"keypoints": [[[2, 3, 2]]]}, "no 'boxes'"),
        (A.HorizontalFlip(p=1), {"bboxes": [[1, 1, 5, 5]]}, "ReadBoxes"),
        (v2.RandomHorizontalFlip(1), {"target": {"mask": CLASSES}}, "a field of its own"),
        (v2.RandomHorizontalFlip(1), {"others": [CLEAN, CLEAN]}, "a field of its own"),
        (v2.Resize((5, 7)), {"target": CLEAN}, "a photo or a map"),
    ],
)
def test_what_would_stay_behind_is_refused(slot, transform, other, words):
    with pytest.raises((TypeError, fd.DataError), match=words):
        first_batch({"image": PHOTO, **other}, slot, transform)


@pytest.mark.parametrize("border", [cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101, cv2.BORDER_WRAP])
@pytest.mark.parametrize("step", ["Rotate", "Affine"])
def test_keypoints_do_not_depend_on_the_border(border, step):
    sample = {"image": np.zeros((80, 100, 3), np.uint8), "boxes": [[30, 24, 70, 56]], "labels": [1]}
    sample["keypoints"] = np.array([[[35, 28, 2], [65, 52, 2]]], np.float32)

    def keypoints(mode):
        angles = {"limit" if step == "Rotate" else "rotate": (-20, 20)}
        turn = getattr(A, step)(**angles, border_mode=mode, p=1)
        recipe = A.Compose([turn], bbox_params=A.BboxParams("pascal_voc"))
        task = Detection(None, recipe=recipe, flip_pairs=[])
        return first_batch(sample, "augment", None, task)[1][0]["keypoints"][0]

    right = keypoints(cv2.BORDER_CONSTANT)
    assert (right[:, 2] == 2).all()
    torch.testing.assert_close(keypoints(border), right)


class Rectangles(fd.IndexedSource):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"image": PHOTO, "rectangles": [[6, 3, 9, 7]], "labels": [1]}

    def make_info(self):
        return fd.Info(roles={"rectangles": "boxes"})


@pytest.mark.parametrize("library", MOVING)
@pytest.mark.parametrize("slot", SLOTS)
def test_boxes_move_under_the_name_that_the_source_states(library, slot):
    source, transform = Rectangles(), MOVING[library]
    options = {"train": source.map(transform)} if slot == "map" else {"train": source, slot: transform}
    task = Detection(None, crop=False, flip=False, color=False)
    _, targets = next(iter(fd.DataModule(**options, task=task, num_workers=0).train_dataloader()))
    np.testing.assert_allclose(targets[0]["boxes"], [[6, 1, 9, 5]], atol=1e-4)
