"""The formats that `as_source` can tell by content. Domains are named here by text, and loaded on use."""

from __future__ import annotations

OPENERS: list[str] = []


def register(opener: str) -> None:
    """Add "module:function". The function takes a `paths.Probe` and returns a Source, or None to pass."""
    OPENERS.append(opener)
