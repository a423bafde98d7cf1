"""The ready-made pipelines: any source, with the Task's pixel work done by DALI."""

from __future__ import annotations

import logging
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from flash_data.codecs.edits import Kernel
from flash_data.core.chain import Chain
from flash_data.core.op import Op
from flash_data.core.reader import IndexedReader, Reader, Traits
from flash_data.core.task import Task
from flash_data.dali.interop import device_id
from flash_data.dali.render import DaliPainter
from flash_data.loading.tasks import CollateTask
from flash_data.ops.photometric import EditOp
from flash_data.ops.resampling import Resample
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support.optional import require
from flash_data.vision.base import ImageChain
from flash_data.vision.composing import JoiningOp
from flash_data.vision.recipes import Recipe
from flash_data.vision.views import Views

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


class _ThroughDali(Wrapper):
    def __init__(self, inner: Reader) -> None:
        super().__init__(inner)
        self._painters: weakref.WeakSet[DaliPainter] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {"inner": self.inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _painters=weakref.WeakSet())

    def traits(self) -> Traits:
        # Neither DALI nor CUDA survives a fork.
        return replace(self.inner.traits(), threads_only=True, adapt_chain=self._take_over_painting)

    def _take_over_painting(self, chain: Chain[Any]) -> None:
        """All else stays the Task's own, so the two paths cannot drift apart."""
        task = chain.task
        if not isinstance(chain, ImageChain):
            raise TypeError(
                "fd.dali.Images follows an fd.vision.Classification, Detection or Segmentation, but the task "
                f"is {_named(task)}. Return one from configure_task, or write your own fd.dali.Pipeline."
            )
        if replaced := ", ".join(chain.replaced_steps()):
            raise TypeError(
                f"{type(task).__name__} has its own {replaced}, which DALI cannot run. Move that work to "
                "on_device or to a transform, or leave out fd.dali.Images."
            )
        if chain.repeats > 1 or isinstance(task, Views):
            raise TypeError("DALI cannot share a decode, as repeats= and Views do. Leave out fd.dali.Images.")
        own = [task.transforms] * (task.training and isinstance(task.transforms, Op))
        recipe = task.recipe if task.training else task.eval_recipe
        if names := Recipe([*own, [] if recipe is None else recipe]).steps_with(_is_beyond_dali):
            raise TypeError(
                f"DALI cannot run {', '.join(dict.fromkeys(names))}: it only crops, pads, flips, and resizes "
                "with the antialiased bilinear filter. Leave out fd.dali.Images."
            )
        if chain.decodes_first(task.training):
            log.warning(
                "With transforms=, max_side= or a step in Python, images are decoded before they reach DALI."
            )
        chain.painter = painter = DaliPainter(device_id(chain.device))
        self._painters.add(painter)

    def close(self) -> None:
        for painter in list(self._painters):
            painter.release()
        super().close()


class IndexedImages(_ThroughDali, IndexedWrapper):
    pass


class ShardedImages(_ThroughDali, ShardedWrapper):
    pass


def _is_beyond_dali(op: Op) -> bool:
    has_other_filter = isinstance(op, Resample) and op.kernels != (Kernel.BILINEAR,)
    return has_other_filter or isinstance(op, EditOp | JoiningOp)


def _named(task: Task) -> str:
    if type(task) is Task:
        return "the default one"
    return "a collate function" if isinstance(task, CollateTask) else type(task).__name__
