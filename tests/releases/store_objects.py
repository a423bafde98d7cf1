"""Saves each public Task, step and source of photos, events and tables, as hyperparameters are saved.

Run `python store_objects.py FILE` with that release installed. The data lies in fsspec's memory, so that a
test can put it there again.
"""

import gzip
import io
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd

ROOT = "memory://released/objects"
ROWS = [{"n": number} for number in range(12)]
SENSOR = (8, 8, 2)
EVENT = [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "i1")]
BOX = [("t", "i8"), ("x", "f4"), ("y", "f4"), ("w", "f4"), ("h", "f4"), ("class_id", "u1")]
VOC = (
    "<annotation><size><width>16</width><height>12</height></size><object><name>cat</name>"
    "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>12</xmax><ymax>10</ymax></bndbox></object></annotation>"
)
# The arguments of each of `fd.events`' steps, by the slot that takes it.
ON_EVENTS = {
    "CenterCrop": (SENSOR, (8, 8)),
    "CropTime": (10, 300),
    "Decimation": (2,),
    "Denoise": (500,),
    "Downsample": (0.5,),
    "DropPixel": ([(1, 1)],),
    "EventDownsampling": (SENSOR, (8, 8), "integrator", 0.1),
    "MergePolarities": (),
    "RefractoryPeriod": (50,),
    "SortByTime": (),
    "TimeAlignment": (),
    "DropEvent": (0.3,),
    "DropEventByArea": (SENSOR,),
    "DropEventByTime": (),
    "EventDrop": (SENSOR,),
    "RandomCrop": (SENSOR, (8, 8)),
    "RandomDropPixel": (0.3, SENSOR),
    "RandomFlipLR": (SENSOR,),
    "RandomFlipPolarity": (),
    "RandomFlipUD": (SENSOR,),
    "RandomTimeReversal": (),
    "SpatialJitter": (SENSOR,),
    "TimeJitter": (5,),
    "TimeSkew": (2,),
    "UniformNoise": (SENSOR, 5),
}
ON_FRAMES = {"RandomFrameCrop": (6, 1), "RandomRotation": (20,), "NumpyAsType": ("f4",)}
REPRESENTATIONS = {
    "ToAveragedTimesurface": (SENSOR, 3, 4),
    "ToFrame": (SENSOR, None, None, 2),
    "ToImage": (SENSOR,),
    "ToSparseTensor": (SENSOR, None, None, 2),
    "ToStackedHistogram": (SENSOR, 2),
    "ToTimesurface": (SENSOR, 200, 100),
    "ToVoxelGrid": (SENSOR, 2),
}
ON_LABELS = {"Repeat": (2,), "ToOneHotEncoding": (2,)}
SLICERS = {
    "SliceAtIndices": ([0, 9], [9, 30]),
    "SliceAtLabels": (100,),
    "SliceAtTimePoints": ([0, 200], [200, 400]),
    "SliceByEventBins": (2,),
    "SliceByEventCount": (20,),
    "SliceByTime": (200,),
    "SliceByTimeBins": (2,),
}


def write_data():
    with tempfile.TemporaryDirectory() as temporary:
        write_files(Path(temporary))
        fsspec.filesystem("memory").put(f"{temporary}/", ROOT, recursive=True)


def write_files(folder):
    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / "version-2" / "domains" / "pack", folder / "pack"
    )
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    for n, sample in enumerate(photos()):
        for name in (f"photos/{n % 2}/{n}.png", f"yolo/images/train/{n}.png", f"voc/JPEGImages/{n}.jpg"):
            Image.fromarray(sample["image"]).save(place(name))
        place(f"yolo/labels/train/{n}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
        place(f"voc/Annotations/{n}.xml").write_text(VOC)
        coco["images"].append({"id": n, "file_name": f"{n}.png", "width": 16, "height": 12})
        shape = {"bbox": [2, 2, 9, 8], "segmentation": [[2, 2, 11, 2, 11, 10]]}
        coco["annotations"].append({"id": n, "image_id": n, "category_id": 1, **shape})
        events = np.zeros(40, EVENT)
        steps = np.arange(40)
        events["x"], events["y"], events["t"], events["p"] = (
            (steps + n) % 8,
            steps // 5,
            10 * steps,
            steps % 2,
        )
        np.save(place(f"events/{n % 2}/{n}.npy"), events)
        np.save(place(f"drives/{n}_td.npy"), events)
        np.save(place(f"drives/{n}_bbox.npy"), np.array([(t, 1, 1, 5, 5, 0) for t in (150, 350)], BOX))
    pq.write_table(pa.Table.from_pylist(ROWS), place("rows.parquet"), row_group_size=2)
    place("coco.json").write_text(json.dumps(coco))
    place("yolo/data.yaml").write_text("train: images/train\nval: images/train\nnames: [cat]\n")
    place("voc/ImageSets/Main/train.txt").write_text("0\n1\n2\n3\n")


def photos():
    pixels = np.arange(4 * 12 * 16 * 3).reshape(4, 12, 16, 3) * 7 % 251
    objects = {"boxes": [[2, 2, 11, 10]], "labels": [1]}
    return [
        {"image": image, "label": n % 2, "mask": image[..., 0] % 3, **objects}
        for n, image in enumerate(pixels.astype(np.uint8))
    ]


def vision_makers(root):
    vision, flip = fd.vision, v2.RandomHorizontalFlip()
    resize = [v2.Resize((8, 8))]
    floats = [*resize, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    scale = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}

    def folder():
        return vision.ImageFolder(f"{root}/photos")

    def coco(**options):
        return vision.Coco(f"{root}/yolo/images/train", f"{root}/coco.json", **options)

    def with_step(step):
        return vision.Detection(recipe=[step, *resize], eval_recipe=resize)

    return {
        "Task": lambda: (fd.Task(), fd.as_source(range(4))),
        "Classification": lambda: (vision.Classification(8, color=True, max_side=14, **scale), folder()),
        "Classification, transforms": lambda: (vision.Classification(8, transforms=flip), folder()),
        "Classification, recipe": lambda: (
            vision.Classification(recipe=floats, eval_recipe=floats),
            folder(),
        ),
        "Classification, mix": lambda: (
            vision.Classification(8, mix=v2.MixUp(num_classes=2), repeats=2),
            folder(),
        ),
        "Detection": lambda: (vision.Detection(8), coco()),
        "Detection, transforms": lambda: (vision.Detection(8, transforms=flip), coco()),
        "Detection, yolo": lambda: (vision.Detection(8, keep_ratio=True, layout="yolo"), coco()),
        "Detection, detr": lambda: (vision.Detection(8, layout="detr", **scale), coco()),
        "Segmentation": lambda: (vision.Segmentation(8), fd.as_source(photos())),
        "Views": lambda: (vision.Views([floats, [flip, *floats]], eval_recipes=[floats]), folder()),
        "Voc": lambda: (vision.Detection(8), vision.Voc(f"{root}/voc")),
        "Yolo": lambda: (vision.Detection(8), vision.Yolo(f"{root}/yolo/data.yaml")),
        "CopyPaste": lambda: (with_step(vision.CopyPaste()), coco(masks=True)),
        "During": lambda: (with_step(vision.During(flip, 0, 2)), coco()),
        "Letterbox": lambda: (with_step(vision.Letterbox(10)), coco()),
        "Mosaic": lambda: (with_step(vision.Mosaic(10)), coco()),
        "ReadBoxes": lambda: (
            vision.Detection(8),
            fd.as_source(photos()).map(vision.ReadBoxes("boxes", "labels")),
        ),
        "map of a transform": lambda: (vision.Classification(8), folder().map(v2.Resize((9, 9)))),
        "cache": lambda: (vision.Classification(8), folder().cache()),
        "Packed": lambda: (vision.Classification(8), fd.pack.Packed(f"{root}/pack")),
    }


def event_makers(root):
    events = fd.events

    def step(name, table):
        return getattr(events, name)(*table[name])

    def recordings(folder="events"):
        return events.Recordings(f"{root}/{folder}", sensor_size=SENSOR)

    def classification(**slots):
        return events.Classification(step("ToFrame", REPRESENTATIONS), **slots)

    def detection():
        frames = step("ToStackedHistogram", REPRESENTATIONS)
        return events.Detection(frames, augment_events=events.RandomFlipLR(SENSOR))

    def sliced(name):
        return events.Sliced(recordings("drives"), step(name, SLICERS))

    makers = {
        "Compose": lambda: (classification(transform=events.Compose([events.SortByTime()])), recordings()),
        "ToBinaRep": lambda: (
            events.Classification(events.Compose([step("ToFrame", REPRESENTATIONS), events.ToBinaRep(1, 2)])),
            recordings(),
        ),
        "Sequences": lambda: (detection(), events.Sequences(sliced("SliceByTime"), 2)),
    }
    for name in ON_EVENTS:
        makers[name] = lambda name=name: (classification(augment_events=step(name, ON_EVENTS)), recordings())
    for name in ON_FRAMES:
        makers[name] = lambda name=name: (classification(augment_frames=step(name, ON_FRAMES)), recordings())
    for name in REPRESENTATIONS:
        makers[name] = lambda name=name: (events.Classification(step(name, REPRESENTATIONS)), recordings())
    for name in ON_LABELS:
        makers[name] = lambda name=name: (fd.Task(), fd.as_source([0, 1]).map(step(name, ON_LABELS)))
    for name in SLICERS:
        makers[name] = lambda name=name: (detection(), sliced(name))
    return makers


def derived_makers(root):
    def table(**options):
        return fd.Table(f"{root}/rows.parquet", **options)

    sources = {
        "Table": lambda: table(stream=False),
        "Table, streamed": lambda: table(stream=True),
        "Table, in memory": lambda: fd.Table(pa.Table.from_pylist(ROWS)),
        "Stream": lambda: fd.Stream(ROWS),
        "filter": lambda: table(stream=False).filter(bool),
        "split": lambda: table(stream=False).split(0.5, 0.5)[0],
        "split, streamed": lambda: table(stream=True).split(0.9, 0.1)[0],
        "Mix": lambda: fd.Mix([ROWS, table(stream=False)], [1, 2]),
        "Mix, streamed": lambda: fd.Mix([ROWS, table(stream=True)], [1, 2]),
        "Sampled": lambda: fd.Sampled(ROWS, range(12)),
        "cache, streamed": lambda: table(stream=True).cache(),
    }
    return {name: lambda make=make: (fd.Task(), make()) for name, make in sources.items()}


def makers(root=ROOT):
    """By name, functions that make a Task and a source for it."""
    return vision_makers(root) | event_makers(root) | derived_makers(root)


def first_batch(task, source, train):
    with fd.Loader(source, 2, task=task, train=train, num_workers=0, device="cpu") as loader:
        return next(iter(loader))


def store(root=ROOT):
    """What this release has of them, saved once they have been in use."""
    saved = {}
    for name, make in makers(root).items():
        try:
            task, source = make()
            first_batch(task, source, train=True)
            torch.save((task, source), file := io.BytesIO())
        except Exception as error:
            print(f"Left out {name}: {error!r:.150}")
        else:
            saved[name] = file.getvalue()
    return saved


if __name__ == "__main__":
    write_data()
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(store()), mtime=0))
