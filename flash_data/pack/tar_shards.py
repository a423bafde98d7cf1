"""Samples as webdataset shards, laid out so that `fd.WebDataset` and the vision tasks find their parts."""

from __future__ import annotations

import bisect
import io
import math
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images
from flash_data.codecs.stored import Spec, Stored
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.pack.arrow_store import Groups
from flash_data.pack.fields import RGBImageField, as_json, field_for, has_numpy_type, png
from flash_data.sources.derived.split import key_in_group
from flash_data.sources.shards.counts import pax_headers
from flash_data.support.files import MARK, head_of

_KEY = re.compile(r"\w[\w-]*(/\w[\w-]*)*")
_NAME = re.compile(r"\w[\w.-]*")
_ANNOTATIONS = ("boxes", "labels", "iscrowd")
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def is_our_shard(path: Path) -> bool:
    """By the name of its members' owner. A shard without members holds nothing to lose."""
    if path.is_file():
        with suppress(OSError, tarfile.TarError), tarfile.open(path, "r:") as tar:
            if (first := tar.next()) is not None:
                return first.uname == MARK
    return head_of(path, tarfile.RECORDSIZE + 1) == bytes(tarfile.RECORDSIZE)


def write_shards(
    folder: Path,
    specs: Mapping[str, Spec],
    batches: Iterable[dict[str, Stored]],
    shard_bytes: int | None,
    groups: Groups | None,
    classes: list[str | None] | None,
) -> list[Path]:
    """The shards are files in `folder`, named 0, 1 and so on."""
    samples = _members(specs, batches, groups)
    shards: list[Path] = []
    members = next(samples, None)
    while members is not None or not shards:
        shards.append(folder / str(len(shards)))
        note = pax_headers(None if members is None else classes)  # an empty shard is all zeros
        with tarfile.open(shards[-1], "w", pax_headers=note) as tar:
            end = math.inf if shard_bytes is None else tar.offset + shard_bytes
            while members is not None and tar.offset < end:
                for name, data in members.items():
                    member = tarfile.TarInfo(name)
                    member.size, member.uname = len(data), MARK
                    tar.addfile(member, io.BytesIO(data))
                tar.members.clear()  # type: ignore[attr-defined]
                members = next(samples, None)
    return shards


def _members(
    specs: Mapping[str, Spec], batches: Iterable[dict[str, Stored]], groups: Groups | None
) -> Iterator[dict[str, bytes]]:
    fields = {name: field_for(spec) for name, spec in specs.items()}
    number, previous = 0, None
    for batch in batches:
        columns = {name: fields[name].from_stored(stored) for name, stored in batch.items()}
        for sample in Batch(columns, len(next(iter(columns.values())))):
            key = sample.pop(KEY, None)
            if not isinstance(key, str) or not _KEY.fullmatch(key) or key == previous:
                key = f"{number:09}" if f"{number:09}" != previous else f"{number:09}_"
            name = key
            if groups is not None:
                run = bisect.bisect_right(groups.starts, number) - 1
                name = key_in_group(key, str(run) if groups.names is None else groups.names[run])
            try:
                yield {f"{name}.{extension}": data for extension, data in _files(specs, sample).items()}
            except DataError as error:
                error.sample = number
                raise
            number, previous = number + 1, key


def _files(specs: Mapping[str, Spec], sample: dict[str, Any]) -> dict[str, bytes]:
    """Contents by extension. Numbers, text and boxes share one JSON file."""
    files: list[tuple[str, bytes]] = []
    shared: dict[str, Any] = {}
    one_image = sum(spec.kind == "image" for spec in specs.values()) == 1
    for name, value in sample.items():
        kind = specs[name].kind
        if kind == "image":
            extension, data = _image_file(value)
            stem = "" if one_image else re.sub(r"(^|\.)(jpe?g|png|webp)$", "", name)
            files.append((f"{stem}.{extension}" if stem else extension, data))
        elif kind == "bytes":
            files.append((name, value))
        elif kind == "int" and (name == "cls" or (name == "label" and "cls" not in sample)):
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
    if image.exif and images.upright(data) is not data:  # shards are read without turning
        return "jpg", RGBImageField("jpg", jpeg_quality=95).to_value(image, 0)[1]
    kind = "JPEG" if data.startswith(b"\xff\xd8") else str(Image.open(io.BytesIO(data)).format)
    return _EXTENSIONS.get(kind, kind.lower()), data


def _npy(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = (array if has_numpy_type(array.dtype) else array.float()).numpy()
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
