"""What the built-in sources and tasks are written against, for those who need more than a subclass gives."""

from flash_data.core.placement import Placement
from flash_data.core.plan import Plan, Setting
from flash_data.core.reader import Chunk, Epoch, IndexedReader, Reader, ShardedReader, Spread, Traits
from flash_data.sources.base import IndexedSourceReader, ShardedSourceReader
from flash_data.sources.shards.records import FilePart, RecordFiles
from flash_data.support.randomness import uniforms

__all__ = [
    "Chunk",
    "Epoch",
    "FilePart",
    "IndexedReader",
    "IndexedSourceReader",
    "Placement",
    "Plan",
    "Reader",
    "RecordFiles",
    "Setting",
    "ShardedReader",
    "ShardedSourceReader",
    "Spread",
    "Traits",
    "uniforms",
]
