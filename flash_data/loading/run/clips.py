"""Reads a stretch of a shard clip by clip: for a row, or ahead of it to see where it could be cut."""

from __future__ import annotations

import time
from collections.abc import Generator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple

from flash_data.core.reader import Record, ShardedReader
from flash_data.core.walk import Mark, walk
from flash_data.errors import DataError, LostShard
from flash_data.loading.plan.rows import Outlook, Stretch
from flash_data.support.randomness import key_of


@dataclass
class ClipAccess:
    """The shards, as all of a rank's rows see them.

    Attributes:
        heard: When a read last made progress.
    """

    view: ShardedReader
    names: list[str]
    length: int
    stopped: bool = False
    heard: float = 0.0


@dataclass
class Clip:
    """Consecutive records of one recording.

    Attributes:
        at: Where the first of them lies.
        rest: Where the next clip begins; None at the stretch's end.
        faults: What was passed over on the way there.
    """

    records: list[Record] = field(default_factory=list)
    recording: str = ""
    at: Stretch = field(default_factory=lambda: Stretch(-1))
    rest: Stretch | None = None
    faults: list[DataError] = field(default_factory=list)


class _Found(NamedTuple):
    record: Record
    recording: str
    at: Stretch


class ClipReader:
    """It is used by one thread at a time, and stays one record ahead to know whether the run goes on."""

    def __init__(self, access: ClipAccess, start: Stretch) -> None:
        self._access, self._stop = access, start.stop
        self._faults: list[DataError] = []
        self._records = self._walk(start)
        self._next: _Found | None = None

    def read(self, stop: int | None) -> Clip:
        """The next clip, which is empty if nothing is left before the record numbered `stop`."""
        self._stop, clip = stop, Clip()
        found = self._next or next(self._records, None)
        if found is not None:
            clip.recording, clip.at = found.recording, found.at
        while found is not None and len(clip.records) < self._access.length:
            clip.records.append(found.record)
            found = next(self._records, None)
            if found is not None and found.at.run is None:
                break
        self._next, clip.rest = found, found and found.at
        clip.faults, self._faults = self._faults, []
        return clip

    def close(self) -> None:
        self._records.close()

    def _walk(self, start: Stretch) -> Generator[_Found, None, None]:
        view, name = self._access.view, self._access.names[start.shard]
        run, expected, before, passed = start.run, start.tag, None, None
        try:
            for record, mark in self._marked(start):
                if mark.ordinal < start.mark.ordinal:
                    passed = record if isinstance(record, DataError) else passed
                elif isinstance(record, DataError):
                    if expected is not None:
                        raise record
                    self._faults.append(record)
                    run = None
                else:
                    file, key = view.locate(record)
                    recording, _, number = str(key).rpartition("#")
                    tag = key_of(str(key)) >> 32
                    if expected not in (None, tag):
                        break
                    if before is not None and (before[:2] != (file, recording) or before[2] >= int(number)):
                        run = None
                    yield _Found(record, recording, Stretch(start.shard, mark, None, tag, run))
                    run, expected = mark.ordinal if run is None else run, None
                    before = file, recording, int(number)
            if expected is not None:
                raise passed or DataError(
                    "the slices are no longer those that were found here earlier in this epoch",
                    fix="restore the data and its filter, or start from the checkpoint's weights alone.",
                )
        except DataError as error:
            error.file = error.file or name
            self._faults.append(LostShard.of(error, 0))
        except Exception as error:
            error.add_note(f"While reading {name}.")
            raise

    def _marked(self, start: Stretch) -> Generator[tuple[Record, Mark], None, None]:
        access = self._access
        for chunk, mark in walk(access.view.chunks(start.shard, start.mark.cursor), start.mark):
            access.heard = time.monotonic()
            if access.stopped:
                raise CancelledError
            for ordinal, record in enumerate(chunk.records, mark.ordinal):
                yield record, mark.at(ordinal)
                if self._stop is not None and ordinal + 1 >= self._stop:
                    return


class Scout:
    """Reads ahead of a row, and keeps only where its clips begin. What it tells does not depend on its past.

    Attributes:
        ahead: The beginnings of the row's clips after the next, as of the last `look`.
    """

    def __init__(self, access: ClipAccess) -> None:
        self._access = access
        self._reader: ClipReader | None = None
        self.ahead: list[Stretch] = []
        self._ended = False

    def look(self, row: Stretch, clips: int, whole: bool) -> Outlook:
        """Look so many clips ahead. With `whole`, go on until a recording begins."""
        stop = row.stop
        ahead = [at for at in self.ahead if at.mark.ordinal > row.mark.ordinal]
        self.ahead = [at for at in ahead if stop is None or at.mark.ordinal < stop]
        self._ended |= len(self.ahead) < len(ahead)
        if not self._ended and not self.ahead:
            self.close()
            self._reader = ClipReader(self._access, row)
        starts: list[int] = []
        seen = 0
        while seen < clips or (whole and not starts):
            if seen == len(self.ahead) and not self._find_next(stop):
                return Outlook(seen + 1, True, starts)
            seen += 1
            if self.ahead[seen - 1].run is None:
                starts.append(seen)
        return Outlook(seen + 1, False, starts)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def _find_next(self, stop: int | None) -> bool:
        if not self._ended:
            assert self._reader is not None
            if (rest := self._reader.read(stop).rest) is not None:
                self.ahead.append(rest)
                return True
        self._ended = True
        self.close()
        return False
