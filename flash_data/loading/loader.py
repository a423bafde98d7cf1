"""The Loader."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch

from flash_data import loading
from flash_data.core.task import Task
from flash_data.errors import DataError
from flash_data.loading.batch_by import Buckets, Budget
from flash_data.loading.engine import Engine, LoaderOptions, check_options
from flash_data.loading.plan.steps import Position, from_state, to_state
from flash_data.loading.run.device import with_index
from flash_data.loading.run.executors import default_workers
from flash_data.loading.run.passes import Delivery
from flash_data.loading.run.ranks import find_ranks
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source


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
        executor: "auto" takes processes for your own code, and for built-in Tasks with an accelerator or
            many workers. Otherwise it takes threads.
        drop_last: Give full batches only.
        on_error: "skip" leaves out samples and shards that raise DataError, up to `max_skipped`.
        rank: By default that of `group`. With no process group, shards are dealt once and steps may differ.
        world_size: By default that of `group`.
        group: The process group that shares the source; by default all ranks.
        device: Move batches there, and run the Task's `on_device`. None leaves both to you. It must be given
            if `on_device` normalises, mixes or is your own.
        augment: A random function of `(sample)` or `(sample, rng)`, run in training before the Task's.
        cache: "memory" or a folder, to keep samples after the Task's `prepare`.
        cache_key: Names the data and transforms for the cache, where that cannot be worked out.
        cache_bytes: The cache's size budget.
        shuffle_window: The most samples of a sharded source that a rank shuffles at once.
        window_bytes: The most source bytes in such a window. A rank holds about two windows.
        max_skipped: Samples that an epoch may lose: a count for each rank, or a share (at least 100).
        on_data_change: "new_epoch" starts a fresh epoch where a loaded state does not fit the data or seed.
        timeout: Seconds after which a stalled read or worker ends the run. Ranks wait twice that for others.
        group_by: Samples with close keys share a batch, which then needs less padding. A function from a
            sample to a number, or "size" for the Task's own: an image's aspect ratio, a recording's duration.
        batch_by: A `Budget` fills batches up to a total size. `Buckets` keeps kinds of samples apart.
        exif: As for `as_source`: False keeps the stored pixels of photos that have an EXIF orientation.

    Attributes:
        source: The Source.
        task: This loader's copy of the Task.
    """

    _stage: str | None = None  # a DataModule's loaders set these two
    _ranks_on_host: int | None = None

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
        device: torch.device | str | int | EllipsisType | None = ...,
        augment: Callable[..., Any] | None = None,
        cache: str | Path | None = None,
        cache_key: str | None = None,
        cache_bytes: int | None = None,
        shuffle_window: int = LoaderOptions.shuffle_window,
        window_bytes: int = LoaderOptions.window_bytes,
        max_skipped: int | float = LoaderOptions.max_skipped,
        on_data_change: Literal["raise", "new_epoch"] = "raise",
        timeout: float = LoaderOptions.timeout,
        group_by: Literal["size"] | Callable[[Any], float] | None = None,
        batch_by: Budget | Buckets | None = None,
        exif: bool | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        check_options(**arguments)
        arguments |= {name: int(arguments[name]) for name in ("seed", "shuffle_window", "window_bytes")}
        arguments["shuffle"] = train if shuffle is None else bool(shuffle)
        settings = LoaderOptions(**{field.name: arguments[field.name] for field in fields(LoaderOptions)})
        self.source: Source = as_source(source, exif=exif)
        ranks = functools.partial(find_ranks, rank, world_size, group)
        ranks()  # refuses bad ones now
        target = None if device is None or device is ... else with_index(torch.device(device))
        self._engine = Engine(self.source.make_reader(), settings, int(batch_size), target, ranks)
        stage = self._stage or ("train" if train else "val")
        self.task: Task = self._engine.set_task(task, stage, default_workers(self._ranks_on_host))
        self._position = self._start = self._before = Position()
        self._loaded = False
        self._engine.lacks_device = device is ...
        if device is ...:
            self._engine.check_device()
        weakref.finalize(self, self._engine.resources.close)

    @property
    def batch_size(self) -> int:
        """Samples per batch on each rank."""
        return self._engine.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._engine.batch_size = size

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next pass runs or continues."""
        return self._start.epoch

    @property
    def skipped(self) -> list[DataError]:
        """What `on_error="skip"` has left out on this rank: the first 1,000 different faults."""
        skips = self._engine.resources.skips
        return list(skips.errors.values()) if skips else []

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a loaded state stopped in it, the pass gives the rest of it."""
        resumes = self._loaded and epoch == self._position.epoch
        self._start = self._position = self._position if resumes else Position(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, in plain values. Any one rank's will do for all."""
        position = self._position
        if bare := _trainer_rules():
            position = bare.position_to_save(position, self._before)
        return to_state(position, self._engine.identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position with the next pass, on this or another world size or batch size.

        Args:
            state: From `state_dict`, of this or an earlier release.

        Raises:
            ValueError: It is not a state, or is from a newer release.
        """
        self._engine.resources.end_pass()
        self._position = self._engine.resumed(*from_state(state))
        self._loaded = True
        self._start = self._position.restarted() if self._position.ended else self._position

    def close(self) -> None:
        """End the workers and release files. Dropping the loader does so too. It can be used again."""
        self._engine.resources.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self._engine.resources.close)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._engine.options.batch_by is not None:
            raise TypeError("This loader has no len(): under batch_by, the steps are known only at the end.")
        samples = self._engine.count(self._position.epoch)
        if samples is None:
            raise TypeError(
                "This loader has no len(): its number of samples is not known. For shards, pass "
                "length= to the source or run `flash-data index`; filter and split remove the count."
            )
        batching, rank = self._engine.batching, self._engine.find_ranks().rank
        idles_last = not self._engine.options.train and batching.idles_last(samples, rank)
        return batching.count_steps(samples) - idles_last

    def __iter__(self) -> Iterator[Any]:
        if bare := _trainer_rules():
            bare.join_trainer(self)
        return self._pass()

    def _pass(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first `next`: Lightning makes iterators it never uses.
        resources, running = self._engine.resources, None
        try:
            start = self._starting_position()
            self._position = start
            self._start = Position(start.epoch + 1)
            self._loaded = False
            if start.ended:
                return
            running = self._engine.begin(start)
            while resources.running is running and (delivery := self._engine.take(running)) is not None:
                self._before, self._position = self._position, delivery.position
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

    def _starting_position(self) -> Position:
        start, bare = self._engine.renumbered(self._start), _trainer_rules()
        return bare.position_to_start(self, start, self._loaded) if bare else start

    def _hand_out(self, delivery: Delivery) -> Any:
        engine = self._engine
        if engine.device is not None:
            batch = engine.copy(delivery.batch, engine.device, delivery.device_copy)
            return engine.on_device(batch, delivery.job)
        if engine.has_on_device:
            engine.note_batch(delivery.job)
        return delivery.batch


def _trainer_rules() -> Any:
    """If a Trainer is asking, the module that knows what it needs. Only then is Lightning imported."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    is_asking = any(name.endswith(".utilities.combined_loader") for name in callers)
    return loading.trainer_rules() if is_asking else None


def engine_of(loader: Loader) -> Engine:
    return loader._engine
