import copy
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.augment import box_ops, color, geometry
from flash_data.support.randomness import generators
from flash_data.vision import Classification, Detection, ReadBoxes
from flash_data.vision.tasks import layouts
from tests.vision.pictures import COLORS, by_pillow, difference, encode, photo, scene

SEEDS = np.arange(24, dtype=np.uint64) * np.uint64(7919)


def scenes(count=24):
    return [
        {
            "jpg": fd.EncodedImage(encode(image, quality=95, subsampling=0)),
            "json": {"boxes": boxes, "labels": labels, "image_id": 100 + seed},
            "cls": seed,
        }
        for seed, (image, boxes, labels) in enumerate(map(scene, range(count)))
    ]


SCENES = scenes()


def staged(task, stage):
    task = copy.copy(task)
    task.stage, task.training = stage, stage == "train"
    return task


def plan_for(task, stage="val"):
    return staged(task, stage).make_plan(fd.protocol.Setting())


def fused(task, samples, stage="train", prepared=False):
    plan = plan_for(task, stage)
    return plan.layout(plan.through_ops(samples, SEEDS[: len(samples)], prepared=prepared))


def step_by_step(task, samples, stage):
    task, rngs = staged(task, stage), generators(SEEDS)
    samples = [task.prepare(sample) for sample in samples]
    if task.training:
        samples = [task.augment(sample, next(rngs)) for sample in samples]
    return task.collate([task.finish(sample) for sample in samples])


def assert_boxes_cover_shapes(batch, slack=1.5):
    """Each box is the outline of its colour, and there are boxes."""
    checked = 0
    for image, target in zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True):
        levels = image.float() * (255 if image.is_floating_point() else 1)
        for box, label in zip(target["boxes"], target["labels"].tolist(), strict=True):
            lead = levels[label] - levels[[channel for channel in range(3) if channel != label]].amax(0)
            rows, columns = np.nonzero((lead > lead.max() / 2).numpy())
            assert lead.max() > 15
            assert (
                difference(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= slack
            )
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{"size": 96}, {"size": (80, 120), "keep_ratio": True}, {"size": None}, {"size": 64, "max_side": 130}],
)
def test_boxes_cover_their_shapes_and_the_steps_equal_the_fused_path(stage, layout, options):
    task = Detection(layout=layout, **options)
    batch = fused(task, SCENES, stage)
    assert_boxes_cover_shapes(batch)
    torch.testing.assert_close(step_by_step(task, SCENES, stage), batch, atol=1e-3, rtol=0)
    prepared = [staged(task, stage).prepare(sample) for sample in SCENES]
    torch.testing.assert_close(fused(task, prepared, stage, True), batch, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize(
    "options", [{}, {"color": True, "size": (64, 80)}, {"crop": False}, {"max_side": 70}]
)
def test_classification_steps_equal_the_fused_path(stage, options):
    task = Classification(**{"size": 64, **options})
    batch = fused(task, SCENES, stage)
    assert batch[0].shape == (24, 3, *task.size) and batch[0].dtype == torch.uint8
    assert batch[1].tolist() == list(range(24)) and batch[1].dtype == torch.int64
    torch.testing.assert_close(step_by_step(task, SCENES, stage), batch, atol=0, rtol=0)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"keep_ratio": True}, {"size": None}, {"max_side": 80}])
@pytest.mark.parametrize("stage", ["train", "val"])
def test_boxes_map_back_to_the_original(layout, options, stage):
    batch = fused(Detection(**{"size": 64, "crop": False, "layout": layout, **options}), SCENES, stage)
    predictions = [{"boxes": target["boxes"], "scores": 1} for target in layouts.targets_of(batch)]
    results = zip(
        SCENES, Detection.to_original(batch), Detection.to_original(batch, predictions), strict=True
    )
    for sample, truth, prediction in results:
        expected = torch.tensor(sample["json"]["boxes"], dtype=torch.float32).reshape(-1, 4)
        torch.testing.assert_close(truth["boxes"], expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(prediction["boxes"], expected, atol=1e-3, rtol=0)
        assert truth["orig_size"].tolist() == [sample["jpg"].height, sample["jpg"].width]
        assert prediction["image_id"] == sample["json"]["image_id"] and prediction["scores"] == 1


def test_each_layouts_values():
    sample = {
        "image": np.full((50, 100, 3), 255, np.uint8),
        "boxes": [[10, 10, 50, 30]],
        "labels": [7],
        "iscrowd": [1],
    }
    pair = [sample, {**sample, "boxes": [], "labels": [], "iscrowd": []}]

    def batch(layout):
        task = Detection(200, keep_ratio=True, layout=layout)
        return task.on_device(fused(task, pair, "val"))

    images, targets = batch("torchvision")
    assert images.dtype == torch.float32 and images[:, :, :100].min() == 1 and images[:, :, 100:].max() == 0
    assert targets[0]["boxes"].tolist() == [[20, 20, 100, 60]] and targets[0]["iscrowd"].tolist() == [1]
    assert targets[1]["boxes"].shape == (0, 4) and targets[1]["boxes"].dtype == torch.float32
    assert targets[1]["labels"].shape == (0,) and targets[1]["labels"].dtype == torch.int64
    padded = batch("padded")[1]
    assert padded["labels"].tolist() == [[7], [-1]] and padded["mask"].tolist() == [[True], [False]]
    detr = batch("detr")
    assert set(detr) == {"pixel_values", "pixel_mask", "labels"}
    assert detr["pixel_mask"].dtype == torch.int64 and detr["pixel_mask"].sum() == 2 * 100 * 200
    assert detr["pixel_values"][0, 0, 0, 0] == pytest.approx((1 - 0.485) / 0.229)
    assert detr["labels"][0]["boxes"][0].tolist() == pytest.approx([0.3, 0.4, 0.4, 0.4])
    yolo = batch("yolo")
    assert yolo["bboxes"][0].tolist() == pytest.approx([0.3, 0.45, 0.4, 0.2])
    assert (yolo["cls"].tolist(), yolo["batch_idx"].tolist()) == ([[7.0]], [0.0])
    assert yolo["img"][0, 0, [49, 50, 149, 150], 0].tolist() == pytest.approx([114 / 255, 1, 1, 114 / 255])


def test_boxes_past_the_edge_are_clipped_and_crowds_dropped_on_request():
    boxes = np.float32([[-5, -5, 20, 20], [30, 30, 400, 400], [50, 0, 60, 9], [3, 3, 3, 9]])
    sample = {"image": photo(40, 40), "boxes": boxes.copy(), "labels": [1, 2, 3, 4], "iscrowd": [0, 1, 0, 0]}
    task = Detection(40, crop=False, flip=False, drop_crowd=True)
    assert fused(task, [sample], "val")[1][0]["boxes"].tolist() == [[0, 0, 20, 20], [30, 30, 40, 40]]
    assert fused(task, [sample])[1][0]["labels"].tolist() == [1]
    assert np.array_equal(sample["boxes"], boxes)


def test_iou_crops_hold_a_box_and_vary():
    count, box = 2000, np.float32([40, 30, 130, 100])
    seeds = np.arange(count, dtype=np.uint64) * np.uint64(1 << 40)
    crops = box_ops.iou_crops(
        np.tile([200, 150], (count, 1)),
        seeds,
        np.tile(box, (count, 1)),
        np.ones(count, int),
        box_ops.SSD_RULE,
    )
    sides = crops[:, 2:] - crops[:, :2]
    assert (crops >= 0).all() and (crops[:, 2:] <= (200, 150)).all() and (sides >= (60, 45)).all()
    assert (sides.max(1) <= 2 * sides.min(1)).all()
    assert ((crops[:, :2] < (85, 65)) & (crops[:, 2:] > (85, 65))).all()
    assert 0.1 < (sides == (200, 150)).all(1).mean() < 0.3
    shared = (np.minimum(crops[:, 2:], box[2:]) - np.maximum(crops[:, :2], box[:2])).prod(1)
    assert (shared / (sides.prod(1) + 90 * 70 - shared) >= 0.5).mean() > 0.25


@pytest.mark.parametrize("size", [(200, 150), (600, 20)])
def test_resized_crops_are_distributed_as_torchvisions(size):
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(Image.new("L", size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(600)]
    )
    ours = geometry.resized_crops(
        np.tile(size, (4000, 1)), np.arange(4000, dtype=np.uint64) << np.uint64(32), (0.08, 1), (3 / 4, 4 / 3)
    )
    ours = np.concatenate([ours[:, :2], ours[:, 2:] - ours[:, :2]], 1)[:, [1, 0, 3, 2]]
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), rtol=0.1, atol=0.1)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.1, atol=0.1)


def test_each_colour_factor_does_its_own_job():
    def changed(*factors):
        return color.color_matrices(np.array([factors]))[0] @ [200, 100, 50, 1]

    assert changed(1, 1, 1, 0) == pytest.approx([200, 100, 50], abs=1e-3)
    assert changed(0.5, 1, 1, 0) == pytest.approx([100, 50, 25], abs=1e-3)
    assert changed(1, 0.5, 1, 0) == pytest.approx([164, 114, 89], abs=1e-3)
    assert changed(1, 1, 0, 0) == pytest.approx([124.2] * 3, abs=1e-3)
    assert changed(1, 1, 1, 0.5) == pytest.approx([48.4, 148.4, 198.4], abs=1e-3)


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (100, 80), (1500, 1100)])
def test_evaluation_pixels_are_pillows(size):
    from torchvision import transforms

    data = encode(photo(*size), quality=90)
    original, sample = Image.fromarray(by_pillow(data)), {"image": data, "label": 0, "boxes": []}
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(original))
    assert difference(fused(Classification(), [sample], "val")[0][0].permute(1, 2, 0), expected).mean() < 1.5
    expected = original.resize((416, 416), Image.BILINEAR)
    assert difference(fused(Detection(), [sample], "val")[0][0].permute(1, 2, 0), expected).mean() < 1.5


def test_every_form_of_sample_gives_the_same_batch():
    image = photo(40, 30)
    pixels, png = np.array(image), encode(image, "PNG")
    samples = [
        (image, 3),
        [pixels, np.int32(3)],
        (torch.from_numpy(pixels).permute(2, 0, 1), torch.tensor(3)),
        (pixels.astype(np.uint16) * 257, {"label": 3}),
        {"left.png": fd.EncodedImage(png), "cls": b"3\r\n"},
        {"picture": png, "json": {"label": 3}, "note": b"text"},
        {"image": {"bytes": png, "path": None}, "label": np.array([3])},
        {"photo": image.convert("RGBA"), "label": "3"},
    ]
    images, labels = fused(Classification(None), samples, "val")
    assert labels.tolist() == [3] * 8 and (images.permute(0, 2, 3, 1).numpy() == pixels).all()


def test_torchvisions_own_targets():
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes([[5, 6, 10, 10]], format="XYWH", canvas_size=(30, 40))
    samples = [
        (photo(40, 30), {"boxes": boxes, "labels": torch.tensor([2]), "image_id": torch.tensor([9])}),
        (photo(40, 30), [{"bbox": [5, 6, 10, 10], "category_id": 2, "image_id": 9}]),
    ]
    for target in fused(Detection(None), samples, "val")[1]:
        assert (target["boxes"].tolist(), target["labels"].tolist(), target["image_id"]) == (
            [[5, 6, 15, 16]],
            [2],
            9,
        )


def test_float_images_stay_floats():
    floats = [{**sample, "jpg": sample["jpg"].decode() / 255} for sample in SCENES]
    task = Detection(96, keep_ratio=True)
    batch = task.on_device(fused(task, floats))
    assert_boxes_cover_shapes(batch)
    assert difference(batch[0] * 255, fused(task, SCENES)[0]).mean() < 1


def test_mean_and_std():
    task = Classification(8, mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2))
    images, _ = task.on_device(fused(task, [(Image.new("RGB", (9, 9), (255, 0, 51)), 0)]))
    assert images[0, :, 0, 0].tolist() == pytest.approx([1.8, -0.2, -0.05])


@pytest.mark.parametrize(
    ("task", "changes", "cause"),
    [
        (Classification(), {"label": None}, "no 'label' or 'cls'"),
        (Classification(), {"label": "cat"}, "not a number"),
        (Classification(), {"image": None}, "no image"),
        (Classification(), {"image": None, "a": photo(9, 9), "b": photo(9, 9)}, r"several images \(a, b\)"),
        (Classification(), {"image": "a.jpg"}, "is a str"),
        (Classification(), {"image": np.zeros((9, 9, 5), np.uint8)}, "shape"),
        (Classification(), {"image": np.zeros((0, 9, 3), np.uint8)}, "no pixels"),
        (Detection(), {"boxes": None}, "no 'boxes'"),
        (Detection(), {"labels": None}, "no 'labels'"),
        (Detection(), {"labels": [1, 2]}, "1 boxes but 2"),
        (Detection(), {"labels": ["cat"]}, "whole numbers"),
        (Detection(), {"boxes": [[1, 2, 3]]}, "shape"),
        (Detection(), {"boxes": [[5, 5, 2, 2]]}, "xywh"),
        (Detection(), {"boxes": [[0, 0, float("nan"), 2]]}, "nan"),
        (Detection(), {"boxes": b"\0" * 16}, "ReadBoxes"),
    ],
)
def test_bad_samples_say_what_is_wrong(task, changes, cause):
    sample = {"image": photo(9, 9), "label": 1, "boxes": [[0, 0, 5, 5]], "labels": [1], **changes}
    for run in (fused, step_by_step):
        with pytest.raises(fd.DataError, match=cause):
            run(task, [sample], "train")


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 2.5},
        {"layout": "coco"},
        {"color": (1, 1, 1, 1)},
        {"std": [0] * 3},
        {"mean": []},
        {"max_side": -1},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Detection(**options)


def test_the_cache_key_covers_only_prepare():
    key = plan_for(Detection(max_side=100)).cache_key
    assert key == plan_for(Detection(64, crop=False, layout="yolo", max_side=100)).cache_key
    others = Detection(max_side=101), Classification(max_side=100), Detection(max_side=100, flip_pairs=[])
    assert all(key != plan_for(other).cache_key for other in others)
    assert key != plan_for(Detection(max_side=100), "predict").cache_key
    assert Classification(max_side=50).prepare((photo(200, 100), 0))["image"].shape == (3, 25, 50)
    assert pickle.loads(pickle.dumps(Detection(64))).size == (64, 64)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_drawing_shows_boxes_and_names(layout):
    task = Detection(64, layout=layout)
    batch = task.on_device(fused(task, SCENES[:4], "val"))
    named, numbered = (
        np.asarray(plan_for(task).draw(batch, classes)) for classes in (["red", "green", "blue"], None)
    )
    assert named.shape == (524, 524, 3) and not np.array_equal(named, numbered)
    assert (difference(named, COLORS[0]).max(2) < 8).sum() > 500  # normalising was undone


@pytest.mark.parametrize(
    ("read", "fields"),
    [
        (
            ReadBoxes("b", "l"),
            {"b": np.float32([[10, 5, 30, 25], [0] * 4]).tobytes(), "l": np.int32([4, 0]).tobytes()},
        ),
        (ReadBoxes("b", "l", "xywh"), {"json": {"b": [[-1, -1, -1, -1], [10, 5, 20, 20]], "l": [-1, 4]}}),
        (ReadBoxes("b.npy", "l", "cxcywh", True), {"b.npy": np.array([[0.2, 0.3, 0.2, 0.4]]), "l": [4.0]}),
        (
            ReadBoxes("objects.bbox", "objects.kind", "yxyx"),
            {"objects": {"bbox": [[5, 10, 25, 30]], "kind": [4]}},
        ),
        (
            ReadBoxes("json.all.bbox", "all.id"),
            {"json": json.loads('{"all": [{"bbox": [10, 5, 30, 25], "id": 4}]}')},
        ),
    ],
)
def test_read_boxes(read, fields):
    target = fused(
        Detection(None), [read({"jpg": fd.EncodedImage(encode(photo(100, 50))), **fields})], "val"
    )[1][0]
    assert target["boxes"].tolist() == [pytest.approx([10, 5, 30, 25])] and target["labels"].tolist() == [4]


def test_read_boxes_keeps_crowd_flags_in_step_and_names_mistakes():
    objects = [{"b": [0, 0, 0, 0], "l": 1, "iscrowd": 0}, {"b": [0, 0, 9, 9], "l": 2, "iscrowd": 1}]
    sample = {"image": photo(9, 9), "o": objects, "raw": b"123"}
    assert ReadBoxes("o.b", "o.l")(sample)["iscrowd"].tolist() == [1]
    assert ReadBoxes("o.b", "o.l")({**sample, "o": []})["boxes"].shape == (0, 4)
    for read, cause in [
        (ReadBoxes("o.box", "o.l"), "no 'o.box'"),
        (ReadBoxes("raw", "o.l"), "3 bytes"),
        (ReadBoxes("o.b", "o.l", normalized=True), "normalized=False"),
    ]:
        with pytest.raises(fd.DataError, match=cause):
            read(sample)


def test_collate_alone_takes_samples_that_are_already_sized():
    sample = {"image": torch.ones(3, 8, 6, dtype=torch.uint8), "boxes": [[0, 0, 3, 4]], "labels": [1]}
    batch = Detection(8, layout="detr").collate([sample])
    assert batch["pixel_mask"].sum() == 48 and batch["labels"][0]["boxes"].tolist() == [
        [0.25, 0.25, 0.5, 0.5]
    ]
    assert Detection(8).collate([{**sample, "image": torch.ones(8, 8, 3)}])[0].shape == (1, 3, 8, 8)
    with pytest.raises(ValueError, match="does not fit"):
        Detection(4).collate([sample])
