"""The names that modules had in the first release, for Tasks and sources pickled in its checkpoints."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "flash_data."
_NOW = {
    **{name: f"core.{name}" for name in ("task", "columns", "image")},
    **{f"vision.{name}": f"vision.sources.{name}" for name in ("coco", "files", "folder", "voc", "yolo")},
    "vision.coco_file": "vision.sources.coco",
    "vision.yolo_files": "vision.sources.yolo",
    "formats": "io",
    "formats.tar": "codecs.tar",
    "formats.events": "events.formats",
    **{f"events.{name}": f"events.tasks.{name}" for name in ("classification", "detection")},
    "events.pipeline": "events.tasks.steps",
    **{f"events.{name}": f"events.sources.{name}" for name in ("recordings", "listing", "sequences")},
    "events.labelling": "events.sources.listing",
    **{f"events.{name}": "events.sources.sliced" for name in ("sliced", "sliced_stream")},
    **{f"events.{name}": "events.sources.slice_index" for name in ("slice_index", "sliced_indexed")},
    **{f"events.{name}": "events" for name in ("augmentations", "frame_transforms", "label_transforms")},
    **{f"events.{name}": "events" for name in ("integrating", "other_representations", "pixels")},
    **{f"formats.{name}": f"codecs.{name}" for name in ("images", "stored", "video", "video_index")},
    **{f"formats.{name}": f"pack.formats.{name}" for name in ("arrow_store", "beton")},
    "sources.webdataset": "sources.shards.webdataset",
    **{f"sources.{name}": "core.reader" for name in ("protocol", "reader", "order")},
    "foreign": "sources.shards",
    "sources.table": "sources.tables.table",
    **{f"sources.table_{name}": f"sources.tables.{name}" for name in ("columns", "files", "huggingface")},
    **{f"sources.table_{name}": f"sources.tables.{name}" for name in ("indexed", "streamed")},
    "sources.stream": "sources.streams.stream",
    **{f"sources.stream_{name}": f"sources.streams.{name}" for name in ("feed", "huggingface", "webdataset")},
    "sources.stream_torch": "sources.streams.torchdata",
    "sources.batched": "sources.streams.dataloader",
    **{f"sources.{name}": f"sources.derived.{name}" for name in ("mapped", "filtered", "split", "ranges")},
    **{
        f"sources.{name}": f"sources.derived.{name}"
        for name in ("sampled", "mix", "mix_indexed", "mix_sharded")
    },
}


def _translated(module: str) -> str:
    if not module.startswith(_PACKAGE):
        return module
    parts = module.removeprefix(_PACKAGE).split(".")
    for length in range(len(parts), 0, -1):
        if (start := ".".join(parts[:length])) in _NOW:
            return _PACKAGE + ".".join([_NOW[start], *parts[length:]])
    return module


class ReleasedNames:
    """An entry of `sys.meta_path`, with which pickle finds a module by its released name."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return None if _translated(name) == name else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_translated(module.__name__))
