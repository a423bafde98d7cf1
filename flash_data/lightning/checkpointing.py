"""The callback that moves the bookmark as batches are trained on, and resumes from it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from flash_data.lightning import internals, learned
from flash_data.lightning.bookmark import Bookmark
from flash_data.lightning.packages import AnyCallback, check_can_resume
from flash_data.lightning.run import Run, TrainerLoader
from flash_data.loading.loader import engine_of

log = logging.getLogger("flash_data")
CHECKPOINT_KEY = "flash_data"  # Lightning files a DataModule's state under its class name, which may change
NO_LENGTH = (
    "trainer.estimated_stepping_batches is -1, because the number of training samples is not known. To give "
    "a scheduler its length, run `flash-data index` on the shards, pass length= to the source, or set "
    "Trainer(max_steps=...)."
)


class PositionKeeper(AnyCallback):
    """A DataModule puts it first among the callbacks, so that it has run before any checkpoint is made."""

    def __init__(self, run: Run | None = None) -> None:
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return PositionKeeper, ()

    def _run_of(self, trainer: Any) -> Run | None:
        return self.run if self.run is not None and self.run.datamodule is trainer.datamodule else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if run := self._run_of(trainer):
            run.ranks_and_seed  # noqa: B018 - a collective, made here where every rank passes

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if run := self._run_of(trainer):
            run.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if run := self._run_of(trainer):
            if run.length_was_needed and run.bookmark is None:
                exception.add_note(NO_LENGTH)
            run.close(exception)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint and (run := self._run_of(trainer)) and (state := saved_state(run)):
            checkpoint[CHECKPOINT_KEY] = {
                **state,
                "metrics": internals.latest_metrics(trainer),
                **learned.saved(run),
            }

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (run := self._run_of(trainer)) is None:
            return
        learned.restore(pl_module, checkpoint)
        state = checkpoint.get(CHECKPOINT_KEY)
        if state and trainer.state.fn == "fit":
            check_can_resume(trainer)
        run.resume = run.bookmark = Bookmark.from_state(state) if state else None
        if run.resume is not None:
            run.resumed_metrics = checkpoint[CHECKPOINT_KEY].get("metrics", {})
            internals.rewind_to_epoch_start(trainer, checkpoint, run.resume.counters)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run = self._run_of(trainer)
        loader = run.loader("train") if run else None
        if run is None or loader is None:
            return
        if run.resume is not None and run.resume.counters.epoch == trainer.current_epoch:
            _resume(run, loader, run.resume)
            return
        run.resume = None
        if loader.began_from is not None:
            internals.restart_iterator(trainer)
        if trainer.ckpt_path and trainer.fit_loop.restarted_mid_epoch:
            log.warning("The checkpoint holds no flash_data position, so this epoch's order starts again.")
        run.bookmark = _between_epochs(loader, internals.counters(trainer))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if run := self._run_of(trainer):
            _settle(run)
            run.step_began_at = trainer.global_step
            take_in_hand(run, "train", 0, claim=False)
            if run.in_hand and run.in_hand[0] is trainer.train_dataloader and run.in_hand[1].position.ended:
                internals.end_epoch_here(trainer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run_of(trainer)) is None:
            return
        internals.keep_means_exact(trainer)
        run.bookmark, run.resume, run.step_began_at = _after_batch(run), None, None
        if loader := run.loader("train"):
            for _ in range(_claimed(run, loader)):
                loader.unclaimed.popleft()

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        internals.keep_means_exact(trainer)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (run := self._run_of(trainer)):
            _settle(run)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        run = self._run_of(trainer)
        if run is None or run.bookmark is None or (loader := run.loader("train")) is None:
            return
        run.resume = run.step_began_at = None
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopped and not run.bookmark.position.ended:
            _settle(run)
        else:
            now = internals.counters(trainer)
            run.bookmark = _between_epochs(loader, now._replace(epoch=now.epoch + 1))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        take_in_hand(self._run_of(trainer), "val", dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        take_in_hand(self._run_of(trainer), "test", dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        take_in_hand(self._run_of(trainer), "predict", dataloader_idx)


def saved_state(run: Run) -> dict[str, Any]:
    # A signal or an error can come between the optimizer's step and the end of its batch.
    stepped = run.step_began_at is not None and run.trainer.global_step > run.step_began_at
    bookmark = _after_batch(run) if stepped else run.bookmark
    return bookmark.to_state() if bookmark else {}


def run_of(trainer: Any) -> Run | None:
    """The Trainer's latest call with a DataModule of ours, unless Tuner has put its callbacks aside."""
    return next(
        (callback.run for callback in trainer.callbacks if isinstance(callback, PositionKeeper)), None
    )


def _resume(run: Run, loader: TrainerLoader, bookmark: Bookmark) -> None:
    trainer = run.trainer
    position = loader.position_at(bookmark)
    internals.keep_reload_schedule(trainer)
    if loader.has_begun and loader.began_from is not bookmark:
        internals.restart_iterator(trainer)
    if bookmark.phase == "between" or not (position.mid_epoch or position.ended):
        internals.start_epoch_afresh(trainer)
        run.bookmark = _between_epochs(loader, bookmark.counters)
        return
    batch = bookmark.counters.batch
    internals.restore_metrics(trainer, run.resumed_metrics)
    if not position.ended:
        if engine_of(loader).count() is not None and trainer.num_training_batches == len(loader):
            batch = position.step  # another number, if the batches are now of another size
        batch = int(min(batch, trainer.num_training_batches - 1))
        if bookmark.counters.batch % trainer.accumulate_grad_batches:
            log.warning(
                "The checkpoint was made between optimizer steps: the gradients gathered so far are lost."
            )
    internals.continue_epoch(trainer, batch, position.ended, bookmark.phase == "trained")


def _between_epochs(loader: TrainerLoader, counters: internals.Counters) -> Bookmark:
    return Bookmark(
        loader.epoch_start(counters.epoch), engine_of(loader).identity, counters._replace(batch=0), "between"
    )


def _claimed(run: Run, loader: TrainerLoader) -> int:
    """How many of the batches handed out belong to this step. Lightning may have read one more."""
    waiting = len(loader.unclaimed)
    return waiting if internals.step_takes_iterator(run.trainer) else min(1, waiting)


def _after_batch(run: Run) -> Bookmark | None:
    loader = run.loader("train")
    if loader is None or not (claimed := _claimed(run, loader)):
        return None  # the model feeds itself
    position = loader.unclaimed[claimed - 1].position
    if internals.at_last_batch(run.trainer):
        position = position.finished()
    return Bookmark(position, engine_of(loader).identity, internals.counters(run.trainer), "trained")


def _settle(run: Run) -> None:
    if run.bookmark is not None and run.bookmark.phase == "trained":
        run.bookmark = replace(run.bookmark, phase="settled")


def take_in_hand(run: Run | None, stage: str, index: int, claim: bool = True) -> None:
    if run is None:
        return
    loader, run.in_hand = run.loader(stage, index), None
    if loader is not None and loader.unclaimed:
        run.in_hand = loader, loader.unclaimed.popleft() if claim else loader.unclaimed[0]
        loader.check_on_device_ran()
