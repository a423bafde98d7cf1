"""Packs, .beton files and the cache: reading and writing against FFCV, a warm cache, and vector rows."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import image_peers as peers
from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, SIZE, Epochs
from benchmarks.photos import labelled_files, make_photos, shard_files

RAW_PHOTOS, WRITTEN_PHOTOS = 1024, 512
MAX_SIDE = 256
ROWS, FEATURES, ROW_BATCH = 200_000, 64, 256
DALI = "DALI on CPU"
LOADER, LOADER_WITH_WORKERS = "DataLoader over tensors", "DataLoader over tensors, with workers"


class Decoded:
    """Photos as FFCV's writer takes them: arrays, with their labels."""

    def __init__(self, folder: Path, count: int) -> None:
        self.files = [(str(file), label) for file, label in labelled_files(folder)[:count]]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import numpy as np
        from PIL import Image

        file, label = self.files[index]
        with Image.open(file) as image:
            return np.asarray(image), label


def _classification(source: Any, cores: int, max_side: int | None = None, **options: Any) -> Epochs:
    import flash_data as fd

    task = fd.vision.Classification(SIZE, max_side=max_side)
    loader = fd.Loader(source, BATCH, task=task, num_workers=cores, **options)
    return lambda: (len(images) for images, _ in loader)


def _read(name: str, folder: Path, cores: int) -> Epochs:
    return _classification(folder / name, cores)


def _cached(on_disk: bool, folder: Path, cores: int) -> Epochs:
    return _classification(
        shard_files(folder), cores, MAX_SIDE, cache=folder / "cache" if on_disk else "memory"
    )


def _ffcv_write(path: Path, mode: str, dataset: Decoded, cores: int) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    path.parent.mkdir(exist_ok=True)
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    DatasetWriter(str(path), fields, num_workers=cores).from_indexed_dataset(dataset)


def _our_write(path: Path, mode: str, dataset: Decoded, cores: int) -> None:
    from flash_data.pack import DatasetWriter, IntField, RGBImageField

    fields = {"image": RGBImageField(mode, jpeg_quality=90), "label": IntField()}
    DatasetWriter(path, fields, cores, overwrite=True).from_indexed_dataset(dataset)


def _write_raw_beton(folder: Path) -> None:
    _ffcv_write(folder / "raw" / "photos.beton", "raw", Decoded(folder, RAW_PHOTOS), 1)


def _ffcv_raw(folder: Path, cores: int) -> Epochs:
    return peers.ffcv_classification(folder / "raw", cores)


def _writing(write: Any, name: str, folder: Path, cores: int) -> Epochs:
    dataset = Decoded(folder, WRITTEN_PHOTOS)

    def epoch() -> Iterable[int]:
        write(folder / "written" / name, "jpg", dataset, cores)
        yield len(dataset)

    return epoch


def _make_rows(folder: Path) -> None:
    import numpy as np

    from flash_data.pack import DatasetWriter, FloatField, NDArrayField

    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((ROWS, FEATURES), np.float32), rng.standard_normal(ROWS)
    np.savez(folder / "rows.npz", x=x, y=y)
    fields = {"x": NDArrayField("float32", (FEATURES,)), "y": FloatField()}
    DatasetWriter(folder / "pack", fields, progress=False).from_indexed_dataset(list(zip(x, y, strict=True)))


def _our_rows(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(folder / "pack", ROW_BATCH)
    return lambda: (len(batch["x"]) for batch in loader)


def _torch_rows(with_workers: bool, folder: Path, cores: int) -> Epochs:
    import numpy as np
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    dataset = TensorDataset(*map(torch.from_numpy, np.load(folder / "rows.npz").values()))
    options = {"num_workers": cores, "persistent_workers": True} if with_workers else {}
    loader = DataLoader(dataset, ROW_BATCH, shuffle=True, **options)
    return lambda: (len(x) for x, _ in loader)


CASES = [
    Case(
        "beton-jpeg",
        "FFCV's own file, JPEG",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_read, "photos.beton")),
            Contender("FFCV", peers.ffcv_classification, "ffcv", prepare=peers.write_beton),
        ],
        [Target("FFCV", 1.7)],
        note="The classification case. Both read one .beton file that FFCV wrote.",
    ),
    Case(
        "beton-raw",
        "FFCV's own file, raw pixels",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_read, "raw/photos.beton")),
            Contender("FFCV", _ffcv_raw, "ffcv", prepare=_write_raw_beton),
        ],
        [Target("FFCV", 2)],
        note=f"The same with {RAW_PHOTOS:,} photos stored as 500x375 pixels.",
    ),
    Case(
        "writing",
        "Writing",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_writing, _our_write, "ours.beton")),
            Contender("FFCV", partial(_writing, _ffcv_write, "ffcv.beton"), "ffcv"),
        ],
        [Target("FFCV", 1)],
        note=f"A whole write of {WRITTEN_PHOTOS} photos to a .beton file: one dataset decodes them with "
        "Pillow, and each writer encodes them at quality 90. Only ours waits for the disk.",
    ),
    Case(
        "warm-cache",
        "A warm image cache",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_cached, False), warm=True),
            Contender(f"{OURS}, cache on disk", partial(_cached, True), warm=True),
            Contender(DALI, peers.dali_classification),
        ],
        [Target(DALI, 4)],
        note=f"The classification case after a first epoch with `max_side={MAX_SIDE}`, so that our crops "
        "come from smaller, decoded photos. DALI decodes the JPEGs in every epoch.",
    ),
    Case(
        "vector-rows",
        "Shuffled vector rows",
        "vector-rows",
        _make_rows,
        [
            Contender(OURS, _our_rows),
            Contender(LOADER, partial(_torch_rows, False)),
            Contender(LOADER_WITH_WORKERS, partial(_torch_rows, True)),
        ],
        [Target(LOADER, 3), Target(LOADER_WITH_WORKERS, 3)],
        note=f"{ROWS:,} rows of {FEATURES} floats and a target, in batches of {ROW_BATCH}. Ours reads a "
        "pack, with checksums on; the DataLoader has the rows in memory.",
    ),
]
