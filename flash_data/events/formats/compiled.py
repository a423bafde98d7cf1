"""How every event kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flash_data.support.optional import require

numba = require("numba", "events")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and keep the machine code on disk.

    Kernels check no index. Callers allocate their outputs, which also keeps compilation short.
    """
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, error_model="numpy")
