"""File locks on Windows. They belong to one opening of a file, and end when that is closed."""

from __future__ import annotations

import ctypes
import errno
import functools
import sys
from typing import Any

_AT_ONCE, _EXCLUSIVE = 1, 2
_HELD_BY_ANOTHER = 33
_FAR = 1 << 30  # times 4 GiB. Others cannot read a locked byte, so ours lie beyond any data.


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("internal", ctypes.c_size_t * 2),
        ("low", ctypes.c_uint32),
        ("high", ctypes.c_uint32),
        ("event", ctypes.c_void_p),
    )


def set_lock(descriptor: int, byte: int, mode: str, wait: bool) -> bool:
    """As `locks.lock_byte`."""
    if sys.platform != "win32":
        raise OSError(errno.ENOSYS, "this system has no file locks")
    import msvcrt

    handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
    place = ctypes.byref(_Overlapped(low=byte, high=_FAR))
    _kernel().UnlockFileEx(handle, 0, 1, 0, place)  # a second lock would add to the first, not replace it
    flags = _EXCLUSIVE * (mode == "exclusive") | _AT_ONCE * (not wait)
    if mode == "none" or _kernel().LockFileEx(handle, flags, 0, 1, 0, place):
        return True
    if ctypes.get_last_error() == _HELD_BY_ANOTHER:
        return False
    raise ctypes.WinError(ctypes.get_last_error())


@functools.cache
def _kernel() -> Any:
    return ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]
