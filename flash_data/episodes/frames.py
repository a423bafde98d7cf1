"""A camera's windows as a column that the shared ops can move."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.columns import Picture, offsets_of
from flash_data.core.op import Op, Place, run_ops
from flash_data.core.pictures import Pictures, image_place, paint, turned
from flash_data.core.placement import Placement
from flash_data.support import buffers, moment
from flash_data.support.randomness import hashed, key_of, seeding_with
from flash_data.support.seeding import GlobalGenerators, restoring_generators

_IMAGE = "image"


@dataclass
class CameraWindows(Picture):
    """Each sample's uint8 frames, [3, H, W] or [T, 3, H, W]. They all move together."""

    windows: Sequence[Any] | np.ndarray

    def __getitem__(self, sample: int) -> Any:
        return self.windows[sample]

    def sizes(self) -> np.ndarray:
        return np.array([tuple(window.shape)[:-3:-1] for window in self.windows])

    def moved(self, placement: Placement) -> Self:
        windows, sizes = (
            [np.asarray(window) for window in self.windows],
            placement.canvases()[:, ::-1].tolist(),
        )
        shapes = [(*window.shape[:-2], *size) for window, size in zip(windows, sizes, strict=True)]
        is_even = len(set(shapes)) == 1
        result: Any = (
            buffers.empty((len(shapes), *shapes[0])) if is_even else list(map(buffers.empty, shapes))
        )
        changes_pixels = any(part is not None for part in (placement.colors, placement.edits, placement.turn))
        if changes_pixels or (placement.scale != 1).any() or placement.padded().any():
            counts = [window.size // np.prod(window.shape[-3:]) for window in windows]
            # So that a resize sees nothing beyond the crop.
            placement = placement.sampled() if placement.sampling is None else placement
            frames = [frame.transpose(1, 2, 0) for frame in _frames_in(windows)]
            placement = placement.take(np.arange(len(windows)).repeat(counts))
            if placement.turn is not None:
                frames = list(map(turned, frames, placement.turn))
            paint(frames, [placement], _frames_in(result))
        else:
            boxes = np.rint(placement.plans()[:, : images.X]).astype(np.int64).tolist()
            for window, out, (left, top, right, bottom) in zip(windows, result, boxes, strict=True):
                out[...] = window[..., top:bottom, left:right]
        return replace(self, windows=result)


@dataclass
class EachCamera(Op):
    """Runs ops on every column of frames. Each camera of each sample has one draw for its whole window."""

    ops: list[Op]

    def __post_init__(self) -> None:
        self.place = "python" if any(op.place == "python" for op in self.ops) else "native"

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        moved = {}
        for name in [name for name, role in batch.roles.items() if role == "image"]:
            column, own_seeds = batch.columns[name], hashed(key_of(name), seeds)
            try:
                if not isinstance(column, list):
                    moved[name] = self._moved(column, own_seeds)
                # In a Mix, samples of a data set without this camera have None.
                elif rows := [row for row, window in enumerate(column) if window is not None]:
                    done = dict(
                        zip(rows, self._moved([column[row] for row in rows], own_seeds[rows]), strict=True)
                    )
                    moved[name] = list(map(done.get, range(len(batch))))
            except ValueError as error:
                error.add_note(f"In the frames of {name!r}.")
                raise
        return batch.changed(**moved)

    def _moved(self, windows: Any, seeds: np.ndarray) -> Any:
        first = next((number for number, op in enumerate(self.ops) if not op.defers), len(self.ops))
        camera = Batch({_IMAGE: CameraWindows(windows)}, len(windows), roles={_IMAGE: "image"})
        windows = run_ops(self.ops[:first], camera, seeds).settled().columns[_IMAGE].windows
        return _frame_by_frame(self.ops[first:], windows, seeds) if self.ops[first:] else windows

    def explain(self) -> list[tuple[str, Place]]:
        steps = (step for op in self.ops for step in op.explain())
        return [(name, image_place() if place == "native" else place) for name, place in steps]


def _frame_by_frame(ops: Sequence[Op], windows: Any, seeds: np.ndarray) -> list[np.ndarray]:
    """For steps that read pixels, which expect single images. A window's frames get the same seed."""
    windows = [np.asarray(window) for window in windows]
    counts = [len(window) if window.ndim == 4 else 1 for window in windows]
    pictures = Pictures.of([frame.transpose(1, 2, 0) for frame in _frames_in(windows)])
    batch = Batch({_IMAGE: pictures}, sum(counts), roles={_IMAGE: "image"})
    with ExitStack() as stack:
        if moment.now().epoch is None:  # there is no loader to seed the global generators
            stack.enter_context(restoring_generators())
            stack.enter_context(seeding_with(_seeded))
        frames = run_ops(ops, batch, seeds.repeat(counts)).settled().columns[_IMAGE].painted
    starts = offsets_of(counts).tolist()
    return [
        np.stack(frames[start : start + count]) if window.ndim == 4 else frames[start].numpy()
        for window, start, count in zip(windows, starts, counts, strict=False)
    ]


def _seeded(samples: Iterable[Any], seeds: np.ndarray | None) -> Iterator[Any]:
    generators = GlobalGenerators()
    for place, sample in enumerate(samples):
        if seeds is not None:
            generators.seed(int(seeds[place]))
        yield sample


def _frames_in(windows: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [frame for window in windows for frame in (window if window.ndim == 4 else [window])]


def is_frames(value: Any, batch_axes: int) -> bool:
    return (
        getattr(value, "ndim", 0) - batch_axes in (3, 4)
        and value.dtype == (torch.uint8 if isinstance(value, torch.Tensor) else np.uint8)
        and value.shape[-3] == 3
    )
