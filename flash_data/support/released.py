"""Where the classes of earlier releases live now, for Tasks and sources in checkpoints' hyperparameters.

A line of the table is `"old.module": "new.module"`, which covers a package's modules too, or for one class
or function `"old.module:Name": "new.module:Name"`. What a line leads to may have moved on in its turn.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "flash_data."
_NOW = {
    **{name: f"core.{name}" for name in ("task", "columns", "image")},
    **{f"vision.{name}": f"vision.sources.{name}" for name in ("coco", "files", "folder", "voc", "yolo")},
    **{f"vision.{name}": f"vision.tasks.{name}" for name in ("classification", "detection")},
    **{f"vision.{name}": f"vision.tasks.{name}" for name in ("segmentation", "views")},
    "vision.composing": "augment.joining",
    "ops.during": "augment.choice",
    "ops.objects": "augment.geometry",
    "vision.transforms:WhereEncoded": "augment.adapter:Adapter",
    "vision.coco_file": "vision.sources.coco",
    "vision.yolo_files": "vision.sources.yolo",
    **{f"episodes.{name}": f"episodes.sources.{name}" for name in ("cameras", "folder", "lerobot", "meta")},
    **{f"episodes.{name}": "episodes.sources.arrow" for name in ("arrays", "mapped")},
    **{f"episodes.{name}": "episodes.sources.windows" for name in ("windowed", "windows")},
    "episodes.parquet": "episodes.sources.parquet",
    "episodes.description": "episodes.schema",
    "episodes.normalizer": "episodes.statistics.normalize",
    "episodes.arrays:Field": "episodes.sources.arrow:ColumnType",
    "episodes.folder:File": "episodes.sources.folder:DatasetFile",
    "episodes.meta:Info": "episodes.sources.meta:DatasetInfo",
    "episodes.studying:Knowledge": "support.released:Dropped",
    "episodes.aligning:Lineup": "support.released:Dropped",
    "episodes.filming:Recipes": "support.released:Dropped",
    "episodes.measuring:stats_after_map": "support.released:Dropped",
    "core.info:Statistics": "support.released:Dropped",
    "sources.cache": "cache",
    **{f"cache.{name}": "cache.readers" for name in ("source", "sharded")},
    **{f"cache.{name}": "cache.freshness" for name in ("changes", "repeats")},
    **{f"codecs.tar.{name}": "codecs.tar.shard" for name in ("survey", "parts")},
    "codecs.tar.names": "codecs.tar.samples",
    "codecs.video_index": "codecs.video",
    "support.pools": "support.buffers",
    "cache.decoding": "cache.entries",
    "io.transports:Info": "io.transports:FileInfo",
    "formats": "io",
    "formats.tar": "codecs.tar",
    "formats.events": "events.formats",
    **{f"events.formats.{name}": "events.formats.base" for name in ("layout", "reader")},
    **{f"events.{name}": f"events.tasks.{name}" for name in ("classification", "detection")},
    **{
        f"events.transforms:{name}": f"events:{name}"
        for name in ("CenterCrop", "CropTime", "Denoise", "Downsample", "MergePolarities", "SortByTime")
    },
    **{f"events.transforms:{name}": f"events:{name}" for name in ("RefractoryPeriod", "TimeAlignment")},
    "events.sliced_stream:SlicedGroups": "events.sources.sliced:SlicedRecordings",
    "events.pipeline": "events.tasks.steps",
    **{f"events.{name}": f"events.sources.{name}" for name in ("recordings", "sequences")},
    **{f"events.{name}": "events.sources.recordings" for name in ("labelling", "listing")},
    **{f"events.{name}": "events.sources.sliced" for name in ("sliced", "sliced_stream")},
    **{f"events.{name}": "events.sources.slice_index" for name in ("slice_index", "sliced_indexed")},
    **{f"events.{name}": "events" for name in ("augmentations", "frame_transforms", "label_transforms")},
    **{f"events.{name}": "events" for name in ("integrating", "other_representations", "pixels")},
    **{f"formats.{name}": f"codecs.{name}" for name in ("images", "stored", "video", "video_index")},
    **{f"formats.{name}": f"pack.{name}" for name in ("arrow_store", "beton")},
    **{f"pack.{name}": "pack.fields" for name in ("array_fields", "image_field")},
    "dali.factory": "dali.pipeline",
    "dali.render": "dali.images",
    "sources.webdataset": "sources.shards.webdataset",
    **{f"sources.{name}": "core.reader" for name in ("protocol", "reader", "order")},
    "foreign": "sources.shards",
    "codecs.tar.index": "sources.shards.counts",
    "sources.records.reader": "sources.shards.records",
    "sources.records.storage": "sources.shards.records",
    "sources.shards.parts": "sources.shards.webdataset",
    "sources.table": "sources.tables.table",
    **{f"sources.table_{name}": f"sources.tables.{name}" for name in ("columns", "files", "huggingface")},
    **{f"sources.table_{name}": f"sources.tables.{name}" for name in ("indexed", "streamed")},
    "sources.stream": "sources.streams.stream",
    **{f"sources.stream_{name}": f"sources.streams.{name}" for name in ("feed", "huggingface", "webdataset")},
    "sources.stream_torch": "sources.streams.torchdata",
    "sources.batched": "sources.streams.dataloader",
    **{f"sources.{name}": f"sources.derived.{name}" for name in ("mapped", "filtered", "split", "ranges")},
    **{f"sources.{name}": f"sources.derived.{name}" for name in ("mix", "mix_indexed", "mix_sharded")},
    "sources.backed": "sources.base",
    **{f"sources.backed:Backed{shape}": "sources.base:BackedSource" for shape in ("Indexed", "Sharded")},
    "sources.derived.filtered": "sources.derived.mapped",
    "sources.derived.mix:Mix": "sources.convert:Mix",
    "sources.derived.mix_indexed": "sources.derived.mix",
    "sources.derived.sampled": "sources.convert",
    "io.mapping": "io.local",
    "sources.derived.relabelled": "sources.class_numbers",
    "sources.derived.ranges": "sources.derived.wrapper",
    "sources.tables.huggingface": "sources.tables.indexed",
    **{f"sources.streams.{name}": "sources.streams.feed" for name in ("torchdata", "huggingface")},
    "sources.tables.streamed:_Part": "sources.tables.streamed:_TablePart",
    "vision.coco:_Index": "vision.sources.coco:CocoIndex",
    "sources.base:Epoch": "core.reader:Epoch",
    **{f"sources.mapped:Mapped{shape}": "first_release:Mapped" for shape in ("Indexed", "Sharded")},
    **{f"sources.split:{shape}Part": "first_release:Part" for shape in ("Indexed", "Sharded")},
    **{f"dali.images:_{shape}": "first_release:DaliImages" for shape in ("Indexed", "Sharded")},
    "sources.filtered:Filtered": "first_release:Filtered",
    "sources.ranges:IndexRanges": "first_release:IndexRanges",
    "sources.mix_indexed:IndexedMix": "first_release:Mixed",
    "sources.mix_sharded:ShardedMix": "first_release:Mixed",
    "sources.sampled:Sampled": "first_release:Weighted",
    "sources.table_indexed:FileTable": "first_release:Table",
    "sources.table_indexed:MemoryTable": "first_release:Table",
    "sources.table_streamed:StreamedTable": "first_release:Table",
    "sources.table_huggingface:HuggingFaceTable": "first_release:Table",
}


class Dropped:
    """Stands for a class that is gone. Its objects keep their attributes, for their owner to read."""

    def __new__(cls, *_: object) -> Dropped:
        return super().__new__(cls)


class ReleasedNames:
    """An entry of `sys.meta_path`, since pickle finds a class by importing the module that it was in."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        module = name.removeprefix(_PACKAGE)
        if module == name:
            return None
        has_lost_names = any(old.startswith(f"{module}:") for old in _NOW)
        has_lost_modules = any(old.startswith(f"{module}.") for old in _NOW)
        if not (has_lost_names or has_lost_modules or _moved_module(module)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # a folder of stale bytecode is no package
            return ModuleSpec(name, _FormerModule(), is_package=True)  # type: ignore[arg-type]
        if has_lost_names:
            spec.loader = _ModuleWithFormerNames(name, spec.origin)
        return spec


class _FormerModule:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        former = module.__name__.removeprefix(_PACKAGE)
        vars(module)["__getattr__"] = functools.partial(_find, former, _moved_module(former))


class _ModuleWithFormerNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        former = module.__name__.removeprefix(_PACKAGE)
        lazy = vars(module).get("__getattr__")
        vars(module)["__getattr__"] = functools.partial(_find, former, None, otherwise=lazy)


def _find(
    module: str, successor: str | None, name: str, otherwise: Callable[[str], object] | None = None
) -> object:
    if f"{module}:{name}" in _NOW:
        successor, name = _NOW[f"{module}:{name}"].split(":")
    if successor is not None and not name.startswith("__"):
        return getattr(importlib.import_module(_PACKAGE + successor), name)
    if otherwise is not None:
        return otherwise(name)
    raise AttributeError(f"module {_PACKAGE + module!r} has no attribute {name!r}")


def _moved_module(module: str) -> str | None:
    parts = module.split(".")
    for length in range(len(parts), 0, -1):
        if (start := ".".join(parts[:length])) in _NOW:
            return ".".join([_NOW[start], *parts[length:]])
    return None
