"""The side of `Source.join`: its files, and their rows by key. `derived/joined.py` has the readers."""

from collections.abc import Callable
from typing import Any

# Gives `Joined`, which opens sources and so lies above `Source.join`. `domains.py` sets it.
joined_class: Callable[[], Any]
