"""Sources whose labels follow other class names: evaluation's follow training's, and a Mix's one list."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from flash_data.cache import Cached
from flash_data.core.batch import Batch
from flash_data.core.fields import HOLDERS, names_of
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Reader
from flash_data.errors import DataError
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.dataset import MapDataset
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.wrapper import Described, IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support.optional import is_built_in

_OF_BOXES = (*names_of("box_labels"), "category_id")  # the latter in COCO's own objects
OWN_LABELS = "own_labels"  # a fact: for each new label the source's own, or -1 if it lacks that class
_UNUSED = "N/A"
_SAY_CLASSES = (
    "Say what its labels stand for with `source.classes = [...]`, or keep them with `source.classes = None`."
)
_CHANGES_LABELS = (
    "The sources number their classes differently, and {} labels, so it is not known which classes those "
    "stand for. On that source: " + _SAY_CLASSES
)


def following(source: Source, classes: Sequence[str] | None, *, predicting: bool = False) -> Source:
    """`source`, with each label that of its name in `classes`. Names that those lack come after them."""
    if source.classes is None or classes is None:
        return source
    own, names = list(source.classes), list(classes)
    table, joined = _numbered(own, names)
    if table is None:
        return source
    shares_none = set(own).isdisjoint(set(names) - {_UNUSED})
    if predicting and (shares_none or _look_alike(joined, names)):  # its folders need not be classes at all
        return source
    if shares_none:
        raise ValueError(
            f"The evaluation data's classes, such as {own[-1]!r}, share no name with the training data's, "
            f"such as {names[-1]!r}. They may be the same classes in other words, or others. " + _SAY_CLASSES
        )
    _check_spelling(joined, names)
    return BackedSource(_relabelled(source.make_reader(), table, joined), source)


def united(parts: Sequence[Reader]) -> tuple[list[Reader], list[str] | None]:
    """The parts of a Mix with one label for each class name, and those names. The first keeps its labels."""
    readers: list[Reader] = []
    names: list[str] | None = None
    for part in parts:
        if (own := part.info.classes) is not None:
            table, joined = _numbered(list(own), names or [])
            if table is not None:
                _check_spelling(joined, names or [])
                part = _relabelled(part, table, joined)
            names = joined
        readers.append(part)
    if readers != list(parts):  # a map on a part that keeps its numbers may have made room for the others
        readers = [part if part.info.classes is None else _watched(part) for part in readers]
    return readers, names


def _numbered(own: list[str], names: list[str]) -> tuple[list[int] | None, list[str]]:
    """The new label of each of `own`, or None if all stay, and `names` with the new ones among them."""
    # Of a name that repeats, the last counts: Roboflow's first category is a heading without boxes.
    known = {name: label for label, name in enumerate(names) if name != _UNUSED}
    slots = names + [_UNUSED] * (len(own) - len(names))

    def stays(name: str, there: str) -> bool:
        return name in (_UNUSED, there) or (there == _UNUSED and name not in known)

    if all(map(stays, own, slots)):
        filled = [there if name == _UNUSED else name for name, there in zip(own, slots, strict=False)]
        return None, filled + names[len(own) :]
    new = list(dict.fromkeys(name for name in own if name not in known and name != _UNUSED))
    known |= {name: label for label, name in enumerate(new, len(names))}
    return [at if slots[at] == name else known.get(name, at) for at, name in enumerate(own)], names + new


def _look_alike(joined: list[str], names: list[str]) -> tuple[str, str] | None:
    """A new name and a known one that differ only in letter case, or in what stands between their words."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", str(name)).casefold()

    known = {letters(name): name for name in names}
    return next(((new, known[letters(new)]) for new in joined[len(names) :] if letters(new) in known), None)


def _check_spelling(joined: list[str], names: list[str]) -> None:
    if pair := _look_alike(joined, names):
        raise ValueError(
            f"One source has the class {pair[0]!r} and another {pair[1]!r}, which may be one class or two. "
            "Spell them alike or tell them apart, in the data or with `source.classes = [...]`."
        )


def _relabelled(reader: Reader, table: list[int], classes: list[str]) -> Reader:
    if reader.traits().batched:
        raise ValueError(
            "A source of finished batches numbers its classes otherwise than the rest of the data, and its "
            f"batches cannot be renumbered. Give its dataset in its place. Or: {_SAY_CLASSES}"
        )
    kind = RelabelledIndexed if isinstance(reader, IndexedReader) else RelabelledSharded
    return kind(_watched(reader), table, classes)


def _watched(reader: Reader) -> Reader:
    """A copy in which no function of the user's can change the labels unseen."""
    if isinstance(reader, MixReader):
        return reader.with_parts(list(map(_watched, reader.parts)))
    if isinstance(owner := reader.owner(), MapDataset) and owner.may_have_other_labels():
        raise ValueError(_CHANGES_LABELS.format("the target_transform of one of them may change"))
    if isinstance(reader, Described | Relabelled) or not isinstance(reader, Wrapper):
        return reader
    inner = _watched(reader.inner)
    if isinstance(reader, Mapped) and not is_built_in(reader.function):
        return type(reader)(inner, KeepingLabels(reader.function, names_of("label", inner.info.roles)))
    if inner is reader.inner:
        return reader
    return reader.refilled_from(inner) if isinstance(reader, Cached) else reader.around(inner)


class KeepingLabels:
    """A function of `map`, refused if it changes labels: it may have renumbered them already, or not."""

    def __init__(self, function: Callable[[Any], Any], fields: tuple[str, ...]) -> None:
        self.function, self._fields = function, fields

    def __call__(self, sample: Any) -> Any:
        before = self._labels(sample)
        result = self.function(sample)
        if not self._labels(result) <= before:  # it may drop boxes
            raise ValueError(_CHANGES_LABELS.format("a .map() on one of them makes or changes"))
        return result

    def _labels(self, sample: Any) -> set[Any]:
        found: set[Any] = set()

        def note(value: Any, _: str) -> None:
            labels = np.asarray(value).ravel().tolist()
            found.update(label for label in labels if isinstance(label, Hashable))

        _with_labels(sample, self._fields, note)
        return found


def _with_labels(sample: Any, fields: tuple[str, ...], change: Callable[[Any, str], Any]) -> Any:
    """The sample with `change(value, name)` for its label and its boxes' labels. None if it has neither."""

    def changed(value: Any, name: str) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], Mapping):  # COCO's objects
            objects = [_with_labels(item, fields, change) for item in value]
            return change(value, name) if None in objects else objects
        return value if value is None else change(value, name)

    if isinstance(sample, tuple | list) and len(sample) == 2:
        image, target = sample
        if not isinstance(target, Mapping):
            return image, changed(target, "label")
        target = _with_labels(target, fields, change)
        return target and (image, target)
    if not isinstance(sample, Mapping):
        return None
    # A recording's classes are those of its folders, if it has a label, and its boxes have their own.
    has_own_boxes = "box_times" in sample and np.all(np.asarray(sample.get("label", -1)) >= 0)
    changes: dict[str, Any] = {}
    for names in (fields,) if has_own_boxes else (fields, _OF_BOXES):
        for holder in (None, *HOLDERS):  # in the order in which a Task looks
            held = sample if holder is None else sample.get(holder)
            if isinstance(held, Mapping) and (found := [name for name in names if name in held]):
                new = {name: changed(held[name], name) for name in found}
                changes |= new if holder is None else {holder: {**changes.get(holder, held), **new}}
                break
    return {**sample, **changes} if changes else None


class Relabelled(Wrapper):
    splits_inside = True

    def __init__(self, inner: Reader, table: list[int], classes: list[str]) -> None:
        super().__init__(inner)
        self._table, self._classes = np.array(table, np.int64), classes

    @cached_property
    def _fields(self) -> tuple[str, ...]:
        return names_of("label", self.inner.info.roles)

    @property
    def info(self) -> Info:  # type: ignore[override]
        info = self.inner.info
        own_labels = [-1] * len(self._classes)
        for own, (label, name) in enumerate(zip(self._table.tolist(), info.classes or (), strict=False)):
            if name != _UNUSED:
                own_labels[label] = own
        return replace(info, classes=self._classes, facts={**info.facts, OWN_LABELS: own_labels})

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self._table

    def load(self, refs: Any) -> Sequence[Any]:
        samples = self.inner.load(refs)
        if isinstance(samples, Batch) and samples.columns.keys().isdisjoint((*_OF_BOXES, *HOLDERS)):
            columns = {name: samples.columns[name] for name in self._fields if name in samples.columns}
            if columns:
                return samples.changed(**{name: self._column(own, name) for name, own in columns.items()})
        relabelled = [_with_labels(sample, self._fields, self._label) for sample in samples]
        if None in relabelled:
            raise self._cannot("has no label in a usual place")
        return relabelled

    def _column(self, column: Any, name: str) -> Any:
        if getattr(column, "ndim", None) == 1:
            return self._label(column)
        return [None if value is None else self._label(value, name) for value in column]

    def _label(self, value: Any, name: str = "labels") -> Any:
        if isinstance(value, str | bytes):
            text = value if isinstance(value, str) else value.decode(errors="replace")
            if re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
                value = int(text)
            elif text in self._classes:
                return value  # a name means the same in every source
        if isinstance(value, list) and any(isinstance(item, str | bytes) for item in value):
            return [self._label(item) for item in value]
        try:
            labels = np.asarray(value)
        except ValueError:
            labels = np.array(None)
        if labels.size and (labels.dtype.kind not in "iu" or labels.max() >= len(self._table)):
            raise self._cannot(f"has the label {value!r:.40}, which is no class's number or name")
        if name in self._fields and labels.shape == self._table.shape != (1,) and labels.max() <= 1:
            raise self._cannot(f"has the label {value!r:.40}, which may be a flag for each class")
        moved = np.where(labels < 0, labels, self._table[labels.clip(0).astype(np.int64)]).astype(np.int64)
        if isinstance(value, torch.Tensor):
            return torch.from_numpy(moved)
        return moved.tolist() if isinstance(value, int | np.integer | list | tuple) else moved

    def _cannot(self, problem: str) -> DataError:
        return DataError(
            f"the source numbers its classes otherwise than the rest of the data, and this sample {problem}",
            fix="give the sources one list of classes; or map the labels yourself, and set "
            "`source.classes = None` on the result",
        )


class RelabelledIndexed(Relabelled, IndexedWrapper):
    def labels(self) -> np.ndarray | None:
        labels = self.inner.labels()
        if labels is not None and labels.dtype.kind == "U":  # names stay, but digits are renumbered
            return None if np.char.isdigit(np.char.strip(labels)).any() else labels
        return self._label(labels) if labels is not None and labels.dtype.kind in "iu" else None


class RelabelledSharded(Relabelled, ShardedWrapper):
    pass
