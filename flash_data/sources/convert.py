"""`as_source`: whatever the user has, as a Source. `Mix` and `Sampled` take the same."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset

from flash_data.core.reader import Epoch, IndexedReader, Order, Reader
from flash_data.io import patterns
from flash_data.io.urls import is_pipe
from flash_data.sources import OPENERS
from flash_data.sources.base import BackedSource, IndexedSource, Source, with_exif
from flash_data.sources.class_numbers import united
from flash_data.sources.dataset import MapDataset
from flash_data.sources.derived.mix import IndexedMix, checked_weights, mix_in
from flash_data.sources.derived.mix_sharded import ShardedMix
from flash_data.sources.derived.wrapper import IndexedWrapper
from flash_data.sources.paths import Probe
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.sources.streams.stream import Stream, arguments_of, is_known_stream
from flash_data.sources.tables.table import Table
from flash_data.support.optional import is_instance
from flash_data.support.randomness import hashed, key_of

_MOST_COLUMNS = 4
_TABLES = [
    ("datasets", "Dataset"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
]


def as_source(obj: Any, *, exif: bool | None = None) -> Source:
    """Turn whatever holds the samples into a Source.

    Args:
        obj: A path, glob, brace pattern or URL, whose format is told by content, or a list of those; a
            map-style or iterable dataset; a DataLoader; a webdataset pipeline; a datapipe; a torchdata
            node; a Hugging Face dataset; an Arrow table or data frame; or a function that returns any of
            these. A list with sources or datasets in it is their `Mix`; any other list holds samples.
        exif: For photos whose source has not said: False keeps the stored pixels, and True says that their
            targets lie on the upright photo. By default they are upright, as their EXIF orientation says.
    """
    if exif is not None:
        return with_exif(as_source(obj), exif)
    if isinstance(obj, Source):
        return obj
    if isinstance(obj, Reader):  # as the first release's sources of events, and its caches, are unpickled
        return BackedSource(obj)
    if _is_path(obj):
        return _open([obj])
    if type(obj) in (list, tuple):
        return _from_list(obj)
    if is_table(obj):
        return Table(obj)
    if _is_dali(obj):
        raise TypeError(
            "DALI makes whole batches, and has to be told the rank and the epoch. Pass its @pipeline_def "
            "function, uncalled, to fd.dali.Pipeline(function, outputs=[...])."
        )
    if is_known_stream(obj):
        return Stream(obj)
    if isinstance(obj, dict):
        raise TypeError(_not_one_source(obj))
    kind = type(obj)
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not isinstance(obj, bytes | bytearray):
        return MapDataset(obj)
    if isinstance(obj, Dataset):
        raise TypeError(f"{kind.__name__} has no __len__. Give it one, or make it an IterableDataset.")
    if isinstance(obj, Iterable) and not isinstance(obj, bytes | bytearray | set | frozenset):
        return Stream(obj)
    if callable(obj):
        return _from_function(obj)
    raise TypeError(
        f"Cannot read samples from {obj!r:.80}. Give a path, a URL, a dataset, an ordered iterable, "
        "or a function that returns one."
    )


class Mix(BackedSource):
    """Several sources of any shapes as one. It is indexed if they all are.

    Without weights, an epoch has each sample of each source once. `split` and `cache` apply to each source;
    on a disk, each has an equal share of `max_bytes`. Keys, as in `batch_keys`, start with their source's
    place in the list. Samples of robot episodes get that place as `dataset_index`.

    Sources that name their classes get one label for each name. `classes` has the first source's names, and
    then the new ones of each later source.

    Args:
        sources: Sources, or anything that `as_source` takes.
        weights: Each source's share of the samples, whatever its size. They need not add up to 1.
        until: When a weighted epoch ends. "all": once every source has been seen whole; those that run
            out start again, so no sample is missed. "first": as soon as one runs out, so no sample
            is repeated.
    """

    def __init__(
        self,
        sources: Sequence[str | Source | Dataset | Path],
        weights: Sequence[float] | None = None,
        *,
        until: Literal["all", "first"] = "all",
    ) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise TypeError(f"Mix needs a list of at least one source, not {sources!r:.80}.")
        if until not in ("all", "first"):
            raise ValueError(f'until must be "all" or "first", not {until!r}.')
        values = np.ones(len(sources))
        shares = None
        if weights is not None:
            values = checked_weights(weights, len(sources), "source")
            shares = values[values > 0] / values.sum()
        parts: list[Reader] = []
        numbers: list[int] = []
        number = 0
        for source, weight in zip(sources, values, strict=True):
            inner = None
            if weight:
                parts.append(as_source(source).make_reader())
                numbers.append(number)
                inner = mix_in(parts[-1])
            number += 1 if inner is None else inner.numbers[-1]
        parts, classes = united(parts)
        kind = IndexedMix if all(isinstance(part, IndexedReader) for part in parts) else ShardedMix
        super().__init__(kind(parts, shares, until, [*numbers, number], classes))


def is_table(obj: Any) -> bool:
    return any(is_instance(obj, module, name) for module, name in _TABLES)


def _is_dali(obj: Any) -> bool:
    return (
        is_instance(obj, "nvidia.dali", "Pipeline")
        or is_instance(obj, "nvidia.dali.plugin.base_iterator", "_DaliBaseIterator")
        or (inspect.isfunction(obj) and hasattr(obj, "_is_pipeline_def"))
    )


def _is_path(obj: Any) -> bool:
    return isinstance(obj, str | os.PathLike)


def _open(urls: patterns.Urls) -> Source:
    """Offer the paths to the users' own formats, and then to the table of layouts."""
    probe = Probe(urls)
    if any(map(is_pipe, probe.urls)):  # looking would run the command a second time
        return WebDataset(probe.urls)
    opened = (opener(probe) for opener in OPENERS)
    return next(source for source in opened if source is not None)  # the last one opens or refuses


def _from_list(items: list[Any] | tuple[Any, ...]) -> Source:
    if not items:
        raise ValueError("The list of paths, sources or samples is empty.")
    if all(map(_is_path, items)):
        return _open(items)
    first = next(item for item in items if not _is_path(item))
    if isinstance(first, Source | Dataset) or is_table(first) or is_known_stream(first):
        return Mix(items)
    if isinstance(first, Mapping) and "class_path" in first:
        raise TypeError(_not_one_source(first))
    if type(items) is tuple and _are_columns(items):
        raise TypeError(
            f"This tuple would be read as {len(items)} samples. If it holds columns, such as (x, y), wrap "
            "them in a torch TensorDataset; if it does hold samples, make it a list."
        )
    return MapDataset(items)


def _are_columns(items: tuple[Any, ...]) -> bool:
    return len(items) <= _MOST_COLUMNS and all(getattr(item, "shape", ()) for item in items)


def _from_function(function: Any) -> Source:
    wanted = set(arguments_of(function))
    is_for_one_pass = "epoch" in wanted or {"rank", "world_size"} <= wanted
    parameters = inspect.signature(function).parameters if wanted else {}
    needs_arguments = any(parameters[name].default is inspect.Parameter.empty for name in wanted)
    if inspect.isgeneratorfunction(function) or is_for_one_pass or needs_arguments:
        return Stream(function)
    made = function()
    if made is None:
        raise TypeError(f"{function!r} returned None, not a dataset.")
    if isinstance(made, Iterator) and not isinstance(made, Dataset) and not hasattr(made, "reset"):
        return Stream(function)  # called again for each epoch
    return as_source(made)


def _not_one_source(names: Mapping[Any, Any]) -> str:
    if "class_path" in names:
        return f"The class_path {names['class_path']!r} was not built. Check its spelling and its init_args."
    shown = ", ".join(repr(name) for name in list(names)[:8])
    return f"This is a dict ({shown}), not one source. Pick one of its entries, or join them with fd.Mix."


class Sampled(BackedSource):
    """Each epoch draws samples by weight, with replacement. Indexing and iterating are unchanged.

    Args:
        source: An indexed source, or anything that `as_source` makes one of.
        weights: "balanced" makes every class equally likely, and needs labels that are known without
            loading the samples: an image folder's, a table's `label` column, a dataset's `targets`.
            Otherwise one weight for each sample.
        num_samples: The draws in an epoch, on all ranks together. By default the source's length.
    """

    _origin: IndexedSource

    def __init__(
        self,
        source: str | Source | Dataset | list[str] | Path,
        weights: Literal["balanced"] | Sequence[float] = "balanced",
        *,
        num_samples: int | None = None,
    ) -> None:
        inner = as_source(source)
        if not isinstance(inner, IndexedSource):
            raise TypeError(
                "Sampled needs random access, which shards, streams and filtered sources do not have. "
                "Weight them with fd.Mix, or pack them first."
            )
        if num_samples is not None and num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, not {num_samples}.")
        self._origin = inner
        if isinstance(weights, str):
            values = _balanced(inner, weights)
        else:
            values = checked_weights(weights, len(inner), "sample")
        self._edges = np.cumsum(values / values.max())
        self._size = num_samples or len(inner)

    @cached_property
    def _reader(self) -> IndexedReader:  # type: ignore[override]
        return _WeightedDraws(self)


class _WeightedDraws(IndexedWrapper):
    def __init__(self, source: Sampled) -> None:
        super().__init__(source._origin.make_reader())
        self._source, self._edges, self._size = source, source._edges, source._size

    def owner(self) -> object:
        return self._source

    def epoch_size(self) -> int:
        return self._size

    def may_repeat(self) -> bool:
        return True

    def order(self, epoch: Epoch) -> Order:
        # Evaluation draws the same samples every time, so that its metrics can be compared.
        key = epoch.key("draws") if epoch.shuffle or epoch.train else key_of(epoch.seed, "draws")

        def order(positions: np.ndarray) -> np.ndarray:
            points = (hashed(key, positions) >> np.uint64(12)) * 2.0**-52 * self._edges[-1]
            return self._edges.searchsorted(points, "right").astype(np.int64)

        return order

    def fingerprint(self) -> str:
        some = self._edges[:: len(self._edges) // 1024 + 1].astype(np.float32)
        return f"{self.inner.fingerprint()}, {self._size} draws {key_of(*some.tolist()):016x}"


def _balanced(source: IndexedSource, name: str) -> np.ndarray:
    if name != "balanced":
        raise ValueError(f'weights must be "balanced" or one number for each sample, not {name!r}.')
    labels = source.make_reader().labels()
    if labels is None or labels.shape != (len(source),) or not len(labels):
        raise ValueError(
            'weights="balanced" needs one label for each sample, known without loading it. Give the dataset '
            "a `targets` list, or pass the weights: 1 / numpy.bincount(labels)[labels]."
        )
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / counts[classes]
