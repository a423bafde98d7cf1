"""A fast, exact PyTorch Lightning DataModule. Each name is imported when it is first used."""

from typing import TYPE_CHECKING

from flash_data.domains import register_domains as _register_domains
from flash_data.optional import lazy_exports as _lazy_exports

__version__ = "0.1.0"

_HOMES = {
    "DataError": "errors",
    "DataModule": "lightning.datamodule",
    "DataMonitor": "lightning.monitor",
    "EncodedImage": "image",
    "IndexedSource": "sources.base",
    "Loader": "loading.loader",
    "Mix": "sources.mix",
    "Sampled": "sources.sampled",
    "ShardedSource": "sources.base",
    "Source": "sources.base",
    "Stream": "sources.stream",
    "Table": "sources.table",
    "Task": "task",
    "WebDataset": "sources.webdataset",
    "as_source": "sources.convert",
    **{module: module for module in ("dali", "episodes", "events", "pack", "testing", "vision")},
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)
_register_domains()

if TYPE_CHECKING:
    from flash_data import dali as dali
    from flash_data import episodes as episodes
    from flash_data import events as events
    from flash_data import pack as pack
    from flash_data import testing as testing
    from flash_data import vision as vision
    from flash_data.errors import DataError as DataError
    from flash_data.image import EncodedImage as EncodedImage
    from flash_data.lightning.datamodule import DataModule as DataModule
    from flash_data.lightning.monitor import DataMonitor as DataMonitor
    from flash_data.loading.loader import Loader as Loader
    from flash_data.sources.base import IndexedSource as IndexedSource
    from flash_data.sources.base import ShardedSource as ShardedSource
    from flash_data.sources.base import Source as Source
    from flash_data.sources.convert import as_source as as_source
    from flash_data.sources.mix import Mix as Mix
    from flash_data.sources.sampled import Sampled as Sampled
    from flash_data.sources.stream import Stream as Stream
    from flash_data.sources.table import Table as Table
    from flash_data.sources.webdataset import WebDataset as WebDataset
    from flash_data.task import Task as Task
