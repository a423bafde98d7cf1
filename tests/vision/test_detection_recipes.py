import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision import tv_tensors
from torchvision.transforms import v2

import flash_data as fd
from flash_data.codecs import images
from flash_data.core.plan import Op
from flash_data.vision import Detection, During, Letterbox, Mosaic
from tests.support.shards import write_shards
from tests.vision.objects import OBJECTS, first_batch
from tests.vision.pictures import difference, encode, photo

BOXES = [[4.0, 6, 30, 28], [20, 10, 58, 36], [40, 2, 43, 5]]
SAMPLE = {"image": torch.zeros(3, 40, 60).byte(), "boxes": BOXES, "labels": [0, 1, 2]}
PHOTO = torch.from_numpy(np.array(photo(330, 270))).permute(2, 0, 1)
AFFINE = v2.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), interpolation=v2.InterpolationMode.BILINEAR, fill=114)
YOLO = [
    Mosaic(256),
    AFFINE,
    v2.CenterCrop(256),
    v2.ColorJitter(0.4, 0, 0.7, 0.015),
    v2.RandomHorizontalFlip(),
]


def by_torchvision(transform, image, boxes):
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])
    return transform(tv_tensors.Image(image), {"boxes": boxes, "labels": torch.arange(len(boxes))})


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomIoUCrop(),
        v2.RandomIoUCrop(0.5, 0.9, 1, 3, [0.5, 0.7], 5),
        v2.RandomApply([v2.RandomIoUCrop()], 0.5),
        v2.RandomZoomOut(p=0.7),
        v2.ScaleJitter((90, 40), (0.3, 2)),
        v2.RandomShortestSize([20, 31, 47], 66),
        v2.RandomResize(20, 26),
    ],
)
def test_draws_are_distributed_as_torchvisions(step):
    def figures(pairs):
        return np.array(
            [[*image.shape[1:], len(t["boxes"]), *t["boxes"].sum(0).round(decimals=2)] for image, t in pairs]
        )

    recipe = v2.Compose([step, v2.SanitizeBoundingBoxes(2, 6)])
    task = Detection(None, recipe=recipe)
    assert "python" not in dict(task.explain()).values()
    torch.manual_seed(0)
    ours = figures(zip(*first_batch([SAMPLE] * 1000, task), strict=True))
    theirs = figures(by_torchvision(recipe, SAMPLE["image"], BOXES) for _ in range(250))
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-3


@pytest.mark.parametrize(
    "steps",
    [
        [v2.ScaleJitter((400, 300), (1.25, 1.25)), v2.CenterCrop(360)],
        [v2.RandomShortestSize(200, 230, v2.InterpolationMode.BICUBIC)],
        [v2.RandomResize(150, 151, antialias=False)],
        [v2.RandomZoomOut({tv_tensors.Image: (1, 2, 3)}, (1, 1)), v2.Pad(90, 99), v2.Resize((256, 256))],
    ],
)
def test_fixed_steps_give_torchvisions_pixels_and_boxes(steps):
    boxes = [[40.0, 60, 300, 200]]
    image, target = by_torchvision(v2.Compose(steps), PHOTO, boxes)
    found = first_batch(
        [{"image": PHOTO, "boxes": boxes, "labels": [0]}], Detection(recipe=steps), device=None
    )
    assert difference(found[0][0], image).mean() < 1
    torch.testing.assert_close(found[1][0]["boxes"], target["boxes"].data)


def test_steps_for_boxes_stay_native_after_normalising():
    floats = [v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.5])]
    task = Detection(recipe=[*floats, v2.SanitizeBoundingBoxes(4), v2.ConvertBoundingBoxFormat("CXCYWH")])
    pictures, (target,) = first_batch([SAMPLE], task)
    assert "python" not in dict(task.explain()).values()
    assert pictures.unique().tolist() == [-1] and target["boxes"].tolist() == BOXES[:2]


def test_letterbox():
    sample = {**SAMPLE, "boxes": [[0, 0, 60, 40]], "labels": [0]}
    for step, box, level in (
        (Letterbox(30), [0, 5, 30, 25], 114),
        (Letterbox((60, 120), fill=9, centred=False), [0, 0, 90, 60], 9),
    ):
        pictures, (target,) = first_batch([sample], Detection(recipe=step), device=None)
        assert target["boxes"].tolist() == [box] and pictures.unique().tolist() == [0, level]


def plain_photos(count):
    """Each has a level of its own, and a box round all of it."""
    return [
        {"image": np.full((24, 32, 3), n, np.uint8), "boxes": [[0, 0, 32, 24]], "labels": [n]}
        for n in range(count)
    ]


def test_a_mosaic_has_four_samples_and_each_is_in_four():
    pictures, targets = first_batch(plain_photos(9), Detection(recipe=Mosaic(64)), device=None)
    assert pictures.shape == (9, 3, 128, 128)
    for own, (image, target) in enumerate(zip(pictures, targets, strict=True)):
        assert target["labels"][0] == own and len(target["labels"].unique()) == 4
        expected = torch.full_like(image, 114)
        for (left, top, right, bottom), label in zip(target["boxes"].long(), target["labels"], strict=True):
            expected[:, top:bottom, left:right] = label
        centre = target["boxes"][0, 2:]
        assert (
            image.equal(expected)
            and centre.equal(target["boxes"][3, :2])
            and 32 <= min(centre) <= max(centre) < 96
        )
    assert torch.cat([target["labels"] for target in targets]).bincount().tolist() == [4] * 9
    alone = first_batch(plain_photos(2), Detection(recipe=Mosaic(64, p=0)))[1][1]
    assert alone["boxes"].tolist() == [[32, 40, 96, 88]]
    assert first_batch(plain_photos(1), Detection(recipe=Mosaic(64)))[1][0]["labels"].tolist() == [0] * 4


@pytest.mark.parametrize("steps", [YOLO[1:], [v2.RandomVerticalFlip(), v2.RandomCrop(300)], [v2.Resize(200)]])
def test_a_mosaic_painted_late_is_the_one_painted_whole(steps):
    class Settle(Op):
        def apply(self, batch, seeds):
            return batch

    samples = [{**SAMPLE, "image": photo(300 - 20 * n, 200 + 15 * n, n)} for n in range(6)]
    late, whole = (
        first_batch(samples, Detection(recipe=[Mosaic(256), between, *steps]), device=None)
        for between in (v2.Identity(), Settle())
    )
    assert difference(late[0], whole[0]).mean() < 0.5  # the seams are sharper
    torch.testing.assert_close(late[1], whole[1])


def test_a_mosaic_needs_neither_the_extension_nor_uint8(monkeypatch):
    task = Detection(recipe=[Mosaic(64), v2.CenterCrop(64)])
    expected = first_batch(plain_photos(5), task)
    floats = [{**sample, "image": sample["image"] / np.float32(255)} for sample in plain_photos(5)]
    torch.testing.assert_close(first_batch(floats, task), expected)
    monkeypatch.setattr(images, "_native", None)
    monkeypatch.setattr(images, "_why_not", "a test has hidden it")
    torch.testing.assert_close(first_batch(plain_photos(5), task), expected)


def test_a_mosaic_decodes_each_image_once(monkeypatch):
    decoded, render = [], images.render

    def counting(given, *arguments, **options):
        decoded.extend(image for image in given if not isinstance(image, np.ndarray))
        render(given, *arguments, **options)

    monkeypatch.setattr(images, "render", counting)
    first_batch(OBJECTS, Detection(recipe=YOLO))
    assert len(decoded) == len(OBJECTS)


def test_mosaics_from_shards_resume_exactly_and_stop_on_schedule(tmp_path):
    jpegs = [encode(photo(60, 40, n)) for n in range(3)]
    shards = write_shards(
        tmp_path, [9, 14], lambda n: {"jpg": jpegs[n % 3], "json": {"boxes": BOXES[:1], "labels": [n]}}
    )
    recipe = [During(Mosaic(48), stop=1), During(Letterbox(96), start=1), AFFINE]

    def loader(**options):
        return fd.Loader(shards, 5, task=Detection(recipe=recipe, layout="yolo"), device="cpu", **options)

    with loader(num_workers=0) as first:
        steps, closed = [(batch, first.state_dict()) for batch in first], list(first)
    with loader(num_workers=2) as second:
        second.load_state_dict(steps[1][1])
        torch.testing.assert_close(
            [*second, *second], [batch for batch, _ in steps[2:]] + closed, atol=0, rtol=0
        )
    assert len(steps[0][0]["cls"]) > 10 and len(closed[0]["cls"]) <= 5


def test_a_mosaic_is_not_run_on_lone_samples():
    class Own(Detection):
        def augment(self, sample, rng):
            return super().augment(sample, rng)

    with pytest.raises(TypeError, match="Mosaic needs the whole batch"):
        fd.Loader(OBJECTS, task=Own(recipe=During(Mosaic(32), start=3)))


def coco_annotations(sample):
    entries = [
        {
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "category_id": label,
            "area": (x1 - x0) * (y1 - y0),
            "iscrowd": crowd,
        }
        for (x0, y0, x1, y1), label, crowd in zip(
            sample["boxes"], sample["labels"], sample["iscrowd"], strict=True
        )
    ]
    return {"image_id": 1, "annotations": entries}


CROWDED = [{**SAMPLE, "image": photo(*size), "iscrowd": [0, 1, 0]} for size in ((120, 90), (80, 160))]


def assert_labels_agree(ours, theirs):
    for name in ("boxes", "class_labels", "size", "orig_size", "area", "iscrowd"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4, msg=name)


def test_the_detr_layout_is_hugging_faces():
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(size={"shortest_edge": 60, "longest_edge": 100})
    batch = first_batch(CROWDED, Detection(recipe=v2.Resize(60, max_size=100), layout="detr"))
    padded = processor([sample["image"] for sample in CROWDED], return_tensors="pt")
    assert batch["pixel_mask"].equal(padded["pixel_mask"])
    assert (batch["pixel_values"] - padded["pixel_values"]).abs().max() < 0.04
    for sample, ours in zip(
        CROWDED, batch["labels"], strict=True
    ):  # alone, as DETR's loss wants shares of each
        assert_labels_agree(
            ours, processor(sample["image"], coco_annotations(sample), return_tensors="pt")["labels"][0]
        )


@pytest.mark.parametrize("keep_ratio", [False, True])
def test_the_rt_detr_layout_is_hugging_faces(keep_ratio):
    from transformers import RTDetrImageProcessor

    fitted = {
        "size": {"max_height": 64, "max_width": 64},
        "do_pad": True,
        "pad_size": {"height": 64, "width": 64},
    }
    processor = RTDetrImageProcessor(**fitted if keep_ratio else {"size": {"height": 64, "width": 64}})
    theirs = processor(
        [s["image"] for s in CROWDED], list(map(coco_annotations, CROWDED)), return_tensors="pt"
    )
    batch = first_batch(CROWDED, Detection(64, False, False, False, keep_ratio, "rt_detr"))
    assert (batch["pixel_values"] - theirs["pixel_values"]).abs().max() < 0.01
    for ours, other in zip(batch["labels"], theirs["labels"], strict=True):
        assert_labels_agree(ours, other)
