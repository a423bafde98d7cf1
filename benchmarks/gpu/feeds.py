"""The ways to feed a model with DeiT's recipe, spelt in torchvision so that timm is not needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import datasets
from torchvision.transforms import v2

import flash_data as fd
from benchmarks.case import OURS
from benchmarks.image_peers import decode_jpeg
from benchmarks.photos import shard_files, tenfold_shards
from benchmarks.recipes import CLASSES, MEAN, STD, policy_in_dali

THREADS, PROCESSES = f"{OURS}, threads", f"{OURS}, processes"
DATALOADER, DALI, SYNTHETIC = "DataLoader", "DALI", "synthetic batches"


@dataclass(frozen=True)
class Setting:
    folder: Path
    precision: str
    device: str
    side: int
    batch_size: int
    seconds: float


def recipe(side: int, erased_to: Any = "random") -> list[Any]:
    return [
        v2.RandomResizedCrop(side, interpolation=v2.InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(2, 9, interpolation=v2.InterpolationMode.BILINEAR),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.25, value=erased_to),
    ]


def mix() -> Any:
    return v2.RandomChoice([v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])


def long_epoch(setting: Setting) -> list[str]:
    """Each shard ten times. An epoch's start costs a real run nothing, but would fill much of a short one."""
    return shard_files(setting.folder, tenfold_shards(setting.folder))


def our_options(name: str, setting: Setting) -> dict[str, Any]:
    """For a Loader or a DataModule."""
    task = fd.vision.Classification(recipe=recipe(setting.side), mix=mix())
    executor = "process" if name == PROCESSES else "thread"
    return {"batch_size": setting.batch_size, "task": task, "executor": executor, "drop_last": True}


def endless(name: str, setting: Setting, cores: int) -> Iterator[Any]:
    """Mixed float batches on the device, epoch after epoch."""
    if name == SYNTHETIC:
        images = torch.randn(setting.batch_size, 3, setting.side, setting.side, device=setting.device)
        labels = torch.full((setting.batch_size, CLASSES), 1 / CLASSES, device=setting.device)
        yield from itertools.repeat((images, labels))
    elif name.startswith(OURS):
        with fd.Loader(long_epoch(setting), device=setting.device, **our_options(name, setting)) as loader:
            yield from itertools.chain.from_iterable(itertools.repeat(loader))
    else:
        mixing, epoch = mix(), (_dataloader if name == DATALOADER else _dali)(setting, cores)
        for batch in itertools.chain.from_iterable(itertools.repeat(epoch)):
            images, labels = (
                batch if name == DATALOADER else (batch[0]["images"], batch[0]["labels"][:, 0].long())
            )
            yield mixing(*(part.to(setting.device, non_blocking=True) for part in (images, labels)))


def _read(path: str) -> torch.Tensor:
    return decode_jpeg(bytearray(Path(path).read_bytes()))


def _dataloader(setting: Setting, cores: int) -> Iterable[Any]:
    dataset = datasets.ImageFolder(setting.folder / "folder", v2.Compose(recipe(setting.side)), loader=_read)
    options = {"pin_memory": setting.device != "cpu", "persistent_workers": True, "drop_last": True}
    tenfold = ConcatDataset([dataset] * 10)  # as in `long_epoch`
    return DataLoader(tenfold, setting.batch_size, shuffle=True, num_workers=cores, **options)


def _dali(setting: Setting, cores: int) -> Iterable[Any]:
    """It does not erase."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu = setting.device != "cpu"

    @pipeline_def(
        batch_size=setting.batch_size,
        num_threads=cores,
        device_id=0 if on_gpu else None,
        enable_conditionals=True,
    )
    def pipeline() -> tuple:
        jpegs, labels = fn.readers.file(
            file_root=str(setting.folder / "folder"), random_shuffle=True, name="reader"
        )
        return *policy_in_dali(setting.side, False, jpegs, on_gpu), labels

    return DALIGenericIterator(pipeline(), ["images", "labels"], reader_name="reader", auto_reset=True)
