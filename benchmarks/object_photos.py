"""Photos with boxes, polygons and label maps: those of `--photos`, or else generated ones."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import photos

COUNT = 1024


def make_object_photos(folder: Path) -> None:
    """The same photos in `boxes/shards/` and `masks/shards/` (jpg, json), and `maps/shards/` (jpg, png)."""
    kinds: dict[str, list[dict[str, bytes]]] = {"boxes": [], "masks": [], "maps": []}
    for jpeg, objects in list(_given() if photos.given() else _generated()):
        boxes = {name: objects[name] for name in ("boxes", "labels")}
        kinds["boxes"].append({"jpg": jpeg, "json": json.dumps(boxes).encode()})
        kinds["masks"].append({"jpg": jpeg, "json": json.dumps(objects).encode()})
        kinds["maps"].append({"jpg": jpeg, "png": _label_map(jpeg, objects)})
    for kind, samples in kinds.items():
        (folder / kind).mkdir()
        photos.write_shards(folder / kind / "shards", [samples[n % len(samples)] for n in range(COUNT)])


def _given() -> Iterator[tuple[bytes, dict]]:
    """Less the crowds, and the photos without objects, on which torchvision's IoU crop would not end."""
    from itertools import compress, islice

    import flash_data as fd

    root = photos.given()
    for file in sorted(root.glob("annotations/instances_*.json")):
        source = fd.vision.Coco(root / file.stem.removeprefix("instances_"), file, masks=True)
        for sample in islice(source, COUNT):
            if (keep := sample["iscrowd"] == 0).any():
                objects = {name: sample[name][keep].tolist() for name in ("boxes", "labels")}
                yield sample["image"].data, {**objects, "masks": list(compress(sample["masks"], keep))}


def _generated() -> Iterator[tuple[bytes, dict]]:
    import numpy as np

    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = (1 + np.stack([np.cos(angles), np.sin(angles)], 1)) / 2
    for number in range(32):
        image, boxes = photos.photo(number, (640, 480)[:: 1 if number % 4 else -1], 0.5)
        rings = [(box[:2] + circle * np.subtract(box[2:], box[:2])).round(2) for box in boxes]
        objects = {"boxes": boxes, "labels": list(range(1, len(boxes) + 1))}
        yield (
            photos.encode(image, subsampling="4:4:4"),
            objects | {"masks": [[r.ravel().tolist()] for r in rings]},
        )


def _label_map(jpeg: bytes, objects: dict) -> bytes:
    from PIL import Image, ImageDraw

    ids, file = Image.new("P", Image.open(io.BytesIO(jpeg)).size), io.BytesIO()
    ids.putpalette([level % 251 for level in range(0, 768 * 37, 37)])
    for label, rings in zip(objects["labels"], objects["masks"], strict=True):
        for ring in rings:
            ImageDraw.Draw(ids).polygon(ring, label % 255)
    ids.save(file, "PNG")
    return file.getvalue()
