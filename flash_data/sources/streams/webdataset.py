"""The `webdataset` library's pipelines as streams.

Its stages take the rank from the environment and their seeds from the clock. Each pass therefore runs a
copy of the pipeline in which those stages follow the loader instead.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from webdataset.compat import check_empty

from flash_data.core.reader import Epoch
from flash_data.errors import DataError
from flash_data.sources.shards.webdataset import field_decoder
from flash_data.sources.streams.dataloader import loader_like
from flash_data.sources.streams.feed import Feed, StreamPass, logger
from flash_data.support.optional import comes_from

_OWN_MODULES = (
    "webdataset",
    "webdataset.cache",
    "webdataset.compat",
    "webdataset.shardlists",
    "webdataset.tariterators",
)
_MIXES = (wds.RandomMix, wds.RoundRobin)
_SPLITTERS = (wds.split_by_node, wds.single_node_only)
_LEAVE_MEMBERS = {
    "_rsample",
    "_select",
    "_shuffle",
    "group_by_keys",
    "islice",
    "tar_file_expander",
    "tarfile_samples",
}


class WebDatasetFeed(Feed):
    """A pipeline, a mix of pipelines, or a DataLoader around one."""

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        super().__init__(obj, sharded)
        stages = list(_stages(obj))
        self._takes_some = any(
            _name(stage) == "islice" or getattr(stage, "nsamples", 0) > 0 for stage in stages
        )
        # `single_node_only` marks where a splitter belongs, but one there would change what a slice means.
        self._fills_in = sharded is None and not self._takes_some
        if sharded is None:
            self.splits = _can_split(obj, self._fills_in)
            if not self.splits and any(stage is wds.split_by_node for stage in stages):
                logger.info("Only part of a webdataset pipeline is split by node, so each rank reads it all.")
        for stage in stages:
            if _name(stage) == "_batched" or (isinstance(stage, DataLoader) and stage.batch_size is not None):
                self.batched = True
            elif _name(stage) in ("_unbatched", "_unlisted"):
                self.batched = False
        self.batched |= isinstance(obj, DataLoader)
        self._is_raw = not self.batched and all(map(_leaves_members, stages))

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        return StreamPass(iter(self._rewritten(self.obj, self.splits, epoch, count())))

    def count(self, epoch: Epoch) -> int | None:
        return None  # nothing holds `with_length` to the number of samples

    def load(self, records: Sequence[Any]) -> Sequence[Any]:
        """A pipeline that does nothing to its samples has them decoded as `fd.WebDataset` does."""
        return [_decoded(record) for record in records] if self._is_raw else records

    def _rewritten(self, stage: Any, split: bool, epoch: Epoch, numbers: Iterator[int]) -> Any:
        """The stage for this pass. With `split`, what comes out of it is this rank's share."""
        key = epoch.key("webdataset", next(numbers))
        if isinstance(stage, wds.DataPipeline):
            return self._pipeline(stage, split, epoch, numbers)
        if isinstance(stage, DataLoader):
            return loader_like(stage, epoch, dataset=self._rewritten(stage.dataset, split, epoch, numbers))
        if isinstance(stage, _MIXES):
            stage = copy.copy(stage)
            stage.datasets = [self._rewritten(dataset, split, epoch, numbers) for dataset in stage.datasets]
            return _RandomMix(stage, key) if isinstance(stage, wds.RandomMix) else stage
        if isinstance(stage, wds.ResampledShards):
            return _Resampled(stage, f"{key} {epoch.rank if split else 0}")
        if self._takes_some and _seed_of(stage) is not None:
            return stage  # a fixed shuffle before a slice picks a fixed subset
        if isinstance(stage, wds.SimpleShardList) and stage.seed is not None:
            stage = copy.copy(stage)
            stage.seed = key
        elif isinstance(stage, wds.detshuffle):
            return wds.detshuffle(stage.bufsize, stage.initial, seed=key)
        elif _name(stage) == "_shuffle":
            options = stage.kw | {"rng": random.Random(key), "seed": None}
            return type(stage)(stage.f, *stage.args[:2], **options)
        return stage

    def _pipeline(self, pipeline: Any, split: bool, epoch: Epoch, numbers: Iterator[int]) -> Any:
        first, *rest = pipeline.pipeline
        splitter = None
        if split and not _can_split(first, False):
            wanted = _SPLITTERS if self._fills_in else _SPLITTERS[:1]
            splitter = next((kind for kind in wanted if kind in rest), None)
        steps = [self._rewritten(first, split and splitter is None, epoch, numbers)]
        for step in rest:
            if splitter is not None and step is splitter:
                steps.append(partial(_share, epoch.rank, epoch.world_size))
                splitter = None
            elif step is check_empty and epoch.world_size > 1:
                continue  # with fewer shards than ranks, the loader feeds those that have none
            elif step not in _SPLITTERS:
                steps.append(self._rewritten(step, False, epoch, numbers))
        pipeline = copy.copy(pipeline)
        pipeline.pipeline = steps
        return pipeline


def _inputs(stage: Any) -> Sequence[Any]:
    if isinstance(stage, wds.DataPipeline):
        return stage.pipeline
    if isinstance(stage, _MIXES):
        return stage.datasets
    return [stage.dataset] if isinstance(stage, DataLoader) else []


def _stages(stage: Any) -> Iterator[Any]:
    """Every stage, in the order in which samples pass them."""
    for inner in _inputs(stage):
        yield from _stages(inner)
    yield stage


def _can_split(stage: Any, fills_in: bool) -> bool:
    """Whether everything that comes out of `stage` has passed a place where ranks can part."""
    inputs = _inputs(stage)
    if isinstance(stage, wds.DataPipeline):
        here = wds.split_by_node in inputs[1:] or (fills_in and wds.single_node_only in inputs[1:])
        return here or _can_split(inputs[0], fills_in)
    if inputs:
        return all(_can_split(inner, fills_in) for inner in inputs)
    return isinstance(stage, wds.ResampledShards)


def _leaves_members(stage: Any) -> bool:
    if _inputs(stage) or _name(stage) in _LEAVE_MEMBERS:
        return True
    return not _name(stage) and comes_from(stage, *_OWN_MODULES, exactly=True)


def _decoded(sample: Any) -> Any:
    if not isinstance(sample, dict):
        return sample
    decoded = dict(sample)
    for field, data in sample.items():
        if isinstance(data, bytes) and not field.startswith("__"):
            try:
                (decoded[field],) = field_decoder(field)([data])
            except DataError as error:
                raise DataError(f"field {field!r}: {error.cause}", fix=error.fix) from None
    return decoded


def _name(stage: Any) -> str:
    return getattr(getattr(stage, "f", None), "__name__", "")


def _seed_of(stage: Any) -> Any:
    if isinstance(stage, wds.SimpleShardList):
        return stage.seed
    return stage.kw.get("seed") if _name(stage) == "_shuffle" else None


def _share(rank: int, world_size: int, items: Iterable[Any]) -> Iterator[Any]:
    return islice(items, rank, None, world_size)


class _Resampled(IterableDataset[Any]):
    """`ResampledShards`, with draws that depend on a key, not on the clock."""

    def __init__(self, shards: Any, key: str) -> None:
        self._shards, self._key, self._rounds = shards, key, 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        worker = get_worker_info()
        rng = random.Random(f"{self._key} {self._rounds} {worker.id if worker else 0}")
        self._rounds += 1
        return ({"url": rng.choice(self._shards.urls)} for _ in range(self._shards.nshards))


class _RandomMix(IterableDataset[Any]):
    """`RandomMix`, with draws that depend on a key, not on the global generator."""

    def __init__(self, mix: Any, key: int) -> None:
        self._mix, self._rng = mix, random.Random(key)

    def __iter__(self) -> Iterator[Any]:
        streams = [iter(dataset) for dataset in self._mix.datasets]
        weights = [1] * len(streams) if self._mix.probs is None else list(self._mix.probs)
        while sum(weights) > 0:
            (chosen,) = self._rng.choices(range(len(streams)), weights)
            try:
                yield next(streams[chosen])
            except StopIteration:
                if not self._mix.longest:
                    return
                weights[chosen] = 0
