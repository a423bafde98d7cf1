"""What one label map holds, in whichever way it was saved."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from flash_data.codecs import images, images_pillow
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError

VOID = WHITE = 255
NOISE = 24  # the levels by which JPEG moves a flat area
_VOC_VOID = (224, 224, 192)
_NEIGHBOURS = ((0, 0), (0, 4), (4, 0), (4, 4), (1, 2), (2, 1))  # of the pixel at (2, 2)


class Pixels:
    """A label map, decoded.

    Attributes:
        values: [H, W]: the stored numbers, or each colour as one number if the map `is_colored`.
        used: Those that occur, in ascending order.
    """

    def __init__(self, label_map: EncodedImage | np.ndarray) -> None:
        self._map = label_map
        self.palette: np.ndarray | None = None
        self.is_lossy = self.is_colored = self._is_bilevel = False
        if isinstance(label_map, EncodedImage):
            values = images_pillow.stored_values(label_map.data)
            self.palette, self._is_bilevel = images_pillow.palette(label_map.data)
            self.is_lossy = images.is_jpeg(label_map.data)
        else:
            values = label_map[0] if label_map.ndim == 3 and len(label_map) == 1 else label_map
            values = values.view(np.uint8) if values.dtype == bool else values
        has_bands = values.ndim == 3 and values.shape[2] <= 4
        if not (values.ndim == 2 or has_bands) or values.dtype.kind not in "iuf" or not values.size:
            cause = f"the label map has the shape {values.shape} and the type {values.dtype}"
            raise DataError(cause, fix="give one class number or one colour for each pixel")
        self._is_plain = not has_bands and not self.is_lossy
        self.values = self._joined(values) if has_bands else values
        if self.values.dtype == np.uint8:
            self.used: list[Any] = np.flatnonzero(Image.fromarray(self.values).histogram()).tolist()
        else:  # neighbours are mostly equal, so there is far less to sort
            flat = self.values.ravel()
            self._starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
            self._runs = flat[self._starts]
            self.used = np.unique(self._runs).tolist()

    def _joined(self, values: np.ndarray) -> np.ndarray:
        if values.shape[2] in (2, 4):
            values, alpha = values[..., :-1], values[..., -1]
            if alpha.min() < WHITE and ((alpha > 0) != values.any(2)).any():
                raise DataError("the label map is partly transparent", fix="save it without an alpha channel")
        if values.shape[2] == 3:
            bands = np.ascontiguousarray(values.transpose(2, 0, 1))
            self.is_colored = bool(np.ptp(bands, axis=0).max() > (NOISE if self.is_lossy else 0))
            if self.is_colored:
                if bands.dtype != np.uint8:
                    raise DataError("the label map has colours that are not of 8 bits", fix="save it with 8")
                return bands[0].astype(np.int32) << 16 | bands[1].astype(np.uint16) << 8 | bands[2]
        return values[..., 0]

    def colors(self) -> list[tuple[int, ...]]:
        """How each of `used` looks."""
        if self.palette is not None:
            return list(map(tuple, self.palette[self.used].tolist()))
        if self.is_colored:
            return [(code >> 16, code >> 8 & 255, code & 255) for code in self.used]
        return [(level * WHITE if self._is_bilevel else level,) * 3 for level in self.used]

    def has_voc_void(self) -> bool:
        return self.used[-1] == VOID and self.colors()[-1] == _VOC_VOID

    def is_black_and_white(self) -> bool:
        """Also with the greys that JPEG or smoothing leave along the edges, but with no area of one grey."""
        if self.is_colored:
            return False
        if self._is_bilevel or set(self.used) <= {0, WHITE}:
            return True
        has_greys = any(NOISE < level < WHITE for level in self.used)
        if (
            not has_greys
            or self.used[0] < 0
            or not 127 < self.used[-1] <= WHITE
            or min(self.values.shape) < 5
        ):
            return False
        is_grey = (self.values > NOISE) & (self.values < WHITE - NOISE)
        inner, is_flat = self.values[2:-2, 2:-2], is_grey[2:-2, 2:-2]
        for top, left in _NEIGHBOURS:
            is_flat = is_flat & (inner == self.values[top:, left:][: len(inner), : inner.shape[1]])
        return bool(is_grey.mean() < 0.5 and is_flat.sum() <= is_grey.sum() / 20)

    def relabelled(self, labels: Sequence[int]) -> EncodedImage | np.ndarray:
        """The map with these in place of `used`. An image becomes a PNG, which packs and pickles as one."""
        is_image = isinstance(self._map, EncodedImage)
        if is_image and self._is_plain and labels == self.used:
            return self._map
        new = np.array(labels, np.uint8 if max(labels) <= VOID else np.uint16)
        if self.values.dtype == np.uint8:
            table = np.zeros(256, new.dtype)
            table[self.used] = new
            ids = table.take(self.values)
        else:
            lengths = np.diff(self._starts, append=self.values.size)
            ids = new[np.searchsorted(self.used, self._runs)].repeat(lengths).reshape(self.values.shape)
        if not is_image:
            return ids
        file, exif = io.BytesIO(), Image.Exif()
        if (orientation := images.orientation(self._map.data)) != 1:
            exif[Base.Orientation] = orientation
        Image.fromarray(ids).save(file, "PNG", compress_level=1, exif=exif)
        return EncodedImage(file.getvalue())
