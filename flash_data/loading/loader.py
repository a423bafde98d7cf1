"""The Loader."""

from __future__ import annotations

import functools
import logging
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from flash_data.core.task import Task
from flash_data.errors import DataError
from flash_data.loading import options
from flash_data.loading.plan.position import Identity, Position, from_state, settle, to_state
from flash_data.loading.plan.progress import Progress, ShardAssignment
from flash_data.loading.plan.steps import Geometry
from flash_data.loading.run.context import Context
from flash_data.loading.run.device import pinned, to_device, with_index
from flash_data.loading.run.executors import Executor, InProcess, default_workers
from flash_data.loading.run.indexed import indexed_steps
from flash_data.loading.run.layouts import layout_for, obstacles
from flash_data.loading.run.mixing import Mixing
from flash_data.loading.run.passes import Delivery, Pass
from flash_data.loading.run.peers import Peers
from flash_data.loading.run.processes import Processes
from flash_data.loading.run.ranks import Ranks, find_ranks
from flash_data.loading.run.resources import Resources
from flash_data.loading.run.sharded import ShardedEpoch
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.loading.tasks import CollateTask, own_task, with_rng
from flash_data.sources.base import IndexedSource, ShardedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.protocol import Epoch
from flash_data.support.built_in import is_built_in
from flash_data.support.counters import collecting

log = logging.getLogger("flash_data")


class Loader:
    """Gives each sample of a source to one rank, once an epoch, in batches. Each new pass is the next epoch.

    Args:
        source: Anything that `as_source` takes.
        batch_size: Samples per batch on each rank.
        task: A Task, or a bare collate function.
        train: Training augments, and may repeat a sample to keep ranks in step; evaluation does neither.
        shuffle: Follows `train` unless given.
        seed: Decides order and augmentation, with the epoch. It must be the same on every rank.
        num_workers: By default this rank's share of the usable cores. 0 works on the calling thread.
        executor: "auto" takes threads for built-in sources and tasks, and processes for your own code.
        drop_last: Give full batches only.
        on_error: "skip" leaves out samples and shards that raise DataError, up to `max_skipped`.
        rank: By default that of `group`. With no process group, shards are dealt once and steps may differ.
        world_size: By default that of `group`.
        group: The process group that shares the source; by default all ranks.
        device: Move batches there, and run the Task's `on_device`.
        augment: A random function of `(sample)` or `(sample, rng)`, run in training before the Task's.
        cache: "memory" or a folder, to keep samples after the Task's `prepare`.
        cache_key: Names the data and transforms for the cache, where that cannot be worked out.
        cache_bytes: The cache's size budget.
        shuffle_window: The most samples of a sharded source that a rank shuffles at once.
        window_bytes: The most source bytes in such a window. A rank holds about two windows.
        max_skipped: Samples that an epoch may lose: a count for each rank, or a share (at least 100).
        on_data_change: "new_epoch" starts a fresh epoch where a loaded state does not fit the data or seed.
        timeout: Seconds after which a stalled read or worker ends the run. Ranks wait twice that for others.

    Attributes:
        source: The Source.
        task: This loader's copy of the Task.
        batch_size: As given.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int = 32,
        *,
        task: Task | Callable[[list[Any]], Any] | None = None,
        train: bool = True,
        shuffle: bool | None = None,
        seed: int = 0,
        num_workers: int | None = None,
        executor: Literal["auto", "thread", "process"] = "auto",
        drop_last: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: torch.device | str | int | None = None,
        augment: Callable[..., Any] | None = None,
        cache: str | Path | None = None,
        cache_key: str | None = None,
        cache_bytes: int | None = None,
        shuffle_window: int = options.SHUFFLE_WINDOW,
        window_bytes: int = options.WINDOW_BYTES,
        max_skipped: int | float = options.MAX_SKIPPED,
        on_data_change: Literal["raise", "new_epoch"] = "raise",
        timeout: float = options.TIMEOUT,
    ) -> None:
        options.check_options(**{name: value for name, value in locals().items() if name != "self"})
        self.source: Source = as_source(source)
        if not isinstance(self.source, IndexedSource | ShardedSource):
            raise TypeError("Subclass fd.IndexedSource or fd.ShardedSource, not fd.Source itself.")
        self.batch_size = int(batch_size)
        self._train, self._seed, self._drop_last = train, int(seed), drop_last
        self._shuffle = train if shuffle is None else bool(shuffle)
        self._shuffle_window, self._window_bytes = int(shuffle_window), int(window_bytes)
        self._timeout, self._on_data_change = timeout, on_data_change
        self._given_ranks = rank, world_size, group
        find_ranks(*self._given_ranks)  # refuses bad ones now
        self._device = None if device is None else with_index(torch.device(device))
        self._equal_steps = False
        self._traits = self.source._traits()

        self.task = self._task = self._own_task(task)
        augment = self._task._adapt_transform(augment) if train and augment is not None else None
        if self._traits.batched and (augment is not None or cache is not None):
            raise ValueError(
                "A batched source skips the Task, so it takes no augment= or cache=. Use .map()."
            )
        skips_task = self._traits.batched and not self._traits.collate
        if skips_task and task is not None:
            log.warning(
                "The source makes finished batches, so the collate or Task that was given (%s) is not used. "
                "Give a source of samples; fd.dali.Pipeline takes collate=True.",
                getattr(task, "__qualname__", type(task).__name__),
            )
        self._has_on_device = (
            not skips_task and getattr(self._task.on_device, "__func__", None) is not Task.on_device
        )
        self._said_no_device = self._said_inexact = False
        self._task._shares_samples = augment is None and self._task._can_fuse()
        fed: Source = self.source
        prepared = False
        if cache is not None:
            folder = None if cache == "memory" else cache
            fed, prepared = self.source._with_cache(self._task, folder, key=cache_key, max_bytes=cache_bytes)
        self._fed: Any = fed
        self._workers = self._default_workers() if num_workers is None else int(num_workers)
        self._adaptive = num_workers is None and executor == "auto"
        self._maker = self._make_maker(executor, augment, prepared, on_error == "skip")

        self._position = self._start = Position()
        self._loaded = False
        self._mixing = Mixing(self._advice_on_mixing())
        self._figures: defaultdict[str, float] = defaultdict(float)
        self._resources = Resources(fed, max_skipped if on_error == "skip" else None)
        weakref.finalize(self, self._resources.close)

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next pass runs or continues."""
        return self._start.epoch

    @property
    def skipped(self) -> list[DataError]:
        """What `on_error="skip"` has left out on this rank: the first 1,000 different faults."""
        skips = self._resources.skips
        return list(skips.errors.values()) if skips else []

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a loaded state stopped in it, the pass gives the rest of it."""
        resumes = self._loaded and epoch == self._position.epoch
        self._start = self._position = self._position if resumes else Position(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, in plain values. Any one rank's will do for all."""
        self._warn_if_a_trainer_asks()
        return to_state(self._position, self._identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position with the next pass, on this or another world size or batch size.

        Args:
            state: From `state_dict`, of this or an earlier release.

        Raises:
            ValueError: It is not a state, or is from a newer release.
        """
        self._warn_if_a_trainer_asks()
        self._resources.end_pass()
        self._position, self._loaded = self._resumed(*from_state(state)), True
        self._start = self._position.restarted() if self._position.ended else self._position

    def close(self) -> None:
        """End the workers and release files. Dropping the loader does so too. It can be used again."""
        self._resources.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self._resources.close)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        samples = self._count()
        if samples is None:
            raise TypeError(
                "This loader has no len(): its number of samples is not known. For shards, pass "
                "length= to the source or run `flash-data index`; filter and split remove the count."
            )
        geometry = self._geometry
        return geometry.count_steps(samples) - (
            not self._train and geometry.idles_last(samples, self._ranks.rank)
        )

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first `next`: Lightning makes iterators it never uses.
        resources, running = self._resources, None
        try:
            start = self._starting_position()
            self._position, self._start, self._loaded = start, Position(start.epoch + 1), False
            if start.ended:
                return
            running = self._begin(start)
            while resources.running is running and (delivery := self._take(running)) is not None:
                self._position = delivery.position
                if delivery.position.ended:  # callers that know the length never ask again
                    resources.end_pass()
                    yield self._hand_out(delivery)
                    return
                yield self._hand_out(delivery)
                del delivery
            if resources.running is running:
                self._position = self._position.finished()
                return
        except GeneratorExit:
            raise
        except BaseException as error:
            resources.close(error)
            raise
        finally:
            if resources.running is running:
                resources.end_pass()
        raise RuntimeError("This pass was ended by close(), load_state_dict() or a newer pass.")

    # What a Trainer's loaders do differently.

    @property
    def _ranks(self) -> Ranks:
        # Looked up late: a loader is often made before its process group, and must still be split.
        return find_ranks(*self._given_ranks)

    def _default_workers(self) -> int:
        return default_workers()

    def _stage(self) -> str:
        return "train" if self._train else "val"

    def _starting_position(self) -> Position:
        return self._renumbered(self._start)

    def _hand_out(self, delivery: Delivery) -> Any:
        if self._device is not None:
            return self._on_device(self._copy(delivery.batch, self._device))
        if self._has_on_device and not self._said_no_device:
            self._said_no_device = True
            log.warning(
                "%s.on_device, which converts and normalises, is not run because the Loader has no device. "
                'Pass device="cpu" or your own, or call loader.task.on_device(batch) yourself.',
                type(self._task).__name__,
            )
        return delivery.batch

    # Setting up.

    def _own_task(self, given: Task | Callable[[list[Any]], Any] | None) -> Task:
        task = own_task(given, self._stage())
        task._device = None if self._device is None else str(self._device)
        adapted = self.source._adapt_task(task)
        adapted.training, adapted.stage = task.training, task.stage
        return adapted

    def _make_maker(self, executor: str, augment: Any, prepared: bool, skip: bool) -> BatchMaker:
        traits, task = self._fed._traits(), self._task
        uses_task = not traits.batched or traits.collate
        user_code = traits.user_code or (uses_task and task._runs_user_code())
        user_code = user_code or (augment is not None and not is_built_in(augment))
        if executor == "process" and traits.threads_only:
            raise ValueError('This source cannot run in worker processes. Use executor="auto" or "thread".')
        if executor == "auto":
            executor = "process" if user_code and not traits.threads_only and not traits.batched else "thread"
        self._executor_kind = executor
        self._adaptive = self._adaptive and executor == "thread"
        seeding: Literal["own", "borrowed", "none"] = "none"
        if user_code and (self._workers == 0 or executor == "process"):
            seeding = "own" if self._workers else "borrowed"
        collates = not (uses_task and isinstance(task, CollateTask) and task.needs_main_process)
        task._pin_memory = self._is_cuda and (executor == "thread" or self._workers == 0)
        augment = None if augment is None else with_rng(augment)
        return BatchMaker(self._fed, task, augment, prepared, collates, skip, seeding)

    def _warn_if_a_trainer_asks(self) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not self._said_inexact and any(name.endswith(".utilities.combined_loader") for name in callers):
            self._said_inexact = True
            log.warning(
                "A Trainer does not resume a bare Loader exactly: samples may be repeated or left out. Give "
                "the Trainer an fd.DataModule."
            )

    def _advice_on_mixing(self) -> str | None:
        if not self._shuffle or isinstance(self._fed, IndexedSource):
            return None
        if self._traits.split != "shards":
            return "a stream is read in its own order, so shuffle it yourself, or give its files as a source."
        return (
            "store tar shards uncompressed, so that they can be read at many places; or write more shards, "
            "or write them in random order; or raise shuffle_window and window_bytes."
        )

    def _make_executor(self) -> Executor:
        finish = functools.partial(_finish, self._device if self._is_cuda and self._maker.collates else None)
        if self._executor_kind == "process" and self._workers:
            return Processes(self._maker, self._workers, finish)
        return InProcess(self._maker, self._workers, finish, self._adaptive and self._maker.seeding == "none")

    @property
    def _is_cuda(self) -> bool:
        return self._device is not None and self._device.type == "cuda"

    @property
    def _geometry(self) -> Geometry:
        if self._traits.batched:
            return Geometry(1, self._ranks.world_size, False)
        return Geometry(self.batch_size, self._ranks.world_size, self._drop_last)

    @functools.cached_property
    def _identity(self) -> Identity:
        return Identity(self.source._fingerprint(), self._seed, self._shuffle)

    def _context(self, number: int) -> Context:
        rank, world_size, _ = self._ranks
        device = None if self._device is None else str(self._device)
        epoch = Epoch(
            seed=self._seed,
            number=number,
            shuffle=self._shuffle,
            train=self._train,
            rank=rank,
            world_size=world_size,
            batch_size=self.batch_size,
            drop_last=self._drop_last,
            num_workers=self._workers,
            device=device,
        )
        return Context(
            epoch=epoch,
            geometry=self._geometry,
            peers=self._resources.peers,
            skips=self._resources.skips,
            shuffle_window=self._shuffle_window,
            window_bytes=self._window_bytes,
            timeout=self._timeout,
            equal_steps=self._equal_steps and not self._train,
        )

    def _count(self) -> int | None:
        """The samples in an epoch, where they decide this rank's number of steps."""
        if isinstance(self._fed, IndexedSource):
            return self._fed._epoch_size()
        if self._ranks.world_size > 1 and self._ranks.members is None and self._traits.split != "replicated":
            return None
        return self._fed._for_epoch(self._context(self._position.epoch).epoch)._count()

    def _layout(self) -> ShardAssignment:
        return layout_for(self._traits, self._context(0), self._ranks.members is not None)

    def _resumed(self, position: Position, identity: Identity) -> Position:
        for _ in range(2):  # the second turn undoes the first, if that did not help
            if identity.data != self._identity.data:
                self.source._toggle_sizes()
                del self._identity
        changes = self._identity.differences(identity)
        if position.shards is not None and not changes:
            changes = obstacles(Progress.from_state(position.shards).layout, self._layout(), self._traits)
        return settle(position, changes, self._on_data_change)

    def _renumbered(self, position: Position) -> Position:
        """Number the steps so that the last is still the loader's len(), whatever the batches were before."""
        if not position.mid_epoch or (samples := self._count()) is None:
            return position
        left = self._geometry.count_steps(samples - position.samples)
        if not left:
            return position.finished()
        if position.shards is not None and self._layout().continues(
            Progress.from_state(position.shards).layout
        ):
            return position
        return replace(position, step=self._geometry.count_steps(samples) - left)

    # Running.

    def _begin(self, start: Position) -> Pass:
        resources = self._resources
        resources.claim()
        resources.end_pass()
        identity = self._identity  # lists the data, so that workers inherit the list
        if resources.executor is None:
            resources.executor = self._make_executor()
        ahead = 2 * self._workers if self._executor_kind == "process" else self._workers + 2
        if self._ranks.members is not None:
            resources.peers = resources.peers or Peers(self._ranks.members, 2 * self._timeout)
            settings = {
                **vars(identity),
                "position": (start.epoch, start.step),
                "batch_size": self.batch_size,
                "drop_last": self._drop_last,
                "window": (self._shuffle_window, self._window_bytes),
                "length": self._count(),
            }
            if self._traits.split == "own":  # each rank has its own data
                del settings["data"]
            ahead = resources.peers.agree_to_start(settings, ahead)
        context = self._context(start.epoch)
        if isinstance(self._fed, IndexedSource):
            steps = indexed_steps(self._fed, context, start)
        else:
            steps = ShardedEpoch(self._fed, context, start).steps()
        resources.running = Pass(steps, self._maker, resources.executor, context, ahead, self._mixing)
        return resources.running

    def _take(self, running: Pass) -> Delivery | None:
        start, totals = time.perf_counter(), self._figures
        with collecting() as figures:
            delivery = running.next()
        for name, amount in figures.items():
            totals[name] += amount
        totals["wait"] += time.perf_counter() - start
        totals["skipped"] = self._resources.skips.total if self._resources.skips else 0
        if delivery is not None:
            totals["batches"] += 1
            totals["samples"] += self.batch_size if self._traits.batched else len(delivery.job.seeds)
        return delivery

    def _copy(self, batch: Any, device: torch.device) -> Any:
        start = time.perf_counter()
        batch = to_device(batch, device)
        self._figures["copy"] += time.perf_counter() - start
        return batch

    def _on_device(self, batch: Any) -> Any:
        return batch if self._traits.batched and not self._traits.collate else self._task.on_device(batch)


def _finish(pin_for: torch.device | None, made: BatchResult) -> BatchResult:
    if pin_for is not None:
        made.batch = pinned(made.batch, pin_for)
    return made
