"""What the domains add to the core: formats that `as_source` tells by content, and kinds of function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe

# Each returns a Source, or None to pass.
OPENERS: list[Callable[[Probe], Source | None]] = []
# Each sees a function that is given to `Source.map`, and may wrap it.
MAP_ADAPTERS: list[Callable[[Callable[[Any], Any]], Callable[[Any], Any]]] = []
