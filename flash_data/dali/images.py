"""The ready-made pipelines: any source, with the Task's pixel work done by DALI."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from flash_data.augment.color import EditOp
from flash_data.augment.geometry import Resample
from flash_data.augment.joining import JoiningOp
from flash_data.augment.pictures import Painted, Painter, PainterDemand, check_enlargement, is_plain
from flash_data.augment.recipe import Recipe
from flash_data.codecs import images
from flash_data.codecs.edits import Kernel
from flash_data.codecs.images import BOTTOM, FLIP, HEIGHT, LEFT, RIGHT, TOP, WIDTH, X, Y
from flash_data.core.info import Info
from flash_data.core.placement import Placement
from flash_data.core.plan import Op
from flash_data.core.reader import IndexedReader, Reader, Traits
from flash_data.core.task import Task, replaced_steps
from flash_data.dali.pipeline import Column, device_id, to_column
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support.optional import require
from flash_data.vision.tasks.views import Views

log = logging.getLogger("flash_data")
_GPU_PIPELINES = 2  # one works while the other is fed; each more would only cost GPU memory
_GPU_THREADS = 4
_TRAILING_BYTES = 64


class Images(BackedSource):
    """The same samples and batches as `source` gives, but decoded, cropped, resized and recoloured by DALI.

    It follows the model's `fd.vision.Classification`, `Detection` or `Segmentation`. Order, crops, targets
    and layout are exactly the native ones, and pixels differ only by rounding. A recipe may crop, pad, flip
    and resize; any other native step is refused by name. When batches go to a CUDA device, JPEGs are decoded
    by nvJPEG and the rest of the work is done there too.

    Args:
        source: Anything that `as_source` takes, except a source of finished batches.
    """

    def __init__(self, source: str | Source | Dataset | list[str | Source] | Path) -> None:
        require("nvidia.dali", "dali")
        origin = as_source(source)
        inner = origin.make_reader()
        if inner.traits().batched:
            raise TypeError("fd.dali.Images needs a source of single samples, such as shards or a folder.")
        kind = IndexedImages if isinstance(inner, IndexedReader) else ShardedImages
        super().__init__(kind(inner), origin)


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
            painter.idle.clear()
        super().close()


class IndexedImages(_ThroughDali, IndexedWrapper):
    pass


class ShardedImages(_ThroughDali, ShardedWrapper):
    pass


def _is_beyond_dali(op: Op) -> bool:
    has_other_filter = isinstance(op, Resample) and op.kernels != (Kernel.BILINEAR,)
    return has_other_filter or isinstance(op, EditOp | JoiningOp)


class _Graph(NamedTuple):
    """Which operators a pipeline has."""

    color: bool
    padded: bool
    fill: tuple[int, ...]


class DaliPainter(Painter):
    """Does what `codecs.images.render` does, from the same plans. It lends each thread a pipeline."""

    def __init__(self, device_id: int | None) -> None:
        super().__init__(stacks=True, place="native" if device_id is None else "device")
        self._device_id = device_id
        self.idle: dict[_Graph, list[Any]] = {}
        self._turns = nullcontext() if device_id is None else threading.Semaphore(_GPU_PIPELINES)

    def __reduce__(self) -> tuple[Any, ...]:
        return DaliPainter, (self._device_id,)

    def __call__(self, pictures: Sequence[Any], placement: Placement) -> Painted:
        check_enlargement(placement)
        plans, colors, canvases = placement.plans(), placement.colors, placement.canvases()[:, ::-1]
        is_padded = (plans[:, [HEIGHT, WIDTH]] != canvases).any(1)
        fills = np.unique(np.broadcast_to(placement.fill, (len(plans), 3))[is_padded], axis=0)
        # No file format holds floats. A pipeline has one colour of padding, and paints no empty picture.
        is_empty = not plans[:, [HEIGHT, WIDTH]].all()
        if not all(map(is_plain, pictures)) or len(fills) > 1 or is_empty or placement.edits is not None:
            return super().__call__(pictures, placement)
        padded = bool(len(fills))
        graph = _Graph(colors is not None, padded, tuple(fills.ravel().tolist()))
        inputs = _geometry(images.sizes(pictures), plans, placement.sampling)
        if padded:
            inputs["canvas_start"] = -plans[:, [Y, X]].astype(np.int32)
            inputs["canvas_shape"] = canvases.astype(np.int32)
        if colors is not None:
            inputs["color"] = colors.astype(np.float32)
        try:
            return self._run(graph, [_as_file(picture) for picture in pictures], inputs)
        except RuntimeError:
            # Our decoder either names the fault as a DataError, or reads what DALI's could not.
            return self._run(graph, [_as_ppm(picture) for picture in pictures], inputs)

    def _run(self, graph: _Graph, files: list[np.ndarray], inputs: dict[str, np.ndarray]) -> Column:
        inputs = {name: np.ascontiguousarray(value) for name, value in inputs.items()}
        with self._turns:
            idle = self.idle.setdefault(graph, [])
            try:
                pipeline = idle.pop()
            except IndexError:
                pipeline = None
            if pipeline is None or pipeline.max_batch_size < len(files):
                pipeline = _build(graph, len(files), self._device_id)
            painted = to_column(pipeline.run(files=files, **inputs)[0], copy=False)
            idle.append(pipeline)  # not after an error, which spoils it
        return painted


def _build(graph: _Graph, batch_size: int, device_id: int | None) -> Any:
    dali = require("nvidia.dali", "dali")
    fn, uint8, on_gpu = dali.fn, dali.types.UINT8, device_id is not None
    # On the CPU the loader's own threads are the parallelism: each runs a pipeline.
    pipeline = dali.Pipeline(batch_size, _GPU_THREADS if on_gpu else 1, device_id, prefetch_queue_depth=1)

    def fed(name: str) -> Any:
        return fn.external_source(name=name)

    with pipeline:
        image = fn.decoders.image_slice(
            fed("files"),
            start=fed("start"),
            end=fed("end"),
            axes=[0, 1],
            device="mixed" if on_gpu else "cpu",
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,
        )
        image = fn.resize(image, size=fed("size"), roi_start=fed("roi_start"), roi_end=fed("roi_end"))
        if graph.color:
            image = fn.coord_transform(image, MT=fed("color"), dtype=uint8)
        if graph.padded:
            image = fn.slice(
                image,
                start=fed("canvas_start"),
                shape=fed("canvas_shape"),
                axes=[0, 1],
                out_of_bounds_policy="pad",
                fill_values=list(map(float, graph.fill)),
            )
        pipeline.set_outputs(fn.transpose(image, perm=[2, 0, 1]))
    pipeline.build()
    return pipeline


def _geometry(sizes: np.ndarray, plans: np.ndarray, sampling: np.ndarray | None) -> dict[str, np.ndarray]:
    """The slice to decode, with the margin that the filter reads, and the crop inside it. All are (y, x)."""
    low, high, size = plans[:, [TOP, LEFT]], plans[:, [BOTTOM, RIGHT]], plans[:, [HEIGHT, WIDTH]]
    margin = np.maximum((high - low) / size, 1)
    start = np.floor(low - margin).clip(0)
    end = np.minimum(np.ceil(high + margin), sizes[:, ::-1])
    if sampling is not None:  # what a recipe has cropped away before it resizes
        start, end = np.maximum(start, sampling[:, 2:0:-1]), np.minimum(end, sampling[:, :2:-1])
    mirrored = plans[:, FLIP, None].astype(int) & (2, 1) > 0  # DALI flips a region whose ends are swapped
    return {
        "start": start.astype(np.int32),
        "end": end.astype(np.int32),
        "size": size.astype(np.float32),
        "roi_start": (np.where(mirrored, high, low) - start).astype(np.float32),
        "roi_end": (np.where(mirrored, low, high) - start).astype(np.float32),
    }


def _as_file(picture: Any) -> np.ndarray:
    """Only whole JPEGs go to DALI as they are: it would not notice a cut below the crop."""
    is_jpeg = isinstance(picture, bytes | bytearray | memoryview) and picture[:3] == b"\xff\xd8\xff"
    if is_jpeg and b"\xff\xd9" in bytes(picture[-_TRAILING_BYTES:]):
        return np.frombuffer(picture, np.uint8)
    return _as_ppm(picture)


def _as_ppm(picture: Any) -> np.ndarray:
    """Decoded by us and wrapped as a file, so that one batch can mix all kinds of image."""
    pixels = images.decode(picture)
    header = b"P6\n%d %d\n255\n" % pixels.shape[1::-1]
    return np.concatenate([np.frombuffer(header, np.uint8), pixels.reshape(-1)])
