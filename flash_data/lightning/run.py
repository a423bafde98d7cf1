"""One call of a Trainer (fit, validate, test or predict), as a DataModule sees it."""

from __future__ import annotations

import functools
import os
import weakref
from collections import deque
from typing import Any

import torch.distributed as dist

from flash_data.lightning.bookmark import Bookmark
from flash_data.loading.executors import default_workers
from flash_data.loading.loader import Loader
from flash_data.loading.passes import Delivery
from flash_data.loading.peers import distributed
from flash_data.loading.position import Position
from flash_data.loading.ranks import Ranks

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


class Run:
    """
    Attributes:
        resume: The checkpoint's bookmark, until training has moved past it.
        bookmark: What a checkpoint made now would record.
        in_hand: The batch that the model is working on, and its loader.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.resume: Bookmark | None = None
        self.resumed_metrics: dict[str, float] = {}
        self.bookmark: Bookmark | None = None
        self.step_began_at: int | None = None
        self.length_was_needed = False
        self.in_hand: tuple[TrainerLoader, Delivery] | None = None
        self.loaders: weakref.WeakSet[TrainerLoader] = weakref.WeakSet()
        self.latest: weakref.WeakValueDictionary[tuple[str, int], TrainerLoader] = (
            weakref.WeakValueDictionary()
        )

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

    def loader(self, stage: str, index: int = 0) -> TrainerLoader | None:
        """Our loader behind the Trainer's, which the model or a subclass may have wrapped or replaced."""
        held = getattr(self.trainer, _LOADERS[stage])
        loaders = (
            list(held.values()) if isinstance(held, dict) else held if isinstance(held, list) else [held]
        )
        if index < len(loaders) and isinstance(loaders[index], TrainerLoader):
            return loaders[index]
        return self.latest.get((stage, index))

    def close(self, error: BaseException | None = None) -> None:
        self.in_hand = None
        for loader in list(self.loaders):
            loader._resources.close(error)


class StageLoader(Loader):
    """A Loader that tells its Task which of the four stages it serves."""

    def __init__(self, stage: str, *args: Any, **kwargs: Any) -> None:
        self._stage_name = stage
        super().__init__(*args, train=stage == "train", **kwargs)

    def _stage(self) -> str:
        return self._stage_name


class TrainerLoader(StageLoader):
    """A Loader whose epoch and position follow a Trainer, which also moves its batches to the device.

    Attributes:
        unclaimed: Batches that are handed out and not yet trained on or evaluated, without their contents.
        began_from: The bookmark that the current pass started from.
    """

    def __init__(self, run: Run, index: int, stage: str, *args: Any, **kwargs: Any) -> None:
        self._run, self._index = run, index
        super().__init__(stage, *args, device=run.trainer.strategy.root_device, **kwargs)
        self._equal_steps = any(
            k.__name__ in _COLLECTIVES_IN_FORWARD for k in type(run.trainer.strategy).__mro__
        )
        self.unclaimed: deque[Delivery] = deque(maxlen=_MOST_UNCLAIMED)
        self.began_from: Bookmark | None = None
        self.has_begun = False
        run.loaders.add(self)
        run.latest.setdefault((stage, index), self)

    def state_dict(self) -> dict[str, Any]:
        """Nothing: Lightning would save it a batch too far, and load it only sometimes. See `Bookmark`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing: the position comes from the DataModule's state."""

    def position_at(self, bookmark: Bookmark) -> Position:
        # A reloading Trainer may well be given other data in each epoch.
        may_differ = bookmark.phase == "between" and self._run.trainer.reload_dataloaders_every_n_epochs
        if may_differ:
            return bookmark.position
        return self._renumbered(self._resumed(bookmark.position, bookmark.identity))

    def epoch_start(self, epoch: int) -> Position:
        return Position(0 if self._run.trainer.overfit_batches else epoch)

    @property
    def _ranks(self) -> Ranks:
        return self._run.ranks_and_seed[0]

    def _default_workers(self) -> int:
        return default_workers(self._run.trainer.num_devices)

    def _starting_position(self) -> Position:
        self.unclaimed.clear()
        self.began_from, self.has_begun = self._run.resume, True
        if not self._train:
            return Position()  # every evaluation sees the same samples
        if self.began_from is not None:
            return self.position_at(self.began_from)
        return self.epoch_start(self._run.trainer.current_epoch)

    def _hand_out(self, delivery: Delivery) -> Any:
        self.unclaimed.append(delivery._replace(batch=None))
        self._run.latest[self._stage_name, self._index] = self
        return delivery.batch
