"""Pictures: a column of photos, which stay encoded until it is known which of their pixels are needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.augment.torch_painter import edited, painted_planes
from flash_data.codecs import images
from flash_data.codecs.edits import COLUMNS as EDIT_COLUMNS
from flash_data.codecs.images_pillow import MAX_PIXELS
from flash_data.core.columns import Picture, offsets_of
from flash_data.core.info import Demand
from flash_data.core.placement import Placement
from flash_data.core.plan import Place, image_place
from flash_data.core.task import Task
from flash_data.errors import DataError, Misfits
from flash_data.support import buffers
from flash_data.support.counters import timed

Painted = torch.Tensor | list[torch.Tensor]
_MOST_ENLARGEMENT = 17  # past MAX_PIXELS; RandomZoomOut may take a large photo there, with up to 16
_MOST_REUSED = 64 << 20  # bytes; a batch of large photos at their own size is not kept in memory
_LEAST_SHRINKING = 3.9  # from a factor of 4 on, the codecs decode a JPEG at a smaller scale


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
    fill = np.empty((len(outs), 3), np.uint8)
    rows = slice(0, 0)
    for placement in placements:
        rows = slice(rows.stop, rows.stop + len(placement.size))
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
    if max(placement.size.ravel().tolist(), default=0) > math.sqrt(MAX_PIXELS):
        pixels = placement.size.prod(1)
        shown = abs((placement.view[:, 1] - placement.view[:, 0]) * placement.scale).prod(1)
        for row in np.flatnonzero((pixels > MAX_PIXELS) & (pixels > _MOST_ENLARGEMENT * shown)):
            raise too_enlarged(*placement.canvases()[row].tolist())


def too_enlarged(width: int, height: int) -> DataError:
    return DataError(
        f"the steps would enlarge the image to {width} x {height} pixels, past the limit of {MAX_PIXELS:,}",
        fix='limit its longer side, as Resize(..., max_size=) does, or remove it, or pass on_error="skip"',
    )


def is_plain(image: Any) -> bool:
    """Whether it is RGB or grey in 8 bits, which the C extension paints."""
    return type(image) is not np.ndarray or (image.dtype == np.uint8 and image.shape[2] in (1, 3))


def stacked(pictures: Painted) -> torch.Tensor:
    """One tensor, where a worker process can hand it over without a copy.

    Raises:
        Misfits: They differ in their bands.
        ValueError: They differ in size.
    """
    if isinstance(pictures, torch.Tensor):
        return pictures
    if len(bands := {len(picture) for picture in pictures}) > 1:
        cause = f"the images of one batch have {sorted(bands)} bands"
        raise Misfits.among(list(map(len, pictures)), cause, "give them the same bands with a transform")
    if len(sizes := {picture.shape[1:] for picture in pictures}) > 1:
        first, second, *_ = sorted(map(list, sizes))
        raise ValueError(
            f"Images of {first} and {second} cannot be stacked. To give each batch images of one size, pass "
            'batch_by=fd.Buckets("size") to the DataModule or Loader. Or end the recipe with a crop or '
            "resize to one size, or pass size= to a Task without a recipe."
        )
    if any(picture.is_floating_point() for picture in pictures):
        return torch.stack([p / 255 if p.dtype == torch.uint8 else p for p in pictures])
    if not all(picture.dtype == torch.uint8 and picture.is_cpu for picture in pictures):
        return torch.stack(pictures)
    return torch.stack(pictures, out=torch.from_numpy(buffers.for_batch((len(pictures), *pictures[0].shape))))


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
        if np.ndarray in set(map(type, pixels)) and not all(map(is_plain, pixels)):
            stacks = [self._shapes(placement)[1] for placement in placements]
            views = _image_by_image(pixels, placements)
            if any(picture.dtype != views[0][0].dtype for picture in views[0]):
                return list(views)  # stacking would make floats of levels, which later steps treat otherwise
            return [stacked(view) if stack else view for view, stack in zip(views, stacks, strict=True)]
        blanks = list(map(self.blank, placements))
        paint(pixels, placements, [out for _, outs in blanks for out in outs])
        return [painted for painted, _ in blanks]

    def blank(self, placement: Placement) -> tuple[Painted, list[np.ndarray]]:
        """Its canvases as they will be handed on, and each as an array to paint in."""
        shapes, stacks = self._shapes(placement)
        if stacks and self.pinned_for is not None:
            with torch.cuda.device(self.pinned_for):  # or this thread would open a context on GPU 0
                tensor = torch.empty((len(shapes), *shapes[0]), dtype=torch.uint8, pin_memory=True)
            return tensor, list(tensor.numpy())
        if len(shapes) == 1:
            whole = np.empty((1, *shapes[0]), np.uint8)
        elif stacks:
            whole = buffers.for_batch((len(shapes), *shapes[0]))
        else:  # in one block that is used again, since fresh pages cost as much as a resize
            ends = offsets_of(list(map(math.prod, shapes))).tolist()
            block = buffers.empty(ends[-1]) if ends[-1] <= _MOST_REUSED else np.empty(ends[-1], np.uint8)
            outs = [block[ends[row] : ends[row + 1]].reshape(shape) for row, shape in enumerate(shapes)]
            return list(map(torch.from_numpy, outs)), outs
        return torch.from_numpy(whole) if stacks else [torch.from_numpy(whole[0])], list(whole)

    def _shapes(self, placement: Placement) -> tuple[list[tuple[int, int, int]], bool]:
        """Those of the canvases, and whether they are to be one tensor."""
        check_enlargement(placement)
        if placement.turn is not None:
            raise TypeError("Photos follow no Placement.turn. Use torchvision's RandomAffine.")
        shapes = [(3, height, width) for width, height in placement.canvases().tolist()]
        return shapes, self.stacks and len(set(shapes)) == 1


class PainterDemand(Demand):
    """A source's wish that the image Tasks leave their last pixel work to a Painter of its own."""

    def painter(self, task: Task, recipes: Sequence[Any], device: str | None) -> Painter:
        """It may refuse the Task, or a step of this stage's Recipes."""
        raise NotImplementedError


def _image_by_image(pixels: Sequence[Any], placements: Sequence[Placement]) -> list[list[torch.Tensor]]:
    """A plain image comes out as it would among plain ones."""
    views: list[list[torch.Tensor]] = [[] for _ in placements]
    for row in range(len(placements[0].size)):
        image = pixels[row % len(pixels)]
        own = [placement.take(np.array([row])) for placement in placements]
        if is_plain(image):
            painted = [pictures[0] for pictures in Painter().each([image], own)]
        else:
            painted = [painted_planes(image, placement) for placement in own]
        for view, picture in zip(views, painted, strict=True):
            view.append(picture)
    return views


@dataclass
class Pictures(Picture):
    """Once it is settled, `pictures[i]` is a [C, H, W] tensor with the picture's own bands and dtype.

    A file is RGB in 8 bits, and one band is spread to three unless the column `is_grey`.

    Attributes:
        stored: What `codecs.images` reads, or any arrays [H, W, C], until they are `painted`.
            If there are fewer than samples, they repeat.
        stored_sizes: [B, 2], their widths and heights.
        jpegs: The files that a cache has decoded them from, with None for other kinds.
    """

    stored: Sequence[Any]
    stored_sizes: np.ndarray
    painted: Painted | None = None
    painter: Painter = field(default_factory=Painter)
    is_grey: bool = False
    jpegs: Sequence[bytes | memoryview | images.Turned | None] = ()

    @classmethod
    def of(cls, pixels: Sequence[Any]) -> Pictures:
        return cls(pixels, images.sizes(pixels))

    @classmethod
    def shown(cls, tensors: list[torch.Tensor]) -> Pictures:
        """Of [C, H, W] tensors, which stay where they are unless they are moved."""
        return cls((), np.array([tensor.shape[:0:-1] for tensor in tensors]), tensors)

    @property
    def is_lazy(self) -> bool:  # type: ignore[override]
        return self.painted is None

    def __getitem__(self, sample: int) -> torch.Tensor:
        if self.painted is None:
            raise TypeError("An op that reads pixels must not set `defers`.")
        return self.painted[sample]

    def sizes(self) -> np.ndarray:
        return self.stored_sizes

    def holding(self, values: list[Any]) -> Pictures:
        pixels = [np.asarray(value).transpose(1, 2, 0) for value in values]
        if len(is_grey := {image.shape[2] == 1 for image in pixels}) > 1:
            raise ValueError(
                "A step gave one channel for some images, and more for others. Give all as many."
            )
        return replace(Pictures.of(pixels), is_grey=is_grey.pop())

    def repeated(self, times: int) -> Self:
        sizes = np.tile(self.stored_sizes, (times, 1))
        return replace(self, stored=self.pixels(), stored_sizes=sizes, painted=None)

    def pixels(self, placements: Sequence[Placement] = ()) -> Sequence[Any]:
        """What to paint from. Where a JPEG would be decoded at a smaller scale, a cache must do the same."""
        if self.painted is not None:
            return list(map(_channels_last, self.painted))
        pixels = list(self.stored)
        for placement in placements if self.jpegs else ():
            shrunk = np.flatnonzero(abs(placement.scale).min(1) >= _LEAST_SHRINKING)
            for row in (shrunk % len(pixels)).tolist():
                pixels[row] = pixels[row] if self.jpegs[row] is None else self.jpegs[row]
        return pixels

    def moved(self, placement: Placement) -> Self:
        with timed("decode"):
            return self.showing(self.painter(self.pixels([placement]), placement), placement)

    def showing(self, painted: Painted, placement: Placement) -> Self:
        if self.is_grey and isinstance(painted, list):
            painted = [picture[:1] for picture in painted]
        elif self.is_grey:
            painted = painted[:, :1].contiguous()  # type: ignore[call-overload]
        return replace(self, stored=(), stored_sizes=placement.canvases(), painted=painted, jpegs=())


def _channels_last(picture: torch.Tensor) -> np.ndarray:
    return picture.numpy(force=True).transpose(1, 2, 0)
