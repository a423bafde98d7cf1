"""Ops that cut, pad, resize and mirror, with torchvision's pixels. Sizes are (width, height).

They only add to the Placement, as long as that gives the same pixels as doing each in turn. Whether it
does must not depend on what a sample's batch-mates have drawn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from flash_data.augment.choice import InTurn, SelectiveOp, uniforms
from flash_data.augment.pictures import Pictures
from flash_data.codecs import images
from flash_data.codecs.edits import Kernel
from flash_data.core.batch import Batch
from flash_data.core.placement import Placement, native
from flash_data.core.plan import Branch, Explained
from flash_data.errors import DataError

Color = tuple[int, int, int]
Size = tuple[int, int]
BLACK = (0, 0, 0)
# A deferred resize leaves a hard edge between picture and padding. From this size on that line is negligible.
LARGE_SIDE = 256
_SHAPES = np.array([(40, 30), (300, 400), (4000, 1000)])
_CROP_TRIALS, _FIRST_CROP_DRAW = 10, 5


def has_fast_path() -> bool:
    """Whether the C extension is there, which can crop between the pixels of a resized picture."""
    return images.fast_path() is None


def is_scaled(placement: Placement) -> bool:
    return placement.sampling is not None or not {1, -1}.issuperset(placement.scale.ravel().tolist())


class PlacingOp(SelectiveOp):
    kind: ClassVar[str]

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement = batch.placement()
        moved = self.move(placement, seeds)
        return batch.placed(moved if chosen is None else placement.where(chosen, moved))

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        raise NotImplementedError

    def explain(self) -> Explained:
        return [(self.kind, self.place)]


def flips(seeds: np.ndarray, probability: float = 0.5) -> np.ndarray:
    """True for the samples that are mirrored."""
    return uniforms(seeds, 1)[:, 0] < probability


@dataclass
class Flip(PlacingOp):
    """Mirrors along axis 0 left to right, and along axis 1 top to bottom."""

    axis: int = 0
    probability: float = 0.5
    kind = "flip"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return placement.flipped(flips(seeds, self.probability), self.axis)


@dataclass
class AreaCrop(PlacingOp):
    """A random share of the area at a random aspect ratio, as in torchvision's RandomResizedCrop."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    kind = "crop"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        crops = resized_crops(placement.canvases(), seeds, self.scale, self.ratio)
        return placement.cropped(crops[:, :2], crops[:, 2:] - crops[:, :2])


def resized_crops(
    sizes: np.ndarray, seeds: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]
) -> np.ndarray:
    """xyxy crops, distributed as those of torchvision's RandomResizedCrop."""
    if native is not None:
        crops = np.empty((len(sizes), 4))
        limits = np.array((*scale, *ratio), float)
        native.resized_crops(
            np.ascontiguousarray(sizes, np.int64), np.ascontiguousarray(seeds, np.uint64), limits, crops
        )
        return crops
    draws = uniforms(seeds, _FIRST_CROP_DRAW + 2 + 2 * _CROP_TRIALS)[:, _FIRST_CROP_DRAW:]
    width, height = sizes[:, :1], sizes[:, 1:]
    area = width * height * (scale[0] + draws[:, 2::2] * (scale[1] - scale[0]))
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[:, 3::2]
    widths, heights = np.rint(np.sqrt(area * aspect)), np.rint(np.sqrt(area / aspect))
    fits = (widths >= 1) & (widths <= width) & (heights >= 1) & (heights <= height)
    first = np.arange(len(sizes)), fits.argmax(1)
    found = fits[first][:, None]
    central = np.minimum(sizes, np.rint(sizes[:, ::-1] * (ratio[1], 1 / ratio[0])).clip(1))
    extent = np.where(found, np.stack([widths[first], heights[first]], 1), central)
    corner = np.floor(np.where(found, draws[:, :2] * (sizes - extent + 1), (sizes - extent) / 2))
    return np.concatenate([corner, corner + extent], 1)


@dataclass
class Stretched(PlacingOp):
    """A crop that is brought back to the size of the whole."""

    crop: PlacingOp
    kind = "crop"

    def needs_settled(self, batch: Batch) -> bool:
        return batch.pending is not None

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return self.crop.move(placement, seeds).sampled().resized(placement.size)


@dataclass
class Resample(PlacingOp):
    """Subclasses say to which `sizes`.

    Attributes:
        kernels: Each sample draws one of them.
    """

    kernels: tuple[Kernel, ...] = field(default=(Kernel.BILINEAR,), kw_only=True)
    kind = "resize"

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """From the canvases' [B, 2] widths and heights, those to resize them to."""
        raise NotImplementedError

    def is_large(self) -> bool:
        """Whether its results have sides of about LARGE_SIDE or more."""
        return False

    def needs_settled(self, batch: Batch) -> bool:
        pending = batch.pending
        if pending is None:
            return False
        if pending.is_closed or is_scaled(pending):
            return True
        if max(self.kernels) >= Kernel.NEAREST_PIL:  # ties break towards the left, also in a mirror
            return bool((pending.scale < 0).any() or pending.padded().any())
        if self.is_large() and has_fast_path():
            return False
        # A JPEG that is not settled may be decoded at a smaller scale, so its mates' draws must not decide.
        has_files = any(isinstance(column, Pictures) for column in batch.columns.values())
        return bool(pending.paddings if has_files else pending.padded().any())

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        batch = super().apply_to(batch, seeds, chosen)
        crops_exactly = max(self.kernels) < Kernel.NEAREST_PIL and has_fast_path()
        return batch if crops_exactly else batch.placed(replace(batch.placement(), is_closed=True))

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        kernels: int | np.ndarray = self.kernels[0]
        if len(self.kernels) > 1:
            kernels = np.take(self.kernels, (uniforms(~seeds, 1)[:, 0] * len(self.kernels)).astype(int))
        return placement.sampled(kernels).resized(np.maximum(self.sizes(placement.size, seeds), 1))


@dataclass
class ToSize(Resample):
    size: Size

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return np.array(self.size)

    def is_large(self) -> bool:
        return min(self.size) >= LARGE_SIDE


@dataclass
class ToSide(Resample):
    """The shorter side to `shorter`, unless the longer would pass `longest`. Either may be None."""

    shorter: int | None
    longest: int | None

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        short, long = np.sort(sizes, 1).T
        if self.shorter is not None:
            short, long = np.full(len(sizes), self.shorter), np.floor(self.shorter * long / short)
        if self.longest is not None:
            limited = (long > self.longest) | (self.shorter is None)
            short = np.where(limited, np.floor(self.longest * short / long), short)
            long = np.where(limited, self.longest, long)
        return np.where(sizes[:, :1] <= sizes[:, 1:], np.stack([short, long], 1), np.stack([long, short], 1))

    def is_large(self) -> bool:
        return (self.shorter or self.longest or 0) >= LARGE_SIDE


@dataclass
class ToFit(Resample):
    """As large as fits in `size`, at its own aspect ratio. With `shrinks_only`, no larger than it was."""

    size: Size
    shrinks_only: bool = False
    is_random = False

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        factors = (self.size / sizes).min(1, keepdims=True)
        return np.rint(sizes * (factors.clip(max=1) if self.shrinks_only else factors))

    def is_large(self) -> bool:
        return min(self.size) >= LARGE_SIDE


@dataclass
class ToCover(Resample):
    """As small as covers `size`, at its own aspect ratio. An array has each sample's."""

    size: Size | np.ndarray
    is_random = False

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return np.floor(sizes * (self.size / sizes).max(1, keepdims=True) + 1e-6)


@dataclass
class JitterScale(Resample):
    """To a random multiple of the size that fits in `size`."""

    size: Size
    factors: Sequence[float]

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        least, most = self.factors
        factors = (self.size / sizes).min(1, keepdims=True) * (least + uniforms(seeds, 1) * (most - least))
        return np.floor(sizes * factors)


@dataclass
class ToAnySide(Resample):
    """The shorter side to one of `sides`, unless the longer would pass `longest`.

    Attributes:
        is_exact: The shorter side is never a pixel less, as it can be when both sides are multiplied.
    """

    sides: Sequence[int]
    longest: int | None
    is_exact: bool

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        sides = np.take(self.sides, (uniforms(seeds, 1) * len(self.sides)).astype(np.int64))
        short, long = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
        if self.is_exact:
            return np.floor(sides * sizes / short)
        return np.floor(sizes * np.minimum(sides / short, (self.longest or np.inf) / long))

    def is_large(self) -> bool:
        return min(self.sides) >= LARGE_SIDE


@dataclass
class Reframe(PlacingOp):
    """Subclasses say which `frames` of the canvas to keep. What lies beyond it gets the fill."""

    fill: Color = field(default=BLACK, kw_only=True)
    kind = "crop"

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the canvases' [B, 2] widths and heights, the top left corners and the new sizes."""
        raise NotImplementedError

    def may_pad(self) -> bool:
        return True

    def needs_settled(self, batch: Batch) -> bool:
        pending = batch.pending
        if pending is not None and self.may_pad() and not is_scaled(pending):
            return pending.is_closed or bool(pending.paddings - {self.fill})
        return super().needs_settled(batch)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement = batch.placement()
        whole = placement.size
        corners, sizes = self.frames(whole, seeds)
        if chosen is not None:
            corners, sizes = corners * chosen[:, None], np.where(chosen[:, None], sizes, whole)
        if (sizes < 1).any():
            width, height = placement.canvases()[np.broadcast_to(sizes, whole.shape).min(1).argmin()]
            raise DataError(
                f"the picture, {width} wide and {height} high, is smaller than the crop",
                fix="resize it first, or pass pad_if_needed=True",
            )
        if self.may_pad():
            pads = ((corners < 0) | (corners + sizes > whole)).any(1)
            if pads.any() and (pads & self._has_other_padding(placement)).any():
                batch = batch.settled()
                placement = batch.placement()
            fill = np.where(pads[:, None], self.fill, placement.fill) if pads.any() else placement.fill
            placement = replace(placement, fill=fill, paddings=placement.paddings | {self.fill})
        return batch.placed(placement.cropped(np.broadcast_to(corners, whole.shape), sizes))

    def _has_other_padding(self, placement: Placement) -> np.ndarray:
        return placement.padded() & np.atleast_2d(np.not_equal(placement.fill, self.fill)).any(1)


@dataclass
class Crop(Reframe):
    """Anywhere in the canvas and its `padding`, or its middle.

    Attributes:
        size: In pixels, also for each sample, or a share of each side, or None for the whole.
        padding: Left, top, right and bottom.
        pads_if_needed: A canvas that is too small is not refused.
        rounds_down: Where the middle lies between two pixels, and not to the even one as in torchvision.
    """

    size: Size | np.ndarray | float | None
    is_random: bool = True
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    pads_if_needed: bool = False
    rounds_down: bool = False

    def may_pad(self) -> bool:
        return self.pads_if_needed or any(self.padding)

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.size, float):
            size = np.maximum(1, np.rint(sizes * self.size))
        else:
            size = sizes if self.size is None else np.array(self.size)
        room = sizes + self.padding[:2] + self.padding[2:] - size
        if self.is_random:
            corners = np.floor(uniforms(seeds, 2) * (abs(room) + 1)) + np.minimum(room, 0)
        else:
            middle = room // 2 if self.rounds_down else np.rint(room / 2)
            corners = np.where(room < 0, -(-room // 2), middle)
        return corners - self.padding[:2], np.where((room >= 0) | self.pads_if_needed, size, 0)


@dataclass
class Border(Reframe):
    """Adds `padding`: left, top, right and bottom."""

    padding: tuple[int, int, int, int]
    kind = "pad"

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return -np.array(self.padding[:2]), sizes + self.padding[:2] + self.padding[2:]


@dataclass
class ZoomOut(Reframe):
    """Puts the picture anywhere on a canvas whose sides are `factors` times its own."""

    factors: Sequence[float]

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least, most = self.factors
        drawn = uniforms(seeds, 3)
        canvases = np.floor(sizes * (least + drawn[:, :1] * (most - least)))
        return -np.floor((canvases - sizes) * drawn[:, 1:]), canvases


@dataclass
class Surround(Reframe):
    """Pads to `size`, or else to the batch's largest. The picture lies in the middle, or at the top left."""

    size: Size | None
    centred: bool = False
    kind, is_random = "pad", False

    def needs_settled(self, batch: Batch) -> bool:
        sizes = batch.placement().size
        return super().needs_settled(batch) and bool((sizes != (self.size or sizes.max(0))).any())

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = sizes.max(0) if self.size is None else np.array(self.size)
        return -((size - sizes) // 2) * self.centred, size


class NearestSize(SelectiveOp):
    """A recipe's step that resizes and crops an image to the listed size of the nearest aspect ratio.

    The image is resized to cover that size, with the antialiased bilinear filter, and its middle is kept, in
    training as in evaluation. With `batch_by=fd.Buckets("size")`, each batch has one of the sizes.

    Args:
        sizes: (height, width) pairs. Ratios are compared by their logarithms. Of sizes that are equally near,
            an image gets the one nearest to its own area, and then the first.

    Raises:
        ValueError: `sizes` is not a list of such pairs.
    """

    is_random = False

    def __init__(self, sizes: Sequence[Sequence[int]]) -> None:
        pairs = np.array(sizes, object)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not pairs.size or not all(map(is_count, pairs.flat)):
            raise ValueError(
                "sizes must be a list of (height, width) pairs of positive integers, such as "
                f"[(512, 512), (448, 576), (576, 448)], not {sizes!r:.200}."
            )
        self.sizes = [(int(height), int(width)) for height, width in pairs]

    def _nearest(self, canvases: np.ndarray) -> np.ndarray:
        """For [B, 2] widths and heights, the listed ones."""
        listed = np.array(self.sizes, float)[:, ::-1]
        by_ratio = abs(np.log(canvases[:, :1] / canvases[:, 1:]) - np.log(listed[:, 0] / listed[:, 1]))
        by_area = abs(np.log(canvases.prod(1, keepdims=True)) - np.log(listed.prod(1)))
        is_nearest = by_ratio <= by_ratio.min(1, keepdims=True) + 1e-9  # rounding must not break a tie
        return listed[np.where(is_nearest, by_area, np.inf).argmin(1)]

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        sizes = self._nearest(batch.placement().size)
        return InTurn([ToCover(sizes), Crop(sizes, is_random=False)]).apply_to(batch, seeds, chosen)

    def needs_settled(self, batch: Batch) -> bool:
        return Resample().needs_settled(batch)

    def __repr__(self) -> str:
        return f"NearestSize({self.sizes})"


def centre_crop(size: Size, share: float, kernel: Kernel = Kernel.BILINEAR) -> list[SelectiveOp]:
    """torchvision's `Resize(size / share)` and `CenterCrop(size)`."""
    width, height = size
    return [ToCover((round(width / share), round(height / share)), kernels=(kernel,)), Crop(size, False)]


def sizes_after(ops: Sequence[object]) -> list[list[int]]:
    """What these ops make of a small, a tall and a wide picture. Those that choose are passed over."""
    placement = Placement.whole(_SHAPES)
    seeds = np.zeros(len(_SHAPES), np.uint64)
    waiting = list(ops)
    while waiting:
        op = waiting.pop(0)
        if isinstance(op, Branch):
            waiting.insert(0, op.op)
        elif isinstance(op, Reframe):
            placement = placement.resized(np.maximum(op.frames(placement.size, seeds)[1], 1))
        elif isinstance(op, PlacingOp):
            placement = op.move(placement, seeds)
        elif isinstance(op, NearestSize):
            placement = placement.resized(op._nearest(placement.size))
        elif isinstance(op, SelectiveOp):
            waiting[:0] = op.equivalent()
    return placement.canvases().tolist()


def size_after(ops: Sequence[object]) -> Size | None:
    """The size of every picture after these ops, or None if it depends on the picture."""
    sizes = {(width, height) for width, height in sizes_after(ops)}
    return sizes.pop() if len(sizes) == 1 else None


def height_and_width(size: object) -> Size:
    """A user's side, or (height, width)."""
    pair = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(pair) != 2 or not all(map(is_count, pair)):
        raise ValueError(f"size must be a positive integer or a (height, width) pair, not {size!r}.")
    return int(pair[0]), int(pair[1])


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0
