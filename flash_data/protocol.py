"""The names, beyond `fd`'s own, with which docs/reference/extending.md builds a source or a Task."""

from flash_data.core.placement import Placement
from flash_data.core.plan import Plan, Setting
from flash_data.sources.base import IndexedSourceReader
from flash_data.sources.shards.records import FilePart, RecordFiles
from flash_data.support.randomness import uniforms

__all__ = [
    "FilePart",
    "IndexedSourceReader",
    "Placement",
    "Plan",
    "RecordFiles",
    "Setting",
    "uniforms",
]
