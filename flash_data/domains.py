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
    from flash_data.episodes import opener as episodes
    from flash_data.events import opener as events
    from flash_data.pack import packed as pack
    from flash_data.sources.shards import mds, tfrecord
    from flash_data.vision.sources import opener as vision

    # The most specific format first: a LeRobot folder also holds Parquet files and images.
    found = (domain.open_probe(probe) for domain in (pack, episodes, mds, tfrecord, events, vision))
    return next((source for source in found if source is not None), None)
