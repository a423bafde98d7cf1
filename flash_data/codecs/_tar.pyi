from typing import Any

class Packed:
    """A small record. It reads and pickles as its tuple would."""

def scan(
    # A buffer. Or a file's (path, size, mtime), where to end, whether a part ends there, Extent if large
    # members may be left in the file or else None, and where to start.
    source: memoryview | tuple[tuple[bytes, int, int], int, bool, Any, int],
    goal_bytes: int,
    name: str,
    last_dot: bool,
    keep_data: bool,
    packs: bool,  # small records may be Packed
    layouts: dict[bytes, tuple[str, ...]],
    seen: dict[str, tuple[str, ...]],
    unchecked: bytearray,
    records: list[Any],
    sizes: list[int],
    /,
) -> int:
    """Appends whole samples to `records` and `sizes`, and gives the number of bytes that they took."""

def column(records: list[Any], at: int, /) -> list[Any]:
    """That item of each record."""

def read_extents(extents: tuple[Any, ...], /) -> list[bytes]:
    """The bytes of each ((path, size, mtime), offset, size), up to the first that cannot be had."""
