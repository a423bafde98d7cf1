"""The callback that moves the bookmark as batches are trained on, and resumes from it."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from flash_data.lightning import hooks, internals, learned
from flash_data.lightning.bookmark import Bookmark
from flash_data.lightning.hooks import AnyCallback, check_can_resume
from flash_data.lightning.run import Run, TrainerLoader
from flash_data.loading.loader import Loader, engine_of

log = logging.getLogger("flash_data")
CHECKPOINT_KEY = "flash_data"  # Lightning files a DataModule's state under its class name, which may change


class PositionKeeper(AnyCallback):
    """A DataModule puts it first among the callbacks, so that it has run before any checkpoint is made."""

    def __init__(self, run: Run | None = None) -> None:
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return PositionKeeper, ()

    def _run_of(self, trainer: Trainer) -> Run | None:
        return self.run if self.run is not None and self.run.datamodule is trainer.datamodule else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if run := self._run_of(trainer):
            run.ranks_and_seed  # noqa: B018 - a collective, made here where every rank passes

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if run := self._run_of(trainer):
            run.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if run := self._run_of(trainer):
            run.close(exception)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "loops" not in checkpoint or (run := self._run_of(trainer)) is None:
            return
        if state := saved_state(run):
            checkpoint[CHECKPOINT_KEY] = {
                **state,
                "metrics": internals.latest_metrics(trainer),
                **learned.saved(run),
            }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (run := self._run_of(trainer)) is None:
            return
        learned.restore(pl_module, checkpoint)
        state = checkpoint.get(CHECKPOINT_KEY)
        if state and trainer.state.fn == "fit":
            check_can_resume(trainer)
        run.resume = run.bookmark = Bookmark.from_state(state) if state else None
        run.lacks_position = False
        if run.resume is not None:
            run.resumed_metrics = checkpoint[CHECKPOINT_KEY].get("metrics", {})
            run.counts_accumulated = "accumulated" in checkpoint[CHECKPOINT_KEY]["trainer"]
            internals.rewind_to_epoch_start(trainer, checkpoint, run.resume.counters)
        elif trainer.state.fn == "fit" and "loops" in checkpoint:
            _load_without_position(run, checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run_of(trainer)) is None:
            if isinstance(trainer.train_dataloader, Loader):
                internals.close_finished_epoch(trainer)
            return
        if trainer.val_dataloaders is None and _will_validate(trainer):
            internals.set_up_validation(trainer)  # so that a Task that cannot evaluate says so now
        if run.starts_afresh:
            internals.start_epoch_afresh(trainer)
        if (loader := run.loader("train")) is None:
            return
        internals.guard_step_estimate(trainer)
        if run.resume is not None and run.resume.counters.epoch != trainer.current_epoch:
            run.resume = None
        run.accumulation.start(run.resume)
        if run.resume is not None:
            _resume(run, loader, run.resume)
            return
        if loader.began_from is not None:
            internals.restart_iterator(trainer)
        run.bookmark = _between_epochs(loader, internals.counters(trainer))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run_of(trainer)) and run.loader("train"):
            internals.guard_step_estimate(trainer)  # a reload has replaced the length

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if run := self._run_of(trainer):
            _settle(run)
            if run.resume is not None:
                run.accumulation.follow_schedule()
            run.step_began_at = trainer.global_step
            take_in_hand(run, "train", 0, claim=False)
            if run.in_hand and run.in_hand[0] is trainer.train_dataloader and run.in_hand[1].position.ended:
                internals.end_epoch_here(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if (run := self._run_of(trainer)) is None:
            return
        internals.keep_means_exact(trainer)
        run.bookmark = run.accumulation.after_batch(run.bookmark, _after_batch(run), _has_stepped(run))
        run.resume = run.step_began_at = None
        if loader := run.loader("train"):
            for _ in range(_claimed(run, loader)):
                loader.unclaimed.popleft()

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.keep_means_exact(trainer)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (run := self._run_of(trainer)):
            _settle(run)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run_of(trainer)
        if run is None or run.bookmark is None or (loader := run.loader("train")) is None:
            return
        run.resume = run.step_began_at = None
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopped and not run.bookmark.position.ended and not internals.at_last_batch(trainer):
            _settle(run)
        else:
            run.accumulation.batches = 0
            now = internals.counters(trainer)
            run.bookmark = _between_epochs(loader, now._replace(epoch=now.epoch + 1))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        take_in_hand(self._run_of(trainer), "val", dataloader_idx)

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        take_in_hand(self._run_of(trainer), "test", dataloader_idx)

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        take_in_hand(self._run_of(trainer), "predict", dataloader_idx)


def saved_state(run: Run) -> dict[str, Any]:
    # A signal or an error can come between the optimizer's step and the end of its batch.
    bookmark = _after_batch(run) if _has_stepped(run) else run.bookmark
    return bookmark.to_state() if bookmark else {}


def run_of(trainer: Trainer) -> Run | None:
    """The Trainer's latest call with a DataModule of ours, unless Tuner has put its callbacks aside."""
    return next(
        (callback.run for callback in trainer.callbacks if isinstance(callback, PositionKeeper)), None
    )


def _has_stepped(run: Run) -> bool:
    return run.step_began_at is not None and run.trainer.global_step > run.step_began_at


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


def _load_without_position(run: Run, checkpoint: dict[str, Any]) -> None:
    """For a checkpoint that was made with other loaders. Which samples its epoch has seen is not known."""
    counters, is_mid_epoch = internals.counters_in(checkpoint)
    if is_mid_epoch and run.on_data_change == "raise":
        run.lacks_position = True  # no fault unless our loader is used: the model may build its own
    elif is_mid_epoch or not hooks.may_replace_loader(run.trainer.lightning_module, run.datamodule):
        internals.rewind_to_epoch_start(run.trainer, checkpoint, counters)
        run.starts_afresh = True


def _resume(run: Run, loader: TrainerLoader, bookmark: Bookmark) -> None:
    trainer = run.trainer
    position = loader.position_at(bookmark)
    internals.keep_reload_schedule(trainer)
    if loader.has_begun and loader.began_from is not bookmark:
        internals.restart_iterator(trainer)
    if bookmark.phase != "between" or bookmark.accumulated:
        internals.restore_metrics(trainer, run.resumed_metrics)
    if bookmark.phase == "between" or not (position.mid_epoch or position.ended):
        internals.start_epoch_afresh(trainer)
        run.bookmark = _between_epochs(loader, bookmark.counters)
        if bookmark.phase == "between":
            run.bookmark = replace(
                run.bookmark, accumulated=bookmark.accumulated, validated=bookmark.validated
            )
        return
    batch = bookmark.counters.batch
    if not position.ended:
        if engine_of(loader).count() is not None and trainer.num_training_batches == len(loader):
            batch = position.step  # another number, if the batches are now of another size
        batch = int(min(batch, trainer.num_training_batches - 1))
        if not run.counts_accumulated and bookmark.counters.batch % trainer.accumulate_grad_batches:
            log.warning(
                "An earlier release saved this between optimizer steps, so one step has fewer batches."
            )
    internals.continue_epoch(trainer, batch, position.ended, bookmark.phase == "trained")


def _between_epochs(loader: TrainerLoader, counters: internals.Counters) -> Bookmark:
    return Bookmark(
        loader.epoch_start(counters.epoch), engine_of(loader).identity, counters._replace(batch=0), "between"
    )


def _claimed(run: Run, loader: TrainerLoader) -> int:
    """How many of the batches handed out belong to this step. Lightning may have read one more."""
    waiting = len(loader.unclaimed)
    return waiting if internals.step_takes_iterator(run.trainer, training=True) else min(1, waiting)


def _after_batch(run: Run) -> Bookmark | None:
    loader = run.loader("train")
    if loader is None or not (claimed := _claimed(run, loader)):
        return None  # the model feeds itself
    position = loader.unclaimed[claimed - 1].position
    if internals.at_last_batch(run.trainer):
        position = position.finished()
    return Bookmark(position, engine_of(loader).identity, internals.counters(run.trainer), "trained")


def _settle(run: Run) -> None:
    if run.bookmark is not None:
        run.bookmark = run.accumulation.settled(run.bookmark)


def take_in_hand(run: Run | None, stage: str, index: int, claim: bool = True) -> None:
    if run is None:
        return
    loader, run.in_hand, run.in_transit = run.loader(stage, index), None, False
    if loader is not None and loader.unclaimed:
        run.in_hand = loader, loader.unclaimed.popleft() if claim else loader.unclaimed[0]
        loader.note_taken(run.in_hand[1])
