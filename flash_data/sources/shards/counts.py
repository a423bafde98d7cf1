"""What is known of tar shards without a pass: their numbers of samples, and their class names.

Counts come from a quick look, our index file, `sizes.json` or DALI's `.idx` files. Our writer notes the names
in a global PAX header, which other readers pass over. Each choice depends on the files alone, so ranks agree.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from flash_data.codecs.tar.samples import BLOCK, padded, tar_compression
from flash_data.codecs.tar.shard import Settings, ShardReader, count_samples
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError
from flash_data.io import local, remote
from flash_data.io.patterns import File
from flash_data.io.streams import open_sequential
from flash_data.io.transfer import Interrupted, Unavailable
from flash_data.io.transports import Options
from flash_data.io.urls import basename, folder_of, is_http, is_local, is_pipe, join, redact

QUICK_LOOK_BYTES = 64 << 20
QUICK_LOOK_SHARDS = 256
_COMPRESSED_WEIGHT = 16  # unpacking is that much slower than reading headers
_REMOTE_FOLDERS = 8
INDEX_NAME = "flash-data-index.json"
FORMAT = "flash-data-index"
VERSION = 1
_MAX_BYTES = 256 << 20
_HEAD_BYTES = 200
_TAIL_BYTES = 32 << 10
_CHECKED_LOCAL = 32
_MARK = "flash-data classes "
_RECORD = re.compile(rb"(\d{1,8}) comment=" + _MARK.encode())
_TYPE_AT = 156
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_log = logging.getLogger("flash_data")


class Stated(NamedTuple):
    """A shard's number of samples, and who says so."""

    samples: int
    origin: str


class Indexed(NamedTuple):
    """The samples of each shard, by a name that is safe to show, and the index files that were written."""

    counts: dict[str, int]
    written: list[str]


def known_counts(files: Sequence[File], settings: Settings) -> dict[str, Stated] | None:
    """Each shard's count by its URL, where all can be had without a pass over large data."""
    if any(is_pipe(file.url) for file in files):
        return None
    if _is_small(files):
        try:
            return {file.url: Stated(count_samples(file.url, settings), "an earlier look") for file in files}
        except DataError:
            return None  # reading reports it, or skips it
    folders = _by_folder(files)
    if sum(not is_local(folder) for folder in folders) > _REMOTE_FOLDERS:
        return None
    counts: dict[str, Stated] = {}
    for folder, inside in folders.items():
        stated = _stated_counts(folder, inside, settings)
        if stated is None or not _spot_check(inside, stated, settings):
            return None
        counts.update(zip((file.url for file in inside), stated, strict=True))
    return counts


def index_shards(
    files: Sequence[File],
    settings: Settings,
    *,
    workers: int | None = None,
    progress: Callable[[str, int], None] | None = None,
    write: bool = True,
    output: str | None = None,
) -> Indexed:
    """Count shards in parallel and write an index into each of their folders, or the one to `output`.

    `progress` gets each finished shard's name and count, on the calling thread.
    """
    folders = _by_folder(files)
    if write:
        _check_writable(folders, output)
        for folder in folders:
            _check_replaceable(output or join(folder, INDEX_NAME), settings)
    entries = _count_all(files, settings, workers, progress)
    written = []
    for folder, inside in folders.items() if write else ():
        own = {basename(file.url): entries[file.url] for file in inside}
        written.append(_write_index(output or join(folder, INDEX_NAME), own, settings))
    counts: dict[str, int] = {}
    for number, file in enumerate(files):
        name = redact(file.url)  # without their secrets, two URLs may look the same
        counts[f"{name} ({number})" if name in counts else name] = entries[file.url]["samples"]
    return Indexed(counts, written)


def _count_all(
    files: Sequence[File],
    settings: Settings,
    workers: int | None,
    progress: Callable[[str, int], None] | None,
) -> dict[str, dict]:
    readers: set[ShardReader] = set()
    stopping = False

    def count(file: File) -> dict:
        readers.add(reader := ShardReader(file.url, settings, keep_data=False))
        samples = 0
        try:
            for records, _, _ in reader:
                if stopping:
                    raise Interrupted
                samples += len(records)
        finally:
            readers.discard(reader)
            reader.close()
        return {"samples": samples} if is_pipe(file.url) else _entry_for(file, samples, settings)

    entries = {}
    with ThreadPoolExecutor(workers or min(16, 2 * (os.cpu_count() or 1))) as pool:
        jobs = {pool.submit(count, file): file.url for file in files}
        try:
            for job in as_completed(jobs):
                entries[jobs[job]] = job.result()
                if progress is not None:
                    progress(redact(jobs[job]), job.result()["samples"])
        finally:
            stopping = True
            pool.shutdown(wait=False, cancel_futures=True)
            for reader in list(readers):
                reader.interrupt()
    return entries


def _check_writable(folders: dict[str, list[File]], output: str | None) -> None:
    """Before the long pass, not after it."""
    for folder, inside in folders.items():
        if is_pipe(inside[0].url):
            raise DataError(
                "a pipe: command has no folder for an index",
                file=redact(inside[0].url),
                fix="only count the shards, and pass the total to fd.WebDataset as length=",
            )
        place = folder
        if output:
            place = folder_of(remote.local_path(output) if is_local(output) else output)
        if is_http(place) or (is_local(place) and not os.access(place, os.W_OK)):
            raise DataError(
                "an index cannot be written here",
                file=redact(place),
                fix=f"give another output file, and put it beside the shards as {INDEX_NAME}",
            )
    if output and len(folders) > 1:
        raise DataError("an index describes the shards of one folder", fix="index one folder at a time")


def _by_folder(files: Sequence[File]) -> dict[str, list[File]]:
    folders = defaultdict[str, list[File]](list)
    for file in files:
        folders[folder_of(file.url)].append(file)
    return folders


def _is_small(files: Sequence[File]) -> bool:
    are_local_files = all(is_local(file.url) and file.info.size is not None for file in files)
    if len(files) > QUICK_LOOK_SHARDS or not are_local_files:
        return False
    cost = 0
    for file in files:
        try:
            is_compressed = tar_compression(local.read_bytes(file.url, BLOCK))
        except DataError:
            return False
        cost += (file.info.size or 0) * (_COMPRESSED_WEIGHT if is_compressed else 1)
        if cost > QUICK_LOOK_BYTES:
            return False
    return True


def _spot_check(files: Sequence[File], stated: Sequence[Stated], settings: Settings) -> bool:
    """`sizes.json` and `.idx` files say little about their shards, so count the smallest if that is quick."""
    file, claim = min(zip(files, stated, strict=True), key=lambda pair: pair[0].info.size or 0)
    if claim.origin.endswith(INDEX_NAME) or not _is_small([file]):
        return True
    try:
        found = count_samples(file.url, settings)
    except DataError:
        return False
    if found != claim.samples:
        _log.warning(
            "Not using %s: it gives %s %d samples, but there are %d. Run `flash-data index` on the shards.",
            *(claim.origin, basename(file.url), claim.samples, found),
        )
    return found == claim.samples


class _Unusable(Exception):
    """Counts that must not be believed."""


def _stated_counts(folder: str, files: Sequence[File], settings: Settings) -> list[Stated] | None:
    """The counts of shards in one folder, from the first kind of file that fits them all."""
    for read in (_from_index, _from_sizes, _from_dali):
        try:
            if counts := read(folder, files, settings):
                return counts
        except _Unusable as reason:
            _log.warning("Not using %s. Run `flash-data index` on the shards to count them again.", reason)
            return None
    return None


def _entry_for(file: File, samples: int, settings: Settings) -> dict[str, Any]:
    info = remote.stat(file.url, options=settings.options) if file.info.size is None else file.info
    entry: dict[str, Any] = {"samples": samples, "bytes": info.size}
    if is_local(file.url):
        entry["tail"] = _tail_digest(file.url)
    if settings.dots == "key":
        entry["dots"] = "key"
    return entry


def _write_index(url: str, entries: Mapping[str, Any], settings: Settings) -> str:
    """Add to an index, keeping other shards' entries. Returns its name."""
    try:
        earlier = _entries(url, settings) or {}
    except _Unusable:
        earlier = {}
    shards = dict(sorted({**earlier, **entries}.items()))
    data = json.dumps({"format": FORMAT, "version": VERSION, "shards": shards}, indent=1).encode() + b"\n"
    remote.write_bytes(url, data, options=settings.options)
    return redact(url)


def _check_replaceable(url: str, settings: Settings) -> None:
    try:
        head = remote.read_bytes(url, _HEAD_BYTES, options=settings.options)
    except Unavailable:
        if not is_local(url) or not os.path.lexists(remote.local_path(url)):
            return
        head = b""
    if not re.match(rb'\s*\{.*"format"\s*:\s*"%s"' % FORMAT.encode(), head, re.DOTALL):
        raise DataError(
            "this file is not an index, so it is not replaced",
            file=redact(url),
            fix="choose another output, or remove it yourself",
        )


def _read_json(url: str, settings: Settings) -> Any:
    try:
        data = remote.read_bytes(url, _MAX_BYTES, options=settings.options)
    except Unavailable:  # a passing fault is raised instead, or ranks could come to different answers
        return None
    try:
        return parse_json(data)
    except DataError as error:
        raise _Unusable(f"{redact(url)}: {error.cause}") from None


def _entries(url: str, settings: Settings) -> dict[str, Any] | None:
    index = _read_json(url, settings)
    if index is None:
        return None
    if not isinstance(index, dict) or index.get("format") != FORMAT or type(index.get("version")) is not int:
        raise _Unusable(f"{redact(url)}: it is not an index")
    if index["version"] > VERSION:
        raise DataError(
            f"the index has format version {index['version']}, and this release reads up to {VERSION}",
            file=redact(url),
            fix="upgrade flash-data, or delete the index",
        )
    shards = index.get("shards")
    if not isinstance(shards, dict) or not all(isinstance(entry, dict) for entry in shards.values()):
        raise _Unusable(f"{redact(url)}: it is damaged")
    return shards


def _from_index(folder: str, files: Sequence[File], settings: Settings) -> list[Stated] | None:
    url = join(folder, INDEX_NAME)
    entries, name = _entries(url, settings), redact(url)
    if entries is None or not any(basename(file.url) in entries for file in files):
        return None
    steps = _CHECKED_LOCAL - 1 if is_local(folder) else 1  # from the first shard to the last
    checked = {files[step * (len(files) - 1) // steps].url for step in range(steps + 1)}
    counts = []
    for file in files:
        shard, size = basename(file.url), file.info.size
        entry = entries.get(shard, {})
        counts.append(Stated(_count(entry.get("samples"), name, shard), name))
        if size is None and file.url in checked:
            size = remote.stat(file.url, options=settings.options).size
        changed = None not in (size, entry.get("bytes")) and size != entry["bytes"]
        if not changed and "tail" in entry and file.url in checked and is_local(folder):
            changed = entry["tail"] != _tail_digest(file.url)  # tar pads, so equal sizes prove little
        if changed:
            raise _Unusable(f"{name}: {shard} has changed since it was counted")
        if (entry.get("dots") == "key") != (settings.dots == "key"):
            raise _Unusable(f"{name}: {shard} was counted with another setting of dots")
    return counts


def _from_sizes(folder: str, files: Sequence[File], settings: Settings) -> list[Stated] | None:
    url = join(folder, "sizes.json")
    sizes, name = _read_json(url, settings), redact(url)
    if sizes is None:
        return None
    if not isinstance(sizes, dict):
        raise _Unusable(f"{name}: it does not map shards' names to counts")
    counts = []
    for file in files:
        shard = basename(file.url)
        counts.append(Stated(_count(sizes.get(shard), name, shard), name))
        if shard.endswith(".tar") and counts[-1].samples * BLOCK > (file.info.size or float("inf")):
            raise _Unusable(f"{name}: {shard} is too small for {counts[-1].samples} samples")
    return counts


def _from_dali(folder: str, files: Sequence[File], settings: Settings) -> list[Stated] | None:
    if not is_local(folder) or settings.dots == "key":
        return None
    counts = []
    for file in files:
        shard = Path(file.url)
        path = next(filter(_is_text, (shard.with_suffix(".idx"), Path(f"{shard}.idx"))), None)
        if path is None:
            return None
        first = re.match(rb"v1\.[012] (\d{1,18})\s", remote.read_bytes(path, 64))
        if first is None:
            raise _Unusable(f"{path}: it is not a DALI index of version 1.0 to 1.2")
        if int(first[1]) and not _ends_where_stated(path, file):
            raise _Unusable(f"{path}: {shard.name} has changed since it was counted")
        counts.append(Stated(int(first[1]), str(path)))
    return counts


def _is_text(path: Path) -> bool:
    """Energon gives its own index the same name. It holds 64-bit offsets, and so zero bytes."""
    return path.is_file() and b"\0" not in remote.read_bytes(path, 8)


def _ends_where_stated(index: Path, file: File) -> bool:
    """A DALI index has a line for each sample, with the extension, offset and size of each member."""
    last_line = _tail(str(index)).rstrip().rpartition(b"\n")[2]
    members = re.findall(rb" (\d{1,18}) (\d{1,18})(?= |$)", last_line)
    if not members:
        return False
    offset, size = map(int, members[-1])
    end = offset + padded(size)
    if offset < BLOCK or end + 2 * BLOCK > (file.info.size or 0):
        return False
    with remote.open_seekable(file.url) as shard:
        shard.seek(end - 1)
        after = shard.read(1 + _TAIL_BYTES)[1:]
        shard.seek(offset - BLOCK + 124)
        stated = shard.read(11)
    return stated.strip(b" \0").lstrip(b"0") == (b"%o" % size).lstrip(b"0") and not after.strip(b"\0")


def _count(value: Any, origin: str, shard: str) -> int:
    if type(value) is not int or not 0 <= value < 1 << 53:
        raise _Unusable(f"{origin}: it has no count for {shard}")
    return value


def _tail(path: str) -> bytes:
    with remote.open_seekable(path) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return file.read()


def _tail_digest(path: str) -> str:
    return hashlib.sha256(_tail(path)).hexdigest()[:16]


def pax_headers(classes: Sequence[str | None] | None) -> dict[str, str]:
    """What `tarfile.open` takes to note these names."""
    return {} if classes is None else {"comment": _MARK + json.dumps(classes)}


def noted_classes(urls: Sequence[str], options: Options) -> list[str] | None:
    """Those of these shards, if all have them. One shard speaks for all that differ only in their number."""
    series = defaultdict(list)
    for url in urls:
        series[_LAST_NUMBER.sub("", redact(url))].append(url)
    known = None
    for shards in series.values():
        classes = _of_series(shards, options)
        if classes is None:
            return None
        if known is not None and classes != known:
            raise DataError(
                f"it was written with other classes than {redact(urls[0])}, so their labels disagree",
                file=redact(shards[0]),
                fix="make a source of each set of shards and join them with fd.Mix, or pass classes=",
            )
        known = classes
    return known


def _of_series(shards: list[str], options: Options) -> list[str] | None:
    for url in dict.fromkeys([shards[0], shards[-1]]):
        if is_pipe(url) or (is_local(url) and not os.path.isfile(url)):
            continue  # a look would use it up
        try:
            return _read_note(url, options)
        except DataError:
            continue  # reading its samples will say what is wrong, and may skip them
    return None


def _read_note(url: str, options: Options) -> list[str] | None:
    head = _head(url, 2 * BLOCK, options)
    record = _RECORD.match(head, BLOCK)
    if record is None or head[_TYPE_AT] != ord("g"):
        return None
    end = BLOCK + int(record[1])
    if end > len(head):
        head = _head(url, end, options)
    classes = parse_json(head[record.end() : end])
    return classes if isinstance(classes, list) else None


def _head(url: str, size: int, options: Options) -> bytes:
    """The first bytes of the archive, also if it has been compressed since."""
    stored = remote.read_bytes(url, size, options=options)
    if tar_compression(stored) is None:
        return stored
    with open_sequential(url, 0, options, unpack=True) as file:
        return file.read(size)
