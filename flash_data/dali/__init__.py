"""NVIDIA DALI: your own pipeline as a source, or ready-made ones that follow the model's Task."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {"Images": "images", "Pipeline": "pipeline"}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.dali.images import Images as Images
    from flash_data.dali.pipeline import Pipeline as Pipeline
