"""Collage: pictures that are put together from several, and only where they will be seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flash_data.core.pictures import Pictures, paint
from flash_data.core.placement import Placement
from flash_data.support import buffers
from flash_data.support.counters import timed


@dataclass
class Collage(Pictures):
    """`stored` holds the decoded tiles, and `stored_sizes` the sizes of the wholes.

    Attributes:
        layers: Each has the tile of every whole, and its Placement there, which only shifts and cuts.
        ground: The level between the tiles.
    """

    layers: Sequence[tuple[np.ndarray, Placement]] = field(default_factory=list)
    ground: int = 0

    def moved(self, placement: Placement) -> Pictures:  # type: ignore[override]
        with timed("decode"):
            if not self.is_tuned() or placement.turn is not None:
                pixels = self._wholes()
            else:
                pixels, whole = self._seen(placement), Placement.whole(placement.canvases())
                kept = {name: getattr(placement, name) for name in ("colors", "fill", "edits")}
                placement = replace(whole, view=np.rint(placement.view), **kept)
        return replace(Pictures.of(pixels), painter=self.painter).moved(placement)

    def _wholes(self) -> list[np.ndarray]:
        kind = self.stored[0].dtype
        ground = self.ground if kind == np.uint8 else self.ground / 255
        wholes = [np.full((height, width, 3), ground, kind) for width, height in self.stored_sizes.tolist()]
        for tiles, layer in self.layers:
            views, parts = layer.view.astype(int), (layer.view + layer.shift[:, None]).astype(int)
            for whole, tile, view, part in zip(wholes, tiles, views, parts, strict=True):
                whole[_slices(view)] = self.stored[tile][_slices(part)]
        return wholes

    def _seen(self, placement: Placement) -> list[np.ndarray]:
        """The canvases of this Placement, with each tile resampled straight to where it shows."""
        canvases = [buffers.empty((3, height, width)) for width, height in placement.canvases().tolist()]
        for canvas in canvases:
            canvas.fill(self.ground)
        sampling = placement.sampling
        sampling = Placement.whole(self.stored_sizes).sampled().sampling if sampling is None else sampling
        assert sampling is not None
        pixels, placements, outs = [], [], []
        for tiles, layer in self.layers:
            readable = _within(layer.view, sampling[:, 1:].reshape(-1, 2, 2))
            view = np.sort(placement.to_canvas(readable, np.arange(len(tiles))), 1)
            view = np.rint(_within(view, placement.view))
            bounds = np.column_stack([sampling[:, 0], (readable + layer.shift[:, None]).reshape(-1, 4)])
            tile = Placement(
                placement.scale, placement.shift + layer.shift, placement.size, view, sampling=bounds
            )
            rows = np.flatnonzero((view[:, 1] > view[:, 0]).all(1))
            if len(rows):
                placements.append(tile.cropped(view[:, 0], view[:, 1] - view[:, 0]).take(rows))
                pixels += [self.stored[number] for number in tiles[rows]]
                outs += [canvases[row][:, *_slices(view[row].astype(int))] for row in rows]
        if outs:
            paint(pixels, placements, outs)
        return [canvas.transpose(1, 2, 0) for canvas in canvases]


def _within(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(boxes, limits[:, :1]), limits[:, 1:])


def _slices(box: np.ndarray) -> tuple[slice, slice]:
    (left, top), (right, bottom) = box.tolist()
    return slice(top, bottom), slice(left, right)
