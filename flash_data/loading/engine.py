"""The Engine behind a Loader: it counts the steps, fits a saved position to them, and runs the passes."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from flash_data.cache import renew_caches
from flash_data.core.plan import Plan
from flash_data.core.reader import Epoch, IndexedReader, Reader
from flash_data.core.task import has_on_device, is_replaced, note_seeds
from flash_data.loading.options import LoaderOptions
from flash_data.loading.plan.rows import saved_assignment
from flash_data.loading.plan.shards import Progress, ShardAssignment
from flash_data.loading.plan.steps import Batching, Identity, Job, Position, settle
from flash_data.loading.run.device import DeviceCopy, needs_copy, pinned, to_device
from flash_data.loading.run.executors import Executor, InProcess, Processes
from flash_data.loading.run.indexed import indexed_steps
from flash_data.loading.run.passes import Context, Delivery, KeyFinder, Pass, Resources
from flash_data.loading.run.ranks import Peers, Ranks
from flash_data.loading.run.rows import RowEpoch, Seated, row_assignment, row_settings
from flash_data.loading.run.sharded import ShardedEpoch, assignment_for, obstacles
from flash_data.loading.run.shuffle_quality import ShuffleQuality
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.loading.tasks import GivenTask, WorkerConfig, set_up
from flash_data.sources.shards.records import toggle_sizes
from flash_data.support.counters import collecting
from flash_data.support.randomness import for_repeats


class Engine:
    """
    Args:
        reader: The source's own. The maker's may have a cache around it.
        find_ranks: Called late: a loader is often made before its process group, and must still be split.

    Attributes:
        figures: Seconds and counts since the start, for the monitor and `doctor`.
        equal_steps: Evaluation would hang on uneven steps.
        copies_ahead: No code of the user's sees a batch before it is copied to the device.
        lacks_device: The user has not said where batches go, not even with None.
    """

    def __init__(
        self,
        reader: Reader,
        maker: BatchMaker,
        workers: WorkerConfig,
        options: LoaderOptions,
        *,
        batch_size: int,
        device: torch.device | None,
        find_ranks: Callable[[], Ranks],
    ) -> None:
        self._reader, self.options = reader, options
        self.batch_size, self.device, self.find_ranks = batch_size, device, find_ranks
        self.traits = reader.traits()
        self._rows = row_settings(reader) if self.traits.rows else None
        self._employ(maker, workers)
        self.equal_steps, self.copies_ahead, self.lacks_device = False, True, False
        self.shuffle_quality = ShuffleQuality(reader, options)
        self.figures: defaultdict[str, float] = defaultdict(float)
        self.resources = Resources(maker.reader, options.max_skipped if maker.skip else None)

    def _employ(self, maker: BatchMaker, workers: WorkerConfig) -> None:
        self.maker, self.workers, self.task = maker, workers, maker.compiled.task
        if self._rows is not None and not isinstance(maker.reader, Seated):
            maker.reader = Seated(maker.reader)

    @property
    def plan(self) -> Plan:
        """That of the current pass, or before any, of the first epoch."""
        return self.maker.compiled.plan

    @property
    def has_on_device(self) -> bool:
        return self.traits.uses_task and has_on_device(self.task)

    def change_task(self, task: GivenTask, default_workers: int) -> None:
        """Between passes. A cache stays if it holds what the new Task would prepare."""
        self.resources.claim()
        self.resources.end_pass()
        self.resources.end_workers()
        stage = self.task.stage
        maker, workers = set_up(
            self._reader, task, stage, self.options, self.device, default_workers, self.maker
        )
        self._employ(maker, workers)
        self.resources.reader = self.maker.reader

    @property
    def batching(self) -> Batching:
        if self.traits.batched:
            return Batching(1, self.find_ranks().world_size, False)
        return Batching(self.batch_size, self.find_ranks().world_size, self.options.drop_last)

    @functools.cached_property
    def identity(self) -> Identity:
        return Identity(self._reader.fingerprint(), self.options.seed, self.options.shuffle)

    def count(self, epoch: int = 0) -> int | None:
        """The samples in an epoch, where they decide this rank's number of steps."""
        reader: Any = self.maker.reader
        if isinstance(reader, IndexedReader):
            return reader.epoch_size()
        _, world_size, members = self.find_ranks()
        if world_size > 1 and members is None and self.traits.split != "replicated":
            return None
        return reader.for_epoch(self._context(epoch).epoch).count()

    def resumed(self, position: Position, identity: Identity) -> Position:
        """A saved position, once it is known to fit the data; or else a new epoch, if that is allowed."""
        for _ in range(2):  # the second turn undoes the first, if that did not help
            if identity.data != self.identity.data:
                toggle_sizes(self._reader)
                del self.identity
        changes = self.identity.differences(identity)
        if position.shards is not None and not changes:
            changes = self._obstacles(position.shards)
        return settle(position, changes, self.options.on_data_change)

    def renumbered(self, position: Position) -> Position:
        """Number the steps so that the last is still the loader's len(), whatever the batches were before."""
        if not position.mid_epoch or (samples := self.count(position.epoch)) is None:
            return position
        left = self.batching.count_steps(samples - position.samples)
        if not left:
            return position.finished()
        if position.shards is not None and self._assignment().continues(
            Progress.from_state(position.shards).assignment
        ):
            return position
        return replace(position, step=self.batching.count_steps(samples) - left)

    def begin(self, start: Position) -> Pass:
        resources, options, members = self.resources, self.options, self.find_ranks().members
        resources.claim()
        resources.end_pass()
        identity = self.identity  # lists the data, so that workers inherit the list
        kind, workers, _ = self.workers
        self.maker.begin_pass(start.epoch)
        if self.lacks_device:
            self.check_device()
        renew_caches(self.maker.reader)
        if kind == "process":  # fresh copies, which have whatever the user has changed since the last pass
            resources.end_workers()
        if resources.executor is None:
            resources.executor = self._make_executor()
        ahead = 2 * workers if kind == "process" else workers + 2
        if members is not None:
            resources.peers = resources.peers or Peers(members, 2 * options.timeout)
            settings = {
                **vars(identity),
                "position": (start.epoch, start.step),
                "batch_size": self.batch_size,
                "drop_last": options.drop_last,
                "group_by": options.group_by is not None,
                "window": (options.shuffle_window, options.window_bytes),
                "length": self.count(start.epoch),
                "sequences": self._rows and self._rows[:2],
            }
            if self.traits.split == "own":  # each rank has its own data
                del settings["data"]
            ahead = resources.peers.agree_to_start(settings, ahead)
        reader: Any = self.maker.reader
        context = self._context(start.epoch)
        if options.group_by is not None:
            finder = KeyFinder(resources.executor, resources.peers, workers, options.timeout)
            context = replace(context, key_finder=finder)
        if isinstance(reader, IndexedReader):
            steps = indexed_steps(reader, context, start)
        elif self._rows is not None:
            steps = RowEpoch(reader.inner, self._rows, context, start).steps()
            # No step may be left out, even in evaluation, and padding fills each.
            batching = replace(context.batching, drop_last=False)
            context = replace(context, batching=batching, epoch=replace(context.epoch, train=True))
        else:
            steps = ShardedEpoch(reader, context, start).steps()
        resources.running = Pass(
            steps, self.maker, resources.executor, context, ahead, self.shuffle_quality, self._ships()
        )
        return resources.running

    def take(self, running: Pass) -> Delivery | None:
        start, totals = time.perf_counter(), self.figures
        with collecting() as figures:
            delivery = running.next()
        for name, amount in figures.items():
            totals[name] += amount
        totals["wait"] += time.perf_counter() - start
        totals["skipped"] = self.resources.skips.total if self.resources.skips else 0
        if delivery is not None:
            totals["batches"] += 1
            totals["samples"] += self.batch_size if self.traits.batched else len(delivery.job.seeds)
        return delivery

    def copy(self, batch: Any, device: torch.device, device_copy: DeviceCopy | None) -> Any:
        start = time.perf_counter()
        is_prepared = device_copy is not None and device_copy.holds(batch) and device == self.device
        batch = device_copy.receive() if device_copy and is_prepared else to_device(batch, device)
        self.figures["copy"] += time.perf_counter() - start
        return batch

    def on_device(self, batch: Any, job: Job) -> Any:
        if not self.has_on_device:
            return batch
        self.note_batch(job)
        return self.task.on_device(batch)

    def note_batch(self, job: Job) -> None:
        """The batch of this job is the next for the Task's `on_device`."""
        note_seeds(self.task, for_repeats(job.seeds, self.plan.repeats))

    def check_device(self) -> None:
        """Refuses to leave out work that the user has asked for. A recipe may change with the epoch."""
        if self.traits.uses_task and (self.plan.needs_device or is_replaced(self.task, "on_device")):
            raise ValueError(
                f"{type(self.task).__name__}.on_device has work to do, such as normalising or mixing, but "
                'the Loader has no device. Pass device="cpu" or your own. Or pass device=None, and call '
                "loader.task.on_device(batch) yourself."
            )

    def _obstacles(self, saved: dict[str, Any]) -> list[str]:
        """Why the rest of a sharded epoch cannot be dealt to the ranks as they are now."""
        if self._rows is None:
            return obstacles(Progress.from_state(saved).assignment, self._assignment(), self.traits)
        now = row_assignment(self._rows, self._context(0).epoch, self.find_ranks().members is not None)
        if saved_assignment(saved).solo_rank != now.solo_rank:
            return ["the state was saved with another split between ranks, or by another unconnected rank"]
        return []

    def _ships(self) -> bool:
        is_copied = self.device is not None and needs_copy(self.device)
        return is_copied and self.maker.collates and self.copies_ahead

    def _make_executor(self) -> Executor:
        ships = self._ships()
        pins = self.device is not None and self.device.type == "cuda" and self.maker.collates
        finish = functools.partial(_finish, self.device if ships or pins else None, ships)
        kind, workers, adapts = self.workers
        if kind == "process" and workers:
            return Processes(self.maker, workers, finish)
        return InProcess(self.maker, workers, finish, adapts)

    def _context(self, number: int) -> Context:
        options, (rank, world_size, _) = self.options, self.find_ranks()
        epoch = Epoch(
            seed=options.seed,
            number=number,
            shuffle=options.shuffle,
            train=options.train,
            rank=rank,
            world_size=world_size,
            batch_size=self.batch_size,
            drop_last=options.drop_last,
            num_workers=self.workers.workers,
            device=self.maker.compiled.setting.device,
        )
        return Context(
            epoch=epoch,
            batching=self.batching,
            peers=self.resources.peers,
            skips=self.resources.skips,
            shuffle_window=options.shuffle_window,
            window_bytes=options.window_bytes,
            timeout=options.timeout,
            equal_steps=self.equal_steps and not options.train,
            on_data_change=options.on_data_change,
        )

    def _assignment(self) -> ShardAssignment:
        return assignment_for(self.traits, self._context(0), self.find_ranks().members is not None)


def _finish(device: torch.device | None, ships: bool, made: BatchResult) -> BatchResult:
    if device is not None and ships:
        made.device_copy = DeviceCopy(made.batch, device)
    elif device is not None:
        made.batch = pinned(made.batch, device)
    return made
