"""The ready-made pipelines: any source, with the Task's pixel work done by DALI."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from flash_data.augment.color import EditOp
from flash_data.augment.geometry import Resample
from flash_data.augment.joining import JoiningOp
from flash_data.augment.pictures import PainterDemand
from flash_data.augment.recipe import Recipe
from flash_data.codecs.edits import Kernel
from flash_data.core.info import Info
from flash_data.core.plan import Op
from flash_data.core.reader import IndexedReader, Reader, Traits
from flash_data.core.task import Task, replaced_steps
from flash_data.dali.interop import device_id
from flash_data.dali.render import DaliPainter
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support.optional import require
from flash_data.vision.tasks.views import Views

log = logging.getLogger("flash_data")
_Given = str | Source | Dataset | list[str | Source] | Path


class Images(BackedSource):
    """The same samples and batches as `source` gives, but decoded, cropped, resized and recoloured by DALI.

    It follows the model's `fd.vision.Classification`, `Detection` or `Segmentation`. Order, crops, targets
    and layout are exactly the native ones, and pixels differ only by rounding. A recipe may crop, pad, flip
    and resize; any other native step is refused by name. When batches go to a CUDA device, JPEGs are decoded
    by nvJPEG and the rest of the work is done there too.

    Args:
        source: Anything that `as_source` takes, except a source of finished batches.
    """

    def __init__(self, source: _Given) -> None:
        require("nvidia.dali", "dali")
        origin = as_source(source)
        inner = origin.make_reader()
        if inner.traits().batched:
            raise TypeError("fd.dali.Images needs a source of single samples, such as shards or a folder.")
        super().__init__(
            (IndexedImages if isinstance(inner, IndexedReader) else ShardedImages)(inner), origin
        )


class _DaliDemand(PainterDemand):
    """All else stays the Task's own, so the two paths cannot drift apart."""

    def __init__(self) -> None:
        self.painters: dict[str | None, DaliPainter] = {}  # by device

    def refusal(self, task: str) -> str:
        named = {"Task": "the default one", "CollateTask": "a collate function"}.get(task, task)
        return (
            "fd.dali.Images follows an fd.vision.Classification, Detection or Segmentation, but the task "
            f"is {named}. Return one from configure_task, or write your own fd.dali.Pipeline."
        )

    def painter(self, task: Task, recipes: Sequence[Recipe], device: str | None) -> DaliPainter:
        if replaced := ", ".join(replaced_steps(task)):
            raise TypeError(
                f"{type(task).__name__} has its own {replaced}, which DALI cannot run. Move that work to "
                "on_device or to a transform, or leave out fd.dali.Images."
            )
        if isinstance(task, Views) or (task.training and getattr(task, "repeats", 1) > 1):
            raise TypeError("DALI cannot share a decode, as repeats= and Views do. Leave out fd.dali.Images.")
        (recipe,) = recipes
        if names := recipe.steps_with(_is_beyond_dali):
            raise TypeError(
                f"DALI cannot run {', '.join(dict.fromkeys(names))}: it only crops, pads, flips, and resizes "
                "with the antialiased bilinear filter. Leave out fd.dali.Images."
            )
        if device not in self.painters:
            self.painters[device] = DaliPainter(device_id(device))
            if getattr(task, "max_side", None) or not all(op.defers for op in recipe.ops):
                log.warning("With max_side= or a step in Python, images are decoded before they reach DALI.")
        return self.painters[device]


class _ThroughDali(Wrapper):
    def __init__(self, inner: Reader) -> None:
        super().__init__(inner)
        self._demand = _DaliDemand()

    def __getstate__(self) -> dict[str, Any]:
        return {"inner": self.inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _demand=_DaliDemand())

    @property
    def info(self) -> Info:  # type: ignore[override]
        info = self.inner.info
        return replace(info, facts={**info.facts, "painter": self._demand})

    def traits(self) -> Traits:
        return replace(self.inner.traits(), threads_only=True)  # neither DALI nor CUDA survives a fork

    def close(self) -> None:
        for painter in list(self._demand.painters.values()):
            painter.release()
        super().close()


class IndexedImages(_ThroughDali, IndexedWrapper):
    pass


class ShardedImages(_ThroughDali, ShardedWrapper):
    pass


def _is_beyond_dali(op: Op) -> bool:
    has_other_filter = isinstance(op, Resample) and op.kernels != (Kernel.BILINEAR,)
    return has_other_filter or isinstance(op, EditOp | JoiningOp)
