"""What the pixels of a set's label maps stand for: class numbers, black and white, or a table's colours."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.codecs.tar.fields import column_decoder
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError, Unskippable
from flash_data.io import remote
from flash_data.vision.sources.class_tables import BACKGROUND, ClassTable

VOID = WHITE = 255
KNOWN_MAPS = "label maps"  # a fact: the source has settled what 255 stands for
MOST_LOOKED_AT = 256  # maps that are not blank
_ROUND = 16
_VOC_VOID = (224, 224, 192)
_NOISE = 24  # the levels by which JPEG moves a flat area
_AS_TWO = 'classes={"background": 0, "object": 255}'
_AS_VOID = 'classes={"background": 0, "object": 1}'


def opened(data: bytes, exif: bool | None = None) -> EncodedImage | np.ndarray:
    if data.startswith(b"\x93NUMPY"):
        return column_decoder("npy", {})([data])[0]
    return EncodedImage(data, exif=exif)


def size_of(label_map: EncodedImage | np.ndarray) -> tuple[int, ...]:
    """Its width and height, or zeros for an array whose axes are not clear."""
    if isinstance(label_map, EncodedImage):
        return images.image_size(label_map.data)
    return label_map.shape[::-1] if label_map.ndim == 2 else (0, 0)


def spread(count: int) -> Iterator[list[int]]:
    """All positions, in rounds that each come from all over the set. The first has both ends."""
    rounds = -(-count // _ROUND)
    order = np.roll(np.arange(count), 1)
    yield from (order[start::rounds].tolist() for start in range(rounds))


class Pixels:
    """One label map. `values` is [H, W], and has each colour as one number if the map `is_colored`."""

    def __init__(self, values: np.ndarray, data: Any = b"") -> None:
        self.is_lossy = images.is_jpeg(data)
        self.palette: np.ndarray | None = None
        self.is_bilevel = values.dtype == bool
        if len(data) and values.ndim == 2:
            self.palette, self.is_bilevel = images_pillow.palette(data)
        if values.ndim == 3 and values.shape[2] in (2, 4):
            values, alpha = values[..., :-1], values[..., -1]
            if alpha.min() < WHITE and ((alpha > 0) != values.any(2)).any():
                raise DataError("the label map is partly transparent", fix="save it without an alpha channel")
        if values.ndim == 3 and values.shape[2] in (1, 3):
            planes = [values[..., band].astype(np.int32) for band in range(values.shape[2])]
            tint = max(np.abs(plane - planes[0]).max() for plane in planes)
            self.is_colored = bool(tint > (_NOISE if self.is_lossy else 0))
            values = planes[0] << 16 | planes[1] << 8 | planes[2] if self.is_colored else values[..., 0]
        else:
            self.is_colored = False
        if values.ndim != 2 or values.dtype.kind not in "biuf" or not values.size:
            cause = f"the label map has the shape {values.shape} and the type {values.dtype}"
            raise DataError(cause, fix="give one class number or one colour for each pixel")
        self.values = values.view(np.uint8) if values.dtype == bool else values
        if self.values.dtype == np.uint8:
            self.used = np.flatnonzero(Image.fromarray(self.values).histogram())
        else:  # neighbours are mostly equal, so there is far less to sort
            flat = self.values.ravel()
            self.used = np.union1d(flat[1:][flat[1:] != flat[:-1]], flat[:1])

    @classmethod
    def of(cls, value: EncodedImage | np.ndarray) -> Pixels:
        if isinstance(value, EncodedImage):
            return cls(images_pillow.stored_values(value.data), value.data)
        return cls(value[0] if value.ndim == 3 and len(value) == 1 else value)

    def colors(self) -> list[tuple[int, ...]]:
        """How each of `used` looks."""
        if self.palette is not None:
            return list(map(tuple, self.palette[self.used].tolist()))
        if self.is_colored:
            return [(code >> 16, code >> 8 & 255, code & 255) for code in self.used.tolist()]
        return [(level * WHITE if self.is_bilevel else level,) * 3 for level in self.used.tolist()]

    def has_void(self) -> bool:
        return self.palette is not None and self.used[-1] == VOID and self.colors()[-1] == _VOC_VOID

    def is_black_and_white(self) -> bool:
        """Also with the greys that JPEG or smoothing leave along the edges, but with no area of one grey."""
        if self.is_colored or self.has_void():
            return False
        if self.is_bilevel or set(self.used.tolist()) <= {0, WHITE}:
            return True
        if self.values.dtype != np.uint8 or not ((self.used > 127) & (self.used < WHITE)).any():
            return False
        is_grey = (self.values > _NOISE) & (self.values < WHITE - _NOISE)
        inner, (height, width) = self.values[2:-2, 2:-2], self.values.shape
        is_flat = is_grey[2:-2, 2:-2]
        for down, across in ((0, 0), (0, 4), (4, 0), (4, 4), (1, 2), (2, 1)) if inner.size else ():
            is_flat = is_flat & (self.values[down : height - 4 + down, across : width - 4 + across] == inner)
        return bool(is_grey.mean() < 0.5 and is_flat.sum() <= is_grey.sum() / 20)

    def relabelled(self, labels: Sequence[int]) -> EncodedImage:
        """A PNG with these in place of `used`."""
        new = np.array(labels, np.uint8 if max(labels) <= VOID else np.uint16)
        if self.values.dtype == np.uint8:
            table = np.zeros(256, new.dtype)
            table[self.used] = new
            ids = table[self.values]
        else:
            ids = new[np.searchsorted(self.used, self.values)]
        file = io.BytesIO()
        Image.fromarray(ids).save(file, "PNG", compress_level=1)
        return EncodedImage(file.getvalue())


class _Look(NamedTuple):
    """What is kept of a map that was looked at."""

    url: str
    colors: dict[int, tuple[int, ...]]  # by stored value
    is_colored: bool
    has_palette: bool
    is_black_and_white: bool
    is_lossy: bool


class LabelReader:
    """Gives a set's maps as class numbers. How is decided once, from maps all over the set.

    Attributes:
        way: "stored", "binary" for black and white, or "values" or "colors" by the table.
        examples: The stored values of some of the maps, by their URLs.
    """

    def __init__(self, table: ClassTable | None, urls: Sequence[str], each: Callable[..., list[Any]]) -> None:
        self.table, self.way = table, "stored"
        self.file = table and table.url
        self.examples: dict[str, set[int]] = {}
        if table and table.codes and (table.url is None or not table.has_colors):
            self.way = "colors" if table.has_colors else "values"
            if table.codes in ([(0,), (WHITE,)], [(0,) * 3, (WHITE,) * 3], [(WHITE,), (0,)]):
                self.way = "binary"
        elif not table or table.url or len(table.names) <= 2:
            looks = _survey(urls, each)
            self.examples = {look.url: set(look.colors) for look in looks[:_ROUND]}
            self._decide(looks)

    @property
    def classes(self) -> list[str] | None:
        return self.table.names if self.table else None

    def settings(self) -> tuple[Any, ...]:
        return self.way, self.table and self.table.codes

    def _decide(self, looks: list[_Look]) -> None:
        table = self.table
        values = {value for look in looks for value in look.colors}
        colors = {color for look in looks for color in look.colors.values()}
        if table and table.url and table.has_colors:
            shows_colors = any(look.is_colored or look.has_palette for look in looks)
            is_cvat = "labelmap" in remote.redact(table.url).lower().rpartition("/")[2]
            full = table.background_first() if is_cvat else table
            if len(set(full.codes)) < len(set(table.codes)) + len(full.names) - len(table.names):
                full = table  # black is one of its classes
            if shows_colors or (colors <= set(full.codes) and values - {0}):
                self.table, self.way = full, "colors"
                return
            self.table = table = table if len(full.names) == len(table.names) else full
        palettes = {pair for look in looks if look.has_palette for pair in look.colors.items()}
        has_own_palettes = len(palettes) > len(dict(palettes))  # so an index means nothing
        is_binary = all(look.is_black_and_white or _is_blank(look) for look in looks)
        is_binary = is_binary and any(not _is_blank(look) for look in looks)
        if is_binary or (has_own_palettes and colors == {(0,) * 3, (WHITE,) * 3}):
            if table and len(table.names) != 2:
                cause = f"the label maps are black and white, but there are {len(table.names)} classes"
                raise _unclear(cause, table.url or looks[0].url)
            self.table = ClassTable(self.classes or [BACKGROUND, "foreground"], [(0,), (WHITE,)])
            self.way = "binary"
        elif table is None or table.url:
            _check_stored(looks, table, has_own_palettes)

    def read(self, data: bytes, url: str) -> EncodedImage | np.ndarray:
        try:
            value = opened(data)
            if self.way == "stored":
                return value
            pixels = Pixels.of(value)
            labels = self._sides(pixels) if self.way == "binary" else self._listed(pixels)
            return (
                value if labels == pixels.used.tolist() and not pixels.is_lossy else pixels.relabelled(labels)
            )
        except DataError as error:
            error.file = remote.redact(url)
            raise

    def _sides(self, pixels: Pixels) -> list[int]:
        assert self.table
        levels = [max(color) for color in pixels.colors()]
        is_faint = pixels.used[-1] <= _NOISE and pixels.is_lossy
        if pixels.is_black_and_white() or is_faint:
            levels = levels if pixels.is_bilevel else pixels.used.tolist()
        elif pixels.palette is None or not set(pixels.colors()) <= {(0,) * 3, (WHITE,) * 3}:
            raise Unskippable(
                f"the label maps are read as black and white, but this one holds {_shown(pixels)}",
                fix="correct it; or list every class with its value, as in " + _AS_VOID,
            )
        if pixels.palette is not None and set(pixels.colors()) <= {(0,) * 3, (WHITE,) * 3}:
            levels = [color[0] for color in pixels.colors()]
        white = int(self.table.codes[1][0] == WHITE)
        return [white if level > 127 else 1 - white for level in levels]

    def _listed(self, pixels: Pixels) -> list[int]:
        assert self.table
        codes, used = self.table.codes, pixels.used.tolist()
        by_color = self.way == "colors" or pixels.is_colored
        labels = []
        for value, code in zip(used, pixels.colors() if by_color else zip(used), strict=True):
            places = [label for label, own in enumerate(codes) if own == code]
            if pixels.palette is not None and value in places:  # two classes may have one colour
                places = [value]
            if not places and value == VOID and not (by_color and pixels.palette is None):
                places = [VOID]
            if len(places) != 1:
                kind = f"the colour {list(code)}" if by_color else f"the value {value}"
                where = remote.redact(self.table.url) if self.table.url else "classes="
                fix = "give each class its own there" if places else "add it there"
                if pixels.palette is not None:
                    fix += "; or pass the names as a list, classes=[...], to take the palette's indices"
                elif not places:
                    fix += ". If it comes from JPEG or smoothing, export the maps again as PNG without that"
                cause = f"the label map holds {kind}, which {len(places) or 'no'} classes have in {where}"
                raise DataError(cause, fix=fix)
            labels.append(places[0])
        return labels


def _is_blank(look: _Look) -> bool:
    return set(look.colors) == {0} and not (look.has_palette and any(look.colors[0]))


def _shown(pixels: Pixels) -> str:
    return "colours" if pixels.is_colored else f"the values {pixels.used.tolist()!s:.80}"


def _look(url: str) -> _Look | None:
    try:
        data = remote.read_bytes(url)
        pixels = Pixels.of(opened(data))
    except Unskippable:
        raise
    except DataError:  # left to its own sample, which may be skipped
        return None
    colors = dict(zip(pixels.used.tolist()[:1024], pixels.colors(), strict=False))
    has_palette = pixels.palette is not None
    return _Look(url, colors, pixels.is_colored, has_palette, pixels.is_black_and_white(), pixels.is_lossy)


def _survey(urls: Sequence[str], each: Callable[..., list[Any]]) -> list[_Look]:
    """Goes on while the maps are blank or black and white, which one with a class number would overrule."""
    looks: list[_Look] = []
    filled = 0
    for positions in spread(len(urls)):
        new = [look for look in each(_look, [urls[at] for at in positions]) if look]
        looks += new
        filled += sum(not _is_blank(look) for look in new)
        if filled >= MOST_LOOKED_AT or not all(look.is_black_and_white for look in new):
            break
    return looks


def _check_stored(looks: list[_Look], table: ClassTable | None, has_own_palettes: bool) -> None:
    """Refuses maps whose stored values cannot be the classes."""
    for look in looks:
        file = remote.redact(look.url)
        if look.is_lossy and not _is_blank(look):
            fix = (
                "export the maps as PNG; or pass the names as a list, classes=[...], to take them as they are"
            )
            raise Unskippable("the label map is a JPEG, which blends its classes", file=file, fix=fix)
        if look.is_colored or has_own_palettes:
            colors = sorted({color for look in looks for color in look.colors.values()})
            example = {f"class {label}": list(color) for label, color in enumerate(colors[:32])}
            cause = "the label maps hold colours, and no table says which class each is"
            raise Unskippable(cause, file=file, fix=f"name them all, as in classes={example}")
        if table and (beyond := [value for value in look.colors if len(table.names) <= value != VOID]):
            raise Unskippable(
                f"the label map holds {beyond[0]}, but {remote.redact(table.url or '')} has only "
                f"{len(table.names)} classes",
                file=file,
                fix="list them all there, starting with that of 0; or pass classes={name: value, ...}",
            )
    kinds = [set(look.colors) - {0} for look in looks]
    if kinds.count({WHITE}) > 1 and all(kind in ({1}, {WHITE}, set()) for kind in kinds):
        fix = f"save them all alike; or pass {_AS_VOID} if 255 is void"
        file = remote.redact(looks[kinds.index({WHITE})].url)
        raise Unskippable("some label maps hold 0 and 1, and others 0 and 255", file=file, fix=fix)


def _unclear(cause: str, url: str) -> DataError:
    fix = f"pass {_AS_TWO} if white is a class, or {_AS_VOID} if it is void"
    return Unskippable(cause, file=remote.redact(url), fix=fix)
