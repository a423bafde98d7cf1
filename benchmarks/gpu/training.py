"""The timed runs: a model under a Trainer, and the loaders alone."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torchvision.models import VisionTransformer, resnet50

import flash_data as fd
from benchmarks.case import OURS
from benchmarks.gpu import feeds

# Each takes the images' side. The ViT's step is the shorter, so it asks more of a loader.
MODELS: dict[str, Callable[[int], torch.nn.Module]] = {
    "ResNet-50": lambda side: resnet50(),
    "ViT-S/16": lambda side: VisionTransformer(
        side, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536
    ),
}


class _Clock:
    """Times whole batches, from the end of a warm-up that also uses up what the workers have made ahead."""

    def __init__(self, setting: feeds.Setting, cores: int) -> None:
        self._setting, self._cores = setting, cores
        self._batches = -1 if setting.device == "cpu" else -2 * cores - 10
        self._start = self.rate = 0.0

    def is_done(self) -> bool:
        """Call it after each batch."""
        self._batches += 1
        if self._batches == 0:
            self._start = self._now()
        # Workers finish together, so a run ends after as many batches from each.
        may_end = self._batches > 0 and self._batches % self._cores == 0
        if may_end and time.perf_counter() - self._start >= self._setting.seconds:
            self.rate = self._batches * self._setting.batch_size / (self._now() - self._start)
        return self.rate > 0

    def _now(self) -> float:
        if self._setting.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()


class _Model(pl.LightningModule):
    def __init__(self, net: torch.nn.Module, clock: _Clock) -> None:
        super().__init__()
        self.net, self.clock = net.to(memory_format=torch.channels_last), clock

    def training_step(self, batch: Any) -> torch.Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(
            self.net(images.to(memory_format=torch.channels_last)), labels
        )

    def on_train_batch_end(self, *_: Any) -> None:
        self.trainer.should_stop = self.clock.is_done()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def trainer_for(setting: feeds.Setting, **options: Any) -> pl.Trainer:
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    return pl.Trainer(accelerator=torch.device(setting.device).type, devices=1, **quiet, **options)


def training_rate(name: str, model_name: str, setting: feeds.Setting, cpus: list[int]) -> float:
    os.sched_setaffinity(0, cpus)
    if setting.device == "cpu":
        torch.set_num_threads(1)  # more would spin while the loader has their cores
    model = _Model(MODELS[model_name](setting.side), _Clock(setting, len(cpus)))
    trainer = trainer_for(setting, precision=setting.precision, max_epochs=-1, benchmark=True)
    if name.startswith(OURS):
        trainer.fit(model, fd.DataModule(feeds.long_epoch(setting), **feeds.our_options(name, setting)))
    else:
        with contextlib.closing(feeds.endless(name, setting, len(cpus))) as batches:
            trainer.fit(model, batches)
    rate = model.clock.rate
    # The other contenders' processes need the GPU's memory, and a Trainer is freed only by the collector.
    del model, trainer
    gc.collect()
    torch.cuda.empty_cache()
    return rate


def loading_rate(name: str, setting: feeds.Setting, cpus: list[int]) -> float:
    os.sched_setaffinity(0, cpus)
    clock = _Clock(setting, len(cpus))
    with contextlib.closing(feeds.endless(name, setting, len(cpus))) as batches:
        while not clock.is_done():
            next(batches)
    return clock.rate
