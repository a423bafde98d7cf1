"""Makes this process cheap to fork."""

import ctypes
import re
import sys
from pathlib import Path

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2 << 20
_HEAPS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)


def use_huge_pages():
    """A fork copies an entry for each page, and its end drops each. Before Linux 6.1 this does nothing."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for start, end in _HEAPS.findall(Path("/proc/self/maps").read_text()):
        if (size := int(end, 16) - int(start, 16)) >= _HUGE_PAGE:
            madvise(int(start, 16), size, _MADV_COLLAPSE)
