"""Work that a cache does on samples before it keeps them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preparation:
    """Deterministic work between a reader and its cache. It must pickle, for worker processes.

    Attributes:
        run: From samples to a list of prepared samples.
        key: Gives whatever decides the result, and is asked again before each pass. A bound method in it
            counts by the part of its object that it can reach.
        name: For messages. Loaders of one source share a memory cache only under the same name.
        user_code: It calls users' Python.
        shares_samples: Nothing writes to the prepared samples, so the cache need not copy them.
    """

    run: Callable[[Sequence[Any]], list[Any]]
    key: Callable[[], object]
    name: str
    user_code: bool
    shares_samples: bool
