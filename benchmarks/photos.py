"""Generated photos, with about the bits per pixel of real ones, since that decides the cost of decoding.

Each maker fills a folder with the same JPEG bytes in several layouts.
"""

from __future__ import annotations

import io
import json
import os
import tarfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

GIVEN = "FLASH_DATA_BENCH_PHOTOS"  # a variable of the environment, so that it reaches every job
PHOTO_COUNT = 4096
DETECTION_COUNT = 2048
LARGE_COUNT = 512
CLASSES = 16
SHARDS = 16

_GRAIN_SIZE = 2304
_COCO_SIZES = [(640, 480), (640, 427), (480, 640), (640, 480), (427, 640), (640, 426), (500, 375), (640, 512)]


def make_photos(folder: Path) -> None:
    """500x375 JPEGs of about 90 KB: `folder/<class>/`, `shards/` (jpg, cls) and `restart-shards/`."""
    _make_labelled(folder, (500, 375), count=PHOTO_COUNT, distinct=256, grain=0.59)


def given() -> Path | None:
    """The folder of `--photos`."""
    return Path(os.environ[GIVEN]) if os.environ.get(GIVEN) else None


def given_files() -> list[Path]:
    folder = given()
    return sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")) if folder else []


def described() -> str:
    """A sentence on the photos of the cases that take `--photos`."""
    if not (files := given_files()):
        return "The photos are generated ones, like COCO's in size."
    size = sum(file.stat().st_size for file in files) / len(files)
    return f"The photos are {len(files)} real ones (`{given().name}`) of {size / 1000:.0f} KB on average."


def given_or_generated() -> list[bytes]:
    real = [file.read_bytes() for file in given_files()[:PHOTO_COUNT]]
    sizes = enumerate(_COCO_SIZES * 4)
    return real or [encode(photo(number, size, 0.5)[0], subsampling="4:4:4") for number, size in sizes]


def make_recipe_photos(folder: Path) -> None:
    """The given photos, over and over, in `folder/<class>/` and `shards/` (jpg, cls)."""
    _write_labelled(folder, given_or_generated(), PHOTO_COUNT)


def make_generated(folder: Path, count: int, distinct: int) -> None:
    """So many of the photos of `make_photos`, in `folder/<class>/` and `shards/`."""
    _write_labelled(folder, [encode(photo(number, (500, 375), 0.59)[0]) for number in range(distinct)], count)


def make_large_photos(folder: Path) -> None:
    """2048x1536 JPEGs of about 800 KB, in the layouts of `make_photos`."""
    _make_labelled(folder, (2048, 1536), count=LARGE_COUNT, distinct=16, grain=0.2)


def make_detection_photos(folder: Path) -> None:
    """4:4:4 JPEGs of about 155 KB, like COCO's: `images/`, `instances.json` and `shards/` (jpg, json)."""
    import numpy as np

    photos = []
    for number in range(128):
        image, boxes = photo(number, _COCO_SIZES[number % len(_COCO_SIZES)], 0.5)
        labels = np.random.default_rng(number).integers(1, CLASSES + 1, len(boxes)).tolist()
        photos.append((encode(image, subsampling="4:4:4"), image.size, boxes, labels))

    (folder / "images").mkdir()
    samples, images, annotations = [], [], []
    for index in range(DETECTION_COUNT):
        jpeg, (width, height), boxes, labels = photos[index % len(photos)]
        (folder / "images" / f"{index:06}.jpg").write_bytes(jpeg)
        samples.append({"jpg": jpeg, "json": json.dumps({"boxes": boxes, "labels": labels}).encode()})
        images.append({"id": index, "file_name": f"{index:06}.jpg", "width": width, "height": height})
        for (x0, y0, x1, y1), label in zip(boxes, labels, strict=True):
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
            annotations.append({"id": len(annotations), "image_id": index, "category_id": label, **box})
    categories = [{"id": label, "name": f"class{label:02}"} for label in range(1, CLASSES + 1)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(coco))
    write_shards(folder / "shards", samples)


def labelled_files(folder: Path) -> list[tuple[Path, int]]:
    """The JPEG files of `make_photos` or `make_large_photos` with their labels, in the shards' order."""
    files = sorted(folder.glob("folder/*/*.jpg"), key=lambda file: file.name)
    return [(file, int(file.parent.name.removeprefix("class"))) for file in files]


def shard_files(folder: Path, layout: str = "shards") -> list[str]:
    return sorted(map(str, (folder / layout).glob("*.tar")))


def tenfold_shards(folder: Path) -> str:
    """Links to each shard ten times, for ten times the data on the same disk space. Returns the layout."""
    links = folder / "tenfold-shards"
    links.mkdir(exist_ok=True)
    for number, shard in enumerate(10 * shard_files(folder)):
        if not (link := links / f"shard-{number:03}.tar").exists():
            link.hardlink_to(shard)
    return links.name


def photo(seed: int, size: tuple[int, int], grain: float) -> tuple[Image, list[list[int]]]:
    """Smooth colour, objects with sharp edges and patchy fine texture. Also returns the objects' boxes."""
    import numpy as np
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(seed)
    width, height = size
    backdrop = rng.integers(60, 170, (5, 6, 1)) + rng.integers(0, 50, (5, 6, 3))
    image = Image.fromarray(backdrop.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    boxes = []
    for _ in range(rng.integers(1, 14)):
        extent = (np.array(size) * np.exp(rng.uniform(-2.8, -0.4)) * rng.uniform(0.6, 1.3, 2)).astype(int)
        corner = rng.integers(0, np.array(size) - extent)
        boxes.append([*corner.tolist(), *(corner + extent).tolist()])
        shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
        shape(boxes[-1], fill=tuple(rng.integers(40, 215, 3).tolist()))

    top, left = rng.integers(0, (_GRAIN_SIZE - height, _GRAIN_SIZE - width))
    patches = Image.fromarray(rng.lognormal(0, 0.8, (7, 9)).clip(0, 3).astype(np.float32) * grain)
    strength = np.asarray(patches.resize(size, Image.Resampling.BILINEAR))
    texture = _grain()[top : top + height, left : left + width] * strength[..., None]
    return Image.fromarray((np.asarray(image) + texture).clip(0, 255).astype(np.uint8)), boxes


def encode(image: Image, *, restart_markers: bool = False, subsampling: str = "4:2:0") -> bytes:
    """A baseline JPEG. Restart markers, one for each row of blocks, leave the pixels as they are."""
    buffer = io.BytesIO()
    rows = int(restart_markers)
    image.save(buffer, "JPEG", quality=95, optimize=True, subsampling=subsampling, restart_marker_rows=rows)
    return buffer.getvalue()


def write_tar(path: Path, samples: Iterable[tuple[str, dict[str, bytes]]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, fields in samples:
            for extension, data in fields.items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


@cache
def _grain() -> np.ndarray:
    """RGB noise whose amplitude falls with frequency, as in natural images, and is mostly in brightness."""
    import numpy as np

    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(_GRAIN_SIZE)[:, None], np.fft.rfftfreq(_GRAIN_SIZE))
    falloff = (1 / (frequency + 0.02)).astype(np.float32)
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((_GRAIN_SIZE,) * 2, np.float32)) * falloff)
    noise /= noise.std()
    tints = [np.roll(noise, shift, axis=0) for shift in (300, 700, 1100)]
    return 14 * noise[..., None] + 4 * np.stack(tints, axis=-1)


def _make_labelled(folder: Path, size: tuple[int, int], *, count: int, distinct: int, grain: float) -> None:
    plain, marked = [], []
    for number in range(distinct):
        image, _ = photo(number, size, grain)
        plain.append(encode(image))
        marked.append(encode(image, restart_markers=True))
    _write_labelled(folder, plain, count)
    write_shards(folder / "restart-shards", labelled(marked, count))


def labelled(files: Sequence[bytes], count: int, field: str = "jpg") -> list[dict[str, bytes]]:
    return [{field: files[i % len(files)], "cls": b"%d" % (i % CLASSES)} for i in range(count)]


def _write_labelled(folder: Path, jpegs: Sequence[bytes], count: int) -> None:
    for index in range(count):
        file = folder / "folder" / f"class{index % CLASSES:02}" / f"{index:06}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(jpegs[index % len(jpegs)])
    write_shards(folder / "shards", labelled(jpegs, count))


def write_shards(folder: Path, samples: Sequence[dict[str, bytes]]) -> None:
    folder.mkdir()
    for shard in range(SHARDS):
        indices = range(shard * len(samples) // SHARDS, (shard + 1) * len(samples) // SHARDS)
        write_tar(folder / f"shard-{shard:03}.tar", ((f"{i:06}", samples[i]) for i in indices))
