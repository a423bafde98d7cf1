"""How many samples a set of tar shards has. Every choice depends on the files alone, so all ranks agree."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from flash_data.codecs.tar import index
from flash_data.codecs.tar.headers import tar_compression
from flash_data.codecs.tar.index import Stated
from flash_data.codecs.tar.shard import Settings, ShardReader, count_samples
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.patterns import File
from flash_data.io.transfer import Interrupted
from flash_data.io.urls import basename, is_http, is_local, is_pipe, join, parent, redact

QUICK_LOOK_BYTES = 64 << 20
QUICK_LOOK_SHARDS = 256
_COMPRESSED_WEIGHT = 16  # unpacking is that much slower than reading headers
_REMOTE_FOLDERS = 8
_log = logging.getLogger("flash_data")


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
        stated = index.stated_counts(folder, inside, settings)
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
            index.check_replaceable(output or join(folder, index.INDEX_NAME), settings)
    entries = _count_all(files, settings, workers, progress)
    written = [
        index.write_index(
            folder, {basename(file.url): entries[file.url] for file in inside}, settings, output
        )
        for folder, inside in (folders if write else {}).items()
    ]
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
        return {"samples": samples} if is_pipe(file.url) else index.entry_for(file, samples, settings)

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
        place = parent(remote.local_path(output) if is_local(output) else output) if output else folder
        if is_http(place) or (is_local(place) and not os.access(place, os.W_OK)):
            raise DataError(
                "an index cannot be written here",
                file=redact(place),
                fix=f"give another output file, and put it beside the shards as {index.INDEX_NAME}",
            )
    if output and len(folders) > 1:
        raise DataError("an index describes the shards of one folder", fix="index one folder at a time")


def _by_folder(files: Sequence[File]) -> dict[str, list[File]]:
    folders = defaultdict[str, list[File]](list)
    for file in files:
        folders[parent(file.url)].append(file)
    return folders


def _is_small(files: Sequence[File]) -> bool:
    if len(files) > QUICK_LOOK_SHARDS or not all(is_local(f.url) and f.info.size is not None for f in files):
        return False
    if sum(file.info.size or 0 for file in files) > QUICK_LOOK_BYTES:
        return False
    try:
        weights = [_COMPRESSED_WEIGHT if tar_compression(remote.read_bytes(f.url, 512)) else 1 for f in files]
    except DataError:
        return False
    return sum(w * (f.info.size or 0) for w, f in zip(weights, files, strict=True)) <= QUICK_LOOK_BYTES


def _spot_check(files: Sequence[File], stated: Sequence[Stated], settings: Settings) -> bool:
    """`sizes.json` and `.idx` files say little about their shards, so count the smallest if that is quick."""
    file, claim = min(zip(files, stated, strict=True), key=lambda pair: pair[0].info.size or 0)
    if claim.origin.endswith(index.INDEX_NAME) or not _is_small([file]):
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
