"""Any map-style dataset as a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from flash_data.core.reader import IndexedReader
from flash_data.sources.base import BackedSource, IndexedSource, IndexedSourceReader, Source, one_for_each
from flash_data.sources.derived.mix import joined_labels
from flash_data.support.randomness import each_seeded


class MapDataset(IndexedSource):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return vars(self)["classes"] if "classes" in vars(self) else _classes(self.dataset)

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        vars(self)["classes"] = names

    def may_have_other_labels(self) -> bool:
        """Whether its classes are those of a torchvision dataset's labels before its `target_transform`."""
        return "classes" not in vars(self) and _has_target_transform(self.dataset)

    def _transforms_labels(self) -> bool:
        return _transforms_targets(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        dataset, wanted = self.dataset, np.asarray(indices).tolist()
        if callable(getattr(_whole(dataset), "__getitems__", None)):  # a Subset's own may be only a loop
            return dataset.__getitems__(wanted)
        return [dataset[index] for index in each_seeded(wanted)]

    def make_reader(self) -> IndexedReader:
        return _DatasetReader(self)


class _DatasetReader(IndexedSourceReader[MapDataset]):
    def cache_key(self) -> object:
        return self.source.dataset

    def groups(self) -> np.ndarray | None:
        numbers = _group_numbers(self.source.dataset)
        return None if numbers is None else run_starts(numbers)

    def group_keys(self) -> Sequence[str] | None:
        numbers = _group_numbers(self.source.dataset)
        return None if numbers is None else scattered_names(numbers)

    def labels(self) -> np.ndarray | None:
        own = super().labels()
        return _targets(self.source.dataset) if own is None else own


def _group_numbers(dataset: Any) -> np.ndarray | None:
    """A number for each sample, if some belong together: those of an episode, or one that comes twice."""
    if not isinstance(dataset, Subset | ConcatDataset | IndexedSource):
        return None
    numbers = _numbered(dataset, {})
    return numbers if len(np.unique(numbers)) < len(numbers) else None


def _numbered(dataset: Any, known: dict[int, np.ndarray]) -> np.ndarray:
    """`known` has the numbers of the datasets that were met before, by id."""
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        return _numbered(dataset.dataset, known)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_numbered(part, known) for part in dataset.datasets])
    if id(dataset) not in known:
        reader = dataset.make_reader() if isinstance(dataset, IndexedSource) else None
        numbers = np.arange(len(dataset))
        if reader is not None and (groups := reader.groups()) is not None:
            names = reader.group_keys()
            runs = np.arange(len(groups)) if names is None else np.unique(names, return_inverse=True)[1]
            numbers = runs.repeat(np.diff(groups, append=len(reader)))
        known[id(dataset)] = numbers + (len(known) << 40)
    return known[id(dataset)]


def run_starts(names: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(len(names) > 0, names[1:] != names[:-1]))


def scattered_names(names: np.ndarray) -> list[str] | None:
    """Each run's name, if one comes twice. Without names, `split` can keep nearer to its fractions."""
    runs = list(map(str, names[run_starts(names)]))
    return runs if len(set(runs)) < len(runs) else None


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return dataset.datasets if isinstance(dataset, ConcatDataset) else []


def _classes(dataset: Any) -> Sequence[str] | None:
    """Its own, or those that its parts agree on."""
    if hasattr(dataset, "classes"):
        return dataset.classes
    named = [names for names in map(_classes, _parts(dataset)) if names is not None]
    longest = max(named, key=len, default=())
    if len(named) > 1 and any(list(names) != list(longest)[: len(names)] for names in named):
        raise ValueError(
            "The parts of a ConcatDataset number their classes differently, so one label would stand for "
            "several. Join them with fd.Mix([...]), which gives each name one label. To keep the labels, "
            "set `classes` on the ConcatDataset, to None or to the names that they stand for."
        )
    return longest if named else None


def _has_target_transform(dataset: Any) -> bool:
    if hasattr(dataset, "classes"):
        return getattr(dataset, "target_transform", None) is not None
    return any(map(_has_target_transform, _parts(dataset)))


def _transforms_targets(dataset: Any) -> bool:
    has_own = getattr(dataset, "target_transform", None) is not None
    return has_own or any(map(_transforms_targets, _parts(dataset)))


def _targets(dataset: Any) -> np.ndarray | None:
    if isinstance(dataset, BackedSource) or (isinstance(dataset, Source) and not hasattr(dataset, "targets")):
        return one_for_each(dataset.labels, dataset)
    if hasattr(dataset, "targets") or not _parts(dataset):
        return one_for_each(getattr(dataset, "targets", None), dataset)
    labels = joined_labels(list(map(_targets, _parts(dataset))))
    is_subset = labels is not None and isinstance(dataset, Subset)
    return labels[np.asarray(dataset.indices, np.int64)] if is_subset else labels  # type: ignore[index]


def _whole(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
