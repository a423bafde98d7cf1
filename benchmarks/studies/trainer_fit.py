"""The training runs of the `trainer` study."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

import flash_data as fd
from benchmarks.figures import consume, rounds
from benchmarks.image_peers import BATCH, SIZE

_SLOWER = 1.25
_WARM_UP_STEPS = 10


class _Uint8Classification(fd.vision.Classification):
    def on_device(self, batch: Any) -> Any:
        return batch  # conversion to float is the GPU's work, which the step stands for


class _Model(pl.LightningModule):
    """Runs `step` for `seconds`, and notes when each step starts and ends."""

    def __init__(self, step: Callable[[], None], seconds: float) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.step, self.seconds = step, seconds
        self.starts: list[float] = []
        self.ends: list[float] = []

    def configure_task(self, stage: str) -> fd.Task:
        return _Uint8Classification(SIZE)

    def configure_optimizers(self) -> None:
        return None

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.starts.append(time.perf_counter())

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.step()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.ends.append(time.perf_counter())
        if len(self.ends) > _WARM_UP_STEPS and self.ends[-1] - self.ends[_WARM_UP_STEPS - 1] > self.seconds:
            self.trainer.should_stop = True


class _Waits(pl.profilers.Profiler):
    """The time that Lightning itself counts as spent on getting each training batch."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self._began = 0.0

    def start(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self._began = time.perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.seconds.append(time.perf_counter() - self._began)


def fit_each(shards: str, fits: list[tuple[str, str | None, int | None]], seconds: float) -> Iterator[dict]:
    cores = len(os.sched_getaffinity(0))
    sleep = _SLOWER * _seconds_per_batch(shards, cores, seconds)
    busy = sleep * cores / max(1, cores - 1)
    steps = {"sleeps": (partial(time.sleep, sleep), sleep), "launches": (_launches_for(busy), busy)}
    for name, executor, workers in fits:
        step, step_seconds = steps[name]
        model, waits = _Model(step, seconds), _Waits()
        data: Any = itertools.repeat((torch.zeros(1), torch.zeros(1)))
        if executor is not None:
            data = fd.DataModule(shards, batch_size=BATCH, executor=executor, num_workers=workers)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        pl.Trainer(accelerator="cpu", max_epochs=-1, enable_checkpointing=False, profiler=waits, **quiet).fit(
            model, data
        )

        starts, ends = model.starts[_WARM_UP_STEPS:], model.ends[_WARM_UP_STEPS - 1 :]
        elapsed = ends[-1] - ends[0]
        yield {
            "step": step_seconds,
            "rate": BATCH * len(starts) / elapsed,
            "of_ideal": step_seconds * len(starts) / elapsed,
            "waiting": sum(waits.seconds[_WARM_UP_STEPS:]) / elapsed,
            "between": sum(start - end for start, end in zip(starts, ends, strict=False)) / elapsed,
        }


def _seconds_per_batch(shards: str, cores: int, seconds: float) -> float:
    loader = fd.Loader(
        fd.WebDataset(shards), BATCH, task=_Uint8Classification(SIZE), num_workers=cores, device=None
    )
    counts = rounds(lambda: (len(images) for images, _ in loader), cores)
    next(counts)
    consume(counts, seconds / 4)
    start = time.perf_counter()
    samples = consume(counts, seconds)
    elapsed = time.perf_counter() - start
    counts.close()
    loader.close()
    return elapsed * BATCH / samples


def _launches_for(seconds: float) -> Callable[[], None]:
    """A fixed number of tiny operations, which take this long when nothing else runs."""
    tensor = torch.zeros(8)

    def launch(count: int) -> None:
        for _ in range(count):
            tensor.add_(1)

    def seconds_each(count: int) -> float:
        start = time.thread_time()
        launch(count)
        return (time.thread_time() - start) / count

    return partial(launch, round(seconds / min(seconds_each(20_000) for _ in range(3))))
