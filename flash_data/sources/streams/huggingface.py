"""Hugging Face's iterable datasets as streams."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import datasets
from datasets.distributed import split_dataset_by_node

from flash_data.core.reader import Epoch
from flash_data.sources.streams.feed import Feed, StreamPass, check_own_split, check_world_size, stages_of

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


class HuggingFaceFeed(Feed):
    """Uses `set_epoch`, `state_dict` and `split_dataset_by_node`, each where it keeps every sample."""

    may_overwrite = False

    def __init__(self, obj: datasets.IterableDataset, sharded: bool | None) -> None:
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
        features = obj.features or {}
        self.classes = class_names(features)
        images = [name for name, kind in features.items() if isinstance(kind, datasets.Image) and kind.decode]
        leaves_images = stages <= _PLAIN | _REORDERS and not obj._formatting
        self._images = images if leaves_images else []

    def for_pass(self, epoch: Epoch, encoded: Sequence[str] = ()) -> Any:
        if self._replicas > 1:
            check_world_size(self._replicas, epoch, "split_dataset_by_node")
        dataset = _own_copy(self.obj)
        for name in encoded:
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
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


def class_names(features: Any) -> list[str] | None:
    """The names of the label column's classes, or of the only ClassLabel."""
    named = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    return named.get("label") or (next(iter(named.values())) if len(named) == 1 else None)


def _own_copy(dataset: Any) -> Any:
    """A dataset keeps its place in its stages. Copy those, but not the data or functions they refer to."""
    base = datasets.iterable_dataset._BaseExamplesIterable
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
