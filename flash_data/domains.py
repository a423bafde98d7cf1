"""Introduces the domains and Lightning to the layers below them. Each is imported when it is first needed."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from flash_data import loading
from flash_data.sources import OPENERS

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe


def register_domains() -> None:
    OPENERS.append(_open)
    loading.trainer_rules = _trainer_rules


def _trainer_rules() -> ModuleType:
    from flash_data.lightning import bare

    return bare


def _open(probe: Probe) -> Source | None:
    from flash_data.events import opener as events
    from flash_data.pack import packed as pack
    from flash_data.sources.shards import mds, tfrecord
    from flash_data.vision.sources import opener as vision

    # The most specific format first: a LeRobot folder also holds Parquet files and images.
    others = [domain.open_probe for domain in (mds, tfrecord, events, vision)]
    found = (opener(probe) for opener in (pack.open_probe, _open_lerobot, *others))
    return next((source for source in found if source is not None), None)


def _open_lerobot(probe: Probe) -> Source | None:
    if probe.folder is None or not probe.has("meta/info.json"):
        return None
    from flash_data.episodes.sources.lerobot import LeRobot  # which needs the extra

    return LeRobot(probe.folder)
