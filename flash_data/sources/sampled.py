"""`Sampled`: draws from an indexed source by weight."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from torch.utils.data import Dataset

from flash_data.core.reader import Epoch, IndexedReader, Order
from flash_data.sources.base import BackedSource, IndexedSource, Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.mix import checked_weights
from flash_data.sources.derived.wrapper import IndexedWrapper
from flash_data.support.randomness import hashed, key_of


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
