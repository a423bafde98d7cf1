"""What finished parts become: a pack, a .beton file or tar shards. Each appears whole or not at all."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.codecs.stored import Spec, Stored
from flash_data.pack.draft import write_whole
from flash_data.pack.formats import beton
from flash_data.pack.formats.arrow_store import DRAFT, MANIFEST, PART_NAME, PackReader, manifest_bytes
from flash_data.pack.packed import Packed
from flash_data.pack.tar_shards import write_shards
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.sources.tables.table import SUFFIXES

_BATCH_BYTES = 16 << 20
_NUMBER = re.compile(r"%0?\d*d")


def output_for(path: Path, shard_bytes: int) -> Output:
    if re.search(r"[*?]|\{.*(,|\.\.).*\}", path.name):
        raise ValueError(
            f'{path.name} would be read as a pattern. For numbered shards, write it like "train-%06d.tar".'
        )
    if path.name.lower().endswith(SUFFIXES):
        raise ValueError(
            f"Cannot write {path.name}. Give a pack's folder, or a name that ends in .beton or .tar."
        )
    if path.suffix.lower() == ".beton":
        return BetonOutput(path)
    if path.suffix.lower() == ".tar":
        return ShardsOutput(path, shard_bytes)
    if re.search(r"\.(tar\.\w+|tgz)$", path.name):
        raise ValueError(
            f"Shards are written uncompressed, so that they can be seeked in: end {path.name} in .tar."
        )
    return Output(path)


class Output:
    """A pack."""

    for_ffcv = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.draft = path / DRAFT

    def finished_file(self) -> Path | None:
        """The file that is put in place last, if it is there."""
        return self.path / MANIFEST if (self.path / MANIFEST).exists() else None

    def count(self) -> int:
        """The samples in a result that another rank finished."""
        return len(Packed(self.path))

    def is_taken(self) -> bool:
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file, and a pack is a folder. Choose another path.")
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        if DRAFT in names:  # a write that was stopped as it moved its parts here
            names = {name for name in names if not PART_NAME.fullmatch(name) and name[0] != "."}
        return bool(names - {DRAFT})

    def finish(self, specs: Mapping[str, Spec], receipts: list[dict[str, Any]], classes: Any) -> None:
        parts = [receipt["part"] for receipt in receipts]
        (self.path / MANIFEST).unlink(missing_ok=True)
        for name in filter(PART_NAME.fullmatch, os.listdir(self.path)):
            (self.path / name).unlink()
        for part in parts:
            (self.draft / part["file"]).rename(self.path / part["file"])
        write_whole(self.path / MANIFEST, manifest_bytes(specs, parts, classes))

    def _batches(
        self, specs: Mapping[str, Spec], receipts: list[dict[str, Any]]
    ) -> Iterator[dict[str, Stored]]:
        for receipt in receipts:  # a part at a time, so that its pages can leave memory
            manifest = json.loads(manifest_bytes(specs, [receipt["part"]], None))
            reader = PackReader(str(self.draft), manifest, None, None, checksums=False)
            step = max(1, min(4096, _BATCH_BYTES // max(1, receipt["largest"])))
            for start in range(0, reader.count, step):
                yield reader.take(np.arange(start, min(reader.count, start + step)), tuple(specs))


class BetonOutput(Output):
    for_ffcv = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.draft = path.with_name(f"{path.name}.{DRAFT}")

    def finished_file(self) -> Path | None:
        return self.path if self.path.exists() else None

    def is_taken(self) -> bool:
        if self.path.is_dir():
            raise FileExistsError(f"{self.path} is a folder. Choose another path.")
        return self.finished_file() is not None

    def finish(self, specs: Mapping[str, Spec], receipts: list[dict[str, Any]], classes: Any) -> None:
        largest = max((receipt["largest"] for receipt in receipts), default=0)
        page = beton.page_size(largest, sum(receipt["part"]["bytes"] for receipt in receipts), len(specs))
        count = sum(receipt["rows"] for receipt in receipts)
        with open(self.draft / "whole", "wb") as file:
            beton.write_beton(file, specs, count, page, self._batches(specs, receipts))
        _sync(self.draft / "whole")
        (self.draft / "whole").replace(self.path)


class ShardsOutput(BetonOutput):
    """One shard, or as many as it takes where the name has a place for a number, as in "train-%06d.tar"."""

    for_ffcv = False

    def __init__(self, path: Path, shard_bytes: int) -> None:
        super().__init__(path)
        self._pieces = _NUMBER.split(path.name, maxsplit=1)
        self._number = _NUMBER.search(path.name)
        self._shard_bytes = shard_bytes if self._number else None

    def _shard(self, number: int) -> Path:
        return (
            self.path.with_name((self._number[0] % number).join(self._pieces)) if self._number else self.path
        )

    def _existing(self) -> list[Path]:
        pattern = re.compile(r"\s*\d+".join(map(re.escape, self._pieces)))
        files = self.path.parent.iterdir() if self.path.parent.is_dir() else ()
        return sorted(file for file in files if pattern.fullmatch(file.name))

    def finished_file(self) -> Path | None:
        return self._shard(0) if self._shard(0).exists() else None

    def count(self) -> int:
        shards = WebDataset(self._existing())
        return sum(1 for shard in shards.shards() for _ in shards.read(shard))

    def is_taken(self) -> bool:
        return self.finished_file() is not None or (
            bool(self._existing()) and not (self.draft / "0").exists()
        )

    def finish(self, specs: Mapping[str, Spec], receipts: list[dict[str, Any]], classes: Any) -> None:
        shards = write_shards(self.draft, specs, self._batches(specs, receipts), self._shard_bytes)
        for shard in shards:
            _sync(shard)
        for old in self._existing():
            old.unlink()
        for number, shard in reversed(list(enumerate(shards))):
            shard.replace(self._shard(number))


def _sync(path: Path) -> None:
    """A power cut must not leave a whole-looking result whose data never reached the disk."""
    if os.name == "nt" and path.is_dir():  # Windows opens no folder, and flushes only what it may write
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
