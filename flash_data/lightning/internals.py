"""Every use of Lightning's private state. tests/lightning runs it on the oldest and newest versions.

Lightning guesses from its counters where a checkpoint was made, and guesses wrongly for several kinds. So a
checkpoint is first made to look like the start of an epoch, and the loop is then moved into that epoch.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch


class Counters(NamedTuple):
    """The fit loop's counters just after a training batch.

    Attributes:
        batch: Batches done in this epoch.
        batches: Batches done in all epochs.
        logged: The step number that loggers are given.
    """

    epoch: int
    batch: int
    batches: int
    logged: int


def counters(trainer: Any) -> Counters:
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    return Counters(
        trainer.current_epoch, progress.current.ready, progress.total.ready, loop._batches_that_stepped
    )


def at_last_batch(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def end_epoch_here(trainer: Any) -> None:
    """Lightning takes `limit_train_batches` for an unsized loader's length. Where the data ends sooner, it
    would leave out the epoch's last optimizer step, its schedulers and its validation."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1.0:
        trainer.val_check_batch = float("inf")  # which means: at the last batch, whatever its number


def latest_metrics(trainer: Any) -> dict[str, float]:
    # Not `trainer.callback_metrics`, which may make a collective.
    metrics = trainer._logger_connector._callback_metrics
    return {name: float(v) for name, v in metrics.items() if isinstance(v, torch.Tensor) and v.numel() == 1}


def restore_metrics(trainer: Any, metrics: dict[str, float]) -> None:
    """A resumed epoch may end without another batch, and EarlyStopping raises if its metric is missing."""
    for name, value in metrics.items():
        tensor = torch.tensor(value, device=trainer.strategy.root_device)
        trainer._logger_connector._callback_metrics.setdefault(name, tensor)


def keep_reload_schedule(trainer: Any) -> None:
    """Reload in the epochs in which the unbroken run did, rather than counting from this one."""
    if every := trainer.reload_dataloaders_every_n_epochs:
        trainer.fit_loop._last_train_dl_reload_epoch = trainer.current_epoch // every * every


def step_takes_iterator(trainer: Any) -> bool:
    """Whether `training_step` draws its own batches, so that there may be several to a step."""
    return hasattr(trainer.fit_loop._data_fetcher, "iterator_wrapper")


def asked_by_a_loop() -> bool:
    """Whether a dataloader hook was called by the Trainer, which does so on every rank, or by the user."""
    return _called_from("_request_dataloader")


def asked_by_step_estimate() -> bool:
    return _called_from("estimated_stepping_batches")


def asked_by_tuner() -> bool:
    return _called_from("_dataset_length")


def asked_by_deepspeed() -> bool:
    return _called_from("_auto_select_batch_size")


def fetched_by_a_loop() -> bool:
    """Whether a loader was asked for this batch by the Trainer, and not by a callback or a model."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals["__name__"].startswith("flash_data."):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].endswith(".combined_loader")


def takes_iterator(trainer: Any) -> bool:
    return hasattr(getattr(trainer._active_loop, "_data_fetcher", None), "iterator_wrapper")


def _called_from(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def rewind_to_epoch_start(trainer: Any, checkpoint: dict[str, Any], saved: Counters) -> None:
    """Rewrite a checkpoint that Lightning is about to restore its loops from."""
    if "loops" not in checkpoint:
        return
    loop = dict(checkpoint["loops"]["fit_loop"])
    checkpoint["loops"] = {**checkpoint["loops"], "fit_loop": loop}
    loop["epoch_progress"] = {"total": _all(saved.epoch), "current": _all(saved.epoch)}
    loop["epoch_loop.batch_progress"] = {
        "total": _all(saved.batches),
        "current": _all(0),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": _all(0),
        "current": _all(0),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"] = {**loop["epoch_loop.state_dict"], "_batches_that_stepped": saved.logged}
    # `estimated_stepping_batches` builds the loader before the loops are restored, and it may ask the epoch.
    trainer.fit_loop.epoch_progress.load_state_dict(loop["epoch_progress"])


def start_epoch_afresh(trainer: Any) -> None:
    """Call in `on_train_start`. Under `max_steps` Lightning would otherwise run an empty step first."""
    for loop in _loops(trainer):
        loop._restarting = False
        loop.reset_restart_stage()


def continue_epoch(trainer: Any, batch: int, last: bool, validation_may_be_due: bool) -> None:
    """Call in `on_train_start`, to go on after `batch` batches of the current epoch."""
    fit_loop, epoch_loop, val_loop = _loops(trainer)
    fit_loop.epoch_progress.increment_ready()
    fit_loop.epoch_progress.increment_started()
    epoch_loop.batch_progress.current.load_state_dict(_all(batch))
    if last:
        end_epoch_here(trainer)
    for loop in (fit_loop, epoch_loop, val_loop):
        loop._restarting = True
    fit_loop.update_restart_stage()
    # At a validation point, the loop now takes one turn without a batch, and counts the logged step there.
    if not epoch_loop._should_check_val_fx(fit_loop._data_fetcher):
        epoch_loop.reset_restart_stage()
    elif validation_may_be_due:
        val_loop._restart_stage = "restarted_mid_evaluation"  # from its first batch: its counters are zero


def restart_iterator(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)


def put_off_prefetching(trainer: Any) -> bool:
    """Call as a training loader starts. With True it must give nothing, and is asked again later.

    Lightning takes a batch from an unsized loader as it sets the data up, before `on_train_epoch_start`.
    """
    fetcher = trainer.fit_loop._data_fetcher
    if not hasattr(fetcher, "batches") or not _called_from("setup_data") or not fetched_by_a_loop():
        return False
    fetcher.batches = _NotFetchedYet(fetcher)
    return True


class _NotFetchedYet:
    """Stands for the fetcher's list of batches, which it first looks at when the epoch needs one."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __bool__(self) -> bool:
        return bool(iter(self._fetcher).batches)


def keep_means_exact(trainer: Any) -> None:
    """Lightning averages the ranks' sample counts as integers, and so skews `self.log(sync_dist=True)`
    wherever the total is no multiple of the world size. Padded samplers hide that; exact ones do not."""
    if trainer.world_size > 1:
        for metric in (trainer._results or {}).values():
            samples = getattr(metric, "cumulated_batch_size", None)
            if samples is not None and not samples.is_floating_point():
                metric.cumulated_batch_size = samples.to(metric.value.dtype)


def _loops(trainer: Any) -> tuple[Any, Any, Any]:
    return trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop


def _all(number: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), number)
