"""The workers of a user's DataLoader: each draws anew, and none repeats the samples of another."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from flash_data.core.records import digest
from flash_data.sources.streams.feed import drawn, length_of
from flash_data.support.generators import Generator, owned_generators, reachable, reseed
from flash_data.support.optional import is_instance
from flash_data.support.randomness import key_of

_COMPARED_TURNS = 4
_WAY_OUT = (
    "Pass the dataset itself, without the DataLoader, and put its costly work in .map(). Or split it with "
    "torch.utils.data.get_worker_info(), or give the DataLoader num_workers=1."
)


def start_worker(
    own_start: Callable[[int], None] | None, collate: Any, shared: int | None, number: int
) -> None:
    """A `worker_init_fn` that seeds the generators that the dataset owns, and then calls the user's.

    An iterable dataset's generators may decide an order that its workers share. Those get the seed `shared`,
    if there is one, and only its augmentations get the worker's.
    """
    info: Any = get_worker_info()
    if isinstance(info.dataset, SeededByBatch):
        object.__setattr__(info, "dataset", info.dataset.dataset)  # users' code expects its own
    drawing: tuple[object, ...] = (info.dataset,)
    if isinstance(info.dataset, IterableDataset):
        if shared is not None:
            _seed(drawing, shared)
        drawing = tuple(reachable(drawing, _is_augmentation).values())
    _seed((collate, *drawing), info.seed)
    if own_start is not None:
        own_start(number)


def _seed(roots: tuple[object, ...], seed: int) -> None:
    for path, generator in owned_generators(*roots).items():
        reseed(generator, key_of(seed, path))


def _is_augmentation(value: object) -> bool:
    return any(is_instance(value, "albumentations", name) for name in ("BaseCompose", "BasicTransform"))


class SeededByBatch(Dataset[Any]):
    """Is asked for (seed, indices), so that a batch is the same in any worker, and after a resume."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self._collate = dataset, collate
        self._owned: dict[str, Generator] | None = None

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        self._seed(request[0])
        return self.dataset[request[1]]

    def __getitems__(self, request: tuple[int, Any]) -> Any:
        self._seed(request[0])
        return fetch_batch(self.dataset, request[1])

    def _seed(self, seed: int) -> None:
        if self._owned is None:  # only now, as a `worker_init_fn` may make some
            self._owned = owned_generators(self._collate, self.dataset)
        random.seed(seed)
        np.random.seed(seed >> 32)
        torch.default_generator.manual_seed(seed)
        for path, generator in self._owned.items():
            reseed(generator, key_of(seed, path))


def fetch_batch(dataset: Any, indices: Any) -> Any:
    if callable(getattr(dataset, "__getitems__", None)):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class SplitByWorker(IterableDataset[Any]):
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


def unless_repeated(batches: Iterator[Any], workers: int) -> Iterator[Any]:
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
