"""Introduces the domains and Lightning to the layers below them. Each is imported when it is first needed."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from flash_data import loading
from flash_data.sources import OPENERS, join

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe


def register_domains() -> None:
    OPENERS.append(_open)
    loading.trainer_rules = _trainer_rules
    join.joined_class = _joined_class


def _joined_class() -> type[Source]:
    from flash_data.sources.join.source import Joined

    return Joined


def _trainer_rules() -> ModuleType:
    from flash_data.lightning import bare

    return bare


def _open(probe: Probe) -> Source:
    from flash_data.layouts import recognise

    return recognise(probe.urls).open()
