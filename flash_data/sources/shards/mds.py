"""`MDS`: the shards of Mosaic Streaming.

A shard holds a count, each sample's offset, and the samples. A sample holds the sizes of its columns of
variable size, and then all its values. `index.json` lists the shards and their columns.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from flash_data.codecs.text import parse_json
from flash_data.core.image import EncodedImage
from flash_data.core.info import Info
from flash_data.core.reader import Shard
from flash_data.errors import DataError
from flash_data.io.patterns import Urls
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import redact
from flash_data.sources.derived.mapped import WithExif
from flash_data.sources.paths import Probe
from flash_data.sources.shards.records import FilePart, RecordFiles, refuse_split_folders, take
from flash_data.sources.split_names import refuse_several_splits

Layout = tuple[tuple[str, str, int | None], ...]  # each column's name, encoding and fixed size
_INDEX = re.compile(r"(^|[/\\])index\.json(?=$|\?|::)")
_COMPRESSIONS = {None: None, "br": "brotli", "bz2": "bzip2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
# By their codes in an array's header: the number of bits, plus 1 if signed or 2 if float.
_DTYPES = {
    bits + code: f"{kind}{bits}"
    for code, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)[code // 2 :]
}
_FILES = ("jpeg", "png")
_GIVE_FOLDER = "give the folder that holds index.json, or a glob such as data/*/index.json"
_AGAIN = "copy or write the shard again"


class _ListedShard(NamedTuple):
    file: Shard
    compression: str | None
    unpacked_size: int
    layout: Layout


class MDS(RecordFiles):
    """Samples from the shards that Mosaic Streaming's `MDSWriter` writes, compressed or not.

    A sample is a dict of its columns, `__url__` and `__key__`, which is its number in the data set. JPEG and
    PNG columns give an `EncodedImage`.

    Args:
        path: The path or URL of the folder that holds `index.json`. For several, a list of folders, or a glob
            or brace pattern for their `index.json` files.
        columns: The columns to read. By default all.
        classes: Class names by label.
        exif: False keeps the stored pixels. By default a photo is upright, as its EXIF orientation says, but
            a turned one with boxes or a label map is refused until True or False says which they lie on.
        storage_options: As `WebDataset` takes them.
        shard_cache: A folder that keeps copies of remote shards. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.

    Raises:
        DataError: An index is missing or damaged, or a column to be read is pickled.
    """

    can_cut = on_threads = True
    _unpacked_sizes: list[int] | None = None  # as in a source that an earlier release pickled

    def __init__(
        self,
        path: str | Sequence[str | Path] | Path,
        *,
        columns: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        exif: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        shard_cache: str | Path | None = None,
        shard_cache_bytes: int | None = None,
    ) -> None:
        if isinstance(columns, str):
            columns = [columns]
        self._columns = None if columns is None else list(columns)
        self._exif = exif
        found = [each for place in _folders(path, storage_options) for each in self._listed_in(*place)]
        files = [shard.file for shard in found]
        self._stored = [(shard.file.size, shard.compression) for shard in found]
        self._unpacked_sizes = [shard.unpacked_size for shard in found]
        self._layouts = [shard.layout for shard in found]
        self._firsts = list(accumulate((file.samples or 0 for file in files), initial=0))
        super().__init__(
            files,
            classes=classes,
            storage_options=storage_options,
            shard_cache=shard_cache,
            shard_cache_bytes=shard_cache_bytes,
        )

    def make_info(self) -> Info:
        # Mosaic's own converters call an image "x", and its class or label map "y".
        kinds = {name: encoding for layout in self._layouts[:1] for name, encoding, _ in layout}
        roles: dict[str, Any] = {"class": "label"} if "class" in kinds else {}
        if kinds.get("x") in (*_FILES, "pil", "bytes") and "y" in kinds:
            roles |= {"x": "image", "y": "mask" if kinds["y"] in ("png", "pil") else "label"}
        return Info(classes=self.classes, roles=roles)

    def compression(self, number: int, head: bytes) -> str | None:
        return self._stored[number][1]

    def unpacked_size(self, number: int) -> int | None:
        return self._unpacked_sizes[number] if self._unpacked_sizes else None

    def record_sizes(self, file: BinaryIO, part: FilePart) -> Iterator[int]:
        if count := self._count(part.number):
            yield (self.unpacked_size(part.number) or part.size or 0) // count

    def key(self, number: int, position: int) -> str:
        return str(self._firsts[number] + position)

    def records(self, file: BinaryIO, part: FilePart) -> Iterator[tuple[int, bytes]]:
        size, _ = self._stored[part.number]
        count = self._count(part.number)
        if part.size not in (None, size):
            raise DataError(f"it has {part.size} bytes, but index.json says {size}", fix=_AGAIN)
        first, stop = (count * bound // part.parts for bound in (part.part, part.part + 1))
        first = first if part.start is None else part.start
        part.read_to(4 * (stop + 2))
        if not first and (found := int.from_bytes(_take(file, 4), "little")) != count:
            raise DataError(f"it has {found} samples, but index.json says {count}", fix=_AGAIN)
        file.seek(4 + 4 * first)
        offsets = np.frombuffer(_take(file, 4 * (stop - first + 1)), "<u4")
        beyond = offsets[-1] > (self.unpacked_size(part.number) or offsets[-1])
        if beyond or offsets[0] < 4 * (count + 2) or (offsets[1:] < offsets[:-1]).any():
            raise DataError("its table of offsets is damaged", fix=_AGAIN)
        part.read_to(int(offsets[-1]))
        file.seek(int(offsets[0]))
        for position, length in enumerate(map(int, np.diff(offsets)), first):
            yield position, _take(file, length)
        if stop == count and file.read(1):  # this also reaches the compression's checksum
            raise DataError("it goes on after its last sample", fix=_AGAIN)

    def parse(self, data: bytes, number: int) -> dict[str, Any]:
        layout, sample = self._layouts[number], {}
        at = 0
        end = 4 * sum(size is None for _, _, size in layout)
        for name, encoding, size in layout:
            if size is None:
                size = int.from_bytes(data[at : at + 4], "little")
                at += 4
            start, end = end, end + size
            if end <= len(data) and (self._columns is None or name in self._columns):
                try:
                    sample[name] = _decoder(encoding, self._exif)(data[start:end])
                except (ValueError, ArithmeticError, LookupError, struct.error, DataError) as error:
                    cause = getattr(error, "cause", error)
                    raise DataError(f"column {name!r} is no {encoding} ({cause})", fix=_AGAIN) from None
        if end != len(data):
            raise DataError(f"it has {len(data)} bytes, but its columns add up to {end}", fix=_AGAIN)
        return sample

    def _count(self, number: int) -> int:
        return self._firsts[number + 1] - self._firsts[number]

    def _listed_in(self, folder: Probe, is_folder: bool) -> list[_ListedShard]:
        url = folder.url_of("index.json")
        try:
            index = parse_json(folder.read(url).decode("utf-8-sig"))
            if index["version"] != 2:
                raise DataError(f"it has version {index['version']!r}, not 2", fix="write it with MDSWriter")
            checked = functools.cache(self._checked)  # shards then share one layout
            shards = [_described(folder, shard, checked) for shard in index["shards"]]
            names = [shard["raw_data"]["basename"] for shard in index["shards"]]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is not an index of MDS shards ({type(error).__name__}: {error})"
            raise DataError(cause, file=redact(url), fix="copy or write it again") from None
        except DataError as error:
            error.file = error.file or redact(url)
            if isinstance(error, Unavailable) and error.status == 404:
                refuse_split_folders(folder)
                error.fix = _GIVE_FOLDER
            raise
        if is_folder:  # Mosaic's merge_index joins the indexes of all subfolders
            refuse_several_splits(names, folder.urls[0])
        return shards

    def _checked(self, layout: Layout) -> Layout:
        encodings = {name: encoding for name, encoding, _ in layout}
        for name in encodings if self._columns is None else self._columns:
            if name not in encodings:
                raise DataError(f"there is no column {name!r}", fix=f"choose from {', '.join(encodings)}")
            readable = [other for other in encodings if other != name and encodings[other] != "pkl"]
            fix = f"leave it out with columns={readable}"
            if encodings[name] == "pkl":
                cause = f"column {name!r} is pickled, and reading a pickle can run any code"
                raise DataError(cause, fix=f"{fix}, or write it as json, ndarray or bytes")
            try:
                _decoder(encodings[name], self._exif)
            except (KeyError, ValueError):
                cause = f"column {name!r} has the unknown encoding {encodings[name]!r}"
                raise DataError(cause, fix=fix) from None
        return layout


def _folders(path: Urls, options: dict[str, Any] | None) -> Iterator[tuple[Probe, bool]]:
    """Each folder, and whether it was given as one, and not by its index."""
    for url in Probe(path).urls:
        named = Probe(url, storage_options=options).files if _INDEX.search(url) else [url]
        for folder in (Probe(_INDEX.sub(r"\1", name) or ".", storage_options=options) for name in named):
            if folder.folder is None:
                raise DataError("no such folder", file=redact(url), fix=_GIVE_FOLDER)
            yield folder, not _INDEX.search(url)


def _described(folder: Probe, shard: dict[str, Any], checked: Callable[[Layout], Layout]) -> _ListedShard:
    if shard["format"] != "mds":
        raise DataError(f"its shards are {shard['format']}, not MDS", fix="write them with MDSWriter")
    stored, compression = shard["raw_data"], None
    # In the folder that Mosaic downloads to, it unpacks each shard and deletes the original.
    if shard["compression"] and not os.path.isfile(folder.url_of(stored["basename"])):
        stored = shard["zip_data"]
        compression = _COMPRESSIONS[shard["compression"].partition(":")[0]]
    unpacked, count = shard["raw_data"]["bytes"], shard["samples"]
    fixed = [size for size in shard["column_sizes"] if size is not None]
    numbers = [stored["bytes"], unpacked, count, *fixed]
    if not all(type(number) is int and 0 <= number < 1 << 32 for number in numbers):
        raise ValueError(f"the sizes {numbers} cannot be")
    if 4 * (count + 2) > unpacked:
        raise ValueError(f"{count} samples do not fit in {unpacked} bytes")
    if not all(isinstance(name, str) for name in shard["column_names"]):
        raise ValueError("a column's name is not text")
    layout = zip(shard["column_names"], shard["column_encodings"], shard["column_sizes"], strict=True)
    file = Shard(folder.url_of(stored["basename"]), stored["bytes"], samples=count)
    return _ListedShard(file, compression, unpacked, checked(tuple(layout)))


def _take(file: BinaryIO, size: int) -> bytes:
    if len(data := take(file, size)) < size:
        raise DataError("the shard is cut short", fix=_AGAIN)
    return data


@functools.cache
def _decoder(encoding: str, exif: bool | None) -> Callable[[bytes], Any]:
    kind, *details = encoding.split(":")
    if kind == "ndarray":
        dtype = {name: np.dtype(name) for name in _DTYPES.values()}[details[0]] if details else None
        shape = tuple(map(int, details[1].split(","))) if details[1:] else None
        return functools.partial(_array, dtype=dtype, shape=shape)
    if encoding in _DTYPES.values():
        return lambda data: np.frombuffer(data, encoding).reshape(())[()]
    image = functools.partial(EncodedImage, exif=exif)
    decoders: dict[str, Callable[[bytes], Any]] = {
        "bytes": bytes if exif is None else WithExif(exif),  # which may be an image file
        "str": bytes.decode,
        "int": lambda data: struct.unpack("<q", data)[0],
        "json": lambda data: parse_json(data.decode()),
        "str_int": int,
        "str_float": float,
        "str_decimal": lambda data: Decimal(data.decode()),
        "pil": _pixels,
        "list[pil]": lambda data: list(map(_pixels, _items(data, 4))),
        **dict.fromkeys(_FILES, image),
        **dict.fromkeys(("list[jpeg]", "list[png]"), lambda data: list(map(image, _items(data, 4)))),
        **dict.fromkeys(("jpeg_array", "jpegarray"), lambda data: list(map(image, _items(data, 0)))),
    }
    return decoders[encoding]


def _array(data: bytes, dtype: Any, shape: Any) -> np.ndarray:
    """What the encoding does not state comes first: the dtype, then the rank and width of the dimensions."""
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        shape = np.frombuffer(data, f"<u{1 << data[at] % 4}", data[at] // 4, at + 1)
        at += 1 + shape.nbytes
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _pixels(data: bytes) -> Image.Image:
    width, height, length = struct.unpack_from("<III", data)
    mode = data[12 : 12 + length].decode()
    if max(width, 1) * max(height, 1) > len(data) * (8 if mode == "1" else 1):
        raise ValueError(f"too few bytes for {width}x{height} pixels")
    return Image.frombytes(mode, (width, height), data[12 + length :])


def _items(data: bytes, at: int) -> list[bytes]:
    (count,) = struct.unpack_from("<I", data, at)
    ends = list(accumulate(struct.unpack_from(f"<{count}I", data, at + 4), initial=at + 4 + 4 * count))
    if ends[-1] != len(data):
        raise ValueError("its items' sizes do not add up")
    return [data[start:end] for start, end in pairwise(ends)]
