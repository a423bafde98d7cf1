"""How to start one pass over an iterable: any, or a datapipe, torchdata node or Hugging Face dataset."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import Batcher, Collator, ShardingFilter, UnBatcher

from flash_data.core.reader import Epoch
from flash_data.sources.tables import labels_in
from flash_data.support.optional import is_instance

logger = logging.getLogger("flash_data")

_END = object()
_PIPES: Any = (IterDataPipe, MapDataPipe)
_split_by_us: WeakSet[Any] = WeakSet()  # tells our own setting from the user's, if a datapipe is used again
# Stages that treat each sample alone. After others (take, skip, interleave, shuffle), splitting by node
# changes which samples there are, or relies on a seed that the ranks may not share.
_PLAIN = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_MAPS = {"FilteredExamplesIterable", "MappedExamplesIterable"}
_LOSES_ITS_BUFFER = "BufferShuffledExamplesIterable"
_REORDERS = {_LOSES_ITS_BUFFER, "InterleavedShardsExamplesIterable"}


class StreamPass(NamedTuple):
    """An iteration. `state`, called between two records, gives what starts another one at the second."""

    records: Iterator[Any]
    state: Callable[[], Any] | None = None


class Feed:
    """Any iterable, with `set_epoch`, `state_dict` and `load_state_dict` where it has them.

    Attributes:
        splits: A pass holds one rank's share only.
        batched: Its records are batches.
        exclusive: Passes share state, so that starting one spoils the one before.
        one_shot: There can be no second pass.
        may_overwrite: It may write a record over one that it has given before.
        checks_its_order: `open` refuses a state whose order has changed, so records need not be compared.
    """

    batched = False
    may_overwrite = True
    checks_its_order = False

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        self.obj = obj
        self.splits = bool(sharded)
        self.classes: Sequence[str] | None = getattr(obj, "classes", None)
        self.exclusive = isinstance(obj, Iterator) or _is_stateful(obj)
        self.one_shot = _is_one_shot(obj)

    def for_pass(self, epoch: Epoch) -> Any:
        """The iterable for this epoch and rank."""
        tell_epoch(self.obj, epoch)
        return self.obj

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        """Start a pass from its beginning, or from what an earlier pass's `state` gave."""
        self.for_pass(epoch)
        if _is_stateful(self.obj):
            if state is not None:
                self.obj.load_state_dict(state)
            return StreamPass(iter(self.obj), self.obj.state_dict)
        records: Any = iter(self.obj)
        if not _is_stateful(records):
            return StreamPass(records)
        if state is not None:
            records.load_state_dict(state)
        return StreamPass(records, records.state_dict)

    def count(self, epoch: Epoch) -> int | None:
        """The number of records on all ranks together, where the object says so beyond doubt."""
        return None if self.splits else length_of(self.obj)

    def load(self, records: Sequence[Any]) -> Sequence[Any]:
        return records


def _is_stateful(obj: Any) -> bool:
    return all(callable(getattr(type(obj), name, None)) for name in ("state_dict", "load_state_dict"))


def _is_one_shot(obj: Any) -> bool:
    if not isinstance(obj, Iterator) or isinstance(obj, IterableDataset):
        return False
    # A class of the user's own may well start again in `__iter__`.
    is_from_a_loader = is_instance(obj, "torch.utils.data.dataloader", "_BaseDataLoaderIter")
    return is_from_a_loader or not hasattr(type(obj).__iter__, "__code__")


def tell_epoch(obj: Any, epoch: Epoch) -> None:
    if callable(getattr(type(obj), "set_epoch", None)):
        obj.set_epoch(epoch.number)


def drawn(iterator: Iterator[Any]) -> Iterator[Any]:
    """Calls only `next`: many iterators start again in `__iter__`, which `islice` would call."""
    while (record := next(iterator, _END)) is not _END:
        yield record


def length_of(obj: Any) -> int | None:
    try:
        return len(obj)
    except (TypeError, NotImplementedError):
        return None


def inputs_of(stage: Any, kind: type) -> list[Any]:
    """The objects of `kind` that a stage of a pipeline holds, directly or in a list or dict."""
    found = []
    for value in vars(stage).values():
        if isinstance(value, Mapping):
            items: Any = value.values()
        else:
            items = value if type(value) in (list, tuple) else [value]
        if isinstance(next(iter(items), None), kind):  # a long list of data is not searched
            found += [item for item in items if isinstance(item, kind)]
    return found


def stages_of(last: Any, kind: type) -> list[Any]:
    """Every stage of a pipeline, from its last one back, in an order that is the same in every process."""
    stages, seen = [last], {id(last)}
    for stage in stages:
        for earlier in inputs_of(stage, kind):
            if id(earlier) not in seen:
                seen.add(id(earlier))
                stages.append(earlier)
    return stages


def check_own_split(sharded: bool | None, how: str) -> None:
    if sharded is False:
        raise ValueError(
            f"sharded=False would split this stream twice, because {how} already splits it by rank. "
            "Leave out one of the two."
        )


def check_world_size(theirs: int, epoch: Epoch, how: str) -> None:
    if epoch.world_size > 1 and theirs != epoch.world_size:
        raise ValueError(
            f"{how} splits the data {theirs} ways, but there are {epoch.world_size} ranks, so samples would "
            "be repeated or missed. Leave it out, and the loader splits the data itself."
        )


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
        return _HiddenDataPipe(self, epoch)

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


class _HiddenDataPipe(IterableDataset[Any]):
    """A DataLoader that sees a datapipe starts a collective, which a background thread must never do."""

    def __init__(self, feed: DataPipeFeed, epoch: Epoch) -> None:
        self._feed, self._epoch = feed, epoch

    def __iter__(self) -> Iterator[Any]:
        return self._feed.open(self._epoch, None).records


def _split(pipe: Any, rank: int, world_size: int) -> None:
    group = pipe.sharding_group_filter or next(iter(pipe.groups), None)
    if group is None:
        pipe.apply_sharding(world_size, rank)
    else:
        pipe.apply_sharding(world_size, rank, group)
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


class HuggingFaceFeed(Feed):
    """Uses `set_epoch`, `state_dict` and `split_dataset_by_node`, each where it keeps every sample."""

    may_overwrite = False

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        import datasets

        super().__init__(obj, sharded)
        self.exclusive = False  # each pass has its own copy
        base = datasets.iterable_dataset._BaseExamplesIterable
        stages = {type(stage).__name__ for stage in stages_of(obj._ex_iterable, base)}
        self._resumes = _LOSES_ITS_BUFFER not in stages
        self._replicas = obj._distributed.world_size if obj._distributed else 1
        self._applies = False
        if self._replicas > 1:
            check_own_split(sharded, "split_dataset_by_node")
            self.splits = True
        elif sharded is None and obj.n_shards > 1 and stages <= _PLAIN | _MAPS:
            self.splits = self._applies = True
        features = obj.features or datasets.Features()
        self.classes = labels_in(list(features), features.to_dict()).classes
        images = [name for name, kind in features.items() if isinstance(kind, datasets.Image) and kind.decode]
        leaves_images = stages <= _PLAIN | _REORDERS and not obj._formatting
        self._images = images if leaves_images else []

    def for_pass(self, epoch: Epoch, encoded: Sequence[str] = ()) -> Any:
        from datasets import Image
        from datasets.distributed import split_dataset_by_node

        if self._replicas > 1:
            check_world_size(self._replicas, epoch, "split_dataset_by_node")
        dataset = _own_copy(self.obj)
        for name in encoded:
            dataset = dataset.cast_column(name, Image(decode=False))
        if self._applies and epoch.world_size > 1:
            dataset = split_dataset_by_node(dataset, epoch.rank, epoch.world_size)
        dataset.set_epoch(epoch.number if epoch.shuffle else 0)  # any other epoch shuffles its files
        return dataset

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        dataset = self.for_pass(epoch, self._images)
        if state is not None:
            dataset.load_state_dict(state)
        return StreamPass(iter(dataset), dataset.state_dict if self._resumes else None)

    def load(self, records: Sequence[Any]) -> Sequence[Any]:
        if not self._images:
            return records
        from flash_data.sources.tables.columns import stored_image

        def with_images(record: dict[str, Any]) -> dict[str, Any]:
            stored = {name: record[name] for name in self._images if record[name]}
            return record | {name: stored_image(each["bytes"], each["path"]) for name, each in stored.items()}

        return list(map(with_images, records))


def _own_copy(dataset: Any) -> Any:
    """A dataset keeps its place in its stages. Copy those, but not the data or functions they refer to."""
    from datasets.iterable_dataset import _BaseExamplesIterable as base

    stages = stages_of(dataset._ex_iterable, base)
    copies = {id(stage): copy.copy(stage) for stage in stages}
    for stage in copies.values():
        for name, value in vars(stage).items():
            if isinstance(value, base):
                vars(stage)[name] = copies[id(value)]
            elif isinstance(value, list) and value and isinstance(value[0], base):
                vars(stage)[name] = [copies[id(item)] for item in value]
    fresh = object.__new__(type(dataset))
    vars(fresh).update(vars(dataset), _epoch=0, _starting_state_dict=None)
    fresh._ex_iterable = copies[id(dataset._ex_iterable)]
    return fresh
