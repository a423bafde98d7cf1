import json

import albumentations as A
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import tv_tensors
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Coco, CopyPaste, Detection, Letterbox, Mosaic
from flash_data.vision.tasks import layouts
from tests.vision.objects import OBJECTS, assert_aligned, first_batch

PLAIN = {"size": None, "crop": False, "flip": False, "color": False}
FLIP = v2.RandomHorizontalFlip()
RECIPES = {
    "ssd": [
        v2.RandomZoomOut(side_range=(1, 2)),
        v2.RandomIoUCrop(),
        v2.SanitizeBoundingBoxes(),
        FLIP,
        v2.Resize((256, 280)),
    ],
    "jitter": [v2.ScaleJitter((200, 200), (0.7, 2)), v2.RandomCrop(200, pad_if_needed=True), FLIP],
    "detr": [FLIP, v2.RandomChoice([v2.RandomResize(150, 200), v2.RandomShortestSize([160, 190], 240)])],
    "turns": [v2.RandomCrop(128), v2.RandomRotation(30), FLIP, v2.RandomAffine(10, (0.1, 0.1), (1, 1.3), 8)],
    "letterbox": [FLIP, Letterbox((160, 240))],
    "mosaic": [Mosaic(200), v2.RandomAffine(0, (0.05, 0.05), (0.8, 1.5), fill=114), v2.CenterCrop(200), FLIP],
    "turned mosaic": [FLIP, Mosaic((160, 200), p=0.7), v2.RandomRotation(20), v2.Resize(280)],
}
TRANSFORMS = {
    "v2": v2.Compose([v2.RandomCrop(120), FLIP, v2.Resize((200, 220)), v2.SanitizeBoundingBoxes(9)]),
    "albumentations": A.Compose(
        [A.RandomCrop(120, 120), A.HorizontalFlip(), A.Resize(200, 220)], A.BboxParams("coco", min_area=99)
    ),
}


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@pytest.mark.parametrize("options", [{"size": 200}, {"size": 240, "keep_ratio": True}, {"size": None}])
def test_they_follow_the_tasks_own_steps(layout, options):
    assert_aligned(first_batch(OBJECTS, Detection(color=False, layout=layout, mean=0, std=1, **options)))


@pytest.mark.parametrize("name", RECIPES)
def test_they_follow_native_recipes(name):
    for layout in ("torchvision", "padded"):
        task = Detection(recipe=RECIPES[name], layout=layout)
        assert "python" not in dict(task.explain()).values()
        assert_aligned(first_batch(OBJECTS, task))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("slot", ["recipe", "augment", "transform", "map"])
def test_they_follow_users_transforms_in_every_slot(name, slot):
    transform = TRANSFORMS[name]
    if slot == "recipe" and name == "v2":  # a subclass is not translated
        transform = type("Own", (v2.Compose,), {})(transform.transforms)
    task = Detection(None, recipe=transform if slot == "recipe" else [])
    source = fd.as_source(OBJECTS).map(transform) if slot == "map" else OBJECTS
    options = {slot: transform} if slot in ("augment", "transform") else {}
    batch = next(iter(fd.DataModule(source, task=task, num_workers=0, **options).train_dataloader()))
    assert batch[0][0].shape == (3, 200, 220)
    assert_aligned(batch)


@pytest.mark.parametrize("options", [{"cache": "memory"}, {"num_workers": 1, "executor": "process"}])
def test_neither_a_cache_nor_processes_change_them(options):
    for task in (Detection(96), Detection(96, max_side=100), Detection(recipe=RECIPES["mosaic"])):
        found, expected = first_batch(OBJECTS, task, **options), first_batch(OBJECTS, task)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("step", ["prepare", "augment", "finish", "collate"])
def test_they_pass_through_a_subclass(step):
    def own(self, *arguments):
        return getattr(Detection, step)(self, *arguments)

    for options in ({"size": 200, "color": False}, {"recipe": RECIPES["detr"], "layout": "rt_detr"}):
        assert_aligned(first_batch(OBJECTS, type("Own", (Detection,), {step: own})(**options)))


def test_flips_swap_left_and_right():
    def flipped(sample, **options):
        task = Detection(recipe=v2.RandomHorizontalFlip(1), **options)
        return first_batch([sample], task)[1][0]["keypoints"][0, :, 2].tolist()

    unnamed = {**OBJECTS[0], "flip_pairs": None}
    assert flipped(OBJECTS[0]) == flipped(unnamed, flip_pairs=[(1, 0)]) == [1, 2]
    assert flipped(OBJECTS[0], flip_pairs=[]) == flipped(unnamed, flip_pairs=[]) == [2, 1]


@pytest.mark.parametrize("place", ["flip", "recipe", "python", "map"])
def test_keypoints_are_not_mirrored_without_pairs(place):
    def points(flips=True, **stated):
        flip = v2.RandomHorizontalFlip(flips)
        source = fd.as_source([{**OBJECTS[0], "flip_pairs": None, **stated}] * 16)
        options = {"recipe": {"recipe": flip}, "python": {"recipe": type("Own", (type(flip),), {})(flips)}}
        task = Detection(
            64,
            crop=False,
            flip=None if place in options else flips and place == "flip",
            **options.get(place, {}),
        )
        targets = first_batch(source.map(flip) if place == "map" else source, task, on_error="skip")[1]
        return torch.cat([target["keypoints"] for target in targets])

    with pytest.raises(ValueError, match="flip_pairs"):
        points()
    for found in (points(flips=False), points(flip_pairs=[[0, 1]])):
        assert (found[:, 0, 0] < found[:, 1, 0]).all()


@pytest.mark.parametrize("in_python", [False, True])
def test_the_way_back_is_right_or_refused(in_python):
    def back(step, **fields):
        source = fd.as_source([OBJECTS[0] | fields])
        task = Detection(None) if in_python else Detection(eval_recipe=step)
        return Detection.to_original(first_batch(source.map(step) if in_python else source, task, False))[0]

    zoom = v2.RandomAffine(0, scale=(0.8, 0.8))
    assert np.allclose(back(zoom)["boxes"], OBJECTS[0]["boxes"], atol=1)
    assert np.allclose(
        back(v2.RandomHorizontalFlip(1), keypoints=None)["boxes"], OBJECTS[0]["boxes"], atol=0.01
    )
    with pytest.raises(ValueError, match="rotated"):
        back(v2.RandomRotation((20, 20)))
    with pytest.raises(ValueError, match="mirrored"):
        back(v2.RandomHorizontalFlip(1))


def test_points_that_leave_the_picture_stay_invisible():
    sample = {"image": torch.zeros(3, 40, 40).byte(), "boxes": [[0, 0, 40, 40]], "labels": [1]}
    sample["keypoints"] = [[[5, 20, 2], [20, 20, 2], [20, 20, 0]]]
    for recipe in ([v2.CenterCrop(20), v2.Pad(10)], [v2.CenterCrop(20), lambda *both: both, v2.Pad(10)]):
        points = first_batch([sample], Detection(recipe=recipe))[1][0]["keypoints"]
        assert points.tolist() == [[[0, 0, 0], [20, 20, 2], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"masks": []}, "1 boxes but 0 'masks'"),
        ({"masks": [[[1, 2, "x"]]]}, "pairs of numbers"),
        ({"masks": [{"size": [3, 3], "counts": [9]}]}, "height and width"),
        ({"masks": np.zeros((1, 5, 5))}, "has the shape"),
        ({"masks": [[[0, 0, 1e9, 0, 5, 5]]]}, "far outside"),
        ({"keypoints": [[1, 2, 3, 4]]}, "keypoints are not"),
    ],
)
def test_bad_ones_are_named(change, cause):
    with pytest.raises(fd.DataError, match=cause) as caught:
        first_batch([OBJECTS[1], OBJECTS[0] | change], Detection())
    assert caught.value.sample == 1


def test_copy_paste():
    for first in (v2.Resize((160, 200)), v2.Identity()):
        before, after = (first_batch(OBJECTS, Detection(recipe=[first, CopyPaste(p=p)])) for p in (0, 1))
        assert_aligned(after, tight=False)
        assert all(target["masks"].sum(0).le(1).all() for target in after[1])
        counts = [sum(len(target["boxes"]) for target in batch[1]) for batch in (before, after)]
        assert 1.4 * counts[0] < counts[1] < 2 * counts[0]
    with pytest.raises(TypeError, match="masks"):
        first_batch([{**sample, "masks": None} for sample in OBJECTS], Detection(recipe=CopyPaste()))


def test_copy_paste_shrinks_hides_and_drops_what_it_covers():
    def sample(boxes, **fields):
        masks = [[[x0, y0, x1, y0, x1, y1, x0, y1]] for x0, y0, x1, y1 in boxes]
        points = [[[x0 + 1, y0 + 1, 2]] for x0, y0, _, _ in boxes]
        targets = {"boxes": boxes, "labels": [0] * len(boxes), "masks": masks, "keypoints": points}
        return {"image": torch.zeros(3, 40, 40).byte(), **targets, **fields}

    samples = [sample([[0, 0, 20, 40]]), sample([[10, 10, 30, 20], [2, 2, 8, 8]], iscrowd=[1, 1])]
    donor, target = first_batch(samples, Detection(recipe=CopyPaste()))[1]
    assert target["boxes"].tolist() == [[20, 10, 30, 20], [0, 0, 20, 40]] and len(donor["boxes"]) == 1
    assert target["masks"].sum((1, 2)).tolist() == [100, 800] and target["keypoints"][:, 0, 2].tolist() == [
        1,
        2,
    ]


@pytest.fixture(params=["made", "real"])
def coco(request, tmp_path):
    """The folder and the file of a set with masks and 17 keypoints, which are made up."""
    if request.param == "real":
        root = request.getfixturevalue("real_data") / "coco-mini"
        folder, document = (
            root / "train2017",
            json.loads((root / "annotations/instances_train2017.json").read_text()),
        )
    else:
        folder, document = (
            tmp_path,
            {"images": [], "annotations": [], "categories": [{"id": n} for n in (2, 4, 6)]},
        )
        for number, sample in enumerate(OBJECTS):
            (tmp_path / f"{number}.png").write_bytes((image := sample["image"]).data)
            document["images"].append(
                {"id": number, "file_name": f"{number}.png", "width": image.width, "height": image.height}
            )
            for (x0, y0, x1, y1), label, mask in zip(
                sample["boxes"], sample["labels"], sample["masks"], strict=True
            ):
                entry = {"image_id": number, "category_id": 2 * label + 2, "iscrowd": 0, "segmentation": mask}
                document["annotations"].append(entry | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": 2000})
    rng = np.random.default_rng(0)
    for number, entry in enumerate(document["annotations"], 1):
        points = np.column_stack(
            [entry["bbox"][:2] + rng.random((17, 2)) * entry["bbox"][2:], np.full(17, 2)]
        )
        entry |= {"id": number, "keypoints": points.ravel().tolist(), "num_keypoints": 17}
    (tmp_path / "coco.json").write_text(json.dumps({"info": {}, **document}))
    return folder, tmp_path / "coco.json"


def test_unresized_masks_equal_pycocotools(coco):
    truth, source = COCO(coco[1]), Coco(*coco, masks=True)
    for recipe in ([], v2.RandomHorizontalFlip(1)):
        for target in first_batch(source, Detection(recipe=recipe))[1]:
            for mask, entry in zip(target["masks"], truth.imgToAnns[int(target["image_id"])], strict=True):
                assert np.array_equal(mask.flip(1) if recipe else mask, truth.annToMask(entry))


def by_hand(sample):
    image = v2.functional.resize(sample["image"].decode(), 800)
    scale = (
        np.float32(image.shape[2] / sample["image"].width),
        np.float32(image.shape[1] / sample["image"].height),
    )
    return {
        "image": image,
        "boxes": sample["boxes"] * (scale * 2),
        "labels": sample["labels"],
        "image_id": sample["image_id"],
    }


@pytest.mark.parametrize(
    ("task", "transform"),
    [
        (Detection(eval_recipe=v2.Resize(800, max_size=1333), layout="detr"), None),
        (Detection(eval_recipe=Letterbox(800), layout="yolo"), None),
        (Detection(800, keep_ratio=True, layout="rt_detr"), None),
        (
            Detection(None),
            v2.Compose([v2.Resize(800, interpolation=v2.InterpolationMode.NEAREST_EXACT), v2.Pad((9, 5))]),
        ),
        (Detection(None, layout="padded"), by_hand),
    ],
)
def test_the_truth_scores_full_marks_after_the_way_back(coco, task, transform):
    source, results = Coco(*coco, True, masks=True, keypoints=True), []
    for batch in fd.DataModule(
        val=source, task=task, transform=transform, batch_size=3, num_workers=0
    ).val_dataloader():
        found = [
            {
                name: target[name][target["iscrowd"] == 0]
                for name in ("boxes", "labels", "masks", "keypoints")
                if name in target
            }
            for target in layouts.targets_of(batch)
        ]
        results += Detection.to_coco(batch, found, category_ids=source.category_ids)
    truth, results = COCO(coco[1]), json.loads(json.dumps(results))
    for kind, least in (("bbox", 0.99), ("segm", 0.9), ("keypoints", 0.99))[
        : 1 if transform is by_hand else 3
    ]:
        evaluation = COCOeval(truth, truth.loadRes(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        print("AP", kind, evaluation.stats[0])
        assert evaluation.stats[0] >= least


def test_predicted_masks_go_back_as_probabilities():
    batch = first_batch(OBJECTS[:3], Detection(eval_recipe=Letterbox(256)), train=False)
    soft = [{"masks": target["masks"][:, None, ::2, ::2] * 0.8} for target in batch[1]]
    for found, truth in zip(
        Detection.to_original(batch, soft), first_batch(OBJECTS[:3], Detection(None), False)[1], strict=True
    ):
        assert found["masks"].dtype == torch.float32 and found["masks"].max() == 0.8
        assert ((found["masks"][:, 0] > 0.4) != truth["masks"]).sum() < 0.1 * truth["masks"].sum()


def test_torchvisions_own_types_are_read():
    image, target = torch.zeros(3, 8, 8).byte(), {"labels": torch.tensor([1])}
    target["boxes"] = tv_tensors.BoundingBoxes([[0, 0, 4, 8]], format="XYWH", canvas_size=(8, 8))
    target["masks"] = tv_tensors.Mask((torch.arange(8) < 4).expand(1, 8, 8))
    target["keypoints"] = tv_tensors.KeyPoints([[[2.0, 3]]], canvas_size=(8, 8))
    found = first_batch([(image, target)], Detection(16), train=False)[1][0]
    assert found["masks"][0, 5].tolist() == [1] * 8 + [0] * 8 and found["keypoints"].tolist() == [[[4, 6, 2]]]


def test_the_preview_shows_them():
    def picture(*without):
        samples = [sample | dict.fromkeys(without) for sample in OBJECTS[:3]]
        return np.asarray(fd.DataModule(val=samples, task=Detection(128), num_workers=0).show_batch("val"))

    assert (picture() != picture("masks")).mean() > 0.02 and (picture() != picture("keypoints")).any()
