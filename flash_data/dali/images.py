"""The ready-made pipelines: any source, with the Task's pixel work done by DALI."""

from __future__ import annotations

import copy
import logging
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from flash_data.core.task import Task
from flash_data.dali.interop import device_id
from flash_data.dali.render import Renderer
from flash_data.loading.tasks import CollateTask
from flash_data.sources.base import IndexedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.sources.protocol import Traits
from flash_data.support.optional import require
from flash_data.vision.base import ImageTask

log = logging.getLogger("flash_data")
_Given = str | Source | Dataset | list[str | Source] | Path


class Images(Wrapper):
    """The same samples and batches as `source` gives, but decoded, cropped, resized and recoloured by DALI.

    It follows the model's `fd.vision.Classification` or `fd.vision.Detection`. Order, crops, boxes and layout
    are exactly the native ones, and pixels differ only by rounding. When batches go to a CUDA device, JPEGs
    are decoded by nvJPEG and the rest of the work is done there too.

    Args:
        source: Anything that `as_source` takes, except a source of finished batches.
    """

    def __new__(cls, source: _Given | None = None) -> Images:
        if source is None:  # a copy, whose state follows
            return super().__new__(cls)
        inner = as_source(source)
        self: Images = super().__new__(IndexedImages if isinstance(inner, IndexedSource) else ShardedImages)
        self._inner = inner
        return self

    def __init__(self, source: _Given) -> None:
        require("nvidia.dali", "dali")
        if source is None or self._inner._traits().batched:
            raise TypeError("fd.dali.Images needs a source of single samples, such as shards or a folder.")
        self._renderers: weakref.WeakSet[Renderer] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner": self._inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._inner, self._renderers = state["_inner"], weakref.WeakSet()

    def _traits(self) -> Traits:
        return replace(self._inner._traits(), threads_only=True)  # neither DALI nor CUDA survives a fork

    def _adapt_task(self, task: Task) -> Task:
        task = self._inner._adapt_task(task)
        if not isinstance(task, ImageTask):
            raise TypeError(
                "fd.dali.Images follows an fd.vision.Classification or fd.vision.Detection, but the task is "
                f"{_named(task)}. Return one from configure_task, or write your own fd.dali.Pipeline."
            )
        if not task._can_fuse():
            replaced = ", ".join(task._replaced_steps())
            raise TypeError(
                f"{type(task).__name__} has its own {replaced}, which DALI cannot run. Move that work to "
                "on_device or to a transform, or leave out fd.dali.Images."
            )
        if task.max_side is not None or (task.training and task.transforms is not None):
            log.warning(
                "With transforms= or max_side= on the Task, images are decoded before they reach DALI."
            )
        renderer = Renderer(device_id(task._device), task._fill)
        self._renderers.add(renderer)
        adapted = copy.copy(task)
        adapted._renderer = renderer  # all else stays the Task's own, so the two paths cannot drift apart
        return adapted

    def _close(self) -> None:
        for renderer in list(self._renderers):
            renderer.release()
        super()._close()


class IndexedImages(Images, IndexedWrapper):
    pass


class ShardedImages(Images, ShardedWrapper):
    pass


def _named(task: Task) -> str:
    if type(task) is Task:
        return "the default one"
    return "a collate function" if isinstance(task, CollateTask) else type(task).__name__
