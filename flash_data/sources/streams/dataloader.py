"""A torch DataLoader as a source of finished batches, whose workers neither repeat draws nor samples."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from flash_data.core.reader import Epoch
from flash_data.core.records import digest
from flash_data.sources.streams.feed import (
    Feed,
    StreamPass,
    check_own_split,
    check_world_size,
    drawn,
    length_of,
    tell_epoch,
)
from flash_data.sources.streams.state import StreamChanged
from flash_data.support.optional import comes_from, is_instance
from flash_data.support.randomness import key_of
from flash_data.support.seeding import owned_generators, reachable, reseed, seed_globals

_TORCHDATA = ("torchdata.stateful_dataloader", "torchdata.stateful_dataloader.sampler")
_SEEDABLE = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_fetching = threading.Lock()  # a dataset need not be safe on several threads
_KEPT = (
    "num_workers",
    "collate_fn",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)
_COMPARED_TURNS = 4
_WAY_OUT = (
    "Pass the dataset itself, without the DataLoader, and put its costly work in .map(). Or split it with "
    "torch.utils.data.get_worker_info(), or give the DataLoader num_workers=1."
)


def loader_feed(loader: Any, sharded: bool | None, feed_for: Callable[[Any, bool | None], Feed]) -> Feed:
    if not is_plain(loader):
        return _OpaqueFeed(loader, sharded)
    if isinstance(loader.dataset, IterableDataset):
        return _IterableFeed(loader, feed_for(loader.dataset, sharded))
    replaceable = sharded is None and type(_samplers(loader)[-1]) is DistributedSampler
    if sharded or (_replicas(loader) > 1 and not replaceable):
        check_own_split(sharded, "its distributed sampler")
        return _SplitFeed(loader, True)
    return _DealtFeed(loader, sharded)


def loader_like(loader: Any, epoch: Epoch, **changes: Any) -> DataLoader[Any]:
    """A DataLoader for one pass. Its workers are seeded from the epoch, and pinning is left to our loader."""
    options = {name: getattr(loader, name) for name in ("dataset", *_KEPT)}
    if "batch_sampler" not in changes and "sampler" not in changes:
        options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    options["generator"] = torch.Generator().manual_seed(epoch.key("workers", epoch.rank))
    options |= changes
    # Workers that last would have gone on drawing where the last epoch ended.
    shared = epoch.key("generators") if loader.persistent_workers and epoch.number else None
    options["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn, loader.collate_fn, shared)
    if loader.num_workers < 2 or not isinstance(options["dataset"], IterableDataset):
        return DataLoader(**options)
    if loader.worker_init_fn is None:  # which may split the dataset from outside
        options["dataset"] = _SplitByWorker(options["dataset"])
    return _CheckedLoader(**options)


class _CheckedLoader(DataLoader[Any]):
    def __iter__(self) -> Any:
        return _unless_repeated(super().__iter__(), self.num_workers)


def _batches(loader: Any, epoch: Epoch, plan: Iterable[tuple[int, Any]]) -> Generator[Any, None, None]:
    """The batches with these seeds and indices, loaded by the DataLoader's own workers."""
    tell_epoch(loader.dataset, epoch)
    if loader.num_workers:
        dataset, requests = _SeededByBatch(loader.dataset, loader.collate_fn), plan
    else:  # this process's generators are the model's too
        dataset, requests = loader.dataset, (indices for _, indices in plan)
    if loader.batch_sampler is None:
        yield from loader_like(loader, epoch, dataset=dataset, sampler=requests, batch_size=None)
    else:
        yield from loader_like(loader, epoch, dataset=dataset, batch_sampler=requests)


def _counted(records: Iterator[Any], done: int) -> StreamPass:
    """A pass whose state is its position, from which the plan goes on without loading what lies before."""

    def counting() -> Iterator[Any]:
        nonlocal done
        for record in records:
            done += 1
            yield record

    return StreamPass(counting(), lambda: done)


class _Planned:
    """A batch's indices, and on the rank whose turn it is, the batch. All ranks size and digest it alike."""

    __slots__ = ("indices", "loaded")
    nbytes = 8

    def __init__(self, indices: Any, loaded: list[Any]) -> None:
        self.indices, self.loaded = indices, loaded

    def __repr__(self) -> str:
        return digest(self.indices)


class _DealtFeed(Feed):
    """Map-style. Every rank walks the whole sampler, so that the loader can check that they agree."""

    batched, may_overwrite = True, False

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        return _counted(self._planned(epoch, state or 0), state or 0)

    def _planned(self, epoch: Epoch, done: int) -> Iterator[_Planned]:
        plan = _plan(self.obj, epoch, whole=True)
        if self.obj.batch_sampler is not None:
            plan = _evened(plan, epoch.world_size, getattr(self.obj.batch_sampler, "drop_last", False))
        every, ahead = tee(islice(enumerate(plan), done, None))
        mine = (
            (epoch.key("batch", number), indices)
            for number, indices in ahead
            if number % epoch.world_size == epoch.rank
        )
        with closing(_batches(self.obj, epoch, mine)) as batches:
            for number, indices in every:
                yield _Planned(indices, [next(batches)] if number % epoch.world_size == epoch.rank else [])

    def load(self, records: Sequence[Any]) -> Sequence[Any]:
        return [record.loaded[0] if record.loaded else self._fetch(record.indices) for record in records]

    def _fetch(self, indices: Any) -> Any:
        """Another rank's batch falls to this one: in a Mix, or after resuming on another world size."""
        dataset = self.obj.dataset
        with _fetching:
            if self.obj.batch_sampler is None:
                return self.obj.collate_fn(dataset[indices])
            return self.obj.collate_fn(_fetch_batch(dataset, indices))

    def count(self, epoch: Epoch) -> int | None:
        outer, *inner = _samplers(self.obj)
        counted = inner[0] if _is_regular(outer) and inner else outer
        size = length_of(_seeded(counted, epoch, whole=True))
        if size is None or not inner:
            return size
        ranks = epoch.world_size
        if not _is_regular(outer):
            return None if size % ranks else size
        steps = size / (outer.batch_size * ranks)
        if outer.drop_last:
            return math.floor(steps) * ranks
        return min(size, math.ceil(steps) * ranks)


class _SplitFeed(Feed):
    """Map-style, with a sampler or dataset that holds this rank's share already."""

    batched, may_overwrite, checks_its_order = True, False, True

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        if _replicas(self.obj) > 1:
            check_world_size(_replicas(self.obj), epoch, "A DataLoader's sampler")
        plan = drawn(_plan(self.obj, epoch, whole=False))
        first = list(islice(plan, 1))
        order = digest(first)
        # Version 2 of the state has only the position.
        done, saved_order = state if isinstance(state, list) else (state or 0, order)
        if saved_order != order:
            raise StreamChanged("a DataLoader's sampler gives another order than before the checkpoint")
        rest = islice(enumerate(chain(first, plan)), done, None)
        seeded = ((epoch.key("batch", epoch.rank, number), indices) for number, indices in rest)
        current = _counted(_batches(self.obj, epoch, seeded), done)
        position: Any = current.state
        return StreamPass(current.records, lambda: [position(), order])

    def count(self, epoch: Epoch) -> int | None:
        return length_of(self.obj) if epoch.world_size == 1 else None


class _OpaqueFeed(Feed):
    """A DataLoader that can only be iterated as it is."""

    batched = True

    def __init__(self, loader: Any, sharded: bool | None) -> None:
        super().__init__(loader, sharded)
        self.exclusive = True
        if _replicas(loader) > 1:
            check_own_split(sharded, "its distributed sampler")
            self.splits = True

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        for part in (*_samplers(self.obj), self.obj.dataset):
            tell_epoch(part, epoch)
        if _replicas(self.obj) > 1:
            check_world_size(_replicas(self.obj), epoch, "A DataLoader's sampler")
        current = super().open(epoch, state)
        if current.state is None and isinstance(self.obj.dataset, IterableDataset):
            return StreamPass(_unless_repeated(current.records, self.obj.num_workers))
        return current


class _IterableFeed(Feed):
    """Iterable-style: the DataLoader runs as it is, and its dataset decides how it is split."""

    batched, may_overwrite = True, False

    def __init__(self, loader: DataLoader[Any], dataset: Feed) -> None:
        super().__init__(loader, dataset.splits)
        self._dataset, self.exclusive = dataset, dataset.exclusive

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        loader = self.obj
        # Ranks that read the same stream need the same seeds.
        seed = torch.Generator().manual_seed(epoch.key("workers", epoch.rank if self.splits else 0))
        batches = iter(loader_like(loader, epoch, dataset=self._dataset.for_pass(epoch), generator=seed))
        return StreamPass(batches)

    def count(self, epoch: Epoch) -> int | None:
        return None if self.splits or self.obj.num_workers > 1 else length_of(self.obj)


def is_plain(loader: Any) -> bool:
    """Whether a DataLoader made from its arguments gives the same batches."""
    kind = type(loader)
    if _is_torchdata(loader) and not isinstance(loader.dataset, IterableDataset):
        return True
    return all(getattr(kind, name) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


def _samplers(loader: Any) -> list[Any]:
    """The batch sampler, if there is one, and the sampler that it reads."""
    if loader.batch_sampler is None:
        return [loader.sampler]
    return [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def _replicas(loader: Any) -> int:
    return max(getattr(sampler, "num_replicas", 1) for sampler in _samplers(loader))


def _plan(loader: Any, epoch: Epoch, whole: bool) -> Iterator[Any]:
    """Each batch's indices. With `whole`, those of all ranks."""
    outer, *inner = samplers = _samplers(loader)
    for sampler in samplers:
        tell_epoch(sampler, epoch)
    if not inner:
        return iter(_seeded(outer, epoch, whole))
    order = _seeded(inner[0], epoch, whole)
    if order is not inner[0]:
        outer = copy.copy(outer)
        outer.sampler = order
    return (indices for indices in outer)  # a sampler's own iterator may start again in `__iter__`


def _seeded(sampler: Any, epoch: Epoch, whole: bool) -> Any:
    """Torch's random samplers draw on the global generator, which the ranks do not share."""
    if whole and type(sampler) is DistributedSampler:  # its own split pads, and so repeats samples
        dataset: Any = sampler.dataset
        sampler = RandomSampler(dataset) if sampler.shuffle else SequentialSampler(dataset)
    if hasattr(sampler, "generator") and (isinstance(sampler, _SEEDABLE) or _is_torchdata(sampler)):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(epoch.key("sampler"))
    return sampler


def _is_regular(sampler: Any) -> bool:
    return isinstance(sampler, BatchSampler) and (type(sampler) is BatchSampler or _is_torchdata(sampler))


def _is_torchdata(obj: Any) -> bool:
    return comes_from(obj, *_TORCHDATA, exactly=True)


def _evened(batches: Iterator[Any], ranks: int, drop_last: bool) -> Iterator[Any]:
    """The batches, with the last ones halved or dropped until every rank has equally many."""
    tail = list(islice(batches, ranks))
    while len(ahead := list(islice(batches, ranks))) == ranks:
        yield from tail
        tail = ahead
    tail += ahead
    if drop_last:
        del tail[len(tail) // ranks * ranks :]
    while len(tail) % ranks:
        place = max(range(len(tail)), key=lambda number: len(tail[number]))
        largest = list(tail[place])
        if len(largest) < 2:
            break
        tail[place : place + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
    yield from tail


def _start_worker(
    own_start: Callable[[int], None] | None, collate: Any, shared: int | None, number: int
) -> None:
    """A `worker_init_fn` that seeds the generators that the dataset owns, and then calls the user's.

    An iterable dataset's generators may decide an order that its workers share. Those get the seed `shared`,
    if there is one, and only its augmentations get the worker's.
    """
    info: Any = get_worker_info()
    if isinstance(info.dataset, _SeededByBatch):
        object.__setattr__(info, "dataset", info.dataset.dataset)  # users' code expects its own
    drawing: tuple[object, ...] = (info.dataset,)
    if isinstance(info.dataset, IterableDataset):
        if shared is not None:
            _seed_owned(owned_generators(*drawing), shared)
        drawing = tuple(reachable(drawing, _is_augmentation).values())
    _seed_owned(owned_generators(collate, *drawing), info.seed)
    if own_start is not None:
        own_start(number)


def _seed_owned(generators: dict[str, Any], seed: int) -> None:
    for path, generator in generators.items():
        reseed(generator, key_of(seed, path))


def _is_augmentation(value: object) -> bool:
    return any(is_instance(value, "albumentations", name) for name in ("BaseCompose", "BasicTransform"))


class _SeededByBatch(Dataset[Any]):
    """Is asked for (seed, indices), so that a batch is the same in any worker, and after a resume."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self._collate = dataset, collate
        self._owned: dict[str, Any] | None = None

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        self._seed(request[0])
        return self.dataset[request[1]]

    def __getitems__(self, request: tuple[int, Any]) -> Any:
        self._seed(request[0])
        return _fetch_batch(self.dataset, request[1])

    def _seed(self, seed: int) -> None:
        if self._owned is None:  # only now, as a `worker_init_fn` may make some
            self._owned = owned_generators(self._collate, self.dataset)
        seed_globals(seed)
        _seed_owned(self._owned, seed)


def _fetch_batch(dataset: Any, indices: Any) -> Any:
    if callable(getattr(dataset, "__getitems__", None)):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class _SplitByWorker(IterableDataset[Any]):
    """Refuses a dataset that ends without asking which worker it is in, as each worker gave all of it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        info = _WatchedInfo(get_worker_info(), self.dataset)
        torch_worker._worker_info = info  # type: ignore[assignment]
        is_sized = length_of(self.dataset) is not None
        for sample in self.dataset:
            if is_sized:  # it is known to end, so the error need not wait
                info.check()
            yield sample
        info.check()


class _WatchedInfo:
    def __init__(self, info: Any, dataset: Any) -> None:
        self._info, self._was_asked, self.dataset = info, False, dataset

    def __getattr__(self, name: str) -> Any:
        self._was_asked |= name == "id"
        return getattr(self._info, name)

    def check(self) -> None:
        if not self._was_asked:
            raise ValueError(
                f"{type(self.dataset).__name__} never asks which worker it is in, so each of its "
                f"DataLoader's {self._info.num_workers} workers gives all of its samples. {_WAY_OUT}"
            )


def _unless_repeated(batches: Iterator[Any], workers: int) -> Iterator[Any]:
    """The batches, once it is clear that the workers, which take turns, do not all give the same."""
    try:
        yield from _compared(drawn(batches), workers)
    finally:
        # An error's traceback would keep them alive, until a collection of garbage waits 5 s for each.
        if type(batches) is _MultiProcessingDataLoaderIter and not batches._persistent_workers:
            batches._shutdown_workers()


def _compared(batches: Iterator[Any], workers: int) -> Iterator[Any]:
    held: list[Any] = []
    shared: set[str] = set()
    for _ in range(_COMPARED_TURNS if workers > 1 else 0):
        turn = list(islice(batches, workers))
        held += turn
        digests = set(map(digest, turn))
        if turn and (len(turn) < workers or len(digests) > 1):
            break
        shared |= digests
        # Batches that never change, as stand-in data has them, prove nothing.
        if len(shared) > 1 or (shared and not turn):
            raise ValueError(
                f"The {workers} workers of a DataLoader give the same batches, so each sample would come "
                f"that often. {_WAY_OUT}"
            )
    while held:
        yield held.pop(0)
    yield from batches
