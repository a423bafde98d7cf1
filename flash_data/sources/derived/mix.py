"""`Mix`: several sources as one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from torch.utils.data import Dataset

from flash_data.core.reader import IndexedReader, Reader
from flash_data.sources.backed import EitherShape, source_of
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.mix_indexed import IndexedMix
from flash_data.sources.derived.mix_reader import MixReader, mix_in
from flash_data.sources.derived.mix_sharded import ShardedMix
from flash_data.sources.derived.relabelled import united
from flash_data.sources.derived.sampled import checked_weights


class Mix(EitherShape):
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

    def __new__(
        cls,
        sources: Sequence[str | Source | Dataset | Path],
        weights: Sequence[float] | None = None,
        *,
        until: Literal["all", "first"] = "all",
    ) -> Mix:
        if not isinstance(sources, list | tuple) or not sources:
            raise TypeError(f"Mix needs a list of at least one source, not {sources!r:.80}.")
        if until not in ("all", "first"):
            raise ValueError(f'until must be "all" or "first", not {until!r}.')
        shares, wanted = None, [True] * len(sources)
        if weights is not None:
            values = checked_weights(weights, len(sources), "source")
            shares, wanted = values[values > 0] / values.sum(), (values > 0).tolist()
        parts, numbers, number = [], [], 0
        for source, is_wanted in zip(sources, wanted, strict=True):
            if is_wanted:
                parts.append(as_source(source).make_reader())
                numbers.append(number)
            inner = mix_in(parts[-1]) if is_wanted else None
            number += 1 if inner is None else inner.numbers[-1]
        parts, classes = united(parts)
        kind = IndexedMix if all(isinstance(part, IndexedReader) for part in parts) else ShardedMix
        return source_of(kind(parts, shares, until, [*numbers, number], classes), public=cls)

    def _derived(self, reader: Reader) -> Source:
        return source_of(reader, public=Mix) if isinstance(reader, MixReader) else super()._derived(reader)
