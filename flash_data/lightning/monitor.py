"""`DataMonitor`."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping

from pytorch_lightning import LightningModule, Trainer

from flash_data.lightning import internals
from flash_data.lightning.internals import AnyCallback
from flash_data.lightning.run import run_of
from flash_data.loading.loader import Loader, engine_of

log = logging.getLogger("flash_data")


class DataMonitor(AnyCallback):
    """Logs this rank's loading figures to the Trainer's loggers, each covering the steps since the last.

    They are `data/samples_per_second`, `data/wait_share` (of training time, 0 to 1), `data/cache_hit_share`
    where there is a cache, and `data/skipped` (in all). Time spent on validation is left out.

    Args:
        every_n_steps: By default the Trainer's `log_every_n_steps`. Each epoch's end is logged too.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        if every_n_steps is not None and every_n_steps < 1:
            raise ValueError(f"every_n_steps must be at least 1, not {every_n_steps}.")
        self._every = every_n_steps
        self._before: Counter[str] = Counter()
        self._figures: Mapping[str, float] | None = None
        self._steps = self._logged_step = 0
        self._since = self._paused = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        figures = _training_figures(trainer)
        if trainer.is_global_zero and (figures is None or not trainer.loggers):
            missing = "batches from flash_data" if figures is None else "logger"
            log.warning("DataMonitor logs nothing, because the Trainer has no %s.", missing)
        self._mark(figures)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._steps += 1
        self._logged_step = internals.counters(trainer).logged  # the one that `self.log` writes to
        if self._steps >= (self._every or trainer.log_every_n_steps or float("inf")):
            self._log(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.perf_counter() - self._paused

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._steps:
            self._log(trainer)

    def _mark(self, figures: Mapping[str, float] | None) -> None:
        self._figures = figures
        self._before = Counter(figures or {})
        self._steps, self._since = 0, time.perf_counter()

    def _log(self, trainer: Trainer) -> None:
        figures = _training_figures(trainer)
        seconds = time.perf_counter() - self._since
        if figures is None:
            return
        new = Counter(figures)
        if figures is self._figures:  # a reloaded loader counts from zero
            new.subtract(self._before)
        metrics = {
            "data/samples_per_second": new["samples"] / seconds,
            "data/wait_share": min(1.0, new["wait"] / seconds),
            "data/skipped": figures["skipped"],
        }
        if lookups := new["cache_hits"] + new["cache_misses"]:
            metrics["data/cache_hit_share"] = new["cache_hits"] / lookups
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._logged_step)
        self._mark(figures)


def _training_figures(trainer: Trainer) -> Mapping[str, float] | None:
    """The running totals of the training loader, if it is ours."""
    run = run_of(trainer)
    loader = run.loader("train") if run else trainer.train_dataloader
    return engine_of(loader).figures if isinstance(loader, Loader) else None
