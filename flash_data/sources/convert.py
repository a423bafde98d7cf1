"""`as_source`: whatever the user has, as a Source."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from flash_data.sources.base import Source
from flash_data.sources.dataset import MapDataset
from flash_data.sources.streams.feed import is_known_stream
from flash_data.sources.streams.stream import Stream, arguments_of
from flash_data.support.optional import is_instance

_MOST_COLUMNS = 4
_TABLES = [
    ("datasets", "Dataset"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
]


def as_source(obj: Any) -> Source:
    """Turn whatever holds the samples into a Source.

    Args:
        obj: A path, glob, brace pattern or URL, whose format is told by content, or a list of those; a
            map-style or iterable dataset; a DataLoader; a webdataset pipeline; a datapipe; a torchdata
            node; a Hugging Face dataset; an Arrow table or data frame; or a function that returns any of
            these. A list with sources or datasets in it is their `Mix`; any other list holds samples.
    """
    if isinstance(obj, Source):
        return obj
    if _is_path(obj):
        return _open([obj])
    if type(obj) in (list, tuple):
        return _from_list(obj)
    if is_table(obj):
        from flash_data.sources.tables.table import Table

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


def _open(paths: Iterable[Any]) -> Source:
    from flash_data.sources.paths import open_paths

    return open_paths(paths)


def _from_list(items: list[Any] | tuple[Any, ...]) -> Source:
    if not items:
        raise ValueError("The list of paths, sources or samples is empty.")
    if all(map(_is_path, items)):
        return _open(items)
    first = next(item for item in items if not _is_path(item))
    if isinstance(first, Source | Dataset) or is_table(first) or is_known_stream(first):
        from flash_data.sources.derived.mix import Mix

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
    if inspect.isgeneratorfunction(function) or "epoch" in wanted or {"rank", "world_size"} <= wanted:
        return Stream(function)
    if any(
        inspect.signature(function).parameters[name].default is inspect.Parameter.empty for name in wanted
    ):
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
