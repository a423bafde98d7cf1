"""`WebDataset`: samples from tar shards."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from flash_data.codecs.tar import fields
from flash_data.codecs.tar.index import Stated
from flash_data.codecs.tar.names import field_parts
from flash_data.codecs.tar.samples import Record
from flash_data.codecs.tar.shard import Settings, ShardReader, looks_like_tar
from flash_data.core.batch import Batch
from flash_data.core.image import EncodedImage
from flash_data.core.reader import Chunk, Epoch, Location, Shard, Spread
from flash_data.errors import DataError, Unkeyable
from flash_data.io import patterns, remote
from flash_data.io.patterns import File
from flash_data.io.shard_cache import cache_for
from flash_data.io.urls import basename, identity, is_local, is_pipe, redact
from flash_data.sources.base import ShardedSource, ShardedSourceReader, checked_classes, checked_length
from flash_data.sources.shards.counts import Indexed, index_shards, known_counts
from flash_data.sources.shards.parts import TarPass, TarShards
from flash_data.support.optional import built_in
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.sources.paths import Probe

_SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_COMPANION_NAME = re.compile(r"\.(idx|json|jsonl|parquet|txt|csv|md|ya?ml|md5|sha\d*|lock)$", re.IGNORECASE)
_SNIFFED_FILES = 16


@built_in
class WebDataset(ShardedSource):
    """Samples from tar shards, in which adjacent files with the same name before the dot form one sample.

    A sample is a dict of `__key__`, `__url__` and one field for each lower-cased extension. `cls` is an int,
    `json` an object, `txt` a str, `npy` an array and an image an `EncodedImage`. Unknown kinds stay bytes.

    Args:
        urls: A path or URL, a folder, a glob, a brace pattern such as `train-{000..127}.tar`, a command such
            as `pipe:curl -sf https://host/train-{000..127}.tar`, or a list of those.
        length: The number of samples. By default it comes from an index file, or stays unknown.
        classes: Class names by label. A `cls` member may then hold a name instead of a number.
        exif: True turns images as their EXIF orientation says, and False keeps the stored pixels. By
            default they are kept, but a turned photo with boxes or a label map is refused.
        dots: Where a name with several dots is cut. "field": at the first, so `a.seg.png` is the field
            `seg.png` of `a`. "key": at the last, so `a.1.jpg` is the field `jpg` of `a.1`.
            "auto": at the first, but names that could be meant either way are refused.
        raw: Fields to leave as bytes.
        storage_options: `timeout` and `retries`; for HTTP `headers`; otherwise what the URL's fsspec file
            system takes, such as `endpoint_url` or `anon`.
        shard_cache: A folder that keeps copies of remote shards. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.
    """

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
        self.length, self.classes = checked_length(length), checked_classes(classes)
        self._urls = patterns.as_list(urls)
        self._exif = exif
        self._raw = sorted(field.lower().lstrip(".") for field in ([raw] if isinstance(raw, str) else raw))
        cache = cache_for(shard_cache, shard_cache_bytes)
        # Listings give absolute paths and URLs, so only what the user wrote can begin with "pipe:".
        self._settings = Settings(dots, dict(storage_options or {}), cache, run_pipes=True)
        self._files = _shard_files(self._urls, self._settings)
        self._decoders: dict[str, fields.Column] = {}
        self._tars = TarShards(self._files, self._settings)

    def __repr__(self) -> str:
        more = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        return f"WebDataset({redact(self._files[0].url)!r}{more})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoders": {}}

    def shards(self) -> Sequence[str]:
        """The shards' paths or URLs."""
        return [file.url for file in self._files]

    def read(self, shard: str) -> Iterator[Record]:
        """The records of one of `shards()`."""
        for records, _, _ in ShardReader(self._listed[self._listed.index(shard)], self._settings):
            yield from records

    def decode(self, record: Record) -> dict[str, Any]:
        """The sample for a record."""
        name, key, names, *members = record
        sample = {"__key__": key, "__url__": name}
        for field, data in zip(names, members, strict=True):
            try:
                sample[field] = self._decoder(field)((data,))[0]
            except DataError as error:
                raise DataError(
                    f"field {field!r}: {error.cause}", file=name, sample=key, fix=error.fix
                ) from None
        return sample

    def make_reader(self) -> TarReader:
        return TarReader(self)

    def _decoder(self, field: str) -> fields.Column:
        if field not in self._decoders:
            self._decoders[field] = self._new_decoder(field)
        return self._decoders[field]

    def _new_decoder(self, field: str) -> fields.Column:
        extension = field_parts(field)[1]
        if field in self._raw:
            return list
        if extension in fields.IMAGES:
            image = EncodedImage if self._exif is None else functools.partial(EncodedImage, exif=self._exif)
            decode: fields.Column = lambda column: list(map(image, column))  # noqa: E731
        else:
            labels = {name: label for label, name in enumerate(self.classes or ())}
            decode = fields.column_decoder(extension, labels)
        return (lambda column: decode(list(map(fields.gunzip, column)))) if field.endswith(".gz") else decode

    @functools.cached_property
    def _counts(self) -> dict[str, Stated] | None:
        return known_counts(self._files, self._settings)


class _NoVersion:
    """In a cache key, makes a cache on disk ask for a name."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Unkeyable("a command's output, or a shard whose server tells no ETag or time")


class TarReader(ShardedSourceReader[WebDataset]):
    def __init__(self, source: WebDataset, epoch: Epoch | None = None) -> None:
        super().__init__(source)
        self._tars = source._tars
        self._pass = None if epoch is None else TarPass(source._tars, epoch)

    def load(self, refs: Any) -> Sequence[Any]:
        if type(self.source).decode is not WebDataset.decode or len(refs) < 2:
            return super().load(refs)
        layouts = [record[2] for record in refs]
        if layouts.count(layouts[0]) == len(refs):
            # Not zip, whose iterator for each record would keep the garbage collector busy.
            names, keys, _, *members = (list(map(itemgetter(at), refs)) for at in range(len(refs[0])))
            with contextlib.suppress(DataError):  # one at a time, below, names the sample
                columns = {"__key__": keys, "__url__": names}
                for field, column in zip(layouts[0], members, strict=True):
                    columns[field] = self.source._decoder(field)(column)
                return Batch(columns, len(refs))
        return super().load(refs)

    def spread(self) -> Spread:
        return self._tars.spread()

    def for_epoch(self, epoch: Epoch) -> TarReader:
        return TarReader(self.source, epoch)

    def has_steady_shards(self) -> bool:
        return True

    def shards(self) -> Sequence[Shard]:
        return self._tars.shards(None) if self._pass is None else self._pass.shards

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        counts = vars(self.source).get("_counts") or {}  # only those that have been relied on
        return (self._pass or TarPass(self._tars, Epoch())).chunks(index, cursor, counts)

    def toggle_sizes(self) -> None:
        self._tars.toggle_sizes()

    def count(self) -> int | None:
        source = self.source
        if source.length is not None or source._counts is None:
            return source.length
        return sum(source._counts[file.url].samples for file in self._tars.files)

    def index(self, **how: Any) -> Indexed:
        """Count the shards and write their index. Takes the options of `index_shards`."""
        vars(self.source).pop("_counts", None)
        return index_shards(self._tars.files, self._tars.settings, **how)

    def locate(self, ref: Record) -> Location:
        return ref[0], ref[1]

    def fingerprint(self) -> str:
        return super().fingerprint() + (" dots in keys" if self._tars.settings.dots == "key" else "")

    def cache_key(self) -> object:
        source, files, settings = self.source, self._tars.files, self._tars.settings

        def state(file: File) -> tuple[Any, ...]:
            known = is_pipe(file.url) or (file.info.version and not is_local(file.url))
            info = file.info if known else remote.stat(file.url, options=settings.options)
            version = info.version if info.version and info.size is not None else _NoVersion()
            return f"{key_of(identity(file.url)):016x}", info.size, version

        with ThreadPoolExecutor(16) as pool:
            mapper: Callable[..., Iterator[Any]] = map if all(is_local(f.url) for f in files) else pool.map
            states = list(mapper(state, files))
        own = None if type(source).decode is WebDataset.decode else type(source).decode
        return "WebDataset", states, settings.dots == "key", source._exif, source._raw, source.classes, own

    def close(self) -> None:
        self._tars.interrupt()


def open_probe(probe: Probe) -> WebDataset | None:
    files = probe.files
    if probe.folder is None:
        found = any(_SHARD_NAME.search(basename(url)) for url in files[:2]) or looks_like_tar(probe.head)
    else:
        found = bool(_shards_among([File(url, found_by="folder") for url in files], Settings()))
    return WebDataset(probe.urls) if found else None


def _shard_files(urls: list[str], settings: Settings) -> list[File]:
    files = []
    for found, url in patterns.find_each(urls, options=settings.options):
        shards = _shards_among(found, settings)
        if not shards:
            raise DataError(
                f"no tar shards here, only files such as {basename(found[0].url)!r}",
                file=redact(url),
                fix="check the path; use ** to look into subfolders",
            )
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
    others = [file for file in files if not _COMPANION_NAME.search(basename(file.url))]
    if files[0].found_by == "glob":
        return others
    if named := [file for file in others if _SHARD_NAME.search(basename(file.url))]:
        return named

    def is_tar(file: File) -> bool:
        return looks_like_tar(remote.read_bytes(file.url, 4096, options=settings.options))

    if not any(map(is_tar, others[:_SNIFFED_FILES])):
        return []
    return list(filter(is_tar, others)) if is_local(files[0].url) else others
