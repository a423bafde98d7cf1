"""`as_source`: whatever the user has, as a Source."""

from __future__ import annotations

import os
from typing import Any

from flash_data.optional import load_attribute
from flash_data.sources.base import Source
from flash_data.sources.dataset import MapDataset


def as_source(obj: Any) -> Source:
    """Turn a path, pattern, URL, dataset, stream, or a function that returns one, into a Source."""
    if isinstance(obj, Source):
        return obj
    if isinstance(obj, str | os.PathLike):
        return load_attribute("flash_data.sources.paths:open_paths")([os.fspath(obj)])
    return MapDataset(obj)
