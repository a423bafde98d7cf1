from typing import Any

def scan(
    buffer: memoryview,
    name: str,
    last_dot: bool,
    keep_data: bool,
    layouts: dict[bytes, tuple[str, ...]],
    seen: dict[str, tuple[str, ...]],
    records: list[Any],
    sizes: list[int],
    /,
) -> int: ...
