"""Lets `as_source` tell event recordings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flash_data.events.formats import is_recording_name, surely_events

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe

_HEAD_BYTES = 4096


def open_probe(probe: Probe) -> Source | None:
    if probe.folder is None:
        found = bool(probe.files) and surely_events(probe.files[0], probe.head)
    else:
        found = _folder_holds_events(probe.folder, probe.sample_names)
    if not found:
        return None
    from flash_data.events.sources.recordings import Recordings

    return Recordings(list(probe.urls))


def _folder_holds_events(folder: str, names: list[str]) -> bool:
    name = next(filter(is_recording_name, names), None)
    if name is None:
        return False
    from flash_data.io.remote import open_stream

    with open_stream(f"{folder.rstrip('/')}/{name}") as stream:
        return surely_events(name, stream.read(_HEAD_BYTES))
