"""The steps of a source whose batches continue each other row by row.

No record moves between ranks. They gather where their rows stand once a step, on the thread that calls
`next()`, so that each can save the position of all.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.reader import Epoch, Location, Reader, Record, ShardedReader
from flash_data.core.walk import Mark
from flash_data.loading.plan.rows import (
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
from flash_data.loading.run.clips import Clip, ClipAccess, ClipReader, Scout
from flash_data.loading.run.executors import Threads, join_all
from flash_data.loading.run.passes import Context
from flash_data.sources.derived.mapped import Filtered
from flash_data.sources.derived.split import ShardedPart
from flash_data.sources.derived.wrapper import ShardedWrapper, layers
from flash_data.support.counters import timed
from flash_data.support.randomness import hashed, key_of, permutation

T = TypeVar("T")
_MOST_THREADS = 16
_SORTED_PER_ROW = 2
_PATIENCE_AT_CLOSE = 0.5


class RowReader(ShardedWrapper):
    """The layer of a source that asks for rows, which its `Traits.rows` tells through all wrappers."""

    def row_settings(self) -> RowSettings:
        raise NotImplementedError


def row_settings(source: Reader) -> RowSettings:
    return next(layer.row_settings() for layer in layers(source) if isinstance(layer, RowReader))


class Seated(ShardedWrapper):
    """Loads pairs of a Seat and a record. Each sample gets its seat as a field, for the Task to lay out."""

    def load(self, refs: Any) -> Sequence[Any]:
        seats, samples = [ref[0] for ref in refs], self.inner.load([ref[1] for ref in refs])
        if isinstance(samples, Batch):
            return samples.changed(seat=seats)
        if not all(isinstance(sample, dict) for sample in samples):
            raise TypeError(
                "The slices of a sequence must stay dicts. Return one from .map() and transform=."
            )
        return [sample | {"seat": seat} for sample, seat in zip(samples, seats, strict=True)]

    def locate(self, ref: Any) -> Location:
        return self.inner.locate(ref[1])


def row_assignment(settings: RowSettings, epoch: Epoch, connected: bool) -> RowAssignment:
    rows, solo = epoch.batch_size, epoch.world_size > 1 and not connected
    random = 0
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
        self._assignment = assignment = row_assignment(settings, epoch, context.peers is not None)
        view = source.for_epoch(replace(epoch, streams=assignment.rows))
        shards = view.shards()
        self._access = ClipAccess(view, [shard.name for shard in shards], assignment.length)
        self._progress = RowProgress(assignment, self._order([shard.size for shard in shards]), start.shards)
        self._own = range(
            0 if assignment.solo_rank else epoch.rank, len(self._progress.rows), assignment.ranks
        )
        self._readers: dict[int, ClipReader] = {}
        self._scouts: dict[int, Scout] = {}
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
        epoch, shards, weights, shuffled = self._epoch, list(range(len(sizes))), weights_of(sizes), 0
        if epoch.shuffle:
            shards = permutation(epoch.key("rows"), len(sizes)).tolist()
            rows = self._assignment.ranks * self._assignment.streamed
            shuffled = len(shards) - min(len(shards) // 2, _SORTED_PER_ROW * rows)
        shards[shuffled:] = sorted(shards[shuffled:], key=lambda shard: -weights[shard])
        return (
            deal(sizes, shards, epoch.world_size, 1, None)[epoch.rank][0]
            if self._assignment.solo_rank
            else shards
        )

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
                scout = self._scouts.setdefault(number, Scout(self._access))
                looks[number] = self._submit(scout.look, row, horizon(self._position.step), whole)
        outlooks = self._gathered("outlooks", {number: self._result(look) for number, look in looks.items()})
        cuts = plan_cuts(outlooks, len(progress.idle()), whole)
        if cuts:
            own = {(row, clip): self._scouts[row].ahead[clip - 1] for row, clip in cuts if row in looks}
            places = self._gathered("cuts", own)
            for cut in cuts:
                progress.cut(cut[0], places[cut])
        return bool(cuts)

    def _next_step(self) -> PlannedStep | None:
        progress, clips = self._progress, dict[int, Clip]()
        while any(progress.rows):
            for number in sorted(self._reading.keys() - clips.keys()):
                clips[number] = self._checked(self._result(self._reading[number]))
            reports = self._gathered(
                "clips", {n: (len(clip.records), clip.rest) for n, clip in clips.items()}
            )
            if empty := [number for number, (count, _) in reports.items() if not count]:
                for number in empty:
                    clips.pop(number, None)
                    self._advance(number, None)
                self._start_reading()
                continue
            job = self._job(clips)
            for number, (_, rest) in reports.items():
                self._advance(number, rest)
            last, samples = self._position, sum(count for count, _ in reports.values())
            self._position = Position(
                last.epoch, last.step + 1, last.samples + samples, False, progress.to_state()
            )
            # The first batch need not wait for the steps after it to be read.
            return PlannedStep(job, self._position, lambda _: self._stand_ins(), ends_round=True)
        return None

    def _advance(self, number: int, to: Stretch | None) -> None:
        self._progress.advance(number, to)
        self._reading.pop(number, None)
        if self._progress.rows[number] is None:
            for held in (self._readers.pop(number, None), self._scouts.pop(number, None)):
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
        access = replace(self._access, length=1, stopped=False)
        for shard in range(len(access.names)):
            with closing(ClipReader(access, Stretch(shard))) as reader:
                records = reader.read(None).records
            yield from map(self._unseated, records)

    def _gathered(self, subject: str, own: dict[Any, T]) -> dict[Any, T]:
        """All ranks' entries, in the order of their keys."""
        peers, skips = self._context.peers, self._context.skips
        if peers is not None:
            reports = peers.gather(
                (subject, self._epoch.number, self._position.step), (own, skips and skips.own)
            )
            own = {key: value for entries, _ in reports for key, value in entries.items()}
            if skips is not None:
                skips.others = [r[1] for rank, r in enumerate(reports) if r[1] and rank != self._epoch.rank]
                skips.judge()
        return {key: own[key] for key in sorted(own)}

    def _submit(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        self._calls.add(future := self._threads.submit(call, *arguments))
        return future

    def _result(self, future: Future[T]) -> T:
        timeout, began = self._context.timeout, time.monotonic()
        with timed("read"):
            while not future.done():
                if (patience := max(began, self._access.heard) + timeout - time.monotonic()) <= 0:
                    shards = {row.shard for number in self._own if (row := self._progress.rows[number])}
                    raise TimeoutError(
                        f"Reading one of {[self._access.names[shard] for shard in sorted(shards)]} made no "
                        f"progress for {timeout:g} s. Check the storage, or raise timeout= if it is slow."
                    )
                wait([future], patience)
        self._calls.discard(future)
        return future.result()

    def _close(self) -> None:
        self._access.stopped = True
        for call in self._calls:
            call.cancel()
        if wait([call for call in self._calls if not call.cancelled()], _PATIENCE_AT_CLOSE).not_done:
            self._access.view.close()
        join_all([self._threads])
        if all(call.done() for call in self._calls):  # else a thread is stuck inside one of them
            for reader in self._readers.values():
                reader.close()
            for scout in self._scouts.values():
                scout.close()
