"""`WebDataset`: samples from tar shards."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

from flash_data.codecs.tar import fields
from flash_data.codecs.tar.samples import Kind, Record, column, field_parts
from flash_data.codecs.tar.shard import (
    HEAD_BYTES,
    Reading,
    Settings,
    ShardFile,
    ShardMap,
    ShardReader,
    TarCursor,
    TarCut,
    looks_like_tar,
)
from flash_data.core.batch import Batch
from flash_data.core.image import EncodedImage
from flash_data.core.reader import Chunk, Epoch, Location, Shard, Spread
from flash_data.errors import DataError
from flash_data.io import local, patterns, remote
from flash_data.io.patterns import File
from flash_data.io.shard_cache import cache_for
from flash_data.io.transfer import Changed, changed
from flash_data.io.transports import FileInfo
from flash_data.io.urls import basename, is_local, is_pipe, redact
from flash_data.sources.base import checked_classes, checked_length
from flash_data.sources.shards import counts
from flash_data.sources.shards.records import (
    COMPANION_NAME,
    FileLook,
    RecordFiles,
    RecordReader,
    RecordStorage,
    find_shards,
    reads_in_steps,
)
from flash_data.support.locks import Lock

SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_SNIFFED_FILES = 16
_LANES_OF_COMMANDS = 16
SMALL_REMOTE_BYTES = 16 << 20
_looking = [Lock() for _ in range(64)]


class WebDataset(RecordFiles):
    """Samples from tar shards, in which adjacent files with the same name before the dot form one sample.

    A sample is a dict of `__key__`, `__url__` and one field for each lower-cased extension. `cls` is an int,
    `json` an object, `txt` a str, `npy` an array and an image an `EncodedImage`. Unknown kinds stay bytes.

    Args:
        urls: A path or URL, a folder, a glob, a brace pattern such as `train-{000..127}.tar`, a command such
            as `pipe:curl -sf https://host/train-{000..127}.tar`, or a list of those.
        length: The number of samples. By default it comes from an index file, or stays unknown.
        classes: Class names by label. A `cls` member may then hold a name instead of a number. By default
            those that `DatasetWriter` has noted in the shards.
        exif: False keeps the stored pixels. By default a photo is upright, as its EXIF orientation says, but
            a turned one with boxes or a label map is refused until True or False says which they lie on.
        dots: Where a name with several dots is cut. "field": at the first, so `a.seg.png` is the field
            `seg.png` of `a`. "key": at the last, so `a.1.jpg` is the field `jpg` of `a.1`.
            "auto": at the first, but names that could be meant either way are refused.
        raw: Fields to leave as bytes.
        storage_options: `timeout` and `retries`; for HTTP `headers`; otherwise what the URL's fsspec file
            system takes, such as `endpoint_url` or `anon`.
        shard_cache: A folder that keeps copies of remote shards. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.
    """

    can_cut = on_threads = True

    def __init__(
        self,
        urls: str | Sequence[str | Path] | Path,
        *,
        length: int | None = None,
        classes: Sequence[str] | None = None,
        exif: bool | None = None,
        dots: Literal["auto", "field", "key"] = "auto",
        raw: Sequence[str] = (),
        storage_options: dict[str, Any] | None = None,
        shard_cache: str | Path | None = None,
        shard_cache_bytes: int | None = None,
    ) -> None:
        if dots not in ("auto", "field", "key"):
            raise ValueError(f'dots must be "auto", "field" or "key", not {dots!r}.')
        self.length = checked_length(length)
        if classes is not None:
            self.classes = checked_classes(classes)
        self._exif = exif
        self._raw = sorted(field.lower().lstrip(".") for field in ([raw] if isinstance(raw, str) else raw))
        cache = cache_for(shard_cache, shard_cache_bytes)
        # Listings give absolute paths and URLs, so only what the user wrote can begin with "pipe:".
        self._settings = Settings(dots, dict(storage_options or {}), cache, run_pipes=True)
        self._files = _shard_files(patterns.as_list(urls), self._settings)
        self._decoders: dict[str, fields.Column] = {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_decoders": {}}
        state.pop("_storage", None)  # what was seen of the files would be from another time
        return state

    @functools.cached_property
    def _storage(self) -> TarShards:  # type: ignore[override]
        return TarShards(self._files, self._settings)

    @functools.cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return counts.noted_classes([file.url for file in self._files], self._settings.options)

    def shards(self) -> Sequence[str]:
        """The shards' paths or URLs."""
        return [file.url for file in self._files]

    def decode(self, record: Record) -> dict[str, Any]:
        """The sample for a record."""
        name, key, names, *members = record
        sample = {"__key__": key, "__url__": name}
        for field, data in zip(names, members, strict=True):
            try:
                sample[field] = self._decoder(field)((data,))[0]
            except DataError as error:
                cause = f"field {field!r}: {error.cause}"
                raise DataError(cause, file=name, sample=key, fix=error.fix) from None
        return sample

    def make_reader(self) -> TarReader:
        return TarReader(self)

    def _decoder(self, field: str) -> fields.Column:
        if field not in self._decoders:
            is_raw = field in self._raw
            self._decoders[field] = list if is_raw else field_decoder(field, self._exif, self.classes or ())
        return self._decoders[field]

    @functools.cached_property
    def _counts(self) -> dict[str, counts.Stated] | None:
        return counts.known_counts(self._files, self._settings)


def field_decoder(field: str, exif: bool | None = None, classes: Sequence[str] = ()) -> fields.Column:
    """Decodes one member of many samples."""
    extension = field_parts(field)[1]
    image = EncodedImage if exif is None else functools.partial(EncodedImage, exif=exif)
    others = fields.column_decoder(extension, {name: label for label, name in enumerate(classes)})
    is_image, is_packed = extension in fields.IMAGES, field.endswith(".gz")

    def decode(column: Sequence[bytes]) -> list[Any]:
        if is_packed:
            column = list(map(fields.gunzip, column))
        return list(map(image, column)) if is_image else others(column)

    return decode


class TarShards(RecordStorage):
    """Keeps each shard's map. A local shard may be replaced between epochs, and then gets a new one."""

    def __init__(self, files: Sequence[File], settings: Settings) -> None:
        shards = [Shard(file.url, file.info.size) for file in files]
        states = {number: file.info for number, file in enumerate(files) if is_local(file.url)}
        super().__init__(shards, states, settings.options, settings.cache)
        self._settings, self.dots = settings, settings.dots
        self.maps: dict[int, ShardMap] = {}

    def map_of(self, number: int) -> ShardMap:
        if (found := self.maps.get(number)) is not None:
            return found
        with _looking[number % len(_looking)]:  # or the lanes of its parts would each ask the server
            if (found := self.maps.get(number)) is None:
                head, info, seeks = self.read_head(number, HEAD_BYTES, None)
                settings = self._settings
                shard = ShardFile(self._urls[number], info, settings.dots, settings.options, settings.cache)
                found = self.maps[number] = ShardMap(shard, head, seeks)
        return found

    def present_state(self, number: int, began: int) -> FileInfo | None:
        """That of a local file, which must not have changed since the epoch `began`."""
        if self._states.get(number, FileInfo()).size is None:
            return None
        info = local.stat(self._urls[number])
        if info != self._states[number]:
            if began <= int(info.version or 0) <= time.time_ns():
                raise changed(self._urls[number])
            self._states[number] = info
        if number in self.maps and self.maps[number].info != info:
            self.maps.pop(number, None)
        return info

    def are_small(self, info: FileInfo) -> bool:
        """Whether all the data's headers can be read before the first batch. `info` is one shard's."""
        size = info.size or 0
        total = max(size, self._listed_bytes or size * len(self.files))
        return total <= (counts.QUICK_LOOK_BYTES if self.local else SMALL_REMOTE_BYTES)

    @functools.cached_property
    def _listed_bytes(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def can_be_looked_at(self) -> bool:
        """The output of a command or of a named pipe can be read only once."""
        has_named_pipe = any(info.size is None for info in self._states.values())
        return not has_named_pipe and not any(map(is_pipe, self._urls))


class TarReader(RecordReader[WebDataset]):
    """Takes whole runs of records from the tar parser, which is quicker than `records` could be."""

    opens_early = True
    storage: TarShards

    def __init__(self, source: WebDataset, epoch: Epoch | None = None) -> None:
        super().__init__(source, epoch)
        self._began = time.time_ns()
        self._states: dict[int, FileInfo | None] = {}  # each file must stay as this epoch first found it

    @functools.cached_property
    def _cut(self) -> TarCut:
        cut = None if self.epoch is None else self.epoch.cut
        # A saved epoch with a bare number was cut under the stricter rule, and must keep its parts.
        return TarCut(**cut) if isinstance(cut, dict) else TarCut(cut or 1, alike_only=True)

    @property
    def parts(self) -> int:
        return self._cut.parts

    def spread_like(self, number: int) -> Spread:
        if not self.storage.can_be_looked_at():
            return Spread(_LANES_OF_COMMANDS)
        found = self.storage.map_of(number)
        look = FileLook(found.info, found.seeks, found.compression)
        spread = self.storage.spread_like(look, found.record_bytes, can_cut=True)
        return spread._replace(cut=spread.cut and {"parts": spread.cut})

    def read_part(self, number: int, part: int, epoch: Epoch, cursor: Any) -> Iterator[Chunk]:
        try:
            if (reading := self._reading(number, part, epoch)) is None:
                return
            start = TarCursor(*cursor) if cursor else None
            shard = ShardReader(self.source._files[number].url, self.source._settings, start, reading)
            try:
                if not self.storage.local:
                    self.storage.watched(shard)
                yield Chunk([], [])
                yield from starmap(Chunk, shard)
            finally:
                shard.close()
        except Changed:
            self.storage.maps.pop(number, None)  # the next epoch reads the new file
            raise

    def _reading(self, number: int, part: int, epoch: Epoch) -> Reading | None:
        """None for a part without samples."""
        tars = self.storage
        if number not in self._states:
            self._states[number] = tars.present_state(number, self._began)
        info, url = self._states[number], tars.files[number].name
        span: tuple[int, int | None] | None = (0, None)
        kinds: set[Kind] = set()
        if self.parts > 1:
            found = tars.map_of(number)
            if info not in (None, found.info):
                raise changed(url)
            span = found.span(part, self._cut, tars.are_small(found.info))
            info, kinds = found.info, found.kinds
        if part == 0 and info is not None and is_local(url) and tars.are_small(info):
            tars.map_of(number).check_grouping()
        if span is None:
            return None
        return Reading(span, info, epoch.buffer_bytes, reads_in_steps(epoch), kinds, epoch.by_reference)

    def check_count(self, number: int, cursor: Any, count: int) -> None:
        relied_on = vars(self.source).get("_counts") or {}
        stated = relied_on.get(self.storage.files[number].name)
        count += TarCursor(*cursor or ()).samples
        if stated is not None and count != stated.samples:
            raise DataError(
                f"the shard has {count} samples, but {stated.origin} says {stated.samples}, "
                "so len() was wrong",
                fix="run `flash-data index` on the shards",
            )

    def load(self, refs: Any) -> Sequence[Any]:
        refs = refs if type(refs) is list else list(refs)
        layouts = column(refs, 2) if type(self.source).decode is WebDataset.decode else []
        if len(layouts) > 1 and layouts.count(layouts[0]) == len(refs):
            with contextlib.suppress(DataError):  # one at a time, below, names the sample
                columns = {"__key__": column(refs, 1), "__url__": column(refs, 0)}
                for at, field in enumerate(layouts[0], 3):
                    columns[field] = self.source._decoder(field)(local.fetched(column(refs, at)))
                return Batch(columns, len(refs))
        return super().load(list(map(tuple, refs)))

    def count(self) -> int | None:
        source = self.source
        if source.length is not None or source._counts is None:
            return source.length
        return sum(source._counts[file.url].samples for file in self.source._files)

    def index(self, **how: Any) -> counts.Indexed:
        """Count the shards and write their index. Takes the options of `index_shards`."""
        vars(self.source).pop("_counts", None)
        return counts.index_shards(self.source._files, self.source._settings, **how)

    def locate(self, ref: Record) -> Location:
        return ref[0], ref[1]

    def fingerprint(self) -> str:
        return super().fingerprint() + (" dots in keys" if self.source._settings.dots == "key" else "")

    def cache_key(self) -> object:
        source = self.source
        listed = {
            number: file.info
            for number, file in enumerate(source._files)
            if is_pipe(file.url) or (file.info.version and not is_local(file.url))
        }
        own = None if type(source).decode is WebDataset.decode else type(source).decode
        settings = source._settings.dots == "key", source._exif, source._raw, source.classes
        return "WebDataset", self.storage.versions(listed), settings, own


def _shard_files(urls: list[str], settings: Settings) -> list[File]:
    files = []
    among = functools.partial(_shards_among, settings=settings)
    for shards, url in find_shards(urls, settings.options, among, "tar shards"):
        if shards[0].found_by != "name":
            _refuse_copies(shards, url)
        files += shards
    return files


def _refuse_copies(shards: list[File], given: str) -> None:
    """As `gzip -k` leaves them."""
    names = {redact(shard.url) for shard in shards}
    for name in names:
        stem = re.sub(r"(?<=\.tar)\.\w+$", "", re.sub(r"\.tgz$", ".tar", name))
        if stem != name and stem in names:
            raise DataError(
                f"{basename(name)!r} looks like a copy of {basename(stem)!r}, so samples would come twice",
                file=redact(given),
                fix="give a pattern that finds one of them, such as *.tar, or list the shards",
            )


def _shards_among(files: list[File], settings: Settings) -> list[File]:
    """Leaves out the other files that a glob or a folder brings along, such as indexes."""
    if not files or files[0].found_by == "name":
        return files
    others = [file for file in files if not COMPANION_NAME.search(basename(file.url))]
    if files[0].found_by == "glob":
        return others
    if named := [file for file in others if SHARD_NAME.search(basename(file.url))]:
        return named

    def is_tar(file: File) -> bool:
        return looks_like_tar(remote.read_bytes(file.url, 4096, options=settings.options))

    if not any(map(is_tar, others[:_SNIFFED_FILES])):
        return []
    return list(filter(is_tar, others)) if is_local(files[0].url) else others
