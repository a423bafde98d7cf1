"""A camera's windows as a column that the shared ops can move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.columns import Picture
from flash_data.core.op import Op, Place, run_ops
from flash_data.core.pictures import image_place, turned
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.support import buffers
from flash_data.support.randomness import hashed, key_of


@dataclass
class CameraWindows(Picture):
    """Each sample's uint8 frames, [3, H, W] or [T, 3, H, W]. They all move together."""

    name: str
    windows: Sequence[Any] | np.ndarray

    def __getitem__(self, sample: int) -> Any:
        return self.windows[sample]

    def sizes(self) -> np.ndarray:
        return np.array([tuple(window.shape)[:-3:-1] for window in self.windows])

    def moved(self, placement: Placement) -> Self:
        windows, plans = [np.asarray(window) for window in self.windows], placement.plans()
        shapes = {
            (*w.shape[:-2], *size[::-1])
            for w, size in zip(windows, placement.canvases().tolist(), strict=True)
        }
        if len(shapes) > 1:
            raise uneven(self.name, shapes)
        result = buffers.empty((len(windows), *shapes.pop()))
        windows = [window.reshape(-1, *window.shape[-3:]) for window in windows]
        if placement.turn is not None:
            windows = [
                np.stack([turned(frame.transpose(1, 2, 0), turn).transpose(2, 0, 1) for frame in window])
                for window, turn in zip(windows, placement.turn, strict=True)
            ]
        # Cut first, so that the filter sees nothing beyond the crop.
        boxes = np.rint(plans[:, : images.X]).astype(np.int64)
        cut = [
            w[..., top:bottom, left:right]
            for w, (left, top, right, bottom) in zip(windows, boxes.tolist(), strict=True)
        ]
        targets, steps = result.reshape(len(cut), *cut[0].shape[:2], *result.shape[-2:]), len(cut[0])
        plans[:, : images.X] = boxes - np.tile(boxes[:, :2], 2)
        if (
            placement.colors is None
            and (placement.scale == 1).all()
            and (plans[:, 2:4] == placement.size).all()
        ):
            np.stack(cut, out=targets)
        else:
            images.render(
                [frame for window in cut for frame in window.transpose(0, 2, 3, 1)],
                plans.repeat(steps, 0),
                targets.reshape(-1, *result.shape[-3:]),
                colors=None if placement.colors is None else placement.colors.repeat(steps, 0),
                fill=placement.fill,
            )
        return replace(self, windows=result)


@dataclass
class EachCamera(Op):
    """Runs ops on every column of frames, each with its own draws."""

    ops: list[Op]
    place: Place = "native"

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        moved = {}
        for name in [name for name, role in batch.roles.items() if role == "image"]:
            column = batch.columns[name]
            # In a Mix, samples of a data set without this camera have None.
            rows = [
                row for row in range(len(batch)) if not isinstance(column, list) or column[row] is not None
            ]
            is_whole = len(rows) == len(batch)
            windows = CameraWindows(name, column if is_whole else [column[row] for row in rows])
            camera = Batch({name: windows}, len(rows), roles={name: "image"})
            own_seeds = hashed(key_of(name), seeds if is_whole or not len(seeds) else seeds[rows])
            try:
                done = run_ops(self.ops, camera, own_seeds).settled().columns[name].windows
            except ValueError as error:
                error.add_note(f"In the frames of {name!r}.")
                raise
            moved[name] = (
                done if is_whole else list(map(dict(zip(rows, done, strict=True)).get, range(len(batch))))
            )
        return batch.changed(**moved)

    def explain(self) -> list[tuple[str, Place]]:
        return [(name, image_place()) for op in self.ops for name, _ in op.explain()]


def is_frames(value: Any, batch_axes: int) -> bool:
    return (
        isinstance(value, np.ndarray | torch.Tensor)
        and value.dtype == (torch.uint8 if isinstance(value, torch.Tensor) else np.uint8)
        and value.ndim - batch_axes in (3, 4)
        and value.shape[-3] == 3
    )


def uneven(name: str, shapes: set[tuple[int, ...]]) -> DataError:
    first, second, *_ = sorted(shapes)
    return DataError(
        f"{name!r} has the shapes {list(first)} and {list(second)} in one batch",
        fix="give mixed data sets the same windows and image_size=, or use Policy(size=..., pad_to=...)",
    )
