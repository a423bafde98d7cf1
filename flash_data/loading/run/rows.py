"""The steps of a source whose batches continue each other row by row.

No record moves between ranks. They gather where their rows stand once a step, on the thread that calls
`next()`, so that each can save the position of all.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.reader import Location, Mark, Reader, Record, ShardedReader, walk
from flash_data.errors import DataError, LostShard
from flash_data.loading.plan.rows import (
    Outlook,
    RowAssignment,
    RowProgress,
    RowSettings,
    Seat,
    Stretch,
    horizon,
    plan_cuts,
)
from flash_data.loading.plan.shards import deal, weights_of
from flash_data.loading.plan.steps import Job, PlannedStep, Position
from flash_data.loading.run.executors import ReadWatch, Threads, join_all
from flash_data.loading.run.passes import Context
from flash_data.sources.derived.mapped import Filtered
from flash_data.sources.derived.split import ShardedPart
from flash_data.sources.derived.wrapper import ShardedWrapper, layers
from flash_data.support.counters import timed
from flash_data.support.randomness import hashed, key_of, permutation

T = TypeVar("T")
_MOST_THREADS = 16
_SORTED_PER_ROW = 2


class RowReader(ShardedWrapper):
    """The layer of a source that asks for rows, which its `Traits.rows` tells through all wrappers."""

    def row_settings(self) -> RowSettings:
        raise NotImplementedError


def row_settings(source: Reader) -> RowSettings:
    return next(layer.row_settings() for layer in layers(source) if isinstance(layer, RowReader))


class Seated(ShardedWrapper):
    """Loads pairs of a Seat and a record. Each sample gets its seat as a field, for the Task to lay out."""

    def load(self, refs: Any) -> Sequence[Any]:
        seats = [seat for seat, _ in refs]
        samples = self.inner.load([record for _, record in refs])
        if isinstance(samples, Batch):  # taking it apart would copy all its events again
            return samples.changed(seat=seats)
        if not all(isinstance(sample, dict) for sample in samples):
            raise TypeError(
                "The slices of a sequence must stay dicts. Return one from .map() and transform=."
            )
        return [sample | {"seat": seat} for sample, seat in zip(samples, seats, strict=True)]

    def locate(self, ref: Any) -> Location:
        return self.inner.locate(ref[1])


def row_assignment(settings: RowSettings, context: Context) -> RowAssignment:
    epoch, solo = context.epoch, context.is_solo
    rows, random = epoch.batch_size, 0
    if epoch.train and settings.random_share:
        if rows < 2:
            raise ValueError("random_share needs a batch_size of 2 or more, as one row always reads on.")
        random = min(max(1, round(rows * settings.random_share)), rows - 1)
    solo_rank = [epoch.rank, epoch.world_size] if solo else None
    return RowAssignment(1 if solo else epoch.world_size, rows, rows - random, settings.length, solo_rank)


class RowEpoch:
    def __init__(
        self, source: ShardedReader, settings: RowSettings, context: Context, start: Position
    ) -> None:
        self._context, self._settings, self._position = context, settings, start
        self._epoch = epoch = context.epoch
        self._assignment = assignment = row_assignment(settings, context)
        view = source.for_epoch(replace(epoch, streams=assignment.rows))
        shards = view.shards()
        names = [shard.name for shard in shards]
        self._access = ClipAccess(view, names, assignment.length, ReadWatch(context.timeout))
        self._progress = RowProgress(assignment, self._order([shard.size for shard in shards]), start.shards)
        first_row = 0 if assignment.solo_rank else epoch.rank
        self._own = range(first_row, len(self._progress.rows), assignment.ranks)
        self._readers: dict[int, ClipReader] = {}
        self._lookaheads: dict[int, Lookahead] = {}
        self._reading: dict[int, Future[Clip]] = {}
        self._calls: set[Future[Any]] = set()
        self._stand_in: Job | None = None
        self._random_clips = np.empty((0, 5), np.int64)
        if assignment.streamed < assignment.rows:
            if any(isinstance(layer, Filtered | ShardedPart) for layer in layers(source)):
                raise ValueError("random_share cannot draw from behind a filter, or a split of a cache.")
            clips = settings.list_clips()
            self._random_clips = clips[permutation(epoch.key("clips"), len(clips))]

    def steps(self) -> Generator[PlannedStep, None, None]:
        skips, held = self._context.skips, None
        if skips is not None:
            skips.start_epoch(None, len(self._access.names))
        self._threads = Threads(min(self._assignment.streamed, _MOST_THREADS), "read")
        try:
            self._start_reading()
            while (step := self._next_step()) is not None:
                if held is not None:
                    yield held
                # Unless a row is known to go on, only the next step can tell whether this one is the last.
                held = None if any(self._progress.rows) else step
                self._start_reading()
                if held is None:
                    yield step
                del step
            if skips is not None:
                skips.end_of_reading(self._position.samples)
            if held is not None:
                yield held._replace(position=held.position.finished())
            elif not self._position.samples and not self._assignment.solo_rank:
                self._context.check_enough(0)
        finally:
            self._close()

    def _order(self, sizes: list[int | None]) -> list[int]:
        """The last shards, or unshuffled all, go from large to small, which leaves less to cut or pad."""
        epoch = self._epoch
        shards = list(range(len(sizes)))
        weights = weights_of(sizes)
        shuffled = 0
        if epoch.shuffle:
            shards = permutation(epoch.key("rows"), len(sizes)).tolist()
            rows = self._assignment.ranks * self._assignment.streamed
            shuffled = len(shards) - min(len(shards) // 2, _SORTED_PER_ROW * rows)
        shards[shuffled:] = sorted(shards[shuffled:], key=lambda shard: -weights[shard])
        if self._assignment.solo_rank:
            return deal(sizes, shards, epoch.world_size, 1, None)[epoch.rank][0]
        return shards

    def _start_reading(self) -> None:
        """Find work for the idle rows, and have each of this rank's read its next clip."""
        progress = self._progress
        progress.fill()
        may_cut = self._epoch.train or not self._settings.shard_is_recording
        while may_cut and progress.idle() and any(progress.rows) and self._cut():
            progress.fill()
        for number in self._own:
            if (row := progress.rows[number]) is not None and number not in self._reading:
                if number not in self._readers:
                    self._readers[number] = ClipReader(self._access, row)
                self._reading[number] = self._submit(self._readers[number].read, row.stop)

    def _cut(self) -> bool:
        """Cut stretches for the idle rows. False if none is worth it."""
        progress, whole, looks = self._progress, not self._epoch.train, {}
        for number in self._own:
            if (row := progress.rows[number]) is not None:
                lookahead = self._lookaheads.setdefault(number, Lookahead(self._access))
                looks[number] = self._submit(lookahead.look, row, horizon(self._position.step), whole)
        outlooks = self._gathered("outlooks", {number: self._result(look) for number, look in looks.items()})
        cuts = plan_cuts(outlooks, len(progress.idle()), whole)
        if cuts:
            own = {(row, clip): self._lookaheads[row].ahead[clip - 1] for row, clip in cuts if row in looks}
            places = self._gathered("cuts", own)
            for cut in cuts:
                progress.cut(cut[0], places[cut])
        return bool(cuts)

    def _next_step(self) -> PlannedStep | None:
        progress, clips = self._progress, dict[int, Clip]()
        while any(progress.rows):
            for number in sorted(self._reading.keys() - clips.keys()):
                clips[number] = self._checked(self._result(self._reading[number]))
            own = {number: (len(clip.records), clip.rest) for number, clip in clips.items()}
            reports = self._gathered("clips", own)
            if empty := [number for number, (count, _) in reports.items() if not count]:
                for number in empty:
                    clips.pop(number, None)
                    self._advance(number, None)
                self._start_reading()
                continue
            job = self._job(clips)
            for number, (_, rest) in reports.items():
                self._advance(number, rest)
            last = self._position
            samples = sum(count for count, _ in reports.values())
            state = progress.to_state()
            self._position = Position(last.epoch, last.step + 1, last.samples + samples, shards=state)
            # The first batch need not wait for the steps after it to be read.
            return PlannedStep(job, self._position, lambda _: self._stand_ins(), ends_round=True)
        return None

    def _advance(self, number: int, to: Stretch | None) -> None:
        self._progress.advance(number, to)
        self._reading.pop(number, None)
        if self._progress.rows[number] is None:
            for held in (self._readers.pop(number, None), self._lookaheads.pop(number, None)):
                if held is not None:
                    held.close()

    def _checked(self, clip: Clip) -> Clip:
        if clip.faults:
            if self._context.skips is None:
                raise clip.faults[0]
            self._context.skips.add_batch(0, clip.faults)
        return clip

    def _job(self, clips: dict[int, Clip]) -> Job:
        """A run's records share one seed. Those of a random clip are a run of their own."""
        assignment, epoch = self._assignment, self._epoch
        rows = {self._own.index(number): (clip, "run") for number, clip in sorted(clips.items())}
        for row in range(assignment.streamed, assignment.rows):
            draws = assignment.rows - assignment.streamed
            draw = (self._position.step * epoch.world_size + epoch.rank) * draws + row - assignment.streamed
            shard, *mark, stop = self._random_clips[draw % len(self._random_clips)].tolist()
            with closing(ClipReader(self._access, Stretch(shard, Mark(*mark)))) as reader:
                rows[row] = self._checked(reader.read(stop)), f"draw {draw}"
        refs: list[tuple[Seat, Record]] = []
        seeds: list[int] = []
        for row, (clip, purpose) in rows.items():
            shard, (first, *_), *_, run = clip.at
            seed = epoch.key("samples", purpose, shard, first if run is None else run)
            salts = hashed(seed, first + np.arange(len(clip.records))).tolist()
            for column, (record, salt) in enumerate(zip(clip.records, salts, strict=True)):
                seat = Seat(
                    assignment.rows, assignment.length, row, column, run is None, clip.recording, salt
                )
                refs.append((seat, record))
                seeds.append(seed)
        if refs:
            self._stand_in = self._unseated(refs[0][1])
            return Job(refs, np.array(seeds, np.uint64))
        self._stand_in = self._stand_in or next(self._stand_ins())
        return self._stand_in

    def _unseated(self, record: Record) -> Job:
        """A batch that is all padding still needs one record, to take its shape from."""
        seat = Seat(self._assignment.rows, self._assignment.length, -1, -1, True, "", 0)
        return Job([(seat, record)], np.array([key_of("padding")], np.uint64))

    def _stand_ins(self) -> Iterator[Job]:
        access = self._access._replace(length=1, watch=ReadWatch(self._context.timeout))
        for shard in range(len(access.names)):
            with closing(ClipReader(access, Stretch(shard))) as reader:
                records = reader.read(None).records
            yield from map(self._unseated, records)

    def _gathered(self, subject: str, own: dict[Any, T]) -> dict[Any, T]:
        """All ranks' entries, in the order of their keys."""
        reports = self._context.gather((subject, self._epoch.number, self._position.step), own)
        entries = {key: value for report in reports for key, value in report.items()}
        return {key: entries[key] for key in sorted(entries)}

    def _submit(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        self._calls.add(future := self._threads.submit(call, *arguments))
        return future

    def _result(self, future: Future[T]) -> T:
        def subject() -> str:
            shards = {row.shard for number in self._own if (row := self._progress.rows[number])}
            return f"one of {[self._access.names[shard] for shard in sorted(shards)]}"

        with timed("read"):
            result = self._access.watch.result(future, subject)
        self._calls.discard(future)
        return result

    def _close(self) -> None:
        running = [call for call in self._calls if not call.cancel()]
        self._access.watch.stop(running, self._access.view.close)
        join_all([self._threads])
        if all(call.done() for call in self._calls):  # else a thread is stuck inside one of them
            for reader in self._readers.values():
                reader.close()
            for lookahead in self._lookaheads.values():
                lookahead.close()


class ClipAccess(NamedTuple):
    """The shards, as all of a rank's rows see them."""

    view: ShardedReader
    names: list[str]
    length: int
    watch: ReadWatch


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
        self._stop = stop
        clip = Clip()
        found = self._next or next(self._records, None)
        if found is not None:
            clip.recording, clip.at = found.recording, found.at
        while found is not None and len(clip.records) < self._access.length:
            clip.records.append(found.record)
            found = next(self._records, None)
            if found is not None and found.at.run is None:
                break
        self._next = found
        clip.rest = found and found.at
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
                    run = mark.ordinal if run is None else run
                    expected = None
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
            access.watch.note_progress()
            for ordinal, record in enumerate(chunk.records, mark.ordinal):
                yield record, mark.at(ordinal)
                if self._stop is not None and ordinal + 1 >= self._stop:
                    return


class Lookahead:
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
