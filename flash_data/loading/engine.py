"""The Engine behind a Loader: it counts the steps, fits a saved position to them, and runs the passes."""

from __future__ import annotations

import functools
import logging
import math
import numbers
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from flash_data.cache import Cached, CacheSettings, cached, renew_caches
from flash_data.core.learning import Learner, ReaderAdapter
from flash_data.core.plan import Plan, Setting
from flash_data.core.reader import (
    Epoch,
    IndexedReader,
    Reader,
    ShardedReader,
    readers_in,
    renew_sides,
    sides_in,
)
from flash_data.core.task import Task, is_replaced, note_seeds, runs_user_code
from flash_data.loading.batch_by import Buckets, Budget, is_by_size, packing_of
from flash_data.loading.plan.batches import Packing
from flash_data.loading.plan.rows import saved_assignment
from flash_data.loading.plan.served import plain_start
from flash_data.loading.plan.shards import SHUFFLE_WINDOW, WINDOW_BYTES, Progress
from flash_data.loading.plan.steps import Batching, Identity, Job, PlannedStep, Position, settle
from flash_data.loading.run.batched import READ_SAMPLES, BatchedEpoch
from flash_data.loading.run.carryover import Carryover
from flash_data.loading.run.device import Shipment, needs_copy, pinned, to_device
from flash_data.loading.run.executors import InProcess
from flash_data.loading.run.indexed import indexed_steps
from flash_data.loading.run.lane_process import LaneProcess
from flash_data.loading.run.passes import Context, Delivery, KeyFinder, NextEpoch, Pass, Resources
from flash_data.loading.run.processes import Processes
from flash_data.loading.run.ranks import Peers, Ranks
from flash_data.loading.run.rows import RowEpoch, Seated, row_assignment, row_settings
from flash_data.loading.run.sharded import ShardedEpoch, assignment_for
from flash_data.loading.run.shuffle_quality import ShuffleQuality
from flash_data.loading.run.work import BatchMaker, BatchResult, CompiledTask
from flash_data.loading.run.workers import chosen_workers
from flash_data.loading.tasks import CollateTask, GivenTask, has_same_value, own_task
from flash_data.sources.shards.records import toggle_sizes
from flash_data.support.counters import collecting
from flash_data.support.randomness import for_repeats

log = logging.getLogger("flash_data")
_CHOICES = {
    "executor": ("auto", "thread", "process"),
    "on_error": ("raise", "skip"),
    "on_data_change": ("raise", "new_epoch"),
}
_AT_LEAST = {"batch_size": 1, "eval_batch_size": 1, "num_workers": 0, "shuffle_window": 1, "window_bytes": 1}
_MAY_BE_NONE = ("eval_batch_size", "num_workers")


def check_options(**options: Any) -> None:
    """For the arguments of both Loader and DataModule."""
    for name, value in options.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}.")
        if name in _AT_LEAST and not (value is None and name in _MAY_BE_NONE):
            least = _AT_LEAST[name]
            if not _is_count(value, least):
                raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
        if name == "timeout" and not (isinstance(value, numbers.Real) and 0 < float(value) <= 1e9):
            raise ValueError(f"timeout must be a positive number of seconds, at most 1e9, not {value!r}.")
        if name == "max_skipped" and not (_is_count(value, 0) or _is_share(value)):
            raise ValueError(f"max_skipped must be a count, or a share from 0.0 to 1.0, not {value!r}.")
        if name == "group_by" and not (value is None or value == "size" or callable(value)):
            raise ValueError(f'group_by must be "size" or a function of one sample, not {value!r}.')
        if name == "batch_by" and not (value is None or isinstance(value, Budget | Buckets)):
            raise TypeError(f"batch_by must be an fd.Budget or fd.Buckets, not {value!r}.")
        if name == "batch_by" and value is not None and options.get("group_by") is not None:
            raise ValueError("Give batch_by or group_by, not both. Budget(padded=True) also groups by size.")
        if name in ("transform", "augment") and value is not None and not callable(value):
            advice = " Put several steps in a Compose." if isinstance(value, list | tuple) else ""
            raise TypeError(f"{name} must be a function of one sample, not {value!r}.{advice}")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _is_share(value: object) -> bool:
    return isinstance(value, float) and 0 <= value <= 1


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """The Loader's arguments of the same names."""

    train: bool
    shuffle: bool
    seed: int
    num_workers: int | None
    executor: Literal["auto", "thread", "process"]
    drop_last: bool
    on_error: Literal["raise", "skip"]
    augment: Callable[..., Any] | None
    cache: str | Path | None
    cache_key: str | None
    cache_bytes: int | None
    shuffle_window: int = SHUFFLE_WINDOW
    window_bytes: int = WINDOW_BYTES
    max_skipped: int | float = 0.01
    on_data_change: Literal["raise", "new_epoch"]
    timeout: float = 600.0
    group_by: Literal["size"] | Callable[[Any], float] | None
    batch_by: Budget | Buckets | None = None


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
        has_next_epoch: Whether another pass will follow this one, where that is known.
        steps_wanted: After so many of an epoch's steps the caller stops.
        most_steps: A pass of evaluation ends after so many.
    """

    maker: BatchMaker

    def __init__(
        self,
        reader: Reader,
        options: LoaderOptions,
        batch_size: int,
        device: torch.device | None,
        find_ranks: Callable[[], Ranks],
    ) -> None:
        self._reader = reader
        self.options = options
        self.traits = reader.traits()
        self.batch_size, self.device, self.find_ranks = batch_size, device, find_ranks
        self._rows = row_settings(reader) if self.traits.rows else None
        self.equal_steps, self.copies_ahead, self.lacks_device = False, True, False
        self.has_next_epoch: bool | None = None
        self.steps_wanted: float = math.inf
        self.most_steps: float = math.inf
        self._begun: NextEpoch | None = None
        self._passes, self._may_begin_next = 0, False
        self.shuffle_quality = ShuffleQuality(self.traits)
        self.figures: defaultdict[str, float] = defaultdict(float)
        self.resources = Resources(reader, options.max_skipped if options.on_error == "skip" else None)

    def set_task(self, given: GivenTask, stage: str, default_workers: int) -> Task:
        """Before the first pass, or between two. Returns the loader's own copy of the Task."""
        options, task = self.options, own_task(given, stage)
        self._check_source(given)
        self.resources.end_pass()
        self.resources.end_lanes()
        task.receive_info(self._reader.info)
        reader = task.adapt_reader(self._reader) if isinstance(task, ReaderAdapter) else self._reader
        if isinstance(task, Learner):
            task.fit(reader)
        device = None if self.device is None else str(self.device)
        compiled = CompiledTask(task, Setting(info=reader.info, augment=options.augment, device=device))
        plan = compiled.plan  # with the steps of every epoch
        if plan.slow_steps:
            names = ", ".join(dict.fromkeys(plan.slow_steps))
            log.warning("These steps run in Python, as written, which is slower: %s.", names)
        if options.group_by == "size" and plan.size_of is None:
            raise TypeError(
                f'{type(task).__name__} does not know the size of a sample, so it takes no group_by="size". '
                'Pass a function, such as lambda sample: len(sample["tokens"]).'
            )
        if is_by_size(options.batch_by) and plan.output_sizes is None:
            raise TypeError(
                f'{type(task).__name__} knows no image sizes, so it takes no Buckets("size"). '
                'Pass a function, such as lambda sample: sample["image"].shape.'
            )
        reader, prepared = self._reader_for(compiled, reader)
        collates = not (isinstance(task, CollateTask) and task.needs_main_process)
        user_code = self.traits.uses_task and collates and runs_user_code(task, plan)
        user_code |= any(op.place == "python" for op in plan.ops)
        self.workers = chosen_workers(
            options.executor, options.num_workers, default_workers, reader, task, user_code, self.device
        )
        seeding = self.workers.seeding
        if plan.needs_seeding and seeding == "none":
            raise ValueError(
                "On threads, steps that run as written cannot draw the same for every frame of a window. "
                'Use executor="auto" or "process", or num_workers=0.'
            )
        pins_memory = self.device is not None and self.device.type == "cuda" and not self.workers.are_apart
        compiled.compile(epoch=0, pins_memory=pins_memory)
        skip = options.on_error == "skip"
        self.maker = BatchMaker(reader, compiled, prepared, collates, skip, seeding, options.group_by)
        self.maker.batch_by, self.maker.reads_apart = options.batch_by, self.workers.reads_apart
        self.task, self.resources.reader = task, reader
        self._has_cache = any(isinstance(layer, Cached) for layer in readers_in(reader))
        self._carryover = Carryover(self.maker, self.workers)
        return task

    @property
    def plan(self) -> Plan:
        """That of the current pass, or before any, of the first epoch."""
        return self.maker.compiled.plan

    @property
    def has_on_device(self) -> bool:
        return self.traits.uses_task and self.maker.compiled.has_on_device

    @property
    def batching(self) -> Batching:
        """That of the plain steps, which under `batch_by` only supply the samples."""
        world_size = self.find_ranks().world_size
        if self.traits.batched:
            return Batching(1, world_size, False)
        if self.options.batch_by is None:
            return Batching(self.batch_size, world_size, self.options.drop_last)
        readers = self._reading_ranks().world_size
        return Batching(READ_SAMPLES * world_size // readers, readers, False)

    @property
    def _packing(self) -> Packing | None:
        batch_by = self.options.batch_by
        return None if batch_by is None else packing_of(batch_by, self.batch_size, self.options.drop_last)

    def _reading_ranks(self) -> Ranks:
        """Ranks that cannot tell each other the sizes for `batch_by` each read all samples, if they can."""
        ranks = self.find_ranks()
        can_read_all = isinstance(self.maker.reader, IndexedReader) or self.traits.split == "replicated"
        reads_all = self.options.batch_by is not None and ranks.members is None and can_read_all
        return Ranks(0, 1, None) if reads_all else ranks

    @functools.cached_property
    def identity(self) -> Identity:
        return Identity(self._reader.fingerprint(), self.options.seed, self.options.shuffle)

    def count(self, epoch: int = 0) -> int | None:
        """The samples in an epoch, where they decide this rank's number of steps."""
        return self._count_samples(epoch) if self.options.batch_by is None else None

    def _count_samples(self, epoch: int) -> int | None:
        reader = self.maker.reader
        if isinstance(reader, IndexedReader):
            return reader.epoch_size()
        assert isinstance(reader, ShardedReader)
        context = self._context(epoch)
        if context.is_solo and self.traits.split != "replicated":
            return None
        return reader.for_epoch(context.epoch).count()

    def resumed(self, position: Position, identity: Identity) -> Position:
        """A saved position, once it is known to fit the data; or else a new epoch, if that is allowed."""
        for _ in range(2):  # the second turn undoes the first, if that did not help
            if identity.data != self.identity.data:
                toggle_sizes(self._reader)
                del self.identity
        changes = self.identity.differences(identity)
        if position.served is not None and self.options.batch_by is None:
            changes.append("the epoch was begun with batch_by=, and there is now none")
        if (shards := plain_start(position).shards) is not None and not changes:
            changes = self._obstacles(shards)
        return settle(position, changes, self.options.on_data_change)

    def renumbered(self, position: Position) -> Position:
        """Number the steps so that the last is still the loader's len(), whatever the batches were before."""
        return self._renumbered(position) if self.options.batch_by is None else position

    def _renumbered(self, position: Position) -> Position:
        if not position.mid_epoch or (samples := self._count_samples(position.epoch)) is None:
            return position
        left = self.batching.count_steps(samples - position.samples)
        if not left:
            return position.finished()
        if position.shards is not None:
            now = assignment_for(self.traits, self._context(0))
            if now.continues(Progress.from_state(position.shards).assignment):
                return position
        return replace(position, step=self.batching.count_steps(samples) - left)

    def begin(self, start: Position) -> Pass:
        resources, options, members = self.resources, self.options, self.find_ranks().members
        resources.end_pass()
        identity = self.identity  # lists the data, so that workers inherit the list
        self.maker.begin_pass(start.epoch)
        if self.lacks_device:
            self.check_device()
        if self._has_cache and resources.next_epoch is not None:
            resources.next_epoch.running.wait_for_threads()  # or old records might fill a renewed cache
        renew_sides(self._reader)
        has_new_cache = self._has_cache and renew_caches(self.maker.reader)
        if self._passes or self.workers.are_apart:
            self._carryover.keep_what_holds(resources, *self._conditions(start), has_new_cache)
        self._start_workers(start.epoch)
        ahead = self.workers.ahead
        if members is not None:
            resources.peers = resources.peers or Peers(members, 2 * options.timeout)
            settings = {
                **vars(identity),
                "position": (start.epoch, start.step),
                "batch_size": self.batch_size,
                "drop_last": options.drop_last,
                "group_by": options.group_by is not None,
                "batch_by": self._packing,
                "window": (options.shuffle_window, options.window_bytes),
                "length": self._count_samples(start.epoch),
                "sequences": self._rows and self._rows[:2],
            }
            if self.traits.split == "own":  # each rank has its own data
                del settings["data"]
            ahead, all_have_begun = resources.peers.agree_to_start(
                settings, ahead, bool(resources.next_epoch)
            )
            if not all_have_begun:
                resources.end_next_epoch()
        is_arranged = self.traits.rows or options.group_by or options.batch_by
        is_ordered = is_arranged or not isinstance(self.maker.reader, ShardedReader)
        self.shuffle_quality.start_pass(should_mix=options.shuffle and options.train and not is_ordered)
        begun, resources.next_epoch = resources.next_epoch, None
        if begun is not None and begun.skips is not None and resources.skips is not None:
            begun.skips.following(resources.skips)
            resources.skips = begun.skips
        running = begun.running if begun else self._pass(self.maker, self._context(start.epoch), start, ahead)
        running.wanted, running.most_steps = self.steps_wanted - start.step, self.most_steps
        self._passes += 1
        self._may_begin_next = options.train and not is_arranged
        resources.running = running
        return running

    def _conditions(self, start: Position) -> tuple[object, object]:
        """What the processes depend on, and what else the steps do."""
        sides = [side.state for side in sides_in(self._reader)]
        return (self.identity, self.copies_ahead, sides), (start, self.batch_size, self.find_ranks())

    def _start_workers(self, epoch: int) -> None:
        resources, reader, workers = self.resources, self.maker.reader, self.workers
        if resources.executor is not None:
            return
        finish = None
        if self.device is not None and needs_copy(self.device) and self.maker.collates:
            finish = functools.partial(_ready_to_copy, self.device, self.copies_ahead)
        if not workers.are_apart:
            resources.executor = InProcess(workers.workers, finish, workers.adapts)
            return
        if self.maker.reads_apart and resources.lanes is None:
            assert isinstance(reader, ShardedReader)
            self._count_samples(epoch)  # the process checks each shard against the counts that were relied on
            resources.lanes = LaneProcess(reader, self.options.timeout)
        is_light = self.maker.reads_apart or isinstance(reader, IndexedReader)
        watches = workers.seeding == "own" and self._carryover.forked_with is not None
        resources.executor = Processes(
            self.maker, workers.workers, workers.threads, finish, watches=watches, has_light_jobs=is_light
        )

    def _pass(self, maker: BatchMaker, context: Context, start: Position, ahead: int) -> Pass:
        resources, executor = self.resources, self.resources.executor
        assert executor is not None
        if self.options.group_by is not None:
            finder = KeyFinder(executor, maker, resources.peers, self.workers.workers, self.options.timeout)
            context = replace(context, key_finder=finder)
        steps: Generator[PlannedStep | None, None, None]
        if (packing := self._packing) is not None:
            reads_from = self._renumbered(plain_start(start))
            reads = self._plain_steps(maker, context, reads_from)
            share = (0, 1) if context.is_solo else self.find_ranks()[:2]
            steps = BatchedEpoch(reads, reads_from, context, start, packing, share, executor, maker).steps()
            context = replace(context, batching=Batching(self.batch_size, share[1], packing.drop_last))
        elif self._rows is not None:
            assert isinstance(maker.reader, Seated)
            steps = RowEpoch(maker.reader.inner, self._rows, context, start).steps()
            # No step may be left out, even in evaluation, and padding fills each.
            batching = replace(context.batching, drop_last=False)
            context = replace(context, batching=batching, epoch=replace(context.epoch, train=True))
        else:
            steps = self._plain_steps(maker, context, start)
        return Pass(steps, maker, executor, context, ahead, self.shuffle_quality)

    def _plain_steps(
        self, maker: BatchMaker, context: Context, start: Position
    ) -> Generator[PlannedStep | None, None, None]:
        if isinstance(maker.reader, IndexedReader):
            return indexed_steps(maker.reader, context, start)
        assert isinstance(maker.reader, ShardedReader)
        is_early = maker is not self.maker
        return ShardedEpoch(maker.reader, context, start, self.resources.lanes, is_early).steps()

    def take(self, running: Pass) -> Delivery | None:
        start, totals = time.perf_counter(), self.figures
        with collecting() as figures:
            delivery = running.next()
            # A worker's first batch imports and opens things, so it says little about the later ones.
            is_under_way = running.taken > running.ahead or not running.waiting
            if delivery is not None and running.sees_end and is_under_way:
                self._work_ahead(running, Position(delivery.position.epoch + 1))
        for name, amount in figures.items():
            totals[name] += amount
        totals["wait"] += time.perf_counter() - start
        totals["skipped"] = self.resources.skips.total if self.resources.skips else 0
        if delivery is not None:
            totals["batches"] += 1
            totals["samples"] += self.batch_size if self.traits.batched else len(delivery.job.seeds)
        return delivery

    def _work_ahead(self, running: Pass, start: Position) -> None:
        """The next epoch's steps take the places that this one's leave. All ranks come here at one step."""
        resources = self.resources
        if self._may_begin_next:
            self._may_begin_next = False
            resources.next_epoch = self._begun = self._next_epoch(running, start)
        if resources.next_epoch is None or not running.has_planned_all:
            return
        following = resources.next_epoch.running
        if not following.waiting and isinstance(resources.executor, Processes):
            resources.executor.begin_check()
        if not following.plan_early(running.ahead - running.waiting):
            resources.end_next_epoch()

    def _next_epoch(self, running: Pass, start: Position) -> NextEpoch | None:
        resources, reader = self.resources, self.maker.reader
        has_lost_shards = resources.skips is not None and resources.skips.has_lost_shards()
        maker = None
        if self.has_next_epoch is not False and not has_lost_shards:
            may_download = bool(self.has_next_epoch) or self._passes > 1
            maker = self._carryover.maker_for(start.epoch, running, *self._conditions(start), may_download)
        votes = [maker is not None]
        if resources.peers is not None and isinstance(reader, ShardedReader):
            votes = resources.peers.gather("the next epoch", votes[0])
        if maker is None or not all(votes):
            return None
        skips = resources.new_skips()
        following = self._pass(maker, replace(self._context(start.epoch), skips=skips), start, running.ahead)
        following.wanted = self.steps_wanted
        if isinstance(reader, ShardedReader):
            following.start_reading()
        return NextEpoch(following, skips)

    def copy(self, batch: Any, device: torch.device, device_copy: Shipment | None) -> Any:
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
        has_work = is_replaced(self.task, "on_device") or not all(op.is_optional for op in self.plan.device)
        if self.traits.uses_task and has_work:
            raise ValueError(
                f"{type(self.task).__name__}.on_device has work to do, such as normalising or mixing, but "
                'the Loader has no device. Pass device="cpu" or your own. Or pass device=None, and call '
                "loader.task.on_device(batch) yourself."
            )

    def _check_source(self, given: GivenTask) -> None:
        traits, options = self.traits, self.options
        if traits.batched and ((options.train and options.augment is not None) or options.cache is not None):
            raise ValueError(
                "A batched source skips the Task, so it takes no augment= or cache=. Use .map()."
            )
        if (traits.batched or traits.rows) and (options.group_by or options.batch_by):
            name = "group_by" if options.group_by else "batch_by"
            raise ValueError(f"This source decides what shares a batch, so it takes no {name}=.")
        if not traits.uses_task and given is not None and type(given) is not Task:
            name = getattr(given, "__qualname__", type(given).__name__)
            raise ValueError(
                f"The source makes finished batches, so task={name} cannot be used. Leave task= out, or give "
                "a source of samples, such as a DataLoader's dataset. fd.dali.Pipeline takes collate=True."
            )

    def _reader_for(self, compiled: CompiledTask, reader: Reader) -> tuple[Reader, bool]:
        """And whether its samples come prepared. The cache of an earlier Task stays if it holds the same."""
        prepared, options = False, self.options
        if options.cache is not None:
            new = compiled.preparation()
            old = self.maker.compiled.preparation() if hasattr(self, "maker") else None
            if old and old.shares_samples == new.shares_samples and has_same_value(old.key(), new.key()):
                return self.maker.reader, self.maker.prepared
            folder = None if options.cache == "memory" else options.cache
            settings = CacheSettings(folder, options.cache_key, options.cache_bytes)
            reader, prepared = cached(reader, settings, new)
        return Seated(reader) if self.traits.rows else reader, prepared

    def _obstacles(self, state: dict[str, Any]) -> list[str]:
        """Why the rest of a sharded epoch cannot be dealt to the ranks as they are now."""
        other_split = ["the state was saved with another split between ranks, or by another unconnected rank"]
        if self._rows is not None:
            solo_rank = row_assignment(self._rows, self._context(0)).solo_rank
            return other_split if saved_assignment(state).solo_rank != solo_rank else []
        saved = Progress.from_state(state).assignment
        now = assignment_for(self.traits, self._context(0))
        if (saved.solo_rank, saved.shard_per_rank) != (now.solo_rank, now.shard_per_rank):
            return other_split
        if saved.num_readers != now.num_readers and (saved.shard_per_rank or saved.solo_rank is not None):
            return [
                f"this source is split for {saved.num_readers} ranks, and there are now {now.num_readers}"
            ]
        if self.traits.batched and saved.batch_size != now.batch_size:
            return [f"this source made batches of {saved.batch_size}, and now of {now.batch_size}"]
        return []

    def _context(self, number: int) -> Context:
        options = self.options
        rank, world_size, members = self._reading_ranks()
        is_rebatched = options.batch_by is not None
        epoch = Epoch(
            seed=options.seed,
            number=number,
            shuffle=options.shuffle,
            train=options.train,
            rank=rank,
            world_size=world_size,
            batch_size=READ_SAMPLES if is_rebatched else self.batch_size,
            drop_last=options.drop_last and not is_rebatched,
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
            is_solo=world_size > 1 and members is None,
            is_rebatched=is_rebatched,
        )


def _ready_to_copy(device: torch.device, copies_ahead: bool, made: BatchResult) -> BatchResult:
    if copies_ahead:
        made.device_copy = Shipment(made.batch, device)
    elif device.type == "cuda":
        made.batch = pinned(made.batch, device)
    return made
