"""What finished parts become: a pack, a .beton file or tar shards. Each appears whole or not at all."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.stored import Spec, Stored
from flash_data.errors import DataError
from flash_data.pack import beton
from flash_data.pack.arrow_store import (
    CHECKSUMS,
    DRAFT,
    FORMAT,
    MANIFEST,
    PART_NAME,
    Groups,
    PackReader,
    manifest_bytes,
)
from flash_data.pack.packed import Packed
from flash_data.pack.tar_shards import is_our_shard, write_shards
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.sources.tables import SUFFIXES
from flash_data.support.files import head_of, not_ours, restrict

_BATCH_BYTES = 16 << 20
_SCHEMA_BYTES = 1 << 20
_NUMBER = re.compile(r"%0?\d*d")


class Written(NamedTuple):
    """The finished parts. `access` has the permissions that the result may have at most."""

    specs: Mapping[str, Spec]
    receipts: list[dict[str, Any]]
    classes: list[str | None] | None
    groups: Groups | None
    access: int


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

    def replaced_files(self) -> list[Path]:
        """What is there under the names that the result takes. Raises if we have not written it all."""
        files = self._existing()
        for file in files:
            if not self._is_ours(file) and os.path.lexists(file):  # another rank may just have removed it
                raise not_ours(file)
        return files

    def _existing(self) -> list[Path]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return [self.path / name for name in sorted(names) if name == MANIFEST or PART_NAME.fullmatch(name)]

    def _is_ours(self, file: Path) -> bool:
        if file.name == MANIFEST:
            return f'"{FORMAT}"'.encode() in head_of(file)
        return CHECKSUMS.encode() in head_of(file, _SCHEMA_BYTES)

    def finish(self, written: Written) -> None:
        parts = [receipt["part"] for receipt in written.receipts]
        (self.draft / MANIFEST).write_bytes(
            manifest_bytes(written.specs, parts, written.classes, written.groups)
        )
        for old in self.replaced_files():  # the manifest first
            old.unlink()
        for name in [*(part["file"] for part in parts), MANIFEST]:
            restrict(self.draft / name, written.access)
            (self.draft / name).rename(self.path / name)

    def _batches(self, written: Written) -> Iterator[dict[str, Stored]]:
        specs = written.specs
        for receipt in written.receipts:  # a part at a time, so that its pages can leave memory
            manifest = json.loads(manifest_bytes(specs, [receipt["part"]]))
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

    def _existing(self) -> list[Path]:
        return [self.path] if os.path.lexists(self.path) else []

    def _is_ours(self, file: Path) -> bool:
        try:
            return beton.BetonReader(str(file), None, None).note is not None
        except (DataError, OSError):
            return False

    def finish(self, written: Written) -> None:
        specs, receipts = written.specs, written.receipts
        largest = max((receipt["largest"] for receipt in receipts), default=0)
        page = beton.page_size(largest, sum(receipt["part"]["bytes"] for receipt in receipts), len(specs))
        count = sum(receipt["rows"] for receipt in receipts)
        with open(self.draft / "whole", "wb") as file:
            note = {"groups": written.groups, "classes": written.classes}
            beton.write_beton(file, specs, count, page, self._batches(written), note)
        _sync(self.draft / "whole")
        restrict(self.draft / "whole", written.access)
        self.replaced_files()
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
        if self._number is None:
            return self.path
        return self.path.with_name((self._number[0] % number).join(self._pieces))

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
        was_stopped_while_moving = (self.draft / "0").exists()  # the first shard is moved last
        return self._shard(0).exists() or (bool(self._existing()) and not was_stopped_while_moving)

    def _is_ours(self, file: Path) -> bool:
        return is_our_shard(file)

    def finish(self, written: Written) -> None:
        shards = write_shards(
            self.draft,
            written.specs,
            self._batches(written),
            self._shard_bytes,
            written.groups,
            written.classes,
        )
        for shard in shards:
            _sync(shard)
            restrict(shard, written.access)
        for old in self.replaced_files():
            old.unlink()
        for number, shard in reversed(list(enumerate(shards))):
            shard.replace(self._shard(number))


def _sync(path: Path) -> None:
    """A power cut must not leave a whole-looking result whose data never reached the disk."""
    with open(path, "rb+") as file:  # Windows flushes only what it may write
        os.fsync(file.fileno())
