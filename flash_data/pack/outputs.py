"""What finished parts become: a pack, a .beton file or tar shards. Each appears whole or not at all."""

from __future__ import annotations

import array
import bisect
import io
import json
import math
import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.codecs.stored import Spec, Stored
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, names_of
from flash_data.core.image import EncodedImage, turn_of
from flash_data.errors import DataError
from flash_data.pack import arrow_store, beton
from flash_data.pack.arrow_store import DRAFT, MANIFEST, PART_NAME, Groups, manifest_bytes
from flash_data.pack.fields import RGBImageField, as_json, as_numpy, field_for, png
from flash_data.pack.packed import Packed
from flash_data.sources.derived.split import key_in_group
from flash_data.sources.shards.counts import pax_headers
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.sources.tables import SUFFIXES
from flash_data.support.files import MARK, head_of, not_ours, restrict

_BATCH_BYTES = 16 << 20
_SCHEMA_BYTES = 1 << 20
_NUMBER = re.compile(r"%0?\d*d")
# Readers cut a name at its first dot, and pass over hidden files and folders such as __meta__.
_KEY = re.compile(r"(?!__)(\w[\w .()-]*/)*\w[\w ()-]*")
_OLD_KEY = "key.txt"
_NAME = re.compile(r"\w[\w.-]*")
_ANNOTATIONS = (*names_of("boxes"), *names_of("box_labels"), "iscrowd")
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


class Written(NamedTuple):
    """The finished parts. `access` has the permissions that the result may have at most."""

    specs: Mapping[str, Spec]
    receipts: list[dict[str, Any]]
    classes: Sequence[str | None] | None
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
    """A pack. `last` is the file that is put in place last, and `draft` the folder of the parts."""

    for_ffcv = False

    def __init__(self, path: Path) -> None:
        self.path, self.last, self.draft = path, path / MANIFEST, path / DRAFT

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

    def finish(self, written: Written) -> None:
        drafts = self._assemble(written)
        for draft in drafts.values():
            with open(draft, "rb+") as file:  # Windows flushes only what it may write
                os.fsync(file.fileno())  # or after a power cut it might look whole, and hold zeros
            restrict(draft, written.access)
        old = self.replaced_files()
        is_lone_file = old == list(drafts) == [self.last]  # which is replaced in one step
        if not is_lone_file:
            for path in old:
                path.unlink()
        for target in sorted(drafts, key=self.last.__eq__):
            drafts[target].replace(target)

    def _existing(self) -> list[Path]:
        """`last` comes first."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        return [self.path / name for name in sorted(names) if name == MANIFEST or PART_NAME.fullmatch(name)]

    def _is_ours(self, file: Path) -> bool:
        if file.name == MANIFEST:
            return f'"{arrow_store.FORMAT}"'.encode() in head_of(file)
        return arrow_store.CHECKSUMS.encode() in head_of(file, _SCHEMA_BYTES)

    def _assemble(self, written: Written) -> dict[Path, Path]:
        """Makes the result's files in the draft, and gives them by where they belong."""
        parts = [receipt["part"] for receipt in written.receipts]
        manifest = manifest_bytes(written.specs, parts, written.classes, written.groups)
        (self.draft / MANIFEST).write_bytes(manifest)
        return {self.path / name: self.draft / name for name in [MANIFEST, *(part["file"] for part in parts)]}

    def _batches(self, written: Written, *names: str) -> Iterator[dict[str, Stored]]:
        for receipt in written.receipts:  # a part at a time, so that its pages can leave memory
            manifest = json.loads(manifest_bytes(written.specs, [receipt["part"]]))
            reader = arrow_store.PackReader(str(self.draft), manifest, None, None, checksums=False)
            step = max(1, min(4096, _BATCH_BYTES // max(1, receipt["largest"])))
            for start in range(0, reader.count, step):
                rows = np.arange(start, min(reader.count, start + step))
                yield reader.take(rows, names or tuple(written.specs))


class BetonOutput(Output):
    for_ffcv = True

    def __init__(self, path: Path) -> None:
        self.path, self.last, self.draft = path, path, path.with_name(f"{path.name}.{DRAFT}")

    def is_taken(self) -> bool:
        if self.path.is_dir():
            raise FileExistsError(f"{self.path} is a folder. Choose another path.")
        return self.path.exists()

    def _existing(self) -> list[Path]:
        return [self.path] if os.path.lexists(self.path) else []

    def _is_ours(self, file: Path) -> bool:
        with suppress(DataError, OSError):
            return beton.BetonReader(str(file), None, None).note is not None
        return False

    def _assemble(self, written: Written) -> dict[Path, Path]:
        specs, receipts = written.specs, written.receipts
        largest = max((receipt["largest"] for receipt in receipts), default=0)
        page = beton.page_size(largest, sum(receipt["part"]["bytes"] for receipt in receipts), len(specs))
        count = sum(receipt["rows"] for receipt in receipts)
        note = {"groups": written.groups, "classes": written.classes}
        with open(self.draft / "whole", "wb") as file:
            beton.write_beton(file, specs, count, page, self._batches(written), note)
        return {self.path: self.draft / "whole"}


class ShardsOutput(Output):
    """One shard, or as many as it takes where the name has a place for a number, as in "train-%06d.tar"."""

    def __init__(self, path: Path, shard_bytes: int) -> None:
        self.path, self.draft = path, path.with_name(f"{path.name}.{DRAFT}")
        self.last = self._shard(0)
        self._shard_bytes = math.inf if self.last == path else shard_bytes

    def _shard(self, number: int) -> Path:
        return self.path.with_name(_NUMBER.sub(lambda place: place[0] % number, self.path.name, count=1))

    def count(self) -> int:
        shards = WebDataset(self._existing())
        return sum(1 for shard in shards.shards() for _ in shards.read(shard))

    def is_taken(self) -> bool:
        was_stopped_while_moving = (self.draft / "0").exists()
        return self.last.exists() or (bool(self._existing()) and not was_stopped_while_moving)

    def _existing(self) -> list[Path]:
        pattern = r"\s*\d+".join(map(re.escape, _NUMBER.split(self.path.name, maxsplit=1)))
        files = self.path.parent.iterdir() if self.path.parent.is_dir() else ()
        return sorted(file for file in files if re.fullmatch(pattern, file.name))

    def _is_ours(self, file: Path) -> bool:
        """By the name of its members' owner. A shard without members holds nothing to lose."""
        if file.is_file():
            with suppress(OSError, tarfile.TarError), tarfile.open(file, "r:") as tar:
                if (first := tar.next()) is not None:
                    return first.uname == MARK
        return head_of(file, tarfile.RECORDSIZE + 1) == bytes(tarfile.RECORDSIZE)

    def _assemble(self, written: Written) -> dict[Path, Path]:
        samples = self._members(written)
        members = next(samples, None)
        shards: dict[Path, Path] = {}
        while members is not None or not shards:
            draft = self.draft / str(len(shards))
            shards[self._shard(len(shards))] = draft
            note = pax_headers(None if members is None else written.classes)  # an empty shard is all zeros
            with tarfile.open(draft, "w", pax_headers=note) as tar:
                end = tar.offset + self._shard_bytes
                while members is not None and tar.offset < end:
                    for name, data in members.items():
                        member = tarfile.TarInfo(name)
                        member.size, member.uname = len(data), MARK
                        tar.addfile(member, io.BytesIO(data))
                    tar.members.clear()  # type: ignore[attr-defined]
                    members = next(samples, None)
        return shards

    def _members(self, written: Written) -> Iterator[dict[str, bytes]]:
        """Each sample's, laid out so that `fd.WebDataset` and the vision tasks find their parts."""
        specs, groups = written.specs, written.groups
        fields = {name: field_for(spec) for name, spec in specs.items()}
        number = 0
        keeps_keys = KEY not in specs or self._keeps_keys(written)
        for batch in self._batches(written):
            columns = {name: fields[name].from_stored(stored) for name, stored in batch.items()}
            for sample in Batch(columns, len(next(iter(columns.values())))):
                given = sample.pop(KEY, None)
                name = (keeps_keys and _plain(given)) or f"{number:09}"
                if groups is not None:
                    run = bisect.bisect_right(groups.starts, number) - 1
                    name = key_in_group(name, str(run) if groups.names is None else groups.names[run])
                try:
                    files = _files(specs, sample)
                except DataError as error:
                    error.sample = number
                    raise
                if not keeps_keys:
                    files.setdefault(_OLD_KEY, str(given).encode(errors="backslashreplace"))
                yield {f"{name}.{extension}": data for extension, data in files.items()}
                number += 1

    def _keeps_keys(self, written: Written) -> bool:
        """Whether each can name its sample. It is all or none, so that the samples have the same fields."""
        field, hashes = field_for(written.specs[KEY]), array.array("q")
        for batch in self._batches(written, KEY):
            keys = list(map(_plain, field.from_stored(batch[KEY])))
            if None in keys:
                return False
            hashes.extend(map(hash, keys))
        return len(np.unique(hashes)) == len(hashes)


def _plain(key: object) -> str | None:
    """What its members can be named by: "cats/7" for "cats/7.jpg"."""
    stem, _, extension = str(key).rpartition(".")
    name = stem if extension.lower() in images.IMAGE_EXTENSIONS else str(key)
    return name if key is not None and _KEY.fullmatch(name) else None


def _files(specs: Mapping[str, Spec], sample: dict[str, Any]) -> dict[str, bytes]:
    """Contents by extension. Numbers, text and boxes share one JSON file."""
    files: list[tuple[str, bytes]] = []
    shared: dict[str, Any] = {}
    label = "cls" if "cls" in sample else next((name for name in names_of("label") if name in sample), None)
    one_image = sum(spec.kind == "image" for spec in specs.values()) == 1
    for name, value in sample.items():
        kind = specs[name].kind
        if kind == "image":
            extension, data = _image_file(value)
            stem = "" if one_image else re.sub(r"(^|\.)(jpe?g|png|webp)$", "", name)
            files.append((f"{stem}.{extension}" if stem else extension, data))
        elif kind == "bytes":
            files.append((name, value))
        elif kind == "int" and name == label:
            files.append(("cls", b"%d" % value))
        elif kind in ("ndarray", "tensor") and name not in _ANNOTATIONS:
            files.append((name if _ends_in(name, "npy") else f"{name}.npy", _npy(value)))
        elif _ends_in(name, "txt") and isinstance(value, str):
            files.append((name, value.encode(errors="surrogateescape")))
        elif name.endswith(".json"):
            files.append((name, as_json(value)))
        else:
            shared[name] = value
    if shared:
        inner = shared.get("json")
        if len(shared) > 1 and isinstance(inner, dict) and not inner.keys() & shared.keys():
            shared = {**shared.pop("json"), **shared}
        files.append(("json", as_json(inner if list(shared) == ["json"] else shared)))
    names = [name.lower() for name, _ in files]
    if len(set(names)) < len(names) or not all(map(_NAME.fullmatch, names)):
        raise DataError(f"its fields would be the files {names}", fix="give them plain, distinct names")
    return dict(files)


def _ends_in(name: str, extension: str) -> bool:
    return name.rpartition(".")[2] == extension


def _image_file(image: Any) -> tuple[str, bytes]:
    if not isinstance(image, EncodedImage):
        return "png", png(Image.fromarray(image))
    data = bytes(image.data)
    # A shard has no place for what the source said, so the file must come out the same either way.
    if image.exif is not None and images.orientation(data) != 1:
        if not image.exif:
            data = images_pillow.without_orientation(data)
        elif images.is_jpeg(data):
            data = RGBImageField("jpg", jpeg_quality=95).to_value(image, 0)[1]
        elif images_pillow.bands(data).decoder is None:
            data = images_pillow.lossless_copy(data, turn_of(image))
    kind = "JPEG" if images.is_jpeg(data) else str(Image.open(io.BytesIO(data)).format)
    return _EXTENSIONS.get(kind, kind.lower()), data


def _npy(values: np.ndarray | torch.Tensor) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, as_numpy(values) if isinstance(values, torch.Tensor) else values, allow_pickle=False)
    return buffer.getvalue()
