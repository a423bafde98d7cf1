"""What wrapping a DALI pipeline costs, and whether copies to a GPU overlap its work.

nvJPEG through DALI is measured beside the other image loaders, in `images`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, SIZE, Epochs
from benchmarks.photos import make_photos, shard_files

BARE = "DALI with its own iterator"
BLOCKING = "the same batches, copied on the compute stream"
_STEP_MATRIX = 4096
_PINNED_BATCHES = 8


def _factory() -> Any:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def
    def crop_and_flip(root: str) -> tuple:
        jpegs, labels = fn.readers.file(file_root=root, random_shuffle=True, name="reader")
        images = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1.0])
        return fn.resize_crop_mirror(images, size=[SIZE, SIZE], mirror=fn.random.coin_flip()), labels

    return crop_and_flip


def _bare(folder: Path, cores: int) -> Epochs:
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    pipeline = _factory()(str(folder / "folder"), batch_size=BATCH, num_threads=cores, device_id=None)
    loader = DALIGenericIterator(pipeline, ["images", "labels"], reader_name="reader", auto_reset=True)
    return lambda: (len(batch[0]["images"]) for batch in loader)


def _wrapped(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    source = fd.dali.Pipeline(
        _factory(), outputs=["images", "labels"], kwargs={"root": str(folder / "folder")}
    )
    loader = fd.Loader(source, BATCH, num_workers=cores)
    return lambda: (len(batch["images"]) for batch in loader)


def _ready_made(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    source = fd.dali.Images(shard_files(folder))
    loader = fd.Loader(source, BATCH, task=fd.vision.Classification(SIZE), num_workers=cores)
    return lambda: (len(images) for images, _ in loader)


def _copying(how: str, folder: Path, cores: int) -> Epochs:
    """Pinned batches that are ready in memory, so that only the copy and the step take time."""
    import torch

    from flash_data.loading.run.device import to_device

    device = torch.device("cuda", 0)
    batches = torch.zeros((_PINNED_BATCHES, 4 * BATCH, 3, SIZE, SIZE), dtype=torch.uint8).pin_memory()
    weights = torch.ones((_STEP_MATRIX, _STEP_MATRIX), device=device)
    resident = batches[0].to(device)
    copy = {
        "side stream": lambda batch: to_device(batch, device),
        "compute stream": lambda batch: batch.to(device, non_blocking=True),
        "none": lambda batch: resident,
    }[how]

    def epoch() -> Iterable[int]:
        for batch in batches:
            (weights @ weights).add_(copy(batch).sum())
        torch.cuda.synchronize()
        yield batches.shape[0] * batches.shape[1]

    return epoch


CASES = [
    Case(
        "dali-wrapper",
        "A DALI pipeline, wrapped and bare",
        "photos",
        make_photos,
        [
            Contender(OURS, _wrapped),
            Contender(BARE, _bare),
            Contender(f"{OURS}, ready-made pipeline", _ready_made),
        ],
        [Target(BARE, 0.95)],
        note="The classification case in DALI's CPU mode. `fd.dali.Pipeline` runs the same pipeline function "
        "as DALI's iterator, and builds it anew for each epoch. The ready-made one reads tar shards.",
    ),
    Case(
        "copy-overlap",
        "Copies beside the GPU's work",
        "photos",
        make_photos,
        [
            Contender(OURS, partial(_copying, "side stream")),
            Contender(BLOCKING, partial(_copying, "compute stream")),
            Contender("floor: the step with no copy", partial(_copying, "none")),
        ],
        note="The loader's copy of pinned uint8 batches of 256, each then used in a large matrix product.",
        gpu=True,
    ),
]
