"""Photos that are not baseline JPEGs."""

from __future__ import annotations

import io
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.cases.images import WEBDATASET, classification_loader
from benchmarks.image_peers import BATCH, Epochs, crop_and_flip, through_webdataset

_FILES, _SAMPLES = 64, 2048


def _make(field: str, options: dict[str, Any], folder: Path) -> None:
    from PIL import Image

    files = []
    for jpeg in photos.given_or_generated()[:_FILES]:
        Image.open(io.BytesIO(jpeg)).convert("RGB").save(file := io.BytesIO(), **options)
        files.append(file.getvalue())
    photos.write_shards(folder / "shards", photos.labelled(files, _SAMPLES, field))


def _ours(folder: Path, cores: int) -> Epochs:
    loader = classification_loader(folder, cores)
    return lambda: (len(images) for images, _ in loader)


def _webdataset(field: str, folder: Path, cores: int) -> Epochs:
    import torch
    from torchvision.io import ImageReadMode, decode_image

    transform = crop_and_flip()

    def load(sample: dict) -> tuple:
        image = decode_image(torch.frombuffer(sample[field], dtype=torch.uint8), ImageReadMode.RGB)
        return transform(image), int(sample["cls"])

    return through_webdataset(folder, cores, BATCH, load, torch.utils.data.default_collate)


def _case(name: str, title: str, field: str, ratio: float, **options: Any) -> Case:
    contenders = [Contender(OURS, _ours), Contender(WEBDATASET, partial(_webdataset, field))]
    quality = f" at quality {options['quality']}" if "quality" in options else ""
    note = (
        f"A random resized crop to 224 and a flip, into uint8 batches of 64. Pillow wrote the files{quality}."
    )
    make = partial(_make, field, options)
    return Case(
        name, title, name, make, contenders, [Target(WEBDATASET, ratio)], note=note, takes_photos=True
    )


CASES = [
    _case("progressive", "Progressive JPEG", "jpg", 1.6, format="JPEG", quality=90, progressive=True),
    _case("webp", "WebP", "webp", 1.5, format="WEBP", quality=85),
    _case("png", "PNG", "png", 1.3, format="PNG"),
]
