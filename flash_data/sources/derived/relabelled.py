"""Evaluation data whose labels follow the training data's class names."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.errors import DataError
from flash_data.sources.backed import source_of
from flash_data.sources.base import Source
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper, layers
from flash_data.sources.reader import IndexedReader, Reader

log = logging.getLogger("flash_data")
_FIELDS = ("label", "cls", "labels", "category_id")
_HOLDERS = ("json", "target")
_UNUSED = "N/A"


def following(source: Source, classes: Sequence[str] | None) -> Source:
    """`source`, with each label that of its name in `classes`. Names that those lack come after them."""
    own, names = (
        list(() if source.classes is None else source.classes),
        list(() if classes is None else classes),
    )
    # Of a name that repeats, the last counts: Roboflow's first category is a heading without boxes.
    known = {name: label for label, name in enumerate(names) if name != _UNUSED}
    moved = [
        name
        for label, name in enumerate(own)
        if name != _UNUSED and (in_training := names[label] if label < len(names) else _UNUSED) != name
        if name in known or in_training != _UNUSED
    ]
    if not moved:
        return source
    if known.keys().isdisjoint(own):  # probably the same classes in other words
        log.warning(
            "The evaluation data shares no class name with the training data, so its labels are kept: "
            "%r counts as %r.",
            *(moved[0], names[own.index(moved[0])]),
        )
        return source
    new = list(dict.fromkeys(name for name in own if name not in known and name != _UNUSED))
    if new:
        log.warning("The training data has no class %r. It gets the label %d.", new[0], len(names))
    known |= {name: label for label, name in enumerate(new, len(names))}
    reader = source.make_reader()
    # A function of the user's may have changed the labels already.
    if reader.traits().batched or any(isinstance(layer, Mapped) for layer in layers(reader)):
        name = moved[0]
        log.warning(
            "The evaluation data gives %r the label %d, and the training data %d. Unless your own .map() or "
            "collate mends that, metrics will be wrong.",
            *(name, own.index(name), known[name]),
        )
        return source
    table = [at if names[at : at + 1] == [name] else known.get(name, at) for at, name in enumerate(own)]
    kind = RelabelledIndexed if isinstance(reader, IndexedReader) else RelabelledSharded
    return source_of(kind(reader, table, names + new), origin=source)


class Relabelled(Wrapper):
    def __init__(self, inner: Reader, table: list[int], classes: list[str]) -> None:
        super().__init__(inner)
        self._table, self._classes = np.array(table, np.int64), classes

    @property
    def info(self) -> Info:  # type: ignore[override]
        return replace(self.inner.info, classes=self._classes)

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self._table

    def load(self, refs: Any) -> Sequence[Any]:
        samples = self.inner.load(refs)
        if isinstance(samples, Batch) and any(name in samples.columns for name in _FIELDS):
            return Batch(self._sample(samples.columns), len(samples))
        return list(map(self._sample, samples))

    def _sample(self, sample: Any) -> Any:
        if isinstance(sample, tuple | list) and len(sample) == 2:
            return sample[0], self._sample(sample[1]) if isinstance(sample[1], Mapping) else self._label(
                sample[1]
            )
        if isinstance(sample, Mapping):
            if names := [name for name in _FIELDS if name in sample]:
                return {**sample, **{name: self._label(sample[name]) for name in names}}
            for holder in _HOLDERS:
                if isinstance(inner := sample.get(holder), Mapping) and any(
                    name in inner for name in _FIELDS
                ):
                    return {**sample, holder: self._sample(inner)}
        raise self._cannot("has no label in a usual place")

    def _label(self, value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, list):
            return [self._sample(item) if isinstance(item, Mapping) else self._label(item) for item in value]
        labels = np.asarray(value)
        if labels.size and (labels.dtype.kind not in "iu" or labels.max() >= len(self._table)):
            raise self._cannot(f"has the label {value!r:.40}, which is no class number")
        moved = np.where(labels < 0, labels, self._table[labels.clip(0).astype(np.int64)])
        if isinstance(value, torch.Tensor):
            return torch.from_numpy(moved)
        return moved if isinstance(value, np.ndarray) else moved.item()

    def _cannot(self, problem: str) -> DataError:
        return DataError(
            f"the source numbers its classes otherwise than the training data, and this sample {problem}",
            fix="give the source the training data's classes, or map its labels yourself.",
        )


class RelabelledIndexed(Relabelled, IndexedWrapper):
    def labels(self) -> np.ndarray | None:
        labels = self.inner.labels()
        return None if labels is None else self._label(labels)


class RelabelledSharded(Relabelled, ShardedWrapper):
    pass
