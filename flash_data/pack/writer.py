"""`DatasetWriter`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from flash_data.io import remote
from flash_data.loading.run.executors import default_workers
from flash_data.pack.fields import Field
from flash_data.pack.image_field import RGBImageField
from flash_data.pack.outputs import output_for
from flash_data.pack.schema import Schema
from flash_data.pack.units import Piped, Units
from flash_data.pack.writing import Writing
from flash_data.sources.backed import source_of
from flash_data.sources.base import IndexedSource
from flash_data.sources.convert import as_source
from flash_data.sources.dataset import MapDataset
from flash_data.sources.shards.webdataset import WebDataset


class DatasetWriter:
    """Writes samples, in their order, as a pack, a .beton file or webdataset shards.

    After a kill, the same call continues. Under torchrun, every rank makes the call and they share the work.

    Args:
        path: A name ending in ".beton" is written for FFCV. One ending in ".tar" is a shard, or several
            if it has a place for a number, as in "train-%06d.tar". Anything else is a pack's folder.
        fields: A field for each value: tuples are matched in order, dicts by name. By default inferred.
        num_workers: By default, and for -1, one for each core. 0 works in the calling process.
        image: The field that images get when fields are inferred.
        overwrite: Replace what this writer wrote at `path` before, once the new data is complete.
        progress: Show a progress bar.
        shard_bytes: About the size of each tar shard.
    """

    def __init__(
        self,
        path: str | Path,
        fields: Mapping[str, Field] | None = None,
        num_workers: int | None = None,
        *,
        image: RGBImageField | None = None,
        overwrite: bool = False,
        progress: bool = True,
        shard_bytes: int = 256 << 20,
    ) -> None:
        if not remote.is_local(os.fspath(path)):
            raise ValueError(
                f"Cannot write to {remote.redact(str(path))}. Write to a local path, then copy it."
            )
        if (num_workers is not None and num_workers < -1) or shard_bytes < 1:
            raise ValueError("num_workers must not be negative, and shard_bytes must be positive.")
        if fields is not None and (not isinstance(fields, Mapping) or not fields):
            raise TypeError('fields must be a dict such as {"label": fd.pack.IntField()}, or None.')
        if image is not None and (fields is not None or not isinstance(image, RGBImageField)):
            raise TypeError("image= takes an RGBImageField, and is only for when no fields are given.")
        self._output = output_for(Path(remote.local_path(os.fspath(path))).absolute(), shard_bytes)
        self._fields = None if fields is None else Schema(dict(fields), False, self._output.for_ffcv).fields
        self._image = image or RGBImageField()
        self._workers = default_workers() if num_workers is None or num_workers == -1 else num_workers
        self._overwrite, self._progress = overwrite, progress

    def from_indexed_dataset(self, dataset: Any, indices: Sequence[int] | None = None) -> int:
        """Write anything with `len()` and `[i]`, or those of its samples at `indices`. Returns how many."""
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, str):
            raise TypeError(f"A {type(dataset).__name__} is not an indexed dataset. Use from_source for it.")
        if indices is not None:
            classes = getattr(dataset, "classes", None)
            dataset = MapDataset(Subset(dataset, indices))
            dataset.classes = classes
        return self.from_source(dataset if isinstance(dataset, IndexedSource) else MapDataset(dataset))

    def from_webdataset(
        self,
        shards: str | Path | Sequence[str | Path],
        pipeline: Callable[[Any], Iterable[Any]] | None = None,
    ) -> int:
        """Write the samples of tar shards. Returns how many.

        Args:
            shards: As `fd.WebDataset` takes them.
            pipeline: Takes one shard as a webdataset of undecoded samples and returns what to write, as in
                `lambda shard: shard.decode("rgb8").to_tuple("jpg", "cls")`. It needs the webdataset package.
        """
        source = WebDataset(shards)
        return self.from_source(
            source if pipeline is None else source_of(Piped(source.make_reader(), pipeline), source)
        )

    def from_source(self, source: Any) -> int:
        """Write anything that `fd.as_source` takes, in its stored order. Returns the number of samples."""
        units = Units(as_source(source))
        return Writing(
            self._output, units, self._fields, self._image, self._workers, self._overwrite, self._progress
        ).run()
