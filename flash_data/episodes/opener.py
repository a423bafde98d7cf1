"""Tells a LeRobot data set by its content, for `as_source`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe


def open_probe(probe: Probe) -> Source | None:
    if probe.folder is None or not probe.has("meta/info.json"):
        return None
    from flash_data.episodes.sources.lerobot import LeRobot

    return LeRobot(probe.folder)
