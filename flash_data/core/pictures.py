"""Pictures: a column of photos, which stay encoded until it is known which of their pixels are needed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.codecs.edits import COLUMNS as EDIT_COLUMNS
from flash_data.codecs.edits import Kernel
from flash_data.codecs.images_pillow import MAX_PIXELS
from flash_data.core.columns import Picture
from flash_data.core.info import Place
from flash_data.core.placement import Placement
from flash_data.core.slow_edits import edited
from flash_data.errors import DataError
from flash_data.support import buffers
from flash_data.support.counters import timed

Painted = torch.Tensor | list[torch.Tensor]
_MOST_ENLARGEMENT = 17  # past MAX_PIXELS; RandomZoomOut may take a large photo there, with up to 16
_MODES = ("bilinear", "bicubic", "bilinear", "nearest-exact", "nearest-exact", "nearest")  # by Kernel


def image_place() -> Place:
    return "native" if images.fast_path() is None else "python"


def paint(pixels: Sequence[Any], placements: Sequence[Placement], outs: Sequence[np.ndarray]) -> None:
    """Fill the uint8 [3, H, W] `outs`, which are the canvases of each Placement in turn.

    Output i shows image `i % len(pixels)`, which is decoded once for all.
    """
    sampling = edits = None
    if any(placement.sampling is not None for placement in placements):
        placements = [p.sampled() if p.sampling is None else p for p in placements]
        sampling = np.concatenate([placement.sampling for placement in placements])
    plans = [placement.plans() for placement in placements]
    if any(placement.edits is not None for placement in placements):
        most = max(placement.edits.shape[1] for placement in placements if placement.edits is not None)
        edits = np.zeros((len(outs), most, EDIT_COLUMNS))
    fill, first = np.empty((len(outs), 3), np.uint8), 0
    for placement in placements:
        rows, first = slice(first, first + len(placement.size)), first + len(placement.size)
        fill[rows] = placement.fill
        if edits is not None and placement.edits is not None:
            edits[rows, : placement.edits.shape[1]] = placement.edits
    colors = placements[0].colors  # only a lone Placement has any
    images.render(
        pixels, np.concatenate(plans), outs, colors=colors, fill=fill, sampling=sampling, edits=edits
    )
    if edits is not None and images.fast_path() is not None:
        for out, own in zip(outs, edits, strict=True):
            out[...] = edited(torch.from_numpy(out), own)


def check_enlargement(placement: Placement) -> None:
    """A thin image whose shorter side is resized can outgrow any memory."""
    pixels = placement.size.prod(1)
    if pixels.max(initial=0) > MAX_PIXELS:
        shown = abs((placement.view[:, 1] - placement.view[:, 0]) * placement.scale).prod(1)
        for row in np.flatnonzero((pixels > MAX_PIXELS) & (pixels > _MOST_ENLARGEMENT * shown)):
            raise too_enlarged(*placement.canvases()[row].tolist())


def too_enlarged(width: int, height: int) -> DataError:
    return DataError(
        f"the steps would enlarge the image to {width} x {height} pixels, past the limit of {MAX_PIXELS:,}",
        fix='limit its longer side, as Resize(..., max_size=) does, or remove it, or pass on_error="skip"',
    )


def has_floats(pixels: Sequence[Any]) -> bool:
    return any(type(image) is np.ndarray and image.dtype != np.uint8 for image in pixels)


@dataclass(eq=False)
class Painter:
    """Decodes, crops, resizes, mirrors and recolours images, in one call that releases the GIL.

    Attributes:
        stacks: Give one tensor [B, 3, H, W] where all canvases are alike, and not a list.
        pinned_for: The CUDA device for which to pin that tensor.
    """

    stacks: bool = False
    pinned_for: str | None = None
    place: Place = field(default_factory=image_place)

    def __call__(self, pixels: Sequence[Any], placement: Placement) -> Painted:
        """There may be several samples for each image, as in `paint`."""
        return self.each(pixels, [placement])[0]

    def each(self, pixels: Sequence[Any], placements: Sequence[Placement]) -> list[Painted]:
        """Several views of the same images, from one decode."""
        for placement in placements:
            check_enlargement(placement)
        shapes = [placement.canvases()[:, ::-1] for placement in placements]
        stacks = [self.stacks and bool((own == own[0]).all()) for own in shapes]
        if has_floats(pixels):
            views = [_paint_floats(pixels, placement) for placement in placements]
            return [torch.stack(view) if stack else view for view, stack in zip(views, stacks, strict=True)]
        painted: list[Painted] = []
        outs: list[np.ndarray] = []
        for own, stack in zip(shapes, stacks, strict=True):
            if stack:
                painted.append(tensor := self._allocate((len(own), 3, *own[0].tolist())))
                outs += list(tensor.numpy())
            else:
                outs += (arrays := [np.empty((3, *shape), np.uint8) for shape in own.tolist()])
                painted.append(list(map(torch.from_numpy, arrays)))
        paint(pixels, placements, outs)
        return painted

    def _allocate(self, shape: tuple[int, ...]) -> torch.Tensor:
        if self.pinned_for is not None:
            with torch.cuda.device(self.pinned_for):  # or this thread would open a context on GPU 0
                return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        return torch.from_numpy(buffers.for_batch(shape) if shape[0] > 1 else np.empty(shape, np.uint8))


@dataclass
class Pictures(Picture):
    """Once it is settled, `pictures[i]` is a [3, H, W] tensor: uint8, or float32 if the source gave floats.

    Attributes:
        stored: What `codecs.images` reads, or float32 arrays [H, W, C], until they are `painted`.
            If there are fewer than samples, they repeat.
        stored_sizes: [B, 2], their widths and heights.
    """

    stored: Sequence[Any]
    stored_sizes: np.ndarray
    painted: Painted | None = None
    painter: Painter = field(default_factory=Painter)

    @classmethod
    def of(cls, pixels: Sequence[Any]) -> Pictures:
        return cls(pixels, images.sizes(pixels))

    @property
    def is_lazy(self) -> bool:  # type: ignore[override]
        return self.painted is None

    def __getitem__(self, sample: int) -> torch.Tensor:
        if self.painted is None:
            raise TypeError("An op that reads pixels must not set `defers`.")
        return self.painted[sample]

    def sizes(self) -> np.ndarray:
        return self.stored_sizes

    def is_tuned(self) -> bool:
        """Whether the C extension will paint them."""
        is_float = has_floats(self.stored) if self.painted is None else self.painted[0].is_floating_point()
        return not is_float and images.fast_path() is None

    def repeated(self, times: int) -> Self:
        """All the pictures, so many times over."""
        return replace(
            self, stored=self._pixels(), stored_sizes=np.tile(self.stored_sizes, (times, 1)), painted=None
        )

    def _pixels(self) -> Sequence[Any]:
        return self.stored if self.painted is None else [p.numpy().transpose(1, 2, 0) for p in self.painted]

    def moved(self, placement: Placement) -> Self:
        pixels = self._pixels()
        if placement.turn is not None:
            pixels = list(map(turned, itertools.cycle(pixels), placement.turn))
        with timed("decode"):
            return self.showing(self.painter(pixels, placement), placement)

    def showing(self, painted: Painted, placement: Placement) -> Self:
        return replace(self, stored=(), stored_sizes=placement.canvases(), painted=painted)


def turned(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """[H, W, C] by nearest neighbour. `matrix` leads from the result to `pixels`; what lies outside is 0."""
    height, width = pixels.shape[:2]
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    x, y = (np.floor(a * columns + b * rows + c).astype(np.int64) for a, b, c in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return pixels[y * inside, x * inside] * inside[:, :, None]


def _paint_floats(pixels: Sequence[Any], placement: Placement) -> list[torch.Tensor]:
    """For images that the user's own code has turned into floats. Any others are scaled to [0, 1]."""
    painted, fills = [], np.broadcast_to(placement.fill, (len(placement.size), 3)) / 255
    for sample, plan in enumerate(np.rint(placement.plans()).astype(int).tolist()):
        left, top, right, bottom, x, y, width, height, flips = plan
        array = pixels[sample % len(pixels)]
        if not isinstance(array, np.ndarray) or array.dtype == np.uint8:
            array = images.decode(array) / np.float32(255)
        canvas = torch.empty((3, *placement.canvases()[sample, ::-1].tolist()), dtype=torch.float32)
        canvas[:] = torch.from_numpy(fills[sample, :, None, None])
        if width and height:
            left, top = min(left, array.shape[1] - 1), min(top, array.shape[0] - 1)
            crop = array[top : max(bottom, top + 1), left : max(right, left + 1), :3]
            image = torch.from_numpy(crop.transpose(2, 0, 1).copy()).expand(3, -1, -1)
            image = _resized_floats(image, (height, width), placement, sample)
            canvas[:, y : y + height, x : x + width] = image.flip([2] * (flips & 1) + [1] * (flips >> 1))
        painted.append(canvas if placement.edits is None else edited(canvas, placement.edits[sample]))
    return painted


def _resized_floats(
    image: torch.Tensor, shape: tuple[int, int], placement: Placement, sample: int
) -> torch.Tensor:
    in_unit_range = placement.colors is not None and image.min() >= 0 and image.max() <= 1
    if image.shape[1:] != shape:
        kernel = 0 if placement.sampling is None else placement.sampling[sample, 0]
        image = torch.nn.functional.interpolate(
            image[None], shape, mode=_MODES[kernel], antialias=bool(kernel <= Kernel.BICUBIC)
        )[0]
    if placement.colors is not None:
        matrix = torch.from_numpy(placement.colors[sample])
        image = torch.einsum("ij,jhw->ihw", matrix[:, :3], image) + matrix[:, 3, None, None] / 255
    return image.clamp(0, 1) if in_unit_range else image
