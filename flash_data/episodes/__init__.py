"""Robot episodes: windows of past and future steps. Needs the extra `episodes`."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {"LeRobot": "lerobot", "Policy": "policy", "Windows": "windows", "measure_stats": "measuring"}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.episodes.lerobot import LeRobot as LeRobot
    from flash_data.episodes.measuring import measure_stats as measure_stats
    from flash_data.episodes.policy import Policy as Policy
    from flash_data.episodes.windows import Windows as Windows
