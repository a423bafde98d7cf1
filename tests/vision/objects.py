"""Scenes whose targets can be checked against their pixels, however they were moved."""

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_masks

import flash_data as fd
from flash_data.vision.tasks import layouts
from tests.vision.pictures import COLORS, encode

PAIRS = [[0, 1]]


def objects(seed):
    """A PNG of up to three triangles, each coloured by its label, with every kind of target.

    Keypoint 0 lies to the left of keypoint 1, and both lie inside their triangle.
    """
    rng = np.random.default_rng(seed)
    width, height = 3 * int(rng.integers(56, 80)), int(rng.integers(130, 220))
    pixels, ids = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    sample = {"boxes": [], "labels": [], "masks": [], "keypoints": [], "flip_pairs": PAIRS, "image_id": seed}
    for third, label in enumerate(rng.permutation(3)[: (seed + 1) % 4].tolist()):
        left, top = third * width // 3 + 4, int(rng.integers(4, height // 2))
        right, bottom = left + 48, top + int(rng.integers(44, 60))
        ring = [left, top, right, top, right - 12, bottom, left, bottom - 8]
        code = coco_masks.frPyObjects([ring], height, width)
        inside = coco_masks.decode(code)[:, :, 0] > 0
        pixels[inside], ids[inside] = COLORS[label], label + 1
        sample["boxes"].append([left, top, right, bottom])
        sample["labels"].append(label)
        runs = {"size": [height, width], "counts": code[0]["counts"].decode()}
        sample["masks"].append(runs if label == 2 else [ring])
        sample["keypoints"].append([[left + 12, top + 18, 2], [left + 32, top + 18, 1]])
    palette = Image.fromarray(ids)
    palette.putpalette([9, 9, 9, *np.ravel(COLORS)])
    image, mask = (fd.EncodedImage(encode(picture, "PNG")) for picture in (Image.fromarray(pixels), palette))
    return {"image": image, **sample}, {"image": image, "mask": mask}


OBJECTS, MAPPED = map(list, zip(*map(objects, range(12)), strict=True))


def first_batch(samples, task, train=True, **options):
    options = {"num_workers": 0, "shuffle": False, "device": "cpu"} | options
    with fd.Loader(samples, len(samples), task=task, train=train, **options) as loader:
        return next(iter(loader))


def shown(image):
    """[H, W]: 0 for the ground and for padding, or else one more than the label."""
    image = image.float() / (255 if image.dtype == torch.uint8 else 1)
    return (image.argmax(0) + 1) * (image.amax(0) - image.amin(0) > 0.43)


def assert_aligned(batch, left_stays_left=True, tight=True):
    """Masks cover their colour and lie in their boxes, and keypoints lie on their object."""
    wrong = covered = points = 0
    for image, target in zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True):
        colours, drawn = shown(image), torch.zeros(image.shape[1:], dtype=torch.long)
        judged = drawn > 0  # an object that a crop has dropped may still show
        assert target["masks"].dtype == torch.uint8 and target["masks"].shape[1:] == image.shape[1:]
        for box, label, mask, own in zip(
            *map(target.get, ("boxes", "labels", "masks", "keypoints")), strict=True
        ):
            drawn[mask > 0] = label + 1
            judged[int(box[1]) : int(box[3]), int(box[0]) : int(box[2])] = True
            if len(inside := mask.nonzero().flip(1)):
                assert (inside.amin(0) >= box[:2] - 2.5).all() and (inside.amax(0) <= box[2:] + 1.5).all()
            seen = own[own[:, 2] > 0]
            assert not own[own[:, 2] == 0].any()
            for x, y in seen[:, :2].long().tolist() if tight else ():
                assert colours[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2].eq(label + 1).any()
            assert len(seen) < 2 or not left_stays_left or seen[0, 0] < seen[1, 0]
            points += len(seen)
        wrong, covered = wrong + (drawn != colours)[judged | (drawn > 0)].sum(), covered + (drawn > 0).sum()
    assert points and wrong < 0.07 * covered, (int(wrong), int(covered))
