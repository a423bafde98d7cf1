"""JPEG photos into uint8 batches: classification, detection, large photos and scaling with threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import image_peers as peers
from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, DETECTION_SIZE, SIZE, SMALL_BATCH, Epochs
from benchmarks.photos import (
    labelled_files,
    make_detection_photos,
    make_large_photos,
    make_photos,
    shard_files,
)

RESTART = f"{OURS}, with restart markers (other bytes)"
FLOATS = f"{OURS}, ending in float32"
FOLDER = "ImageFolder + DataLoader"
WEBDATASET = "webdataset + torchvision"
DALI = "DALI on CPU"
TURBO = "TurboLoader"
DECODING = "floor: decoding whole photos"
COPYING = "floor: copying finished pixels"


def classification_loader(folder: Path, cores: int, batch_size: int = BATCH, layout: str = "shards") -> Any:
    import flash_data as fd

    source = fd.WebDataset(shard_files(folder, layout))
    return fd.Loader(source, batch_size, task=fd.vision.Classification(SIZE), num_workers=cores)


def detection_loader(folder: Path, cores: int, full: bool = False) -> Any:
    import flash_data as fd

    task = fd.vision.Detection(DETECTION_SIZE, crop=full, flip=True, color=full)
    return fd.Loader(fd.WebDataset(shard_files(folder)), SMALL_BATCH, task=task, num_workers=cores)


def _as_floats(folder: Path, cores: int) -> Any:
    import flash_data as fd

    task = fd.vision.Classification(SIZE)
    return fd.Loader(fd.WebDataset(shard_files(folder)), BATCH, task=task, num_workers=cores, device="cpu")


def with_own_collate(folder: Path, cores: int) -> Any:
    import flash_data as fd

    class Own(fd.vision.Classification):
        def collate(self, samples: list[Any]) -> Any:
            return super().collate(samples)

    return fd.Loader(fd.WebDataset(shard_files(folder)), BATCH, task=Own(SIZE), num_workers=cores)


def with_map(folder: Path, cores: int) -> Any:
    import flash_data as fd

    source = fd.WebDataset(shard_files(folder)).map(lambda s: {**s, "cls": s["cls"] + 1})
    return fd.Loader(source, BATCH, task=fd.vision.Classification(SIZE), num_workers=cores)


def _from_files(folder: Path, cores: int, listed: bool) -> Any:
    import flash_data as fd

    root = folder / "folder"
    source = fd.vision.ImageList(folder / "list.csv", root=root) if listed else fd.vision.ImageFolder(root)
    return fd.Loader(source, BATCH, task=fd.vision.Classification(SIZE), num_workers=cores)


def _write_list(folder: Path) -> None:
    files = (file for file, _ in labelled_files(folder))
    rows = (f"{file.parent.name}/{file.name},{file.parent.name},{file.stat().st_size}\n" for file in files)
    (folder / "list.csv").write_text("path,label,bytes\n" + "".join(rows))


def _ours(make_loader: Callable[..., Any], **options: Any) -> Callable[[Path, int], Epochs]:
    def build(folder: Path, cores: int) -> Epochs:
        loader = make_loader(folder, cores, **options)
        return lambda: (len(images) for images, _ in loader)

    return build


def _bare_decoding(folder: Path, cores: int, batch_size: int = BATCH) -> Epochs:
    """libjpeg-turbo on bytes that are already in memory, and nothing else."""
    import simplejpeg

    files = sorted(folder.glob("images/*.jpg")) or [file for file, _ in labelled_files(folder)]
    jpegs = [file.read_bytes() for file in files[: 4 * batch_size]]

    def decode(number: int) -> int:
        for index in range(number * batch_size, (number + 1) * batch_size):
            simplejpeg.decode_jpeg(jpegs[index % len(jpegs)])
        return batch_size

    return _on_threads(decode, cores)


def _bare_copying(folder: Path, cores: int) -> Epochs:
    """Random samples of the finished size, from more memory than a processor's cache, into a batch."""
    import numpy as np

    pixels = np.full((2048, 3, SIZE, SIZE), 128, np.uint8)
    picks = np.random.default_rng(0).integers(0, len(pixels), (32 * cores, BATCH))
    return _on_threads(lambda number: len(pixels.take(picks[number], axis=0)), cores)


def _on_threads(make_batch: Callable[[int], int], cores: int) -> Epochs:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(cores)
    return lambda: pool.map(make_batch, range(32 * cores))


def _on_gpu(through_dali: bool, folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    source = fd.WebDataset(shard_files(folder))
    if through_dali:
        source = fd.dali.Images(source)
    loader = fd.Loader(source, BATCH, task=fd.vision.Classification(SIZE), num_workers=cores, device="cuda")
    return _synchronized(lambda: (len(images) for images, _ in loader))


def _synchronized(epoch: Epochs) -> Epochs:
    """Counts a batch only once the GPU has done its work on it."""
    import torch

    def wait_for_each() -> Iterable[int]:
        for count in epoch():
            torch.cuda.current_stream().synchronize()
            yield count

    return wait_for_each


def _detection(name: str, title: str, *, full: bool, ratio: float, note: str) -> Case:
    floors = [] if full else [Contender(DECODING, partial(_bare_decoding, batch_size=SMALL_BATCH))]
    return Case(
        name,
        title,
        "detection-photos",
        make_detection_photos,
        [
            Contender(OURS, _ours(detection_loader, full=full)),
            Contender(WEBDATASET, partial(peers.webdataset_detection, full=full)),
            Contender(DALI, partial(peers.dali_detection, full=full)),
            *floors,
        ],
        [Target(WEBDATASET, ratio), Target(DALI, ratio)],
        note=note,
    )


CASES = [
    Case(
        "classification",
        "Classification",
        "photos",
        make_photos,
        [
            Contender(OURS, _ours(classification_loader)),
            Contender(RESTART, _ours(classification_loader, layout="restart-shards")),
            Contender(FLOATS, _ours(_as_floats)),
            Contender(FOLDER, peers.image_folder),
            Contender(WEBDATASET, peers.webdataset_classification),
            Contender("litdata", peers.litdata_classification, "litdata", prepare=peers.write_litdata),
            Contender("SPDL", peers.spdl_classification, "spdl"),
            Contender(DALI, peers.dali_classification),
            Contender("FFCV", peers.ffcv_classification, "ffcv", prepare=peers.write_beton),
            Contender(TURBO, peers.turboloader_classification, "turboloader", prepare=peers.write_one_tar),
            Contender(DECODING, _bare_decoding),
            Contender(COPYING, _bare_copying),
        ],
        [
            Target(FOLDER, 2.5),
            Target(WEBDATASET, 2.5),
            Target("litdata", 2),
            Target("SPDL", 2),
            Target(DALI, 1.7),
            Target("FFCV", 1.7),
            Target(TURBO, 2),
        ],
        note="500x375 JPEGs (4:2:0) of about 90 KB; random resized crop to 224 and flip; batches of 64. "
        "TurboLoader ends in float32, as one row of ours does, and the others in uint8.",
    ),
    Case(
        "large-photos",
        "Classification, 3-megapixel photos",
        "large-photos",
        make_large_photos,
        [
            Contender(OURS, _ours(classification_loader, batch_size=SMALL_BATCH)),
            Contender(RESTART, _ours(classification_loader, batch_size=SMALL_BATCH, layout="restart-shards")),
            Contender(WEBDATASET, partial(peers.webdataset_classification, batch_size=SMALL_BATCH)),
            Contender(DECODING, partial(_bare_decoding, batch_size=SMALL_BATCH)),
        ],
        [Target(WEBDATASET, 2.2)],
        note="2048x1536 JPEGs of about 800 KB; random resized crop to 224 and flip; batches of 16.",
    ),
    _detection(
        "detection",
        "Detection, resize and flip",
        full=False,
        ratio=4.5,
        note="JPEGs like COCO's (about 640x480, 4:4:4, 155 KB) with 7 boxes on average; resize to 416 and "
        "flip; batches of 16.",
    ),
    _detection(
        "detection-augmented",
        "Detection, crop and colour",
        full=True,
        ratio=2,
        note="The same, with an IoU-constrained crop and jitter of brightness, contrast, saturation and hue. "
        "flash_data and DALI jitter with one colour matrix; torchvision takes four passes, one through HSV.",
    ),
    Case(
        "threads",
        "Two threads against one",
        "photos",
        make_photos,
        [
            Contender(OURS, _ours(classification_loader), cores=2),
            Contender(f"{OURS}, one thread", _ours(classification_loader), cores=1),
        ],
        [Target(f"{OURS}, one thread", 1.8)],
        note="The classification case on two threads and two cores, and on one of each.",
    ),
    Case(
        "own-steps",
        "A step of your own",
        "photos",
        make_photos,
        [
            Contender(OURS, _ours(classification_loader)),
            Contender(f"{OURS}, own collate", _ours(with_own_collate)),
            Contender(f"{OURS}, own map", _ours(with_map)),
        ],
        [Target(OURS, 0.9, f"{OURS}, own collate"), Target(OURS, 0.9, f"{OURS}, own map")],
        note="The classification case with a `collate` that only calls `super()`, and with a `.map` that "
        "adds 1 to the class. Both run in worker processes.",
    ),
    Case(
        "image-list",
        "A CSV of images against their folders",
        "photos",
        make_photos,
        [
            Contender(OURS, _ours(_from_files, listed=True), prepare=_write_list),
            Contender(f"{OURS}, ImageFolder", _ours(_from_files, listed=False)),
        ],
        [Target(f"{OURS}, ImageFolder", 0.95)],
        note="The classification case from single files: by an `ImageList` of a CSV with a path, a text "
        "label and one more column, and by an `ImageFolder`.",
    ),
    Case(
        "gpu",
        "Classification onto a GPU",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_on_gpu, False)),
            Contender(f"{OURS} through DALI (nvJPEG)", partial(_on_gpu, True)),
            Contender(
                "DALI (nvJPEG)",
                lambda folder, cores: _synchronized(peers.dali_classification(folder, cores, gpu=True)),
            ),
        ],
        note="The classification case, ending on the GPU. Only ours also convert to float there.",
        gpu=True,
    ),
]
