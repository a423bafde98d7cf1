"""Tells packs and FFCV's .beton files by their content."""

from __future__ import annotations

import os
import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe


_KINDS = (*range(7), 255)


def open_probe(probe: Probe) -> Source | None:
    """Several packs or .beton files are read end to end."""
    paths = _paths(probe)
    if not paths:
        return None
    from flash_data.pack.packed import Packed

    packs = list(map(Packed, paths))
    from flash_data.sources.derived.mix import Mix

    return packs[0] if len(packs) == 1 else Mix(packs)


def _paths(probe: Probe) -> list[str]:
    if probe.folder is not None:
        # A half-written pack is claimed too: it must be refused, not read as a folder of Arrow files.
        is_pack = probe.has("pack.json") or (
            probe.has("unfinished") and probe.has("unfinished/pack-plan.json")
        )
        return [probe.folder] if is_pack else []
    if not probe.files:
        return []
    if probe.files[0].endswith(".beton") or _is_beton(probe.head):
        return probe.files
    packs = [file.removesuffix("/pack.json") for file in probe.files if file.endswith("/pack.json")]
    # A path among them that is not a pack has to be refused, not left out.
    others = [file for file in probe.files if os.path.dirname(file) not in packs] if packs else []
    return packs + others


def _is_beton(head: bytes) -> bool:
    """The format has no signature, so look for a likely header and first field."""
    if len(head) < 41:
        return False
    version, fields, page_size, _, _, kind = struct.unpack_from("<HHIQQB", head)
    return (
        version == 2 and fields > 0 and page_size >= 1 << 21 and page_size.bit_count() == 1 and kind in _KINDS
    )
