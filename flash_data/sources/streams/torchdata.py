"""Torch's datapipes and torchdata's nodes as streams."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import Batcher, Collator, ShardingFilter, UnBatcher

from flash_data.core.reader import Epoch
from flash_data.sources.streams.feed import (
    Feed,
    StreamPass,
    check_own_split,
    check_world_size,
    inputs_of,
    stages_of,
    tell_epoch,
)

_PIPES: Any = (IterDataPipe, MapDataPipe)
_split_by_us: WeakSet[Any] = WeakSet()  # tells our own setting from the user's, if a datapipe is used again


class DataPipeFeed(Feed):
    """Seeds the shufflers, and splits at the sharding filters if every sample passes exactly one."""

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        super().__init__(obj, sharded)
        self.exclusive = True
        self._pipes = stages_of(obj, _PIPES)
        self._filters = [pipe for pipe in self._pipes if isinstance(pipe, ShardingFilter)]
        self._applies = False
        if any(pipe.num_of_instances > 1 and pipe not in _split_by_us for pipe in self._filters):
            check_own_split(sharded, "its sharding filter")
            self.splits = True
        elif sharded is None and _filters_passed(obj, ()) == {1}:
            # As in torch's DataLoader, a sharding filter asks to be told the rank.
            self.splits = self._applies = True
        self.batched = _ends_in_batches(self._pipes, (Batcher, Collator), (UnBatcher,))

    def for_pass(self, epoch: Epoch) -> Any:
        return _Disguised(self, epoch)

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        for number, pipe in enumerate(self._pipes):
            if callable(getattr(type(pipe), "set_seed", None)):
                pipe.set_seed(epoch.key("datapipe", number) >> 1)
        rank, ranks = (epoch.rank, epoch.world_size) if self._applies else (0, 1)
        if worker := get_worker_info():  # inside the user's own DataLoader
            rank, ranks = rank + ranks * worker.id, ranks * worker.num_workers
        for pipe in self._filters:
            if pipe in _split_by_us or (ranks > 1 and pipe.num_of_instances == 1):
                _split(pipe, rank, ranks)
        return StreamPass(iter(self.obj))

    def count(self, epoch: Epoch) -> int | None:
        # With a sharding filter, its length depends on what the filter was last told.
        return None if self._filters else super().count(epoch)


class _Disguised(IterableDataset[Any]):
    """A DataLoader that sees a datapipe starts a collective, which a background thread must never do."""

    def __init__(self, feed: DataPipeFeed, epoch: Epoch) -> None:
        self._feed, self._epoch = feed, epoch

    def __iter__(self) -> Iterator[Any]:
        return self._feed.open(self._epoch, None).records


def _split(pipe: Any, rank: int, world_size: int) -> None:
    group = pipe.sharding_group_filter or next(iter(pipe.groups), None)
    pipe.apply_sharding(world_size, rank, *(() if group is None else (group,)))
    _split_by_us.add(pipe)


def _filters_passed(pipe: Any, later: tuple[int, ...]) -> set[int]:
    """How many sharding filters there are on each way from a source to `pipe`."""
    earlier = [other for other in inputs_of(pipe, _PIPES) if id(other) not in later]
    counts = {count for other in earlier for count in _filters_passed(other, (*later, id(pipe)))} or {0}
    return {count + isinstance(pipe, ShardingFilter) for count in counts}


def _ends_in_batches(stages: list[Any], batchers: tuple[type, ...], unbatchers: tuple[type, ...]) -> bool:
    last = next((stage for stage in stages if isinstance(stage, batchers + unbatchers)), None)
    return isinstance(last, batchers)


class NodeFeed(Feed):
    """Resets the node for each pass, with its samplers at the loader's epoch, and resumes from its state."""

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        from torchdata import nodes

        super().__init__(obj.root if isinstance(obj, nodes.Loader) else obj, sharded)
        self.exclusive, self.one_shot = True, False
        self._nodes = stages_of(self.obj, nodes.BaseNode)
        self._wrappers = [node for node in self._nodes if isinstance(node, nodes.SamplerWrapper)]
        self._unseeded = [
            node.sampler for node in self._wrappers if getattr(node.sampler, "generator", False) is None
        ]
        self._replicas = {getattr(node.sampler, "num_replicas", 1) for node in self._wrappers} - {1}
        if self._replicas:
            check_own_split(sharded, "its distributed sampler")
            self.splits = True
        self.batched = _ends_in_batches(self._nodes, (nodes.Batcher,), (nodes.Unbatcher,))

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        for replicas in self._replicas:
            check_world_size(replicas, epoch, "A node's distributed sampler")
        for number, sampler in enumerate(self._unseeded):
            sampler.generator = torch.Generator().manual_seed(epoch.key("sampler", number))
        for node in self._wrappers:  # it counts its own resets, of which a sanity check is one
            node.epoch, node.epoch_updater = epoch.number, partial(_always, epoch.number)
        for node in self._nodes:
            tell_epoch(getattr(node, "iterable", None), epoch)
        self.obj.reset(state)
        return StreamPass(self.obj, self.obj.state_dict)

    def count(self, epoch: Epoch) -> int | None:
        return None


def _always(number: int, _: int) -> int:
    return number
