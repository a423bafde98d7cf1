"""The steps of detection recipes that torchvision lacks: Letterbox, and those that join samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flash_data.augment.choice import InTurn, SelectiveOp, uniforms
from flash_data.augment.geometry import Surround, ToFit, has_fast_path, height_and_width
from flash_data.augment.masks import LabelMaps, Mask, Masks, Patch
from flash_data.augment.pictures import Pictures, is_plain, paint
from flash_data.core.batch import Batch
from flash_data.core.columns import Movable, Origin, Ragged
from flash_data.core.placement import Placement
from flash_data.support.counters import timed
from flash_data.support.randomness import permutation

GREY = 114
_HIDDEN = 1
# Whether each tile lies to the left of the centre, and above it.
_QUADRANTS = np.array([(1, 1), (0, 1), (1, 0), (0, 0)])
_TILES = len(_QUADRANTS)


class Letterbox(InTurn):
    """A recipe's step that resizes an image to fit in `size`, at its own aspect ratio, and pads it to that.

    Args:
        size: A side or (height, width).
        fill: The level of the padding, from 0 to 255.
        centred: Put the image in the middle, and not at the top left.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(self, size: int | tuple[int, int], *, fill: int = GREY, centred: bool = True) -> None:
        frame = height_and_width(size)[::-1]
        super().__init__([ToFit(frame), Surround(frame, centred, fill=(_level(fill),) * 3)])


class JoiningOp(SelectiveOp):
    """Takes each sample's partners from its own batch."""

    defers = False

    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, not {p!r}.")
        self.p = p

    def joined(self, seeds: np.ndarray, chosen: np.ndarray | None) -> np.ndarray:
        """Which samples get partners."""
        return (uniforms(~seeds, 1)[:, 0] < self.p) & (True if chosen is None else chosen)


class Mosaic(JoiningOp):
    """A recipe's step that puts four images round a random point of a canvas, whose sides are twice `size`.

    Each image is first resized to fit in `size`. The point lies in the middle half of each side. For YOLO's
    recipe, follow it with `RandomAffine` and `CenterCrop(size)`. Only what they leave in view is painted.

    The partners are three others of the same batch, so each image is decoded once and appears four times. In
    a batch of fewer than four, they repeat.

    Args:
        size: A side or (height, width).
        p: The share of the samples that get partners. The others lie alone in the middle of the canvas.
        fill: The level of the canvas, from 0 to 255.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(self, size: int | tuple[int, int], *, p: float = 1.0, fill: int = GREY) -> None:
        super().__init__(p)
        self.fill = _level(fill)
        self._fit = ToFit(height_and_width(size)[::-1])

    def equivalent(self) -> Sequence[SelectiveOp]:
        width, height = self._fit.size
        return Letterbox((2 * height, 2 * width), fill=self.fill).parts

    def needs_settled(self, batch: Batch) -> bool:
        return self._fit.needs_settled(batch)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        batch = self._fit.apply(batch, seeds).settled()
        count = len(batch)
        size, sizes = np.array(self._fit.size), batch.placement().size
        joined = self.joined(seeds, chosen)[:, None, None]
        centres = np.floor(size * (0.5 + uniforms(seeds, 2)))
        shifts = [0, *np.resize(1 + permutation(int(seeds[0]), max(1, count - 1)), 3)]
        tiles = (np.arange(count)[:, None] + shifts) % count
        alone = np.tile(2 * size, (count, _TILES, 1)).astype(
            float
        )  # a partner that is not wanted lies outside
        alone[:, 0] = size - sizes // 2
        corners = np.where(joined, centres[:, None] - _QUADRANTS * sizes[tiles], alone).reshape(-1, 2)
        tiles = tiles.ravel()
        places = Placement.whole(sizes[tiles]).cropped(-corners, 2 * size)
        columns: dict[str, Any] = {}
        for name, column in batch.columns.items():
            if isinstance(column, Pictures):
                wholes = np.tile(2 * size, (count, 1))
                columns[name] = Collage(
                    column.pixels(),
                    wholes,
                    is_grey=column.is_grey,
                    tiles=tiles,
                    places=places,
                    ground=self.fill,
                )
            elif isinstance(column, Ragged):
                picked = column.picked(tiles)
                picked = picked.moved(places) if isinstance(picked, Movable) else picked
                columns[name] = replace(picked, offsets=picked.offsets[::_TILES].copy())
            elif isinstance(column, Origin):
                columns[name] = column.moved(places.take(np.arange(count) * _TILES))
            elif isinstance(column, LabelMaps):
                kind = np.result_type(*{ids.dtype for ids in column.maps})
                maps = _laid_out(column.maps, tiles, places, np.array(column.fill, kind))
                columns[name] = replace(column, maps=maps)
            elif isinstance(column, Movable):
                raise TypeError(f"Mosaic joins photos and their targets, but not {name!r}.")
        return batch.changed(**columns).without_empty_boxes()


@dataclass(kw_only=True)
class Collage(Pictures):
    """Pictures that are put together from several, and only where they will be seen.

    `stored` holds the decoded tiles, and `stored_sizes` the sizes of the wholes.

    Attributes:
        tiles: The numbers of the first whole's four, then those of the second's, and so on.
        places: Where each of those lies on its whole. It only shifts and cuts.
        ground: The level between the tiles.
    """

    tiles: np.ndarray
    places: Placement
    ground: int

    def moved(self, placement: Placement) -> Pictures:  # type: ignore[override]
        pictures = Pictures((), self.stored_sizes, painter=self.painter, is_grey=self.is_grey)
        with timed("decode"):
            if not has_fast_path() or not all(map(is_plain, self.stored)):
                return replace(pictures, stored=self._wholes()).moved(placement)
            painted, canvases = self.painter.blank(placement)
            self._paint_tiles(placement, canvases)
            # The fill and the colours, with each canvas as its own source.
            kept = {name: getattr(placement, name) for name in ("colors", "fill", "edits")}
            last = replace(Placement.whole(placement.canvases()), view=np.rint(placement.view), **kept)
            paint([canvas.transpose(1, 2, 0) for canvas in canvases], [last], canvases)
        return pictures.showing(painted, placement)

    def _wholes(self) -> list[np.ndarray]:
        kind, bands = self.stored[0].dtype, max(3, self.stored[0].shape[2])
        ground = self.ground if kind == np.uint8 else self.ground / 255
        return _laid_out(self.stored, self.tiles, self.places, np.full(bands, ground, kind))

    def _paint_tiles(self, placement: Placement, canvases: list[np.ndarray]) -> None:
        """Each is resampled straight to where it shows. A whole's first also fills the rest of the canvas."""
        rows, places = np.arange(len(self.tiles)), self.places
        sampling = placement.sampling
        sampling = Placement.whole(self.stored_sizes).sampled().sampling if sampling is None else sampling
        assert sampling is not None
        sampling, outer = sampling[rows // _TILES], placement.take(rows // _TILES)
        readable = places.view.clip(sampling[:, None, 1:3], sampling[:, None, 3:])
        view = np.sort(outer.to_canvas(readable, rows), 1)
        view = np.rint(view.clip(outer.view[:, :1], outer.view[:, 1:]))
        bounds = np.column_stack([sampling[:, 0], (readable + places.shift[:, None]).reshape(-1, 4)])
        shown = Placement(
            outer.scale, outer.shift + places.shift, outer.size, view, fill=self.ground, sampling=bounds
        )
        frames = view.astype(int)
        frames[::_TILES, 0], frames[::_TILES, 1] = 0, placement.canvases()
        rows = np.flatnonzero((frames[:, 1] > frames[:, 0]).all(1))
        shown = shown.cropped(frames[:, 0], frames[:, 1] - frames[:, 0]).take(rows)
        outs = [canvases[row // _TILES][:, *_slices(frames[row])] for row in rows.tolist()]
        paint([self.stored[number] for number in self.tiles[rows].tolist()], [shown], outs)


def _slices(box: np.ndarray) -> tuple[slice, slice]:
    (left, top), (right, bottom) = box.tolist()
    return slice(top, bottom), slice(left, right)


def _together(parts: list[Any]) -> Any:
    """A ragged column in which each sample has its values of all the parts."""
    order = np.concatenate([part.owners() for part in parts]).argsort(kind="stable")
    values = np.concatenate([part.values for part in parts])[order]
    return replace(parts[0], values=values, offsets=sum(part.offsets for part in parts))


def _laid_out(
    images: Sequence[np.ndarray], tiles: np.ndarray, places: Placement, ground: np.ndarray
) -> list[np.ndarray]:
    """The wholes, of images [H, W, ...]. `ground` is one pixel, which lies between them."""
    sizes = places.canvases()[::_TILES].tolist()
    wholes = [np.full((height, width, *ground.shape), ground) for width, height in sizes]
    views, parts = places.view.astype(int), (places.view + places.shift[:, None]).astype(int)
    for row, number in enumerate(tiles):
        wholes[row // _TILES][_slices(views[row])] = images[number][_slices(parts[row])]
    return wholes


class CopyPaste(JoiningOp):
    """A recipe's step that pastes some objects of the sample before it in the batch onto each image.

    It needs masks. Of n objects, n are drawn with replacement, and crowds are never pasted. They keep their
    place, and their image is stretched if it has another size. What they cover is cut out of the other masks,
    whose boxes then shrink to fit. Keypoints under them count as hidden.

    Args:
        p: The share of the images that are pasted onto.

    Raises:
        ValueError: `p` is out of range.
    """

    def __init__(self, *, p: float = 1.0) -> None:
        super().__init__(p)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        boxes = batch.boxes()
        if boxes is None or (len(boxes.values) and "masks" not in batch.columns):
            raise TypeError("CopyPaste needs Detection, and masks such as Coco(masks=True) gives.")
        if len(batch) < 2 or "masks" not in batch.columns:
            return batch
        sizes = batch.placement().canvases()
        donors = _donors(batch, sizes)
        donors = donors.keeping_boxes(self._picks(donors, seeds, self.joined(seeds, chosen)))
        changed = {
            name: replace(column, values=column.values.copy())
            for name, column in batch.columns.items()
            if isinstance(column, Ragged)
        }
        pixels, pasted = [], []
        for row, size in enumerate(sizes.tolist()):
            patches = [mask.patch(*size).tight() for mask in donors.columns["masks"][row]]
            image, donor = batch.columns["image"][row].numpy(), donors.columns["image"][row].numpy()
            if patches:
                image = image.copy()
                covered = np.zeros(size[::-1], bool)
                for patch in patches:
                    covered[patch.place] |= patch.pixels.view(bool)
                    np.copyto(image[:, *patch.place], donor[:, *patch.place], where=covered[patch.place])
                _cover(changed, row, covered)
            pixels.append(image)
            pasted += [Mask.of_patch(patch, *size) for patch in patches]
        donors = donors.changed(masks=Masks.of(pasted, donors.columns["masks"].offsets))
        columns = {name: _together([column, donors.columns[name]]) for name, column in changed.items()}
        return batch.changed(image=pixels, **columns).without_empty_boxes()

    @staticmethod
    def _picks(donors: Batch, seeds: np.ndarray, joined: np.ndarray) -> np.ndarray:
        flags = donors.columns["iscrowd"]
        counts = flags.counts()[:, None]
        picked = np.zeros(len(flags.values), bool)
        draws = (uniforms(seeds, int(counts.max())) * counts).astype(np.int64) + flags.offsets[:-1, None]
        picked[draws[(np.arange(counts.max()) < counts) & joined[:, None]]] = True
        return picked & (flags.values == 0)


def _donors(batch: Batch, sizes: np.ndarray) -> Batch:
    """Each sample's predecessor, at the sample's own size."""
    rows = np.roll(np.arange(len(batch)), 1)
    pictures = batch.columns["image"]
    columns = {
        name: column.picked(rows) for name, column in batch.columns.items() if isinstance(column, Ragged)
    }
    columns["image"] = replace(pictures, stored_sizes=sizes[rows], painted=[pictures[row] for row in rows])  # type: ignore[assignment]
    donors = Batch(columns, len(batch), roles=batch.roles)
    return donors if (sizes == sizes[0]).all() else donors.placed(donors.placement().resized(sizes)).settled()


def _cover(columns: dict[str, Any], row: int, covered: np.ndarray) -> None:
    """Changes one sample's masks, boxes and keypoints in place."""
    height, width = covered.shape
    masks, boxes = columns["masks"][row], columns["boxes"][row]
    for number, mask in enumerate(masks):
        patch = mask.patch(width, height)
        hidden = patch.pixels.view(bool) & covered[patch.place]
        if hidden.any():
            patch = Patch(patch.left, patch.top, patch.pixels ^ hidden).tight()
            rows, across = patch.place
            boxes[number] = across.start, rows.start, across.stop, rows.stop
        masks[number] = Mask.of_patch(patch, width, height)
    if "keypoints" in columns:
        points = columns["keypoints"][row]
        x, y = np.clip(points[:, :, :2], 0, (width - 1, height - 1)).astype(np.int64).transpose(2, 0, 1)
        points[:, :, 2] = np.where(covered[y, x], np.minimum(points[:, :, 2], _HIDDEN), points[:, :, 2])


def _level(fill: Any) -> int:
    if not isinstance(fill, int) or not 0 <= fill <= 255:
        raise ValueError(f"fill must be a whole number from 0 to 255, not {fill!r}.")
    return fill
