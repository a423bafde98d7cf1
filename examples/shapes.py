"""Draws small data sets of shapes for the image examples, so that they need no download."""

import io
import json
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("circle", "square", "triangle")  # they tend to be red, green and blue
WIDTH, HEIGHT = 160, 128


def draw_scene(rng: np.random.Generator, count: int, sides: tuple[int, int]) -> tuple[bytes, list, list]:
    """A JPEG of up to `count` shapes on a dark, blotchy ground, with their boxes and labels."""
    blotches = Image.fromarray(rng.integers(0, 100, (4, 5, 3), np.uint8))
    image = blotches.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    pen, boxes, labels = ImageDraw.Draw(image), [], []
    for _ in range(count):
        side, label = int(rng.integers(*sides)), int(rng.integers(len(CLASSES)))
        left, top = int(rng.integers(WIDTH - side)), int(rng.integers(HEIGHT - side))
        right, bottom = left + side - 1, top + side - 1
        if any(left < box[2] and box[0] <= right and top < box[3] and box[1] <= bottom for box in boxes):
            continue
        color = tuple((rng.integers(60, 176, 3) + 80 * (np.arange(3) == label)).tolist())
        if CLASSES[label] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], color)
        else:
            (pen.ellipse if CLASSES[label] == "circle" else pen.rectangle)((left, top, right, bottom), color)
        boxes.append([left, top, right + 1, bottom + 1])
        labels.append(label)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue(), boxes, labels


def outline(box: list[int], label: int) -> list[float]:
    """The shape's polygon, as x, y, x, y and so on."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    shares = {
        "circle": (1 + np.stack([np.cos(angles), np.sin(angles)], 1)) / 2,
        "square": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
        "triangle": np.array([(0, 1), (1, 1), (0.5, 0)]),
    }[CLASSES[label]]
    return (box[:2] + shares * np.subtract(box[2:], box[:2])).round(1).ravel().tolist()


def write_detection_shards(folder: Path, masks: bool = False) -> None:
    """train-*.tar and val-*.tar, in shards of uneven size. Each sample is a .jpg and a .json."""
    rng, image_id = np.random.default_rng(0), 0
    for split, counts in (("train", (400, 350, 300, 150)), ("val", (120, 80))):
        for number, count in enumerate(counts):
            with tarfile.open(folder / f"{split}-{number:03d}.tar", "w") as shard:
                for _ in range(count):
                    image_id += 1
                    jpeg, boxes, labels = draw_scene(rng, 4, (26, 60))
                    objects = {"boxes": boxes, "labels": labels}
                    if masks:  # Mask R-CNN keeps label 0 for the background
                        objects["masks"] = [[outline(*pair)] for pair in zip(boxes, labels, strict=True)]
                        objects["labels"] = [label + 1 for label in labels]
                    target = json.dumps(objects).encode()
                    for extension, data in (("jpg", jpeg), ("json", target)):
                        member = tarfile.TarInfo(f"{image_id:06d}.{extension}")
                        member.size = len(data)
                        shard.addfile(member, io.BytesIO(data))


def write_class_folders(folder: Path) -> None:
    """train/<class>/*.jpg and val/<class>/*.jpg, with one shape in each image."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 1200), ("val", 200)):
        for number in range(count):
            jpeg, _, (label,) = draw_scene(rng, 1, (60, 110))
            path = folder / split / CLASSES[label] / f"{number:04d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg)


def write_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Make `folder` unless it is there. It appears whole or not at all, even if several ranks try."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        unfinished = Path(temporary, "set")
        unfinished.mkdir()
        write(unfinished)
        try:
            unfinished.rename(folder)
        except OSError:
            if not folder.exists():
                raise
