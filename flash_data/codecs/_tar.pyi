from typing import Any

def scan(
    # A buffer; or a file's path, size and mtime, where to end, whether a part ends there, and where to start.
    source: memoryview | tuple[bytes, int, int, int, bool, int],
    goal_bytes: int,
    name: str,
    last_dot: bool,
    keep_data: bool,
    layouts: dict[bytes, tuple[str, ...]],
    seen: dict[str, tuple[str, ...]],
    records: list[Any],
    sizes: list[int],
    /,
) -> int:
    """Appends whole samples to `records` and `sizes`, and gives the number of bytes that they took."""
