"""Sources: where samples are. Importing the package imports this module, so it only lists the formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe

# Each returns a Source, or None to pass.
OPENERS: list[Callable[[Probe], Source | None]] = []


def register_format(opener: Callable[[Probe], Source | None]) -> Callable[[Probe], Source | None]:
    """Let `as_source`, and so a plain path in a DataModule or its YAML, open a format of your own.

    Args:
        opener: Gets a `Probe` of the paths, before the built-in formats do. It returns a Source, or None if
            they are not its own.

    Returns:
        The opener, so that this can be a decorator.
    """
    if not callable(opener):
        raise TypeError(f"register_format needs a function of one fd.Probe, not {opener!r}.")
    OPENERS.insert(0, opener)
    return opener
