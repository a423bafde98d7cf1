"""Reading as many bytes as a file says, without taking its word for the memory."""

from __future__ import annotations

import io
from typing import BinaryIO

from flash_data.errors import DataError

MOST_BYTES = 1 << 30
_TRUSTED_BYTES = 16 << 20
_SMALLER = "copy the file again if it is damaged, or write smaller samples"


def take(file: BinaryIO, size: int) -> bytes:
    """The next `size` bytes, or fewer at the file's end. `read` alone would allocate them all first."""
    if size <= _TRUSTED_BYTES:
        return file.read(size)
    if size > MOST_BYTES:
        raise DataError(
            f"a record is said to have {size:,} bytes, and the limit is 1 GiB",
            fix=_SMALLER,
        )
    data = io.BytesIO()
    try:
        while piece := file.read(min(_TRUSTED_BYTES, size - data.tell())):
            data.write(piece)
        return data.getvalue()
    except MemoryError:
        data.close()
        raise DataError(f"there is no memory for a record of {size:,} bytes", fix=_SMALLER) from None
