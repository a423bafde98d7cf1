"""What a store says about itself: which files its samples were made from, and whether they are random."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from flash_data.cache.decoding import Decoder
from flash_data.cache.encoding import encode
from flash_data.cache.folder import is_cache
from flash_data.cache.index import NOT_A_SAMPLE
from flash_data.cache.store import Store
from flash_data.support.opened import are_unchanged, versions_of
from flash_data.support.randomness import key_of

_FILES = encode({"files": ""}).layout
_RANDOM = np.array([key_of("random")], np.uint64) | NOT_A_SAMPLE


def data_files(paths: set[str]) -> list[str]:
    """Without the files of a cache below, which change as it fills."""
    return [path for path in paths if not is_cache(Path(path)) and not is_cache(Path(path).parent)]


def add_files(store: Store, paths: set[str], max_bytes: int | None) -> bool:
    versions = versions_of(data_files(paths))
    if not versions:
        return True
    entry = encode({"files": json.dumps(versions)})
    return store.put(np.frombuffer(entry.digest(), np.uint64) | NOT_A_SAMPLE, [entry], max_bytes)


def files_are_unchanged(store: Store) -> bool:
    found, decoder = store.find(store.ids_with(_FILES)), Decoder(share=False)
    return bool(found.present.all()) and all(
        are_unchanged(json.loads(decoder.one(found.data[segment], offset, _FILES)["files"]))
        for segment, offset in zip(found.segments.tolist(), found.offsets.tolist(), strict=True)
    )


def mark_random(store: Store) -> None:
    store.put(_RANDOM, [encode(None)], None)


def is_random(store: Store) -> bool:
    return bool(store.has(_RANDOM)[0])
