"""Tells packs and FFCV's .beton files by their content."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from flash_data.errors import DataError
from flash_data.formats import remote
from flash_data.optional import load_attribute

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe


_KINDS = (*range(7), 255)


def open_probe(probe: Probe) -> Source | None:
    if probe.folder is not None:
        # A half-written pack is claimed too: it must be refused, not read as a folder of Arrow files.
        path = (
            probe.folder if probe.has("pack.json") or (probe.has("unfinished") and _is_draft(probe)) else None
        )
    elif len(probe.urls) == 1 and probe.urls[0].endswith("/pack.json"):
        path = probe.urls[0].removesuffix("/pack.json")
    elif probe.files and (probe.files[0].endswith(".beton") or _is_beton(probe.head)):
        if len(probe.files) > 1:
            raise DataError(
                "several .beton files were given as one source",
                file=remote.redact(probe.files[0]),
                fix="join them with fd.Mix([fd.pack.Packed(path) for path in paths])",
            )
        path = probe.files[0]
    else:
        path = None
    return None if path is None else load_attribute("flash_data.pack.packed:Packed")(path)


def _is_draft(probe: Probe) -> bool:
    return probe.has("unfinished/pack-plan.json")


def _is_beton(head: bytes) -> bool:
    """The format has no signature, so look for a likely header and first field."""
    if len(head) < 41:
        return False
    version, fields, page_size, _, _, kind = struct.unpack_from("<HHIQQB", head)
    return (
        version == 2 and fields > 0 and page_size >= 1 << 21 and page_size.bit_count() == 1 and kind in _KINDS
    )
