"""A Loader that is given to a Trainer without a DataModule.

It follows the Trainer's epoch, and refuses what only a DataModule can get right.
"""

from __future__ import annotations

from pytorch_lightning import Trainer

from flash_data.lightning import internals
from flash_data.lightning.run import LoopFixes, TrainerLoader, rounds_inputs
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.plan.steps import Position

_INSTEAD = "Give the Trainer fd.DataModule(source, task=...) in place of the Loader"


def join_trainer(loader: Loader) -> None:
    trainer = internals.asking_trainer()
    if trainer is None or isinstance(loader, TrainerLoader):
        return
    for callback in trainer.callbacks:
        # The Tuner's own callback must stay the first.
        if isinstance(callback, LoopFixes) or ".tuner." in type(callback).__module__:
            return
    trainer.callbacks = [LoopFixes(), *trainer.callbacks]


def position_to_save(latest: Position, before: Position) -> Position:
    """Lightning takes each batch of an unsized loader one step early."""
    trainer = internals.asking_trainer()
    is_ahead = trainer is not None and latest.step == internals.counters(trainer).batch + 1
    return before if is_ahead and before.epoch == latest.epoch else latest


def position_to_start(loader: Loader, start: Position, is_loaded: bool) -> Position:
    """Where a pass starts, if the loader by itself would begin at `start`."""
    trainer = internals.asking_trainer()
    if trainer is None:
        return start
    _check_settings(loader, trainer)
    if not internals.asked_for_training():
        return start
    is_alone = trainer.train_dataloader is loader
    if trainer.ckpt_path is not None and not (is_alone and internals.resumes_at(trainer, start, is_loaded)):
        raise ValueError(
            f"A Trainer cannot resume a bare Loader exactly from {trainer.ckpt_path}: samples would be "
            f"repeated or left out. {_INSTEAD}. That resumes from every checkpoint that it makes, and with "
            'on_data_change="new_epoch" it takes this one and starts its epoch again.'
        )
    if is_loaded:
        return start
    # A loader that is combined with others may be cycled, and then runs ahead of the Trainer.
    epoch = internals.epoch_to_run(trainer)
    return Position(epoch if is_alone else max(epoch, start.epoch))


def _check_settings(loader: Loader, trainer: Trainer) -> None:
    engine = engine_of(loader)
    if rounds_inputs(trainer) and engine.plan.in_precision is not None:
        raise ValueError(
            f"The Trainer's half precision would round the targets of {type(loader.task).__name__}. "
            f"{_INSTEAD}, or use a mixed precision."
        )
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    if replicas < trainer.world_size == engine.find_ranks().world_size:
        raise ValueError(
            f"The Loader would give other batches to ranks that share one model. {_INSTEAD}, or pass the "
            "data-parallel group=."
        )
