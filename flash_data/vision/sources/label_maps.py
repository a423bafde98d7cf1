"""What the pixels of a set's label maps stand for: class numbers, black and white, or a table's colours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.tar.fields import column_decoder
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError, Unskippable
from flash_data.io import remote
from flash_data.io.transfer import Outage
from flash_data.io.urls import basename
from flash_data.vision.sources.class_tables import BACKGROUND, BLACK, ClassTable
from flash_data.vision.sources.pixels import NOISE, VOID, WHITE, Pixels

MOST_LOOKED_AT = 256  # maps that are not blank
_ROUND = 16
_MOST_COLORS = 1024
_TWO_TONES = {BLACK, (WHITE,) * 3}
_WHITE_IS_A_CLASS = 'classes={"background": 0, "object": 255}'
_WHITE_IS_VOID = 'classes={"background": 0, "object": 1}'


def opened(data: bytes, exif: bool | None = None) -> EncodedImage | np.ndarray:
    if data.startswith(b"\x93NUMPY"):
        return column_decoder("npy", {})([data])[0]
    return EncodedImage(data, exif=exif)


def spread(count: int) -> Iterator[list[int]]:
    """All positions, in rounds that each come from all over the set."""
    rounds = -(-count // _ROUND)
    order = np.roll(np.arange(count), 1)
    return (order[start::rounds].tolist() for start in range(rounds))


class _Look(NamedTuple):
    """What is kept of a map that was looked at."""

    url: str
    colors: dict[int, tuple[int, ...]]  # by stored value
    is_colored: bool
    has_palette: bool
    is_black_and_white: bool
    is_lossy: bool

    @property
    def is_blank(self) -> bool:
        return self.colors.keys() == {0}


class LabelReader:
    """Gives a set's maps as class numbers. How is decided once, by its table and by maps from all over it.

    Attributes:
        file: The table's URL.
        examples: The stored values of some of the maps, by their URLs.
    """

    def __init__(self, table: ClassTable | None, urls: Sequence[str], each: Callable[..., list[Any]]) -> None:
        self.file = table.url if table else None
        self.examples: dict[str, set[int]] = {}
        self._table = table or ClassTable([], [])
        self._is_stated = bool(self._table.codes) and not (self.file and self._table.has_colors)
        if not self._is_stated and (self.file or len(self._table.names) <= 2):
            looks = _survey(urls, each)
            self.examples = dict([(look.url, set(look.colors)) for look in looks if not look.is_blank][:8])
            self._table = _decided(self._table, looks)

    @property
    def classes(self) -> list[str] | None:
        return self._table.names or None

    @property
    def codes(self) -> list[tuple[int, ...]]:
        """What stands for each class, unless that is its number."""
        return self._table.codes

    def read(self, data: bytes, url: str) -> EncodedImage | np.ndarray:
        try:
            if not self.codes:
                return opened(data)
            pixels = Pixels(opened(data))
            return pixels.relabelled(
                self._tones(pixels) if _is_two_tones(self.codes) else self._listed(pixels)
            )
        except DataError as error:
            error.file = remote.redact(url)
            raise

    def _tones(self, pixels: Pixels) -> list[int]:
        colors = pixels.colors()
        if set(colors) <= _TWO_TONES and len(set(colors)) == len(colors):
            levels = [color[0] for color in colors]
        elif pixels.is_black_and_white():
            levels = pixels.used
        elif pixels.used in ([1], [0, 1]) and self._is_stated:  # as other files of such a set may have it
            levels = [level * WHITE for level in pixels.used]
        else:
            found = "colours" if pixels.is_colored else f"the values {pixels.used!s:.80}"
            raise (DataError if self._is_stated else Unskippable)(
                f"the label maps are read as black and white, but this one holds {found}",
                fix=f"correct it; or if 255 is void, list each class with its value, as in {_WHITE_IS_VOID}",
            )
        white = int(self.codes[1][0] == WHITE)
        return [white if level > 127 else 1 - white for level in levels]

    def _listed(self, pixels: Pixels) -> list[int]:
        by_color = self._table.has_colors or pixels.is_colored
        has_palette = pixels.palette is not None
        labels = []
        for value, color in zip(pixels.used, pixels.colors(), strict=True):
            code = color if by_color else (value,)
            places = [label for label, own in enumerate(self.codes) if own == code]
            if has_palette and value in places:  # two classes may have one colour
                places = [value]
            elif value == VOID and (has_palette or not by_color) and (not places or code == BLACK):
                places = [VOID]
            if len(places) != 1:
                raise self._unlisted(code, len(places), has_palette)
            labels.append(places[0])
        return labels

    def _unlisted(self, code: tuple[int, ...], count: int, has_palette: bool) -> DataError:
        found = f"the colour {list(code)}" if len(code) == 3 else f"the value {code[0]}"
        table = remote.redact(self.file) if self.file else "classes="
        fix = "give each class its own there" if count else "add it there"
        if has_palette:
            fix += "; or pass the names as a list, classes=[...], to take the palette's indices"
        elif not count:
            fix += "; or if it comes from JPEG or smoothing, export the maps as PNG without that"
        return DataError(
            f"the label map holds {found}, which {count or 'no'} classes have in {table}", fix=fix
        )


def _is_two_tones(codes: Sequence[tuple[int, ...]]) -> bool:
    return len(codes) == 2 and set(codes) in (_TWO_TONES, {(0,), (WHITE,)})


def _look(url: str) -> _Look | None:
    try:
        pixels = Pixels(opened(remote.read_bytes(url)))
    except (Outage, Unskippable):  # another rank might get the file, and decide otherwise
        raise
    except DataError:  # left to its own sample, which may be skipped
        return None
    colors = dict(zip(pixels.used[:_MOST_COLORS], pixels.colors(), strict=False))
    is_black_and_white = pixels.is_black_and_white() and not pixels.has_voc_void()
    has_palette = pixels.palette is not None
    return _Look(url, colors, pixels.is_colored, has_palette, is_black_and_white, pixels.is_lossy)


def _survey(urls: Sequence[str], each: Callable[..., list[Any]]) -> list[_Look]:
    """Goes on while the maps are blank or black and white, since one with a class number overrules those."""
    looks: list[_Look] = []
    filled = 0
    for positions in spread(len(urls)):
        new = [look for look in each(_look, [urls[at] for at in positions]) if look]
        looks += new
        filled += sum(not look.is_blank for look in new)
        if filled >= MOST_LOOKED_AT or not all(look.is_black_and_white for look in new):
            break
    return looks


def _decided(table: ClassTable, looks: list[_Look]) -> ClassTable:
    """The table by which to read the maps. It has no codes if their stored values are the classes."""
    colors = {color for look in looks for color in look.colors.values()}
    is_cvat = basename(table.url or "").lower() == "labelmap.txt"
    if is_cvat and table.background is None and BLACK not in table.codes:
        table = table.background_first()
    if table.has_colors and (colors <= set(table.codes) or any(x.is_colored or x.has_palette for x in looks)):
        return table.background_first() if is_cvat and table.background else table

    indexed = {pair for look in looks if look.has_palette for pair in look.colors.items()}
    has_own_palettes = len(indexed) > len(dict(indexed))  # so an index means nothing
    has_white = any(
        max(look.colors) >= WHITE - NOISE or (WHITE,) * 3 in look.colors.values() for look in looks
    )
    is_binary = has_white and all(look.is_black_and_white for look in looks)
    if is_binary or (colors == _TWO_TONES and (has_own_palettes or (0, (WHITE,) * 3) in indexed)):
        names = table.names or [BACKGROUND, "foreground"]
        if len(names) != 2:
            raise _unclear(
                f"the label maps are black and white, but there are {len(names)} classes", looks[0]
            )
        tones: list[tuple[int, ...]] = [(WHITE,), (0,)] if table.background else [(0,), (WHITE,)]
        return ClassTable(names, table.codes if _is_two_tones(table.codes) else tones, table.url)
    if not table.is_given:
        _check_stored(table, looks, has_own_palettes)
    return table._replace(codes=[])


def _check_stored(table: ClassTable, looks: list[_Look], has_own_palettes: bool) -> None:
    """Refuses maps whose stored values cannot be the classes."""
    filled = [look for look in looks if not look.is_blank]
    odd = [look for look in filled if not look.is_black_and_white]
    white = [look for look in filled if look.is_black_and_white and max(look.colors) >= WHITE - NOISE]
    is_smoothed = len(white) > len(odd) > 0 and any(len(look.colors) > 2 for look in white)
    if is_smoothed or (len(white) > 1 and odd and all(look.colors.keys() <= {0, 1} for look in odd)):
        raise _unclear(
            f"some label maps are black and white, but this has {list(odd[0].colors)!s:.80}", odd[0]
        )
    for look in looks if has_own_palettes else filled:
        if look.is_lossy:
            cause = "the label map is a JPEG, which blends its classes"
            fix = (
                "export the maps as PNG; or pass the names as a list, classes=[...], to take them as they are"
            )
        elif look.is_colored or has_own_palettes:
            colors = sorted({color for look in looks for color in look.colors.values()})
            example = {f"class {label}": list(color) for label, color in enumerate(colors[:32])}
            cause = "the label maps hold colours, and no table says which class each is"
            fix = f"name them all for fd.vision.Paired or Voc, as in classes={example}"
        elif table.url and (beyond := [value for value in look.colors if len(table.names) <= value != VOID]):
            count, file = len(table.names), remote.redact(table.url)
            cause = f"the label map holds {beyond[0]}, but {file} has only {count} classes"
            fix = "list them all there, starting with that of 0; or pass classes={name: value, ...}"
        else:
            continue
        raise Unskippable(cause, file=remote.redact(look.url), fix=fix)


def _unclear(cause: str, look: _Look) -> DataError:
    fix = f"pass {_WHITE_IS_A_CLASS} if white is a class, or {_WHITE_IS_VOID} if it is void"
    return Unskippable(cause, file=remote.redact(look.url), fix=fix)
