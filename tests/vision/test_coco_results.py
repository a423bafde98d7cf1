"""`to_coco` speaks of the file that its results are scored against, as pycocotools finds."""

import json

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import flash_data as fd
from flash_data.vision import Coco, Detection


def coco(path, categories, image_id=7, **options):
    """One image, with one object of each category."""
    Image.new("RGB", (64, 64)).save(path.with_name("a.png"))
    objects = [
        {"id": number, "image_id": image_id, "category_id": number, "bbox": [4 * number, 4, 9, 9]}
        for number in categories
    ]
    document = {
        "info": {},
        "images": [{"id": image_id, "file_name": "a.png", "width": 64, "height": 64}],
        "annotations": [{**entry, "area": 81, "iscrowd": 0} for entry in objects],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }
    path.write_text(json.dumps(document))
    return Coco(path.parent, path, **options)


@pytest.mark.parametrize("layout", ["torchvision", "padded", "detr", "yolo"])
@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("categories", [{1: "dog", 2: "cat"}, {3: "cat", 9: "dog"}, {1: "fox", 2: "dog"}])
def test_the_truth_scores_perfectly(tmp_path, categories, contiguous, layout):
    train = coco(tmp_path / "train.json", {1: "dog", 2: "cat", 4: "owl"}, contiguous=contiguous)
    val = coco(tmp_path / "val.json", categories, contiguous=contiguous)
    task = Detection(64, layout=layout, eval_recipe=fd.vision.Letterbox(64))
    (batch,) = fd.DataModule(train, val, task=task, num_workers=0).val_dataloader()
    (truth,) = Detection.to_original(batch)
    category_ids = val.category_ids if contiguous else None
    results = Detection.to_coco(batch, [truth], category_ids=category_ids)

    reference = COCO(tmp_path / "val.json")
    scoring = COCOeval(reference, reference.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_a_class_that_the_file_lacks_is_left_out(tmp_path):
    train = coco(tmp_path / "train.json", {1: "dog", 2: "owl"})
    val = coco(tmp_path / "val.json", {2: "dog"})
    (batch,) = fd.DataModule(train, val, task=Detection(64), num_workers=0).val_dataloader()
    owl = {"boxes": batch[1][0]["boxes"], "labels": batch[1][0]["labels"] + 1}
    assert Detection.to_coco(batch, [owl]) == []


def test_text_ids_are_kept_and_never_become_positions(tmp_path):
    source = coco(tmp_path / "val.json", {1: "dog"}, "frame_a")
    assert source[0]["image_id"] == "frame_a"
    (batch,) = fd.Loader(source, train=False, task=Detection(64), num_workers=0, device="cpu")
    with pytest.raises(ValueError, match="image ids that are integers"):
        Detection.to_coco(batch, batch[1])


WRAPPERS = {
    "map": lambda source, _: source.map(dict),
    "cache": lambda source, _: source.cache(),
    "filter": lambda source, _: source.filter(bool),
    "mix": lambda source, _: fd.Mix([source]),
    "pack": lambda source, folder: written(source, folder / "pack"),
    "beton": lambda source, folder: written(source, folder / "val.beton"),
    "shards": lambda source, folder: written(source, folder / "val.tar"),
}


def written(source, path):
    fd.pack.DatasetWriter(path, num_workers=0, progress=False).from_source(source)
    return path


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_files_ids_survive_any_way_to_the_loader(tmp_path, wrapper, cache):
    train = coco(tmp_path / "train.json", {1: "dog", 2: "cat"})
    val = WRAPPERS[wrapper](coco(tmp_path / "val.json", {3: "cat", 9: "dog"}), tmp_path)
    (batch,) = fd.DataModule(train, val, task=Detection(64), num_workers=0, cache=cache).val_dataloader()
    assert batch[1][0]["labels"].tolist() == [2, 1]
    results = Detection.to_coco(batch, batch[1])
    assert [(entry["image_id"], entry["category_id"]) for entry in results] == [(7, 3), (7, 9)]
