"""What the built-in sources and tasks are written against, for those who need more than a subclass gives."""

from flash_data.core.chain import Chain
from flash_data.core.placement import Placement
from flash_data.core.reader import Chunk, Epoch, IndexedReader, Reader, ShardedReader, Spread, Traits
from flash_data.sources.base import IndexedSourceReader, ShardedSourceReader
from flash_data.sources.shards.records import FilePart, RecordFiles
from flash_data.support.randomness import uniforms

__all__ = [
    "Chain",
    "Chunk",
    "Epoch",
    "FilePart",
    "IndexedReader",
    "IndexedSourceReader",
    "Placement",
    "Reader",
    "RecordFiles",
    "ShardedReader",
    "ShardedSourceReader",
    "Spread",
    "Traits",
    "uniforms",
]
