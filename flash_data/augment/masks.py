"""Instance masks, which stay outlines or runs until they are drawn, and maps of a class for each pixel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from flash_data.codecs import masks
from flash_data.core.columns import CORNERS, Movable, Ragged
from flash_data.core.placement import Placement
from flash_data.errors import DataError

_MOST_PIXELS = 1 << 32  # in all the masks of one image
_SMALLER = "give the Task a smaller size= or max_side=, or cut the image into tiles"
_SPECK = 2  # an object of at most so many pixels across needs no outline: its box is one
_IDENTITY = np.eye(3)


class Move(NamedTuple):
    """A 3 x 3 matrix from a picture to its canvas, and the xyxy part of the canvas that shows it."""

    matrix: np.ndarray
    view: np.ndarray


class Patch(NamedTuple):
    """The part of a mask outside which it is 0."""

    left: int
    top: int
    pixels: np.ndarray

    @property
    def place(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def tight(self) -> Patch:
        rows, columns = (np.flatnonzero(self.pixels.any(axis)) for axis in (1, 0))
        if not len(rows):
            return Patch(0, 0, self.pixels[:0, :0])
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return Patch(self.left + int(columns[0]), self.top + int(rows[0]), pixels)


@dataclass(slots=True, eq=False)
class Mask:
    """One object's mask.

    Attributes:
        shape: A list of rings [k, 2], the lengths of its runs, or [H, W] pixels.
        size: The width and height of the picture that it was given on.
        moves: What has been done to that picture since.
    """

    shape: list[np.ndarray] | np.ndarray
    size: tuple[int, int]
    moves: tuple[Move, ...] = ()

    @classmethod
    def of(cls, given: Any, width: int, height: int) -> Mask:
        """From one of COCO's segmentations, or from an array, on an image of this size."""
        if given is None:
            raise DataError("an object has no mask", fix=masks.FIX)
        if isinstance(given, Mask):
            return given
        if isinstance(given, Mapping):
            return cls(masks.runs_of(given, width, height), (width, height))
        if not hasattr(given, "shape") and not _is_grid(given, width, height):
            return cls(masks.rings_of(given, width, height), (width, height))
        try:
            pixels = np.asarray(given)
        except ValueError:  # rows of unequal depth
            pixels = np.array(None)
        if pixels.dtype.kind not in "biuf":
            raise DataError(f"the mask {given!r:.80} is not a number for each pixel", fix=masks.FIX)
        if pixels.shape != (height, width):
            raise DataError(
                f"a mask has the shape {pixels.shape}, and its image {(height, width)}",
                fix="give masks of [n, height, width], and resize them together with their image",
            )
        return cls(pixels, (width, height))

    @classmethod
    def of_object(cls, given: Any, box: Sequence[float], width: int, height: int) -> Mask:
        """As `of`, but it refuses an outline or code that leaves the object in this box without a pixel."""
        mask = cls.of(given, width, height)
        if (lack := mask._lack()) is None:
            return mask
        corners = np.clip(box, 0, (width, height) * 2)
        if (corners[2:] - corners[:2] > _SPECK).all():
            fix = "give it an outline in pixels, or remove it; for boxes alone, leave out masks=True"
            raise DataError(f"the object at {np.round(box, 1).tolist()} has {lack}", fix=fix)
        return mask if isinstance(mask.shape, list) and mask.shape else cls([corners[CORNERS]], mask.size)

    def _lack(self) -> str | None:
        if self.moves or self.is_dense:
            return None
        if not isinstance(self.shape, list):
            return None if self.shape[1::2].any() else "a run-length code without a pixel"
        if not self.shape:
            return "only a box, and no outline of three or more points"
        x, y = self.shape[0][0].tolist()
        if 2 < x < self.size[0] and 0 < y < self.size[1]:  # as nearly all do
            return None
        if all((ring.max(0) <= 0).any() or (ring.min(0) >= self.size).any() for ring in self.shape):
            return "an outline that lies outside its image"
        return "an outline in shares of the image" if max(ring.max() for ring in self.shape) < 1.5 else None

    @classmethod
    def of_patch(cls, patch: Patch, width: int, height: int) -> Mask:
        shift = np.array([[1.0, 0, patch.left], [0, 1, patch.top], [0, 0, 1]])
        size = patch.pixels.shape[1], patch.pixels.shape[0]
        return cls(patch.pixels, size, (Move(shift, np.array([0.0, 0, width, height])),))

    def stored(self, width: int, height: int) -> Any:
        """In a form that `of` takes and JSON holds. Rings stay rings, so the picture must not be cut."""
        if isinstance(self.shape, list):
            matrix = self._way()[0]
            return [_mapped(ring, matrix).ravel().tolist() for ring in self.shape]
        as_given = self.shape.ndim == 1 and self.size == (width, height)
        runs = self.shape if as_given else masks.to_runs(drawn([self], width, height)[0])
        return {"size": [height, width], "counts": runs.tolist()}

    @property
    def is_dense(self) -> bool:
        return not isinstance(self.shape, list) and self.shape.ndim == 2

    def patch(self, width: int, height: int) -> Patch:
        """Drawn on a canvas of this size."""
        if not self.moves and self.size[0] <= width and self.size[1] <= height:
            return Patch(0, 0, self._pixels())
        matrix, windows = self._way()
        # A mask that is only shifted or mirrored is filled where it was given, so that no edge changes.
        whole_pixels = np.abs(matrix - np.rint(matrix)).max() < 1e-9 and np.abs(matrix[:2, :2]).sum() < 2.5
        rings = [_mapped(ring, matrix) for ring in self.shape] if isinstance(self.shape, list) else None
        corners = np.stack(windows)
        low, high = np.rint(corners.min(1).max(0)), np.rint(corners.max(1).min(0))
        if rings is not None:
            points = np.concatenate(rings or [low[None]])
            low, high = np.maximum(low, np.floor(points.min(0)) - 1), np.minimum(high, points.max(0) + 2)
        left, top = max(0, int(low[0])), max(0, int(low[1]))
        size = min(width, int(high[0])) - left, min(height, int(high[1])) - top
        if min(size) <= 0:
            return Patch(0, 0, np.zeros((0, 0), np.uint8))
        if rings is None or whole_pixels:
            back = np.linalg.inv(matrix) @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
            pixels = sampled(given := self._pixels(), back, size, 0)
            if not self.is_dense and not pixels.any():
                centres = np.argwhere(given)[:, ::-1] + 0.5
                pixels = masks.dotted(_mapped(centres, matrix) - (left, top), *size)
        else:
            pixels = _filled(rings, left, top, size)
        for window in windows:
            if np.abs(window[0] - window[1]).min() + np.abs(window[1] - window[2]).min() > 1e-6:  # slanted
                pixels = pixels & _filled([window], left, top, size)
        return Patch(left, top, pixels)

    def _way(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The matrix of all the moves, and on the last canvas the corners of every edge that has cut it."""
        matrix, windows = _IDENTITY, []
        for move in reversed(self.moves):
            windows.append(_mapped(move.view[CORNERS], matrix))
            matrix = matrix @ move.matrix
        return matrix, [*windows, _mapped(np.array([0, 0, *self.size])[CORNERS], matrix)]

    def _pixels(self) -> np.ndarray:
        if isinstance(self.shape, list):
            return masks.filled(self.shape, *self.size)
        if self.shape.ndim == 1:
            return masks.from_runs(self.shape, *self.size)
        return (self.shape > (0.5 if self.shape.dtype.kind == "f" else 0)).view(np.uint8)


def _is_grid(rows: Any, width: int, height: int) -> bool:
    """Whether nested lists are an array's pixels, as JSON holds them, and not rings."""
    is_list = isinstance(rows, list) and len(rows) == height
    return is_list and all(isinstance(row, list) and len(row) == width for row in rows)


def _mapped(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _filled(rings: Sequence[np.ndarray], left: int, top: int, size: tuple[int, int]) -> np.ndarray:
    return masks.filled([ring - (left, top) for ring in rings], *size)


@contextmanager
def _memory_for(shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise DataError(f"there is no memory for masks of the shape {shape}", fix=_SMALLER) from None


def blank(shape: tuple[int, ...], most: int) -> np.ndarray:
    """uint8 zeros [..., H, W] to draw masks on, of which one image has at `most` so many."""
    height, width = shape[-2:]
    if most * height * width > _MOST_PIXELS:
        cause = f"{most:,} masks of {width} x {height} have more pixels than the limit, {_MOST_PIXELS:,}"
        raise DataError(cause, fix=_SMALLER)
    with _memory_for(shape):
        return np.zeros(shape, np.uint8)


def drawn(
    some: Sequence[Mask] | np.ndarray, width: int, height: int, out: np.ndarray | None = None
) -> np.ndarray:
    """uint8 [n, H, W] of 0 and 1. `out` must be all 0. Only the memory that an object covers is touched."""
    out = blank((len(some), height, width), len(some)) if out is None else out
    with _memory_for(out.shape):
        for canvas, mask in zip(out, some, strict=True):
            patch = mask.patch(width, height)
            canvas[patch.place] = patch.pixels
    return out


def sampled(values: np.ndarray, back: np.ndarray, size: tuple[int, int], fill: int) -> np.ndarray:
    """uint8 or int32 [H, W] by nearest neighbour. `back` leads from the result to `values`."""
    way = back[:2].ravel().tolist()
    image = Image.fromarray(values)
    return np.asarray(image.transform(size, Image.Transform.AFFINE, way, fillcolor=fill))


class Masks(Ragged, Movable):
    """An array of objects, with a Mask for each box."""

    @classmethod
    def of(cls, each: Iterable[Mask], offsets: np.ndarray) -> Masks:
        return cls(np.fromiter(each, object, offsets[-1]), offsets)

    def moved(self, placement: Placement) -> Self:
        back = np.tile(_IDENTITY, (len(self), 1, 1))
        back[:, :2] = placement.matrices()
        moves = list(map(Move, np.linalg.inv(back), placement.view.reshape(-1, 4)))
        pairs = zip(self.values, self.owners().tolist(), strict=True)
        moved = (Mask(mask.shape, mask.size, (*mask.moves, moves[owner])) for mask, owner in pairs)
        return replace(self, values=np.fromiter(moved, object, len(self.values)))


@dataclass
class LabelMaps(Movable):
    """A class for each pixel.

    Attributes:
        maps: uint8 or int32 [H, W] for each sample. The type holds `fill`.
        fill: The class of pixels that show nothing of the picture.
    """

    maps: Sequence[np.ndarray]
    fill: int

    def __getitem__(self, sample: int) -> np.ndarray:
        return self.maps[sample]

    def moved(self, placement: Placement) -> Self:
        views = np.rint(placement.view).astype(np.int64).reshape(-1, 4).tolist()
        moved = []
        for ids, back, (left, top, right, bottom), (width, height) in zip(
            self.maps, placement.matrices(), views, placement.canvases().tolist(), strict=True
        ):
            canvas = np.full((height, width), self.fill, ids.dtype)
            if right > left and bottom > top:
                from_view = back @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
                canvas[top:bottom, left:right] = sampled(
                    ids, from_view, (right - left, bottom - top), self.fill
                )
            moved.append(canvas)
        return replace(self, maps=moved)
