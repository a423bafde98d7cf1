"""One call of a Trainer (fit, validate, test or predict): the callback that follows it, and its loaders."""

from __future__ import annotations

import copy
import functools
import logging
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import LightningModule, Trainer

from flash_data.core.task import Task
from flash_data.lightning import internals, learned
from flash_data.lightning.bookmark import Accumulation, Bookmark
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.plan.steps import Position, from_state, to_state
from flash_data.loading.run.executors import default_workers
from flash_data.loading.run.passes import Delivery
from flash_data.loading.run.ranks import Ranks, distributed
from flash_data.loading.tasks import GivenTask, is_same_task

log = logging.getLogger("flash_data")
FindTask = Callable[[], GivenTask]
CHECKPOINT_KEY = "flash_data"  # Lightning files a DataModule's state under its class name, which may change
_COLLECTIVES_IN_FORWARD = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}
_MOST_UNCLAIMED = 64
_LOADERS = {
    "train": "train_dataloader",
    "val": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def rounds_inputs(trainer: Trainer) -> bool:
    """Whether the Trainer casts batches to half precision."""
    return trainer.precision_plugin.convert_input(torch.zeros(1)).element_size() < 4


class LoopFixes(internals.AnyCallback):
    """Keeps logged means exact, and a bare Loader's resumed epoch from being passed over."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.train_dataloader, Loader):
            internals.close_finished_epoch(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.keep_means_exact(trainer)

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopFixes, ()


class Run(LoopFixes):
    """Moves the bookmark as batches are trained on, and resumes from it.

    A DataModule puts it first among the callbacks, so that it has run before any checkpoint is made.

    Attributes:
        resume: The checkpoint's bookmark, until training has moved past it.
        bookmark: What a checkpoint made now would record.
        in_hand: The batch that the model is working on, and its loader.
        in_transit: A loop is passing one of our batches through the transfer hooks.
        lacks_position: The checkpoint was made in mid-epoch with other loaders.
        awaits_positions: A PredictionWriter has yet to say where the loaders start.
    """

    def __init__(self, trainer: Trainer, datamodule: Any, on_data_change: str) -> None:
        self.trainer, self.datamodule, self._on_data_change = trainer, datamodule, on_data_change
        self.on_close: Callable[[], None] | None = None
        self.resume: Bookmark | None = None
        self.bookmark: Bookmark | None = None
        self.in_transit = self.is_closed = self.lacks_position = self.awaits_positions = False
        self.in_hand: tuple[TrainerLoader, Delivery] | None = None
        self.loaders: weakref.WeakSet[TrainerLoader] = weakref.WeakSet()
        self.latest = weakref.WeakValueDictionary[tuple[str, int], TrainerLoader]()
        self._accumulation = Accumulation(trainer)
        self._loaded: dict[str, Any] = {}
        self._step_began_at: int | None = None
        self._starts_afresh = False

    @functools.cached_property
    def ranks_and_seed(self) -> tuple[Ranks, int]:
        """The data-parallel ranks, and rank 0's global seed. The first use is a collective."""
        split = self.trainer.distributed_sampler_kwargs or {}
        rank, size = split.get("rank", 0), split.get("num_replicas", 1)
        if self.trainer.world_size == 1 or not distributed():
            return Ranks(rank, size, None), global_seed()
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(reports, (rank, global_seed()))
        # Tensor-parallel ranks share a data rank. The n-th of each such group load the source together.
        groups = [[other for other, report in enumerate(reports) if report[0] == r] for r in range(size)]
        place = groups[rank].index(dist.get_rank())
        members = tuple(group[place] for group in groups)
        return Ranks(rank, size, members if size > 1 else None), reports[0][1]

    def ranks(self) -> Ranks:
        return self.ranks_and_seed[0]

    def loader(self, stage: str, index: int = 0) -> TrainerLoader | None:
        """Our loader behind the Trainer's, which the model or a subclass may have wrapped or replaced."""
        loaders = self.held(stage)
        if index < len(loaders) and isinstance(loaders[index], TrainerLoader):
            return loaders[index]
        return self.latest.get((stage, index))

    def held(self, stage: str) -> list[Any]:
        """The Trainer's loaders."""
        held = getattr(self.trainer, _LOADERS[stage])
        if isinstance(held, dict):
            return list(held.values())
        return held if isinstance(held, list) else [held]

    @functools.cached_property
    def rounds_inputs(self) -> bool:
        return rounds_inputs(self.trainer)

    @functools.cached_property
    def has_own_transfer(self) -> bool:
        return internals.is_replaced(self.datamodule, "transfer_batch_to_device")

    @property
    def stage(self) -> str:
        stage = self.trainer.state.stage
        return (stage and stage.dataloader_prefix) or "predict"

    def put_off_casts(self) -> None:
        plugin: Any = self.trainer.precision_plugin
        if isinstance(plugin.convert_input, _LateCast):
            plugin.convert_input = plugin.convert_input.convert
        plugin.convert_input = _LateCast(self, plugin.convert_input)

    def transfer(self, batch: Any, device: torch.device, index: int) -> Any:
        """Moves the batch, by the model's own hook if it has one, and runs the Task's `on_device`."""
        model, convert = self.trainer.lightning_module, self.trainer.precision_plugin.convert_input
        if not self.in_transit:  # the user's own call, or a batch of the user's own loader
            return model.transfer_batch_to_device(batch, device, index)
        loader = self.loader(self.stage, index)
        if loader is None or not loader.unclaimed:
            return model.transfer_batch_to_device(convert(batch), device, index)
        engine, delivery = engine_of(loader), loader.unclaimed[0]
        if internals.moves_own_batches(model):
            batch = model.transfer_batch_to_device(batch, device, index)
        else:
            batch = engine.copy(batch, device, delivery.device_copy)
        if self not in self.trainer.callbacks:  # Tuner has put them aside
            self.in_hand = loader, loader.unclaimed.popleft()
        loader.ran_on_device = True
        if self.rounds_inputs:
            batch = engine.on_device(batch, delivery.job)
            in_precision = engine.plan.in_precision
            return convert(batch) if in_precision is None else in_precision(batch, convert)
        return convert(engine.on_device(convert(batch), delivery.job))

    def saved_position(self) -> dict[str, Any]:
        # A signal or an error can come between the optimizer's step and the end of its batch.
        bookmark = self._after_batch() if self._has_stepped() else self.bookmark
        return bookmark.to_state() if bookmark else {}

    def saved_learning(self) -> dict[str, Any]:
        loaders = {stage: self.loader(stage) for stage in ("train", "val", "test")}
        return learned.saved({stage: loader.task for stage, loader in loaders.items() if loader})

    # Lightning's hooks.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.datamodule is self.datamodule:
            self.ranks_and_seed  # noqa: B018 - a collective, made here where every rank passes
        else:  # a later call, with a DataModule that is not ours
            trainer.callbacks = [LoopFixes() if other is self else other for other in trainer.callbacks]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(exception)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint and (state := self.saved_position()):
            state["metrics"] = internals.latest_metrics(trainer)
            checkpoint[CHECKPOINT_KEY] = state | self.saved_learning()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        learned.restore(pl_module, checkpoint)
        self._loaded = checkpoint.get(CHECKPOINT_KEY, {})
        if self._loaded and trainer.state.fn == "fit":
            internals.check_can_resume(trainer)
        self.resume = self.bookmark = Bookmark.from_state(self._loaded) if self._loaded else None
        self.lacks_position = False
        if self.resume is not None:
            internals.rewind_to_epoch_start(trainer, checkpoint, self.resume.counters)
        elif trainer.state.fn == "fit" and "loops" in checkpoint:
            self._load_without_position(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.val_dataloaders is None and _will_validate(trainer):
            internals.set_up_validation(trainer)  # so that a Task that cannot evaluate says so now
        if self._starts_afresh:
            internals.start_epoch_afresh(trainer)
        if (loader := self.loader("train")) is None:
            return
        internals.guard_step_estimate(trainer)
        if self.resume is not None and self.resume.counters.epoch != trainer.current_epoch:
            self.resume = None
        self._accumulation.start(self.resume)
        if self.resume is not None:
            self._resume(loader, self.resume)
            return
        if loader.began_from is not None:
            internals.restart_iterator(trainer)
        self.bookmark = loader.bookmark_before(internals.counters(trainer))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.loader("train"):
            internals.guard_step_estimate(trainer)  # a reload has replaced the length

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._settle()
        if self.resume is not None:
            self._accumulation.follow_schedule()
        self._step_began_at = trainer.global_step
        self._take_in_hand(self.loader("train"))
        if self.in_hand and self.in_hand[0] is trainer.train_dataloader and self.in_hand[1].position.ended:
            internals.end_epoch_here(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.keep_means_exact(trainer)
        after = self._after_batch()
        self.bookmark = self._accumulation.after_batch(self.bookmark, after, self._has_stepped())
        self.resume = self._step_began_at = None
        if loader := self.loader("train"):
            for _turn in range(loader.claimed()):
                loader.unclaimed.popleft()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.bookmark is None or (loader := self.loader("train")) is None:
            return
        self.resume = self._step_began_at = None
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopped and not self.bookmark.position.ended and not internals.at_last_batch(trainer):
            self._settle()
        else:
            self._accumulation.batches = 0
            now = internals.counters(trainer)
            self.bookmark = loader.bookmark_before(now._replace(epoch=now.epoch + 1))

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._take_in_hand(self.loader(self.stage, dataloader_idx))
        if self.in_hand is not None:
            self.in_hand[0].unclaimed.popleft()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._settle()

    def _close(self, error: BaseException | None) -> None:
        self.in_hand, self.in_transit, self.is_closed = None, False, True
        self._accumulation.close()
        plugin: Any = self.trainer.precision_plugin
        if isinstance(plugin.convert_input, _LateCast):
            plugin.convert_input = plugin.convert_input.convert
        for loader in list(self.loaders):
            engine_of(loader).resources.close(error)
        if self.on_close is not None:
            self.on_close()

    def _take_in_hand(self, loader: TrainerLoader | None) -> None:
        self.in_hand, self.in_transit = None, False
        if loader is not None and loader.unclaimed:
            self.in_hand = loader, loader.unclaimed[0]
            loader.note_taken(loader.unclaimed[0])

    def _has_stepped(self) -> bool:
        return self._step_began_at is not None and self.trainer.global_step > self._step_began_at

    def _after_batch(self) -> Bookmark | None:
        loader = self.loader("train")
        if loader is None or not loader.unclaimed:
            return None  # the model feeds itself
        position = loader.unclaimed[loader.claimed() - 1].position
        if internals.at_last_batch(self.trainer):
            position = position.finished()
        return Bookmark(position, engine_of(loader).identity, internals.counters(self.trainer), "trained")

    def _settle(self) -> None:
        if self.bookmark is not None:
            self.bookmark = self._accumulation.settled(self.bookmark)

    def _load_without_position(self, checkpoint: dict[str, Any]) -> None:
        """For a checkpoint that was made with other loaders. Which samples its epoch has seen is unknown."""
        counters, is_mid_epoch = internals.counters_in(checkpoint)
        if is_mid_epoch and self._on_data_change == "raise":
            self.lacks_position = True  # no fault unless our loader is used: the model may build its own
        elif is_mid_epoch or not internals.may_replace_loader(self.trainer.lightning_module, self.datamodule):
            internals.rewind_to_epoch_start(self.trainer, checkpoint, counters)
            self._starts_afresh = True

    def _resume(self, loader: TrainerLoader, bookmark: Bookmark) -> None:
        trainer, position = self.trainer, loader.position_at(bookmark)
        internals.keep_reload_schedule(trainer)
        if loader.has_begun and loader.began_from is not bookmark:
            internals.restart_iterator(trainer)
        if bookmark.phase != "between" or bookmark.accumulated:
            internals.restore_metrics(trainer, self._loaded.get("metrics", {}))
        if bookmark.phase == "between" or not (position.mid_epoch or position.ended):
            internals.start_epoch_afresh(trainer)
            start = loader.bookmark_before(bookmark.counters)
            if bookmark.phase == "between":
                start = replace(start, accumulated=bookmark.accumulated, validated=bookmark.validated)
            self.bookmark = start
            return
        batch = bookmark.counters.batch
        if not position.ended:
            if "accumulated" not in self._loaded["trainer"] and batch % trainer.accumulate_grad_batches:
                log.warning(
                    "An earlier release saved this between optimizer steps, so one step has fewer batches."
                )
            if engine_of(loader).count() is not None and trainer.num_training_batches == len(loader):
                batch = position.step  # another number, if the batches are now of another size
            batch = int(min(batch, trainer.num_training_batches - 1))
        internals.continue_epoch(trainer, batch, position.ended, bookmark.phase == "trained")


def run_of(trainer: Trainer) -> Run | None:
    """The Trainer's latest call with a DataModule of ours, unless Tuner has put its callbacks aside."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, Run)), None)


def _will_validate(trainer: Trainer) -> bool:
    every = trainer.check_val_every_n_epoch or 1
    epochs_until_then = every - trainer.current_epoch % every
    max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
    if not trainer.enable_validation or 0 <= max_epochs < trainer.current_epoch + epochs_until_then:
        return False
    if trainer.max_steps == -1 or trainer.num_training_batches == float("inf"):
        return True
    steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    return trainer.max_steps > steps * (trainer.current_epoch + epochs_until_then - 1)


class _LateCast:
    """Stands for the precision plugin's `convert_input`, which the loops call before any hook.

    It would round our batches before `on_device`, and rebuild those whose copy is already under way.
    """

    def __init__(self, run: Run, convert: Callable[[Any], Any]) -> None:
        self._run, self.convert = run, convert

    def __call__(self, batch: Any) -> Any:
        run = self._run
        if not internals.cast_by_a_loop() or run.datamodule is not run.trainer.datamodule:
            return self.convert(batch)
        waiting = [each for (stage, _), each in run.latest.items() if stage == run.stage and each.unclaimed]
        run.in_transit = bool(waiting)
        # A subclass's transfer hook need not call ours, unless there is an `on_device` to run.
        is_put_off = any(engine_of(each).has_on_device or not run.has_own_transfer for each in waiting)
        return batch if is_put_off else self.convert(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.convert,)


class _Sizes:
    """Stands for a DataLoader's dataset and batch sampler, where Lightning asks those for their sizes."""

    def __init__(self, samples: int | None, batch_size: int) -> None:
        self._samples, self.batch_size = samples, batch_size

    def __len__(self) -> int:
        if self._samples is None:
            raise TypeError("The number of samples is not known.")
        return self._samples


class StageLoader(Loader):
    """A Loader that tells its Task which of the four stages it serves."""

    _stage: str

    def __init__(self, stage: str, *args: Any, **kwargs: Any) -> None:
        self._stage = stage
        super().__init__(*args, train=stage == "train", **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" and internals.asked_by_tuner():
            return _Sizes(None if self._engine.traits.batched else self._engine.count(), self.batch_size)
        if name == "batch_sampler" and internals.asked_by_deepspeed():
            return _Sizes(None, self.batch_size)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _snapshot(task: GivenTask) -> GivenTask:
    return copy.copy(task) if isinstance(task, Task) else task


class TrainerLoader(StageLoader):
    """A Loader whose epoch and position follow a Trainer, which also moves its batches to the device.

    Before each pass it asks `find_task` again, so that the Task may change from epoch to epoch.

    Attributes:
        unclaimed: Batches that are handed out and not yet trained on or evaluated, without their contents.
        began_from: The bookmark that the current pass started from.
    """

    def __init__(
        self, run: Run, index: int, find_task: FindTask | None, stage: str, source: Any, **kwargs: Any
    ) -> None:
        self._run, self._index, self._find_task = run, index, find_task
        self._given_task = _snapshot(kwargs["task"])
        self._ranks_on_host = run.trainer.num_devices
        super().__init__(stage, source, device=run.trainer.strategy.root_device, **kwargs)
        self._engine.find_ranks = run.ranks
        strategies = {kind.__name__ for kind in type(run.trainer.strategy).__mro__}
        self._engine.equal_steps = not strategies.isdisjoint(_COLLECTIVES_IN_FORWARD)
        self.unclaimed: deque[Delivery] = deque(maxlen=_MOST_UNCLAIMED)
        self.began_from: Bookmark | None = None
        self.has_begun = self.ran_on_device = False
        self._finishes_on: torch.device | None = None
        self._taken = Position()
        self._loaded_position: Position | None = None
        run.put_off_casts()
        run.loaders.add(self)
        run.latest.setdefault((stage, index), self)

    def __iter__(self) -> Iterator[Any]:
        is_alone = self._stage == "train" and self._run.trainer.train_dataloader is self
        if is_alone and internals.put_off_prefetching(self._run.trainer):
            return
        if self._run.awaits_positions and internals.fetched_by_a_loop():
            return
        if self._find_task and not is_same_task(self._given_task, task := self._find_task()):
            self._given_task = _snapshot(task)
            self.task = self._engine.set_task(task, self._stage, default_workers(self._ranks_on_host))
        self._plan_transfer()
        if is_alone:
            self._plan_next_epoch()
        elif self._stage != "train":
            self._engine.most_steps = self._shared_limit()
        yield from super().__iter__()

    def _plan_next_epoch(self) -> None:
        trainer = self._run.trainer
        is_last = internals.epoch_to_run(trainer) + 1 == trainer.max_epochs
        is_replaced = trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches
        self._engine.has_next_epoch = not (is_last or is_replaced)
        if not internals.step_takes_iterator(trainer, training=True):
            self._engine.steps_wanted = trainer.num_training_batches

    def _shared_limit(self) -> float:
        """A rank that skips a batch must not go a step further than the others, and wait for them there."""
        trainer, engine = self._run.trainer, self._engine
        if engine.options.on_error != "skip" or engine.find_ranks().members is None:
            return math.inf
        if not internals.fetched_by_a_loop() or internals.step_takes_iterator(trainer):
            return math.inf
        return self.batch_limit()

    def batch_limit(self) -> float:
        """The batches after which the running evaluation or prediction stops. Infinite if it takes all."""
        limit = internals.evaluation_limit(self._run.trainer, self._stage, self._index)
        return math.inf if limit == sized_len(self) else limit

    def _plan_transfer(self) -> None:
        """The transfer hook runs `on_device`, except on batches that Lightning will not pass through it."""
        trainer = self._run.trainer
        is_unwrapped = any(loader is self for loader in self._run.held(self._stage))
        is_fetched = internals.fetched_by_a_loop()
        is_lent = self._run.is_closed or internals.asking_trainer() not in (None, trainer)
        if is_lent or (is_unwrapped and not is_fetched):  # by a callback, or another call of a Trainer
            self._finishes_on = torch.device("cpu")
        else:
            self._finishes_on = self._engine.device if internals.step_takes_iterator(trainer) else None
        is_touched = internals.touches_batches(trainer.lightning_module, self._run.datamodule)
        self._engine.copies_ahead = is_unwrapped and is_fetched and not (is_touched or is_lent)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch in hand; in training, the DataModule's state.

        Lightning gets nothing: it would save it a batch too far, and load it only sometimes. See `Bookmark`.
        """
        if internals.asked_for_a_checkpoint():
            return {}
        if self._stage == "train":
            return self._run.datamodule.state_dict()
        return to_state(self._taken, self._engine.identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes a prediction go on from a saved position."""
        if internals.asked_for_a_checkpoint():
            return
        if self._stage != "predict":
            raise ValueError(
                f"Under a Trainer the {self._stage} loader takes no state; only prediction's does. "
                "To resume training, pass ckpt_path= to fit. Validation and tests always run whole."
            )
        self._taken = self._loaded_position = self._engine.resumed(*from_state(state))

    def predict_from(self, state: dict[str, Any] | None) -> Position:
        """For a PredictionWriter, to which a fresh epoch would give rows twice. Returns where it starts."""
        self._engine.options = replace(self._engine.options, on_data_change="raise")
        position = Position() if state is None else self._engine.resumed(*from_state(state))
        self._taken = self._loaded_position = self._engine.renumbered(position)
        return self._taken

    def ends_with(self, position: Position) -> bool:
        """Whether the pass is over, and gave no batch after this position."""
        return self._position.ended and not self.unclaimed and self._taken == position

    def position_at(self, bookmark: Bookmark) -> Position:
        # A reloading Trainer may well be given other data in each epoch.
        may_differ = bookmark.phase == "between" and self._run.trainer.reload_dataloaders_every_n_epochs
        if may_differ:
            return bookmark.position
        return self._engine.renumbered(self._engine.resumed(bookmark.position, bookmark.identity))

    def bookmark_before(self, counters: internals.Counters) -> Bookmark:
        """That of the start of their epoch."""
        position = self._epoch_start(counters.epoch)
        return Bookmark(position, self._engine.identity, counters._replace(batch=0), "between")

    def claimed(self) -> int:
        """How many of the batches handed out belong to this training step. Lightning may have one more."""
        waiting = len(self.unclaimed)
        return waiting if internals.step_takes_iterator(self._run.trainer, training=True) else min(1, waiting)

    def _epoch_start(self, epoch: int) -> Position:
        return Position(0 if self._run.trainer.overfit_batches else epoch)

    def _starting_position(self) -> Position:
        self.unclaimed.clear()
        self.began_from, self.has_begun = self._run.resume, True
        if not self._engine.options.train:
            # Every evaluation sees the same samples.
            self._taken = self._engine.renumbered(self._loaded_position or Position())
            return self._taken
        if self._run.lacks_position:
            raise ValueError(
                "The checkpoint was made in mid-epoch without an fd.DataModule, so it does not say which "
                "samples that epoch has left. Resume from one made at an epoch's end, or pass "
                'on_data_change="new_epoch" to the DataModule to start that epoch again.'
            )
        if self.began_from is not None:
            return self.position_at(self.began_from)
        return self._epoch_start(internals.epoch_to_run(self._run.trainer))

    def _hand_out(self, delivery: Delivery) -> Any:
        self.unclaimed.append(delivery._replace(batch=None))
        self._run.latest[self._stage, self._index] = self
        if self._finishes_on is None:
            return delivery.batch
        batch = self._engine.copy(delivery.batch, self._finishes_on, delivery.device_copy)
        return self._engine.on_device(batch, delivery.job)

    def note_taken(self, delivery: Delivery) -> None:
        """A step is about to get this batch."""
        self._taken, self._loaded_position = delivery.position, None
        if self._engine.has_on_device and not self.ran_on_device and self._finishes_on is None:
            raise RuntimeError(
                f"{type(self._run.datamodule).__name__}.transfer_batch_to_device does not run "
                f"{type(self.task).__name__}.on_device, which converts and normalises the batch. Have "
                "it return super().transfer_batch_to_device(...), or move the hook to the model."
            )
