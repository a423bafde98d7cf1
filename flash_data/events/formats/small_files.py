"""Reads a batch of small local `.bin` files in two calls, so that threads do not queue for the GIL."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from flash_data.events.formats.compiled import kernel, numba
from flash_data.events.formats.decoders import STATE_LENGTH, decode_bins
from flash_data.events.formats.layout import EVENT
from flash_data.support import buffers

_types = numba.types
_open = _types.ExternalFunction("open", _types.intc(_types.uintp, _types.intc))
_read = _types.ExternalFunction("read", _types.intp(_types.intc, _types.uintp, _types.intp))
_close = _types.ExternalFunction("close", _types.intc(_types.intc))
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


def read_bin_files(paths: Sequence[str], usual_bytes: int) -> tuple[np.ndarray, np.ndarray] | None:
    """All their events, and where each file's begin.

    None if any is unreadable, cut, or far larger than usual: the ordinary reader then deals with it.
    """
    if os.name != "posix":
        return None
    names = np.frombuffer(os.fsencode("\0".join(paths) + "\0"), np.uint8)
    data = buffers.empty(usual_bytes * (2 * len(paths) + 4), np.uint8)
    offsets = np.zeros(len(paths) + 1, np.int64)
    if not _read_files(names, data, offsets):
        return None
    data.flags.writeable = False  # as the ordinary reader's is, so that one compiled decoder serves both
    events = buffers.empty(offsets[-1] // 5, EVENT)
    decode_bins(data, offsets, np.zeros(STATE_LENGTH, np.int64), events)
    return events[: offsets[-1]], offsets


@kernel
def _read_files(names: np.ndarray, data: np.ndarray, offsets: np.ndarray) -> bool:
    name = end = 0
    for file in range(len(offsets) - 1):
        descriptor = _open(names.ctypes.data + np.uintp(name), np.intc(_FLAGS))
        if descriptor < 0:
            return False
        got = 1
        while got > 0 and end < len(data):
            got = _read(descriptor, data.ctypes.data + np.uintp(end), len(data) - end)
            end += max(got, 0)
        _close(descriptor)
        size = end - offsets[file]
        if got != 0 or size == 0 or size % 5:
            return False
        offsets[file + 1] = end
        while names[name]:
            name += 1
        name += 1
    return True
