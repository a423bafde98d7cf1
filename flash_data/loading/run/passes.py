"""One pass over a source: keeps the workers fed, and gives their batches back in order."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.reader import Epoch, Reader
from flash_data.errors import DataError
from flash_data.loading.plan.steps import (
    SPARES,
    Batching,
    EarlyJob,
    Job,
    KeyJob,
    PlannedStep,
    Position,
    check_enough,
    joined,
    share,
)
from flash_data.loading.run.device import Shipment
from flash_data.loading.run.executors import InProcess, Pending, Threads, join_all, result_of
from flash_data.loading.run.lane_process import LaneProcess
from flash_data.loading.run.processes import Executor
from flash_data.loading.run.ranks import Peers
from flash_data.loading.run.shuffle_quality import ShuffleQuality
from flash_data.loading.run.skips import Skips
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.support import buffers
from flash_data.support.counters import count
from flash_data.support.files import are_unchanged

_MOST_AT_ONCE = 64  # a worker holds that many loaded samples
log = logging.getLogger("flash_data")
_LOGGED_REPEATS = 10


@dataclass(frozen=True)
class KeyFinder:
    """Has the workers find the keys that `group_by` sorts by."""

    executor: Executor
    maker: BatchMaker
    peers: Peers | None
    workers: int
    timeout: float

    def own(self, job: Job) -> np.ndarray:
        """The keys of samples that only this rank holds."""
        count = len(job.seeds)
        step = max(1, min(_MOST_AT_ONCE, -(-count // max(1, self.workers))))
        jobs = (KeyJob(*job.part(at, at + step)) for at in range(0, count, step))
        parts = [self.executor.submit(self.maker, each) for each in jobs]
        try:
            return np.array([key for part in parts for key in self._result(part)], np.float64)
        finally:
            for part in parts:
                self.executor.abandon(part)

    def shared(self, job: Job, rank: int, world_size: int) -> np.ndarray:
        """The keys of samples that all ranks hold. Those that can talk divide the work."""
        if self.peers is None:
            return self.own(job)
        keys = self.own(job.part(*share(len(job.seeds), rank, world_size)))
        return np.concatenate(self.peers.gather("the keys of group_by", keys))

    def _result(self, part: Pending) -> list[float]:
        return result_of(part, self.timeout, lambda: "The keys for group_by were").batch


@dataclass(frozen=True)
class Context:
    """What the runners of an epoch's steps need to know.

    Attributes:
        peers: The other ranks; None on one rank, and where ranks were given without a process group.
        skips: None where errors are raised.
        equal_steps: Evaluation would hang on uneven steps.
        is_solo: There are other ranks, and no process group to reach them by.
        key_finder: None without `group_by`.
        is_rebatched: The steps only supply `batch_by` with samples, so a rank may have none in one.
    """

    epoch: Epoch
    batching: Batching
    peers: Peers | None
    skips: Skips | None
    shuffle_window: int
    window_bytes: int
    timeout: float
    equal_steps: bool
    on_data_change: str = "raise"
    is_solo: bool = False
    key_finder: KeyFinder | None = None
    is_rebatched: bool = False

    @property
    def fills_last_step(self) -> bool:
        """A rank for which no sample is left repeats one."""
        return self.epoch.train and not self.is_rebatched

    @property
    def least_batch(self) -> int:
        """A training batch that skipping has left smaller is filled up."""
        return self.batching.batch_size if self.batching.drop_last else 1

    def gather(self, occasion: object, value: Any) -> list[Any]:
        """Every rank's value. What each has skipped travels with it, so that all judge the same losses."""
        if self.peers is None:
            return [value]
        reports = self.peers.gather(occasion, (value, self.skips and self.skips.own))
        if self.skips is not None:
            others = [losses for rank, (_, losses) in enumerate(reports) if rank != self.epoch.rank]
            self.skips.others = [losses for losses in others if losses is not None]
            self.skips.judge()
        return [value for value, _ in reports]

    def check_enough(self, samples: int) -> None:
        check_enough(samples, self.batching, self.epoch.train, self.equal_steps)

    def log_repeats(self, missing: int, world_size: int) -> None:
        if missing > 0 and self.epoch.rank == 0:
            log.warning(
                "Epoch %d repeats %d sample(s), to give each of %d ranks a last batch.",
                *(self.epoch.number, missing, world_size),
            )


class Delivery(NamedTuple):
    """A batch, the samples in it, the position after it, and any prepared copy to the device."""

    batch: Any
    job: Job
    position: Position
    device_copy: Shipment | None = None


class Pass:
    """
    Args:
        ahead: How many steps to plan beyond the one in hand. Planning makes collectives, so this must be
            the same on every rank.

    Attributes:
        wanted: How many steps the caller will take, if it is known to stop early.
        most_steps: The pass ends after so many, those whose samples were all skipped among them.
        rests_on_known: The last batch used nothing outside the process but files that we have read.
        batch_seconds: How long it took to make.
    """

    def __init__(
        self,
        steps: Generator[PlannedStep | None, None, None],
        maker: BatchMaker,
        executor: Executor,
        context: Context,
        ahead: int,
        shuffle_quality: ShuffleQuality,
    ) -> None:
        self._steps, self._maker, self._executor, self._context = steps, maker, executor, context
        self.ahead = ahead
        self.wanted: float = math.inf
        self.most_steps: float = math.inf
        self.rests_on_known = self._is_all_read = self._has_planned_last = False
        self.batch_seconds, self._early = 0.0, 0
        self._least = context.least_batch
        self._queue: deque[tuple[PlannedStep, Pending | None]] = deque()
        self.taken, self._emptied, self._shuffle_quality = 0, False, shuffle_quality
        self._last_good: Job | None = None
        self._repeats = 0
        self._is_closed = False
        self._sender: Threads | None = None

    def next(self) -> Delivery | None:
        """The next batch, or None when the epoch is over."""
        while True:
            self._plan(self.ahead + 1, Job)
            if not self._queue:
                self._check_some_were_good()
                return None
            step, pending = self._queue.popleft()
            self.taken += 1
            if self.taken > self.wanted:
                self.wanted = math.inf
            if self.taken <= self._early and pending is not None:
                pending = self._if_still_good(step.job, pending)
            made, job = self._finished(step.job, pending)
            if self._context.epoch.train and len(job.seeds) < self._least:
                made, job = self._filled_up(step, job)
            if made is not None and len(job.seeds):
                self._last_good = job
                peers, ranks = self._context.peers, self._context.epoch.world_size
                self._shuffle_quality.add(step._replace(job=job), made.labels, peers, ranks)
                batch = made.batch if self._maker.collates else self._maker.collate_here(made.batch, job)
                following = self._queue[0][1] if self._queue else None
                if made.device_copy is not None and isinstance(following, Future):
                    made.device_copy.send()  # first, so that it does not wait behind the next one's copy
                    self._sender = self._sender or Threads(1, "copy")
                    following.add_done_callback(self._send_ahead)
                return Delivery(batch, job, step.position, made.device_copy)
            self._emptied |= made is not None
            if self._context.equal_steps:
                raise DataError(
                    "a whole evaluation batch was skipped, and this strategy hangs on uneven steps",
                    fix="repair or remove the samples named in the log.",
                )

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def has_planned_all(self) -> bool:
        """The steps that are left are all with the workers."""
        return self._has_planned_last or self.taken + len(self._queue) >= self.wanted

    @property
    def sees_end(self) -> bool:
        """Nothing more has to be read for the steps that are left."""
        return self._is_all_read or self.has_planned_all

    def start_reading(self) -> None:
        """For a sharded epoch that is begun early."""
        next(self._steps)

    def plan_early(self, steps: int) -> bool:
        """Have so many steps made before the epoch begins. False if it has turned out not to be possible."""
        self._plan(max(1, steps), EarlyJob)
        self._early = len(self._queue)
        return bool(self._queue)

    def wait_for_threads(self) -> None:
        """Until the jobs in this process are done."""
        if isinstance(self._executor, InProcess):
            wait(
                [pending for _, pending in self._queue if isinstance(pending, Future)], self._context.timeout
            )

    def close(self) -> None:
        while self._queue:
            pending = self._queue.pop()[1]
            if pending is not None:
                self._executor.abandon(pending)
        self._is_closed = True
        join_all([self._sender] if self._sender else [])
        self._steps.close()

    def _send_ahead(self, done: Future[BatchResult]) -> None:
        """The next batch is copied during the step on this one. A failure comes again when it is received."""
        is_good = not self._is_closed and not done.cancelled() and done.exception() is None
        if is_good and self._sender and (device_copy := done.result().device_copy) is not None:
            self._sender.submit(device_copy.send)

    def _check_some_were_good(self) -> None:
        """A rank without one evaluation batch would leave the others waiting for its metrics."""
        has_metrics = self._maker.compiled.task.stage != "predict"
        if has_metrics and self._emptied and self._last_good is None and self._context.peers is not None:
            raise DataError(
                "every evaluation sample on this rank was skipped",
                fix="repair or remove the samples named in the log.",
            )

    def _plan(self, steps: int, kind: type[Job]) -> None:
        while not self._queue or len(self._queue) < min(steps, self.wanted - self.taken):
            if self._queue and not self.taken and self._queue[-1][0].ends_round:
                return  # the first batch waits for one window only
            if self.taken + len(self._queue) >= self.most_steps or (step := next(self._steps, None)) is None:
                return
            pending = self._executor.submit(self._maker, kind(*step.job)) if len(step.job.seeds) else None
            self._queue.append((step, pending))
            self._is_all_read, self._has_planned_last = step.is_all_read, step.position.ended

    def _if_still_good(self, job: Job, early: Pending) -> Pending:
        """The batch that was made before its epoch began, or else a new one."""
        try:
            made = self._wait(job, early)
        except TimeoutError:
            raise
        except Exception:  # the user may have mended the cause since
            return self._executor.submit(self._maker, job)
        if made.skipped or made.rests_on is None or not are_unchanged(made.rests_on):
            return self._executor.submit(self._maker, job)
        return lambda: made

    def _finished(self, job: Job, pending: Pending | None) -> tuple[BatchResult | None, Job]:
        """A job's result, and those of its samples that are in it."""
        if pending is None:
            return None, job
        made = self._wait(job, pending)
        self.rests_on_known, self.batch_seconds = made.rests_on is not None, made.seconds
        for name, amount in made.figures.items():
            count(name, amount)
        if self._context.skips is not None:
            self._context.skips.add_batch(len(job.seeds), list(made.skipped.values()))
        return made, job.without(made.skipped)

    def _wait(self, job: Job, pending: Pending | None = None) -> BatchResult:
        def subject() -> str:
            file, key = self._maker.locate(job.refs[0])
            where = f" of {file}" if file else ""
            return f"The batch that starts with sample {key!r}{where} was"

        return result_of(pending or self._executor.submit(self._maker, job), self._context.timeout, subject)

    def _stand_ins(self, step: PlannedStep, missing: int) -> Job | None:
        """Up to `missing` good samples. They depend on the step alone, so a resumed run finds the same."""
        assert self._context.skips is not None
        nearby = max(SPARES, self._least)
        search = islice(step.spares(step.position.step), nearby + self._context.skips.allowed())
        while some := list(islice(search, missing)):
            job = joined(some)
            skipped = self._wait(job).skipped
            if len(skipped) < len(some):
                return job.without(skipped)
        return None

    def _filled_up(self, step: PlannedStep, good: Job) -> tuple[BatchResult, Job]:
        """A training batch in which good samples repeat, so that this rank still takes the step."""
        missing = self._least - len(good.seeds)
        # Under batch_by, no two samples may meet that were not meant to.
        wanted = int(not len(good.seeds)) if self._context.is_rebatched else missing
        parts = [job for job in (good, self._stand_ins(step, wanted)) if job is not None and len(job.seeds)]
        if not parts and self._last_good is not None:  # a stream, which cannot be searched
            parts = [self._last_good]
        if not parts:
            raise DataError(
                "a training batch has no good sample, and none was found to stand in",
                fix="list the bad samples with `flash-data check`.",
            )
        job = joined(parts)
        job = job.pick(np.arange(self._least) % len(job.seeds))
        made = self._wait(job)
        if made.skipped:  # the storage has failed meanwhile, or the spare does not fit the others
            job = job.without(made.skipped)
            if not len(job.seeds):
                raise next(iter(made.skipped.values()))
            job = job.pick(np.arange(self._least) % len(job.seeds))
            made = self._wait(job)
        self._repeats += 1
        if self._repeats <= _LOGGED_REPEATS:
            log.warning(
                "Step %d is %d sample(s) short on this rank, so it repeats samples such as %r.",
                *(step.position.step, missing, self._maker.key_of(job.refs[-1])),
            )
        return made, job


@dataclass
class NextEpoch:
    """A pass that was begun before its turn."""

    running: Pass
    skips: Skips | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Resources:
    """What a loader holds open. It is kept apart from the loader, so that dropping that releases it."""

    def __init__(self, reader: Reader, max_skipped: int | float | None) -> None:
        self.reader, self._max_skipped = reader, max_skipped
        self._start_empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return Resources, (self.reader, self._max_skipped)

    def _start_empty(self) -> None:
        self.skips = self.new_skips()
        self.running: Pass | None = None
        self._next_epoch: weakref.ref[NextEpoch] | None = None
        self.executor: Executor | None = None
        self.lanes: LaneProcess | None = None
        self.peers: Peers | None = None
        self._owner = os.getpid()

    @property
    def next_epoch(self) -> NextEpoch | None:
        """Its owner is the Engine. It leads to users' objects, which may hold the loader."""
        return None if self._next_epoch is None else self._next_epoch()

    @next_epoch.setter
    def next_epoch(self, begun: NextEpoch | None) -> None:
        self._next_epoch = None if begun is None else weakref.ref(begun)

    def new_skips(self) -> Skips | None:
        return None if self._max_skipped is None else Skips(self._max_skipped)

    def end_pass(self) -> None:
        if os.getpid() != self._owner:  # a forked copy, to which the original's threads did not come along
            self._inherited = dict(vars(self))  # kept, so that nothing finalises them
            self._start_empty()
        running, self.running = self.running, None
        if running is not None:
            running.close()

    def end_next_epoch(self) -> None:
        next_epoch, self.next_epoch = self.next_epoch, None
        if next_epoch is not None:
            next_epoch.running.close()

    def end_workers(self, at_once: bool = False) -> None:
        at_once |= self.next_epoch is not None  # nobody wants what they are making
        self.end_next_epoch()
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.close(at_once)

    def end_lanes(self, at_once: bool = False) -> None:
        """Their workers go too, which hold the file that the two share."""
        self.end_workers(at_once)
        lanes, self.lanes = self.lanes, None
        if lanes is not None:
            lanes.close(at_once)

    def close(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._owner:  # a forked copy must not stop the original's workers
            return
        peers, self.peers = self.peers, None
        if peers is not None and error is not None:
            peers.fail(error)
        elif peers is not None:
            peers.close()
        has_run = self.executor is not None
        self.end_pass()
        self.end_lanes(at_once=error is not None)
        if has_run:
            self.reader.close()
            buffers.release()
        if self.skips is not None:
            self.skips.report()
