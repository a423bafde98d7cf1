"""`DataMonitor`."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from flash_data.lightning.packages import AnyCallback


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
        self._loader_id: int | None = None
        self._steps = 0
        self._since = self._paused = 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark(self._loader(trainer))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps += 1
        if self._steps >= (self._every or trainer.log_every_n_steps or float("inf")):
            self._log(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._since += time.perf_counter() - self._paused

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._log(trainer)

    @staticmethod
    def _loader(trainer: Any) -> Any:
        run = getattr(trainer.datamodule, "_run", None)
        loader = run.loader("train") if run else trainer.train_dataloader
        return loader if hasattr(loader, "_figures") else None

    def _mark(self, loader: Any) -> None:
        self._before = Counter(loader._figures if loader else {})
        self._loader_id, self._steps, self._since = id(loader), 0, time.perf_counter()

    def _log(self, trainer: Any) -> None:
        loader, seconds = self._loader(trainer), time.perf_counter() - self._since
        if loader is None:
            return
        new = Counter(loader._figures)
        if id(loader) == self._loader_id:  # a reloaded one counts from zero
            new.subtract(self._before)
        metrics = {
            "data/samples_per_second": new["samples"] / seconds,
            "data/wait_share": min(1.0, new["wait"] / seconds),
            "data/skipped": loader._figures["skipped"],
        }
        if lookups := new["cache_hits"] + new["cache_misses"]:
            metrics["data/cache_hit_share"] = new["cache_hits"] / lookups
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        self._mark(loader)
