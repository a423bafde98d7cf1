"""Robot episodes: windows of past and future steps. Needs the extra `episodes`."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {
    "LeRobot": "sources.lerobot",
    "Policy": "policy",
    "Windows": "sources.windows",
    "measure_stats": "statistics.measure",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.episodes.policy import Policy as Policy
    from flash_data.episodes.sources.lerobot import LeRobot as LeRobot
    from flash_data.episodes.sources.windows import Windows as Windows
    from flash_data.episodes.statistics.measure import measure_stats as measure_stats
