"""A fast, exact PyTorch Lightning DataModule. Each name is imported when it is first used."""

import sys as _sys
from typing import TYPE_CHECKING

from flash_data.domains import register_domains as _register_domains
from flash_data.support.optional import lazy_exports as _lazy_exports
from flash_data.support.released import ReleasedNames as _ReleasedNames

__version__ = "0.1.0"

_HOMES = {
    "Batch": "core.batch",
    "Cursor": "core.reader",
    "DataError": "errors",
    "DataModule": "lightning.datamodule",
    "DataMonitor": "lightning.monitor",
    "EncodedImage": "core.image",
    "IndexedSource": "sources.base",
    "Info": "core.info",
    "Loader": "loading.loader",
    "MDS": "sources.shards.mds",
    "Mix": "sources.derived.mix",
    "Op": "core.op",
    "Probe": "sources.paths",
    "Sampled": "sources.derived.sampled",
    "Shard": "core.reader",
    "ShardedSource": "sources.base",
    "Source": "sources.base",
    "Stream": "sources.streams.stream",
    "TFRecord": "sources.shards.tfrecord",
    "Table": "sources.tables.table",
    "Task": "core.task",
    "WebDataset": "sources.shards.webdataset",
    "as_source": "sources.convert",
    "register_format": "sources.registry",
    **{module: module for module in ("dali", "episodes", "events", "pack", "protocol", "testing", "vision")},
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)
_register_domains()
_sys.meta_path.insert(0, _ReleasedNames())

if TYPE_CHECKING:
    from flash_data import dali as dali
    from flash_data import episodes as episodes
    from flash_data import events as events
    from flash_data import pack as pack
    from flash_data import protocol as protocol
    from flash_data import testing as testing
    from flash_data import vision as vision
    from flash_data.core.batch import Batch as Batch
    from flash_data.core.image import EncodedImage as EncodedImage
    from flash_data.core.info import Info as Info
    from flash_data.core.op import Op as Op
    from flash_data.core.reader import Cursor as Cursor
    from flash_data.core.reader import Shard as Shard
    from flash_data.core.task import Task as Task
    from flash_data.errors import DataError as DataError
    from flash_data.lightning.datamodule import DataModule as DataModule
    from flash_data.lightning.monitor import DataMonitor as DataMonitor
    from flash_data.loading.loader import Loader as Loader
    from flash_data.sources.base import IndexedSource as IndexedSource
    from flash_data.sources.base import ShardedSource as ShardedSource
    from flash_data.sources.base import Source as Source
    from flash_data.sources.convert import as_source as as_source
    from flash_data.sources.derived.mix import Mix as Mix
    from flash_data.sources.derived.sampled import Sampled as Sampled
    from flash_data.sources.paths import Probe as Probe
    from flash_data.sources.registry import register_format as register_format
    from flash_data.sources.shards.mds import MDS as MDS
    from flash_data.sources.shards.tfrecord import TFRecord as TFRecord
    from flash_data.sources.shards.webdataset import WebDataset as WebDataset
    from flash_data.sources.streams.stream import Stream as Stream
    from flash_data.sources.tables.table import Table as Table
