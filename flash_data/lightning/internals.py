"""All that rests on how Lightning works inside. tests/lightning runs it on the oldest and newest versions.

Lightning comes as two packages with unrelated classes, and ours inherit from each one that is installed.

Lightning guesses from its counters where a checkpoint was made, and guesses wrongly for several kinds. So a
checkpoint is first made to look like the start of an epoch, and the loop is then moved into that epoch.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pytorch_lightning import LightningModule, Trainer

from flash_data.loading.plan.steps import Position

NO_LENGTH = (
    "trainer.estimated_stepping_batches would be -1, because the number of training steps is not known. To "
    "give a scheduler its length, set Trainer(max_steps=...). Without batch_by, you may instead run "
    "`flash-data index` on the shards, or pass length= to the source."
)


def _installed() -> list[ModuleType]:
    packages = [importlib.import_module("pytorch_lightning")]
    spec = importlib.util.find_spec("lightning")
    if spec is not None and spec.origin is not None:  # not some folder that happens to have the name
        packages.append(importlib.import_module("lightning.pytorch"))
    return packages


PACKAGES = _installed()
OLDEST, NEWEST = (2, 5), (2, 6)

if TYPE_CHECKING:
    from pytorch_lightning import Callback as AnyCallback
    from pytorch_lightning import LightningDataModule as AnyDataModule
else:

    class AnyDataModule(*(package.LightningDataModule for package in PACKAGES)):
        def __init__(self) -> None:
            for package in PACKAGES:
                package.LightningDataModule.__init__(self)

    class AnyCallback(*(package.Callback for package in PACKAGES)):
        pass


def _package_of(trainer: Trainer | None) -> ModuleType:
    return next((package for package in PACKAGES if isinstance(trainer, package.Trainer)), PACKAGES[0])


def unsupported_version(trainer: Trainer) -> str | None:
    """pip bounds only `pytorch-lightning`. The `lightning` package may be of any version."""
    version = importlib.import_module(_package_of(trainer).__name__.partition(".")[0]).__version__
    if OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        return None
    return f'Lightning {version} is not supported. Install one that is: pip install "lightning>=2.5,<2.7"'


def check_can_resume(trainer: Trainer) -> None:
    if not hasattr(trainer.fit_loop, "update_restart_stage"):
        raise RuntimeError(f"Cannot resume. {unsupported_version(trainer)}")


class UnlessAbsent:
    """A hook that a Trainer takes for not overridden where `present(datamodule)` is false.

    Each package compares a hook with its own stub, so inheriting the other's would count as overriding.
    """

    def __init__(self, hook: Callable[..., Any] | None, present: Callable[[Any], bool]) -> None:
        self._hook, self._present = hook, present

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, datamodule: Any, owner: type | None = None) -> Any:
        trainer = getattr(datamodule, "trainer", None)
        if self._hook is not None and (trainer is None or self._present(datamodule)):
            return self._hook.__get__(datamodule, owner)
        return getattr(_package_of(trainer).LightningDataModule, self._name).__get__(datamodule, owner)


def moves_own_batches(model: LightningModule) -> bool:
    return _overrides(model, "transfer_batch_to_device")


def touches_batches(model: LightningModule, datamodule: Any) -> bool:
    """Whether code of the user's may change a batch before it is copied to the device."""
    in_model = moves_own_batches(model) or _overrides(model, "on_before_batch_transfer")
    names = "on_before_batch_transfer", "transfer_batch_to_device"
    return in_model or any(is_replaced(datamodule, name) for name in names)


def may_replace_loader(model: LightningModule, datamodule: Any) -> bool:
    return hasattr(model, "configure_dataloader") or is_replaced(datamodule, "train_dataloader")


def is_replaced(datamodule: Any, name: str) -> bool:
    """Whether a hook of a DataModule is the user's, and not ours."""
    owner = next(kind for kind in type(datamodule).__mro__ if name in vars(kind))
    return name in vars(datamodule) or AnyDataModule not in owner.__bases__


def _overrides(model: LightningModule, name: str) -> bool:
    hook = getattr(getattr(model, name), "__func__", None)
    return not any(hook is getattr(package.LightningModule, name) for package in PACKAGES)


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


def counters(trainer: Trainer) -> Counters:
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    return Counters(
        trainer.current_epoch, progress.current.ready, progress.total.ready, loop._batches_that_stepped
    )


def epoch_to_run(trainer: Trainer) -> int:
    """`current_epoch` is one short while a run that resumes at an epoch's end sets its data up."""
    return trainer.fit_loop.epoch_progress.current.processed


def at_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def end_epoch_here(trainer: Trainer) -> None:
    """Lightning takes `limit_train_batches` for an unsized loader's length. Where the data ends sooner, it
    would leave out the epoch's last optimizer step, its schedulers and its validation."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1.0:
        trainer.val_check_batch = float("inf")  # which means: at the last batch, whatever its number


def skip_validation(trainer: Trainer) -> None:
    """Leave out the one that may be due after this batch."""
    trainer.fit_loop.epoch_loop._skip_next_val = True


def set_up_validation(trainer: Trainer) -> None:
    """Build the loaders now, as a sanity check would. Lightning waits for the first epoch that validates."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    reloaded_in = loop._last_val_dl_reload_epoch
    trainer.validating = True
    loop.setup_data()
    trainer.training = True
    loop._last_val_dl_reload_epoch = reloaded_in


def guard_step_estimate(trainer: Trainer) -> None:
    if trainer.max_steps == -1 and trainer.num_training_batches == float("inf"):
        trainer.fit_loop.max_batches = _UnknownLength("inf")


class _UnknownLength(float):
    """Infinity, except to `estimated_stepping_batches`, which asks no loader once the data is set up."""

    __hash__ = float.__hash__

    def __eq__(self, other: object) -> bool:
        if sys._getframe(1).f_code.co_name == "estimated_stepping_batches":
            raise ValueError(NO_LENGTH)
        return super().__eq__(other)


def latest_metrics(trainer: Trainer) -> dict[str, float]:
    # Not `trainer.callback_metrics`, which may make a collective.
    metrics = trainer._logger_connector._callback_metrics
    return {name: float(v) for name, v in metrics.items() if isinstance(v, torch.Tensor) and v.numel() == 1}


def restore_metrics(trainer: Trainer, metrics: dict[str, float]) -> None:
    """A resumed epoch may end without another batch, and EarlyStopping raises if its metric is missing."""
    for name, value in metrics.items():
        tensor = torch.tensor(value, device=trainer.strategy.root_device)
        trainer._logger_connector._callback_metrics.setdefault(name, tensor)


def keep_reload_schedule(trainer: Trainer) -> None:
    """Reload in the epochs in which the unbroken run did, rather than counting from this one."""
    if every := trainer.reload_dataloaders_every_n_epochs:
        trainer.fit_loop._last_train_dl_reload_epoch = trainer.current_epoch // every * every


def step_takes_iterator(trainer: Trainer, training: bool = False) -> bool:
    """Whether the running loop's step, or else `training_step`, draws its own batches, perhaps several."""
    loop = trainer.fit_loop if training else trainer._active_loop
    return hasattr(getattr(loop, "_data_fetcher", None), "iterator_wrapper")


def evaluation_limit(trainer: Trainer, stage: str, index: int) -> float:
    """The most batches that the running loop takes from that loader."""
    limits = getattr(trainer, f"num_{'sanity_val' if trainer.sanity_checking else stage}_batches")
    return limits[index] if index < len(limits) else float("inf")


def asked_by_a_loop() -> bool:
    """Whether a dataloader hook was called by the Trainer, which does so on every rank, or by the user."""
    return _called_from("_request_dataloader")


def asked_by_step_estimate() -> bool:
    return _called_from("estimated_stepping_batches")


def asked_by_tuner() -> bool:
    return _called_from("_dataset_length")


def asked_by_deepspeed() -> bool:
    return _called_from("_auto_select_batch_size")


def asked_for_a_checkpoint() -> bool:
    """Whether a loader's `state_dict` or `load_state_dict` was called by the Trainer."""
    return _called_from("_state_dicts") or _called_from("_load_state_dicts")


def cast_by_a_loop() -> bool:
    """Whether the caller was called by a loop of the Trainer."""
    return ".loops." in sys._getframe(2).f_globals.get("__name__", "")


def asking_trainer() -> Any:
    """The Trainer whose loop is asking a loader for a batch or its state, perhaps through a wrapper."""
    return getattr(_asking_loop(), "trainer", None)


def asked_for_training() -> bool:
    return type(_asking_loop()).__name__ in ("_FitLoop", "_TrainingEpochLoop")


def _asking_loop() -> Any:
    is_fetching = False
    for frame, module in _callers():
        is_fetching |= module.endswith(".utilities.combined_loader")
        if ".loops." in module and module.endswith("_loop"):
            return frame.f_locals.get("self") if is_fetching else None
    return None


def fetched_by_a_loop() -> bool:
    """Whether a loader was asked for this batch by the Trainer, and not by a callback or a model."""
    outside = (module for _, module in _callers() if not module.startswith("flash_data."))
    return next(outside, "").endswith(".combined_loader")


def _called_from(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in _callers())


def _callers() -> Iterator[tuple[FrameType, str]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, frame.f_globals.get("__name__", "")
        frame = frame.f_back


def resumes_at(trainer: Trainer, position: Position, is_loaded: bool) -> bool:
    """Whether Lightning by itself goes on exactly from a checkpoint with a loader at `position`."""
    fit_loop, epoch_loop, val_loop = _loops(trainer)
    if asked_by_step_estimate():  # the loops are not restored yet
        return False
    progress, validation = epoch_loop.batch_progress, val_loop.batch_progress.current
    if not fit_loop.restarting:
        if is_loaded:
            return position == Position(epoch_to_run(trainer))
        # It starts a new epoch, also if the last was broken off.
        unused = fit_loop._combined_loader_states_to_load if fit_loop._loaded_from_state_dict else []
        saved = [state["position"] for state in unused if "position" in state]
        return all(each["ended"] or each["step"] >= trainer.num_training_batches for each in saved)
    return (
        is_loaded
        and position.mid_epoch
        and (position.epoch, position.step) == (epoch_to_run(trainer), progress.current.ready)
        and progress.current.ready == progress.current.processed
        and validation.ready == validation.completed
        and not progress.is_last_batch
        and position.step % trainer.accumulate_grad_batches == 0
    )


def counters_in(checkpoint: dict[str, Any]) -> tuple[Counters, bool]:
    """Where a checkpoint's next whole epoch starts, and whether it was made within that epoch."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    is_open = epochs["started"] > epochs["processed"] and batches["current"]["processed"] > 0
    epoch = epochs["processed"] + (is_open and batches["is_last_batch"])
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    return Counters(epoch, 0, batches["total"]["processed"], logged), is_open and not batches["is_last_batch"]


def rewind_to_epoch_start(trainer: Trainer, checkpoint: dict[str, Any], saved: Counters) -> None:
    """Rewrite a checkpoint that Lightning is about to restore its loops from."""
    if "loops" not in checkpoint:
        return
    loop = dict(checkpoint["loops"]["fit_loop"])
    checkpoint["loops"] = {**checkpoint["loops"], "fit_loop": loop}
    loop["epoch_progress"] = {"total": _all(saved.epoch), "current": _all(saved.epoch)}
    no_batch_yet = {"current": _all(0), "is_last_batch": False}
    loop["epoch_loop.batch_progress"] = {"total": _all(saved.batches), **no_batch_yet}
    loop["epoch_loop.val_loop.batch_progress"] = {"total": _all(0), **no_batch_yet}
    loop["epoch_loop.state_dict"] = {**loop["epoch_loop.state_dict"], "_batches_that_stepped": saved.logged}
    # `estimated_stepping_batches` builds the loader before the loops are restored, and it may ask the epoch.
    trainer.fit_loop.epoch_progress.load_state_dict(loop["epoch_progress"])


def start_epoch_afresh(trainer: Trainer) -> None:
    """Call in `on_train_start`. Under `max_steps` Lightning would otherwise run an empty step first."""
    for loop in _loops(trainer):
        loop._restarting = False
        loop.reset_restart_stage()


def close_finished_epoch(trainer: Trainer) -> None:
    """Call in `on_train_start`. Under `max_steps`, Lightning would leave out the epoch after a resume."""
    if trainer.fit_loop.restarted_on_epoch_end:
        trainer.fit_loop.epoch_progress.increment_completed()
        start_epoch_afresh(trainer)


def continue_epoch(trainer: Trainer, batch: int, last: bool, validation_may_be_due: bool) -> None:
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


def restart_iterator(trainer: Trainer) -> None:
    fetcher: Any = trainer.fit_loop._data_fetcher
    iter(fetcher)


def restart_prediction(trainer: Trainer) -> None:
    """Lightning takes a batch from an unsized loader before any of prediction's hooks."""
    fetcher: Any = trainer.predict_loop._data_fetcher
    iter(fetcher)


def keep_predictions_only_if_asked(trainer: Trainer) -> None:
    """By default Lightning keeps them all in memory, and the loop no longer knows if that was asked for."""
    calls = (frame for frame, _ in _callers() if frame.f_code.co_name == "_predict_impl")
    trainer.predict_loop.return_predictions = bool(next(calls).f_locals["return_predictions"])


def put_off_prefetching(trainer: Trainer) -> bool:
    """Call as a training loader starts. With True it must give nothing, and is asked again later.

    Lightning takes a batch from an unsized loader as it sets the data up, before `on_train_epoch_start`.
    """
    fetcher: Any = trainer.fit_loop._data_fetcher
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


def keep_means_exact(trainer: Trainer) -> None:
    """Lightning averages the ranks' sample counts as integers, and so skews `self.log(sync_dist=True)`
    wherever the total is no multiple of the world size. Padded samplers hide that; exact ones do not."""
    if trainer.world_size > 1:
        for metric in (trainer._results or {}).values():
            samples = getattr(metric, "cumulated_batch_size", None)
            if samples is not None and not samples.is_floating_point():
                metric.cumulated_batch_size = samples.to(metric.value.dtype)


def _loops(trainer: Trainer) -> tuple[Any, Any, Any]:
    return trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop


def _all(number: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), number)
