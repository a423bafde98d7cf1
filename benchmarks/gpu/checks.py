"""Whether batches arrive as the CPU makes them, while the device is kept busy and nothing waits for it."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_utilities import apply_to_collection

import flash_data as fd
from benchmarks.gpu import feeds
from benchmarks.gpu.training import trainer_for
from benchmarks.photos import shard_files

_BATCHES = 12
_ROUNDING, _DALI_LEVELS = 1e-4, 2


class _Keeper(pl.LightningModule):
    def __init__(self, keep: Callable[[Any], Any]) -> None:
        super().__init__()
        self.automatic_optimization, self.keep, self.kept = False, keep, []

    def training_step(self, batch: Any) -> None:
        self.kept.append(self.keep(batch))

    def configure_optimizers(self) -> None:
        return None


def _with_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    count = sample["cls"] % 5
    return {**sample, "boxes": [[20 * n, 30, 200 + 40 * n, 300] for n in range(count)], "labels": [1] * count}


def _largest_difference(first: Any, second: Any, reduce: Callable[[torch.Tensor], Any] = torch.max) -> float:
    sides: list[list[torch.Tensor]] = [[], []]
    for side, batches in zip(sides, (first, second), strict=True):
        apply_to_collection(batches, torch.Tensor, side.append)
    differences = [(a.cpu().double() - b.double()).abs() for a, b in zip(*sides, strict=True) if a.numel()]
    return max(float(reduce(difference.nan_to_num(torch.inf))) for difference in differences)


def compare(setting: feeds.Setting) -> list[tuple[str, float, bool]]:
    """Each check's name, the difference that it found, and whether that is only rounding."""
    weights = torch.ones((16, 16) if setting.device == "cpu" else (8192, 8192), device=setting.device)

    def keep(batch: Any) -> Any:
        """The clone queues behind other work, so it shows a batch that came late or was overwritten early."""
        early = apply_to_collection(batch, torch.Tensor, torch.clone)
        weights @ weights @ weights
        return early, apply_to_collection(batch, torch.Tensor, torch.clone)

    def loaded(source: Any, task: fd.Task, **options: Any) -> list[Any]:
        with fd.Loader(source, min(16, setting.batch_size), task=task, **options) as loader:
            return list(map(keep, itertools.islice(loader, _BATCHES)))

    photos = fd.WebDataset(shard_files(setting.folder))
    # Noise would come from the device's own generator.
    deit = fd.vision.Classification(recipe=feeds.recipe(setting.side, erased_to=0), mix=feeds.mix())
    cases = {"DeiT's recipe": (photos, deit)}
    for layout in ("torchvision", "detr"):
        cases[f"{layout} boxes"] = photos.map(_with_boxes), fd.vision.Detection(setting.side, layout=layout)
    found = []
    for name, (source, task) in cases.items():
        expected = loaded(source, task, device="cpu", num_workers=0)
        for executor in ("thread", "process"):
            arrived = loaded(source, task, device=setting.device, executor=executor)
            found.append((f"{name}, {executor} workers", _largest_difference(arrived, expected), _ROUNDING))
        model, data = (
            _Keeper(keep),
            fd.DataModule(source, batch_size=min(16, setting.batch_size), task=task, seed=0),
        )
        trainer_for(setting, max_epochs=1, limit_train_batches=_BATCHES).fit(model, data)
        found.append((f"{name}, under a Trainer", _largest_difference(model.kept, expected), _ROUNDING))
    if has_dali():
        task = fd.vision.Classification(setting.side)
        arrived, expected = (
            loaded(fd.dali.Images(photos), task, device=setting.device),
            loaded(photos, task, device="cpu"),
        )
        found.append(
            (
                "fd.dali.Images, on average",
                _largest_difference(arrived, expected, torch.mean),
                _DALI_LEVELS / 255,
            )
        )
    return [(name, difference, difference <= limit) for name, difference, limit in found]


def has_dali() -> bool:
    return all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali")))
