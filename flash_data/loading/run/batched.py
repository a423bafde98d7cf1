"""The steps of an epoch under `batch_by`, a window at a time: measure, pack, hand over, serve.

The samples come from the source's plain steps, called reads here, which give each to one rank. The workers
measure the next window while this one is served. All ranks read at the same steps, since that may make
collectives.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.loading.plan.batches import Packing, Schedule, propose, schedule
from flash_data.loading.plan.served import Served, packed_ids, start_of, unpacked_ids
from flash_data.loading.plan.steps import (
    SPARES,
    Batching,
    Job,
    MeasureJob,
    PlannedStep,
    Position,
    check_enough,
    joined,
    packed,
)
from flash_data.loading.run.executors import Pending, result_of
from flash_data.loading.run.passes import Context
from flash_data.loading.run.processes import Executor
from flash_data.loading.run.work import BatchMaker
from flash_data.support.counters import count
from flash_data.support.randomness import unhashed

READ_SAMPLES = 16  # on each rank
_FIRST_READS = 4
_GROWTH = 3
_LEAST_STEPS = 4
_MOST_OF_ALL_RANKS = 1 << 19  # every rank is told every sample's number
_JOB_SECONDS, _MOST_READS_A_JOB = 0.005, 16  # a longer job would hold up the batches behind it
_BATCHES_BEFORE_GIVING_UP = 1024
_SAMPLE = np.dtype([("id", np.int64), ("read", np.int64), ("number", np.float64), ("bytes", np.float32)])


class _Window(NamedTuple):
    """The samples of all ranks, and what becomes of them."""

    samples: np.ndarray
    holders: np.ndarray
    schedule: Schedule
    served: Served


class BatchedEpoch:
    """
    Args:
        reads: The plain steps, from `reads_from` on.
        context: Theirs.
        share: This rank, and the number of ranks that the batches are for. Without peers, `reads` gives the
            samples of them all.
    """

    def __init__(
        self,
        reads: Generator[PlannedStep | None, None, None],
        reads_from: Position,
        context: Context,
        start: Position,
        packing: Packing,
        share: tuple[int, int],
        executor: Executor,
        maker: BatchMaker,
    ) -> None:
        self._reads, self._context, self._packing = reads, context, packing
        self._executor, self._maker = executor, maker
        self._rank, self._world_size = share
        self._holder = 0 if context.peers is None else self._rank
        self._layout = [*packing, self._world_size, context.batching.world_size]
        self._layout += [context.shuffle_window, context.window_bytes]
        self._position, self._read_to = start, reads_from
        self._starts = deque[Position]()  # of the reads since the oldest that a sample is held of
        self._count_reads = 0
        self._has_read_all = self._is_at_end_of_round = False
        self._dropped = Counter[float]()  # in mid-epoch, by bucket
        self._unmeasured: list[tuple[Job, int]] = []
        self._measuring = deque[tuple[Job, np.ndarray, Pending]]()
        self._reads_a_job = 1
        self._held, self._samples = Job([], np.zeros(0, np.uint64)), np.zeros(0, _SAMPLE)
        self._earlier: list[list[object]] = []
        self._done = np.zeros(0, np.int64)  # sorted ids that were served before a resume

    def steps(self) -> Generator[PlannedStep | None, None, None]:
        try:
            window, done = self._first_window()
            is_first = True
            while True:
                is_final = self._has_read_all
                steps = self._serve(window, done)
                first, (least, most) = self._count_reads, self._next_reads(window)
                total = len(steps)
                while steps:  # popped, so that served samples are freed
                    yield steps.popleft()._replace(ends_round=is_first)
                    is_first = False
                    # Within the first half of the steps, so that the numbers are there in time.
                    due = min(most, -(-2 * most * (total - len(steps)) // total))
                    self._read(first + min(least, due), first + due)
                    if due == most:
                        self._start_measuring()
                if is_final:
                    return
                self._read(first + least, first + most)
                window, done = self._planned(), 0
        finally:
            for *_, pending in self._measuring:
                self._executor.abandon(pending)
            self._reads.close()

    def _first_window(self) -> tuple[_Window, int]:
        """And how many of its steps are done."""
        if self._position.served is not None:
            saved, steps = Served(**self._position.served), self._position.round_step
            if saved.layout == self._layout:
                self._pass_over(saved.earlier)
                self._read(saved.reads, saved.reads)
                window = self._planned()
                if (window.served.ids, window.served.steps) == (saved.ids, saved.steps):
                    return window, steps
            # The samples may now come in another order, so those that are served can turn up at any time.
            sets = [ids for _, ids in saved.earlier] + [saved.done_after(steps)]
            self._pass_over([[None, ids] for ids in sets])
        self._read(_FIRST_READS, _FIRST_READS)
        return self._planned(), 0

    def _pass_over(self, earlier: list[list[object]]) -> None:
        self._earlier = list(earlier)
        self._done = np.sort(np.concatenate([self._done, *(unpacked_ids(str(ids)) for _, ids in earlier)]))
        self._keep(~self._is_done(self._samples["id"]))

    def _is_done(self, ids: np.ndarray) -> np.ndarray:
        return self._done.searchsorted(ids, "right") > self._done.searchsorted(ids)

    def _keep(self, is_kept: np.ndarray) -> None:
        self._held, self._samples = self._held.pick(np.flatnonzero(is_kept)), self._samples[is_kept]

    def _next_reads(self, window: _Window) -> tuple[int, int]:
        """The least and the most for the next window. They start few, so that training starts soon."""
        context, steps = self._context, window.schedule.count_steps
        together = context.batching.global_batch
        least = _LEAST_STEPS * len(window.schedule.places) // steps if steps else len(window.samples) // 2
        sizes = window.samples["bytes"][window.samples["bytes"] > 0]
        fitting = int(context.window_bytes * len(sizes) / max(1, sizes.sum(dtype=np.float64))) or 1
        most = min(
            min(context.shuffle_window, fitting) // READ_SAMPLES,
            min(_GROWTH * self._read_to.samples, _MOST_OF_ALL_RANKS) // together,
        )
        least = max(1, least // together)
        return least, max(least, most)

    def _read(self, least: int, most: int) -> None:
        """Until so many reads are done. A round of shards is as many records as may be held."""
        while self._count_reads < (least if self._is_at_end_of_round else most) and not self._has_read_all:
            if (step := next(self._reads, None)) is None:
                self._has_read_all = True
                break
            self._starts.append(step.before or self._read_to)
            self._unmeasured.append((step.job, self._count_reads))
            self._count_reads += 1
            self._read_to, self._has_read_all = step.position, step.position.ended
            self._is_at_end_of_round = step.ends_round
            if len(self._unmeasured) >= self._reads_a_job or step.ends_round:
                self._start_measuring()

    def _start_measuring(self) -> None:
        if not self._unmeasured:
            return
        jobs, reads = zip(*self._unmeasured, strict=True)
        self._unmeasured = []
        job = joined(jobs)
        samples = np.zeros(len(job.seeds), _SAMPLE)
        samples["id"] = unhashed(self._context.epoch.key("samples"), job.seeds)
        samples["read"] = np.repeat(reads, [len(each.seeds) for each in jobs])
        if len(wanted := np.flatnonzero(~self._is_done(samples["id"]))):
            job = job.pick(wanted)
            pending = self._executor.submit(self._maker, MeasureJob(*job))
            self._measuring.append((job, samples[wanted], pending))

    def _finish_measuring(self) -> np.ndarray:
        """Takes up the samples that have been read. Returns the ids of those that are skipped."""
        self._start_measuring()
        jobs, parts, errors = [self._held], [self._samples], []
        while self._measuring:
            job, samples, pending = self._measuring[0]
            made = result_of(pending, self._context.timeout, lambda: "The samples for batch_by were")
            self._measuring.popleft()
            reads = int(_JOB_SECONDS * len(samples) / READ_SAMPLES / max(made.seconds, 1e-6))
            self._reads_a_job = max(1, min(reads, 2 * self._reads_a_job, _MOST_READS_A_JOB))
            for name, amount in made.figures.items():
                count(name, amount)
            refs = job.refs.tolist() if isinstance(job.refs, np.ndarray) else list(job.refs)
            samples["number"] = np.nan
            if made.measured is not None:
                good = np.delete(np.arange(len(refs)), list(made.skipped))
                samples["number"][good], samples["bytes"][good] = made.measured.numbers, made.measured.bytes
                for place, kept in zip(good.tolist(), made.measured.kept, strict=False):
                    refs[place] = kept
            errors += [*made.skipped.values(), *self._over_limit(refs, samples["number"])]
            jobs.append(Job(refs, job.seeds))
            parts.append(samples)
        if errors and self._context.skips is not None:
            self._context.skips.add_batch(len(errors), errors)
        self._held, self._samples = joined(jobs), np.concatenate(parts)
        is_bad = np.isnan(self._samples["number"])
        skipped = self._samples["id"][is_bad]
        self._keep(~is_bad)
        return skipped

    def _over_limit(self, refs: list[object], sizes: np.ndarray) -> Iterator[DataError]:
        """Their sizes become NaN."""
        limit = self._packing.limit
        for place in np.flatnonzero(sizes > (limit or np.inf)).tolist():
            file, key = self._maker.locate(refs[place])
            error = DataError(
                f"its size is {sizes[place]:.12g}, and a whole batch may hold {limit:.12g}",
                file=file,
                sample=key,
                fix='cut it in a .map, raise the limit of the Budget, or pass on_error="skip".',
            )
            if self._context.skips is None:
                raise error
            sizes[place] = np.nan
            yield error

    def _planned(self) -> _Window:
        context, is_final = self._context, self._has_read_all
        own_skipped = self._finish_measuring()
        ages = (self._count_reads - self._samples["read"]) * context.batching.batch_size
        report = self._samples, propose(self._packing, self._samples["number"], ages, is_final), own_skipped
        occasion = "batch_by", context.epoch.number, self._count_reads
        reports = [report] if context.peers is None else context.peers.gather(occasion, report)
        samples, proposed, skipped = map(np.concatenate, zip(*reports, strict=True))
        holders = np.arange(len(reports)).repeat([len(each[0]) for each in reports])
        shuffle = context.epoch.key("batches", self._read_to.samples) if context.epoch.shuffle else None
        plan = schedule(
            self._packing, samples["number"], holders, proposed, self._world_size, is_final, shuffle
        )
        if len(skipped):
            self._earlier.append([self._read_to.samples, packed_ids(skipped)])
        return _Window(samples, holders, plan, self._served(samples, plan))

    def _served(self, samples: np.ndarray, plan: Schedule) -> Served:
        reads = self._count_reads - int(samples["read"].min(initial=self._count_reads))
        while len(self._starts) > reads:
            self._starts.popleft()
        start = start_of(self._starts or [self._read_to])
        self._earlier = [each for each in self._earlier if each[0] is None or each[0] > start["samples"]]
        ids = samples["id"][np.concatenate([plan.places, plan.dropped])]
        steps = np.concatenate([plan.steps + 1, np.zeros_like(plan.dropped)])[ids.argsort()]
        return Served(start, reads, self._layout, list(self._earlier), packed_ids(ids), packed(steps))

    def _serve(self, window: _Window, done: int) -> deque[PlannedStep]:
        """This rank's steps in a window, less the first `done`."""
        plan, position = window.schedule, self._position
        sizes = np.bincount(plan.steps).tolist()
        if len(plan.dropped):
            self._check_dropped(window)
        if self._has_read_all:
            plan = self._last(plan)
        jobs = self._jobs(plan, window.holders)
        spares = functools.partial(self._spares, self._held.spread(SPARES))
        is_left = np.ones(len(window.samples), bool)
        is_left[plan.places] = is_left[plan.dropped] = False
        self._keep(is_left[window.holders == self._holder])
        if not is_left.all():
            self._earlier.append([self._read_to.samples, window.served.ids])

        steps, served = deque[PlannedStep](), window.served._asdict()
        for number in range(done, len(sizes)):
            step, samples = position.step + 1, position.samples + sizes[number]
            position = Position(position.epoch, step, samples, round_step=number + 1, served=served)
            is_last = self._has_read_all and number + 1 == len(sizes)
            steps.append(PlannedStep(jobs[number], position.finished() if is_last else position, spares))
        self._position = position
        return steps

    def _check_dropped(self, window: _Window) -> None:
        """`drop_last` may cost a bucket what fills no batch, and not all of its samples."""
        context, plan, size = self._context, window.schedule, self._packing.max_samples
        has_waited = self._read_to.samples > _BATCHES_BEFORE_GIVING_UP * size * self._world_size
        has_no_step = not self._position.samples and not plan.count_steps and not context.is_solo
        if has_no_step and (self._has_read_all or has_waited):
            raise DataError(
                f"drop_last=True leaves no batch: of {self._read_to.samples} samples, too few share a bucket",
                fix="lower batch_size, use fewer buckets, or set drop_last=False.",
            )
        if self._has_read_all:
            return
        buckets = window.samples["number"][plan.dropped].tolist()
        self._dropped.update(buckets)
        if max(self._dropped[bucket] for bucket in buckets) >= size:
            raise DataError(
                f"drop_last=True would leave out whole batches of a bucket that fills too slowly: {size} of "
                "its samples do not come within the time that they can wait",
                fix="set drop_last=False, lower batch_size, use fewer buckets, or filter the rare ones out.",
            )

    def _last(self, plan: Schedule) -> Schedule:
        """The epoch's last steps, which must leave no rank waiting."""
        context, world_size = self._context, self._world_size
        if not self._position.samples and not context.is_solo:
            check_enough(len(plan.places), Batching(2, world_size, False), context.epoch.train, False)
        if plan.idle and context.equal_steps:
            raise ValueError(
                f"The last batches have one sample each, and cannot give {world_size} ranks the same number "
                "of steps. This strategy would hang on uneven ones. Let a batch hold 2 samples or more."
            )
        if not context.epoch.train:
            return plan
        context.log_repeats(plan.idle, world_size)
        return plan.with_repeats(world_size)

    def _jobs(self, plan: Schedule, holders: np.ndarray) -> list[Job]:
        """This rank's job in each step, once the ranks have handed each other what they lack."""
        me, peers = self._rank, self._context.peers
        own_places, donors = plan.places - holders.searchsorted(self._holder), holders[plan.places]
        is_held, is_mine = donors == self._holder, plan.ranks == me
        parts = {self._holder: self._held.pick(own_places[is_held & is_mine])}
        if peers is not None:
            outgoing = {}
            for rank in np.unique(plan.ranks[is_held & ~is_mine]).tolist():
                job = self._held.pick(own_places[is_held & (plan.ranks == rank)])
                outgoing[rank] = job.unsealed() if self._maker.reads_apart else job
            senders = np.unique(donors[is_mine & ~is_held]).tolist()
            parts.update(zip(senders, peers.exchange(outgoing, senders), strict=True))
        steps = plan.steps[is_mine]
        job = joined([parts[donor] for donor in sorted(parts)]).pick(steps.argsort(kind="stable"))
        stops = np.bincount(steps, minlength=plan.count_steps).cumsum().tolist()
        return list(map(job.part, [0, *stops], stops))

    def _spares(self, some: Job, step: int) -> Iterator[Job]:
        return some.singly(self._context.epoch.key("spares", step))
