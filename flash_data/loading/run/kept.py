"""Samples that `batch_by` has loaded to measure them, and keeps so that they need not be loaded again."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flash_data.core.batch import Batch
from flash_data.core.reader import IndexedReader, Location, Reader, Ref
from flash_data.core.records import approximate_size
from flash_data.io.urls import is_local
from flash_data.loading.run.pickling import dumps

_DECODED_BYTES = 16 << 10  # arrays of this size may be frames or events, which are dear to decode
_MOST_BLOAT = 32


class Kept(NamedTuple):
    """Stands for the sample's index or record."""

    pickled: bytes
    location: Location


def are_dear_to_load(reader: Reader, samples: Sequence[Any], first: Ref) -> bool:
    """Small values and local, encoded images are loaded again sooner than they are pickled."""
    file = reader.locate(first)[0] if isinstance(reader, IndexedReader) else None
    if not isinstance(samples, Batch) or (file is not None and not is_local(file)):
        return True
    return sum(getattr(value, "nbytes", 0) for value in samples[0].values()) >= _DECODED_BYTES


def keep(reader: Reader, samples: Sequence[Any], refs: Any) -> Iterator[Kept]:
    """It ends at a sample that is better loaded again, since the others are likely of its kind."""
    tried = set()
    for sample, ref in zip(samples, refs, strict=True):
        kinds = type(sample), *map(type, sample.values() if type(sample) is dict else ())
        try:
            pickled = dumps(sample)
            if kinds not in tried:
                pickle.loads(pickled)
                tried.add(kinds)
        except Exception:  # such as an open file
            return
        if len(pickled) > _DECODED_BYTES and len(pickled) > _MOST_BLOAT * approximate_size(sample):
            return  # a view, whose pickle has all that it is cut from
        yield Kept(pickled, reader.locate(ref))
