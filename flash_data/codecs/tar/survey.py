"""Reads an uncompressed shard's headers from its start, which alone shows for certain what it holds."""

from __future__ import annotations

import contextlib
import functools
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.names import Dots, Kind, Misgrouped
from flash_data.codecs.tar.samples import Parser
from flash_data.errors import DataError, Throttled
from flash_data.io.local import LocalFile
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import start_transfer
from flash_data.io.transfer import Changed, Outage, Unavailable
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, redact
from flash_data.support.locks import Lock

SURVEYED_SAMPLES = 250_000
SURVEYED_REMOTE_BYTES = 2 << 30
HEAD_BYTES = 4 << 20
_BUFFER_BYTES = 64 << 10
_REMOTE_BUFFER_BYTES = 512 << 10  # many lanes may survey at once
_locks = [Lock() for _ in range(64)]


@dataclass(frozen=True)
class ShardFile:
    """One state of a shard, and how to read it."""

    url: str = field(repr=False)
    info: FileInfo
    dots: Dots
    options: Options = field(default=None, compare=False, repr=False)
    cache: ShardCache | None = field(default=None, compare=False)


class TarSurvey(NamedTuple):
    """What reading in order gives.

    Attributes:
        offsets: Some places, in order, between which lie only whole samples.
        sound_to: All before this offset is sound.
        fault: What comes at that offset. None at the end of the shard, or at the survey's limit.
    """

    offsets: array[int]
    sound_to: int
    kinds: set[Kind]
    fault: DataError | None


def survey(shard: ShardFile, most_bytes: int | None = None) -> TarSurvey:
    """A failure of the storage is raised, as it says nothing about the shard."""
    file = LocalFile(shard.url, 0, shard.info) if is_local(shard.url) else None
    most_bytes = most_bytes or (None if file else SURVEYED_REMOTE_BYTES)
    stream = file or start_transfer(
        shard.url, shard.options, info=shard.info, buffer_bytes=_REMOTE_BUFFER_BYTES, cache=shard.cache
    )
    blocks = Blocks(stream, 0, shard.info.size if file else None, buffer_bytes=_BUFFER_BYTES)
    parser = Parser(blocks, redact(shard.url), shard.dots, keep_data=False, file=file)
    offsets, count, fault = array("q"), 0, None
    try:
        with contextlib.closing(stream):
            for run in parser:
                offsets.append(run.offset)
                count += len(run.records)
                if count > SURVEYED_SAMPLES or (most_bytes and parser.sound_to > most_bytes):
                    break
    except (Changed, Outage, Throttled, Unavailable):
        raise
    except DataError as error:
        fault = error.with_traceback(None)
    return TarSurvey(offsets, parser.sound_to, parser.grouping.kinds, fault)


def lock_of(shard: ShardFile) -> Lock:
    """The lanes that read a shard's parts would otherwise all survey it at once."""
    return _locks[hash(shard) % len(_locks)]


def head_of(shard: ShardFile) -> tuple[set[Kind], bool]:
    """The kinds of sample that the shard begins with, and whether they are misgrouped."""
    with lock_of(shard):
        return _head_of(shard)


@functools.lru_cache(maxsize=16_384)
def _head_of(shard: ShardFile) -> tuple[set[Kind], bool]:
    found = survey(shard, HEAD_BYTES)
    return found.kinds, isinstance(found.fault, Misgrouped)
