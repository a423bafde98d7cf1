"""`TFRecord`: files of `tf.train.Example` records.

A record is its length in 8 bytes, their checksum, the Example, and its checksum. A file has nothing else.
"""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flash_data.codecs.text import decode_text, parse_json
from flash_data.core.image import EncodedImage
from flash_data.core.info import Info
from flash_data.core.reader import Shard
from flash_data.errors import DataError, Unskippable
from flash_data.io import patterns
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import basename, folder_of, join, redact
from flash_data.sources.paths import Probe
from flash_data.sources.shards.records import COMPANION_NAME, FilePart, RecordFiles, find_shards, take
from flash_data.sources.shards.tf_messages import features_of, message_class, parse_label_map
from flash_data.sources.shards.tf_objects import objects_in
from flash_data.sources.split_names import several_splits
from flash_data.support.optional import require

_HEADER, _FOOTER = 12, 4
_GLANCE_BYTES = 4 << 10
_BEGINNING = _HEADER + 1  # with the Example's first byte
# The upper half of a length, a checksum, and the tag with which an Example starts.
_LIKELY_HEADER = re.compile(rb"\0(?=\0\0\0....\n)", re.DOTALL)
_NUMBERED = re.compile(r"(.*[-_.])?(\d{1,6})[-_]of[-_](\d{1,6})(?!\d)")
_OF_TFDS = re.compile(r".*?-(\w+)\.tfrecord-(\d{1,6})-of-(\d{1,6})")
_LABEL_MAP = re.compile(r"(.*?)[-_.]?label[-_]?map.*\.pbtxt", re.IGNORECASE)
_NAMED_BY_TFDS = ("bobjects-label", "objects-label", "objects-type", "panoptic_objects-label")
_MASKS = ("segmentation_mask", "image/segmentation/class/encoded")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"RIFF", b"II*\0", b"MM\0*")
_AGAIN = "copy or write the file again"


class TFRecord(RecordFiles):
    """Samples from TFRecord files of `tf.train.Example`, compressed or not. TensorFlow is not needed.

    A sample is a dict of its features, `__key__` and `__url__`. Numbers are flat int64 or float32 arrays,
    and bytes are one value or a list. The usual keys of ImageNet, TFDS and the Object Detection API also give
    an `EncodedImage`, an int `label`, a `mask`, and `boxes` in pixels with their `labels`.

    Args:
        urls: A path or URL, a folder with one split, a glob, a brace pattern, or a list of those.
        length: The number of samples. By default it comes from TFDS's `dataset_info.json`, or stays unknown.
        classes: Class names by label. By default those of a `label_map.pbtxt` or of TFDS's own files.
        first_label: The stored label that is to be class 0. By default 1 for ImageNet's classic files, which
            have `image/class/synset`, and otherwise 0.
        masks: Add "masks", uint8 [n, H, W], from the objects' own masks.
        exif: False keeps the stored pixels. By default a photo is upright, as its EXIF orientation says, but
            a turned one with boxes or a label map is refused until True or False says which they lie on.
        storage_options: As `WebDataset` takes them.
        shard_cache: A folder that keeps copies of remote files. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.

    Raises:
        DataError: There is no such file, or a folder holds several splits, or a numbered file is missing.
    """

    can_cut = on_threads = True
    # As in a source that an earlier release pickled.
    _masks = False
    _ids: Mapping[bytes, int] = {}

    def __init__(
        self,
        urls: str | Sequence[str | Path] | Path,
        *,
        length: int | None = None,
        classes: Sequence[str] | None = None,
        first_label: int | None = None,
        masks: bool = False,
        exif: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        shard_cache: str | Path | None = None,
        shard_cache_bytes: int | None = None,
    ) -> None:
        message_class("Example"), _crc32c()
        self._first_label, self._masks, self._exif = first_label, masks, exif
        files, names = _files(urls, storage_options), None
        if len({folder_of(file.name).partition("?")[0] for file in files}) == 1:
            folder = Probe(join(folder_of(files[0].name), ""), storage_options=storage_options)
            tfds: list[Any] = [_OF_TFDS.fullmatch(basename(file.name)) for file in files]
            if None not in tfds and folder.has("dataset_info.json"):
                if length is None and (counts := _stated_counts(folder, tfds)):
                    files = [replace(file, samples=count) for file, count in zip(files, counts, strict=True)]
                names = _classes_of_tfds(folder)
            elif classes is None and (url := _label_map(folder, basename(files[0].name))):
                names, self._ids = parse_label_map(folder.read(url), redact(url))
        if classes is None and names:
            classes = names[first_label or 0 :]
        super().__init__(
            files,
            length=length,
            classes=classes,
            storage_options=storage_options,
            shard_cache=shard_cache,
            shard_cache_bytes=shard_cache_bytes,
        )

    def make_info(self) -> Info:
        return Info(classes=self.classes, roles={"image/encoded": "image"})

    def compression(self, number: int, head: bytes) -> str | None:
        if _is_header(head):  # a length may look like any compression's first bytes
            return None
        return "zlib" if _is_zlib(head) else super().compression(number, head)

    def record_sizes(self, file: BinaryIO, part: FilePart) -> Iterator[int]:
        while _is_header(header := file.read(_HEADER)):
            size = int.from_bytes(header[:8], "little") + _FOOTER
            start = file.read(min(size, _GLANCE_BYTES))
            # A cut would land on the records inside, so the file counts as one record.
            yield size if _find_header(start) is None else part.size or size
            file.seek(size - len(start), io.SEEK_CUR)

    def records(self, file: BinaryIO, part: FilePart) -> Iterator[tuple[int, bytes]]:
        """A part has the records from the first that `_first_record` finds in it, up to the next part's."""
        low, high = ((part.size or 0) * bound // part.parts for bound in (part.part, part.part + 1))
        ends_early = part.part + 1 < part.parts
        part.read_to(high + _BEGINNING)
        at = part.start
        if at is None:
            at = _first_record(file, low, high) if part.part else 0
        if at is None:
            return
        file.seek(at)
        while header := file.read(_HEADER):
            if not _is_header(header):
                cause = "the file is cut short" if len(header) < _HEADER else "there is no record"
                fix = f"{_AGAIN}; if its records hold TFRecord files themselves, compress it"
                raise DataError(f"{cause} at byte {at}", fix=fix if part.parts > 1 else _AGAIN)
            size = int.from_bytes(header[:8], "little") + _FOOTER
            data = b""
            end = at + _HEADER + size
            if ends_early and at >= high and (data := file.read(1)) == b"\n":
                return
            if is_last := ends_early and end > high:
                part.read_to(end + _BEGINNING)
            data += take(file, size - len(data))
            if len(data) < size:
                raise DataError(f"the file is cut short in the record at byte {at}", fix=_AGAIN)
            if is_last and _find_header(data, max(0, high - at - _HEADER)) is not None:
                raise Unskippable(
                    f"the record at byte {at} holds records itself, which a cut would take for samples",
                    fix="compress the files, so that each is read from its start",
                )
            yield at, data
            at = end

    def _with_exif(self, exif: bool) -> TFRecord:
        """The boxes depend on it, so no map could say it afterwards."""
        told = copy.copy(self)
        told._exif = exif if self._exif is None else self._exif
        return told

    def parse(self, data: bytes, number: int) -> dict[str, Any]:
        payload = data[:-_FOOTER]
        if _checksum(payload) != data[-_FOOTER:]:
            raise DataError("the record does not match its checksum", fix=_AGAIN)
        sample = features_of(payload)
        for name in ("image", "image/encoded", *_MASKS):
            if type(value := sample.get(name)) is bytes and value.startswith(_IMAGE_STARTS):
                sample[name] = EncodedImage(value, exif=self._exif)
                if name in _MASKS:
                    sample.setdefault("mask", sample[name])
        first = int("image/class/synset" in sample) if self._first_label is None else self._first_label
        label = sample.get("label", sample.get("image/class/label"))
        if isinstance(label, np.ndarray) and label.shape == (1,) and label.dtype == np.int64:
            if 0 <= label[0] < first:
                raise DataError(f"its label is {label[0]}, not {first} or more", fix="pass first_label=0")
            sample["label"] = max(label.item() - first, min(label.item(), -1))  # "no label" stays negative
        sample |= objects_in(sample, self._first_label or 0, self._ids, self._masks)
        return sample


def looks_like_tfrecord(head: bytes) -> bool:
    with contextlib.suppress(zlib.error):
        return _begins_as_example(head) or _begins_as_example(zlib.decompressobj(47).decompress(head, 16))
    return False


def _begins_as_example(head: bytes) -> bool:
    """Without the extra's checksum: the length, and then a message whose one field is about as long."""
    return len(head) > 13 and bool(_LIKELY_HEADER.match(head, 4)) and 2 <= (head[0] - head[13]) % 128 <= 6


@functools.cache
def _crc32c() -> Any:
    return require("google_crc32c", "tfrecord").value


def _checksum(data: bytes) -> bytes:
    crc = _crc32c()(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _is_header(data: bytes) -> bool:
    return data[4:8] == b"\0\0\0\0" and _checksum(data[:8]) == data[8:_HEADER]


def _is_zlib(head: bytes) -> bool:
    return len(head) > 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0


def _find_header(data: bytes, start: int = 0) -> int | None:
    """Where the first Example begins. A header's checksum tells it from other data."""
    places = (likely.start() - 4 for likely in _LIKELY_HEADER.finditer(data, start + 4))
    return next((at for at in places if _is_header(data[at : at + _HEADER])), None)


def _first_record(file: Any, low: int, high: int) -> int | None:
    """The first Example between these bytes. It stays in the file's buffer, and is not downloaded again."""
    file.seek(low)
    data = b""
    while low < high and (more := file.peek(1)):
        data += more
        if (at := _find_header(data)) is not None:
            return low + at if low + at < high else None
        file.seek(len(more), io.SEEK_CUR)
        low, data = low + max(0, len(data) - _HEADER), data[-_HEADER:]
    return None


def _files(urls: patterns.Urls, options: dict[str, Any] | None) -> list[Shard]:
    """Without the other files that a glob or a folder brings along."""
    files: list[Shard] = []
    listed: list[_Numbered] = []
    for own, given in find_shards(urls, options, _records_among, "TFRecord files"):
        files += (Shard(file.url, file.info.size) for file in own)
        pattern = "*" if own[0].found_by == "folder" else basename(given)
        for file in own:
            if file.found_by != "name" and (name := _NUMBERED.match(basename(file.url))):
                listed.append(_Numbered(file.url, name, pattern))
    _check_sets(listed)
    return files


def _records_among(files: list[patterns.File]) -> list[patterns.File]:
    """In a folder, each numbered set is a split, since TFDS's splits may have any name."""
    own = [file for file in files if not COMPANION_NAME.search(basename(file.url))]
    names = (_NUMBERED.match(basename(file.url)) for file in own if file.found_by == "folder")
    if len(starts := {name[1] or "" for name in names if name}) > 1:
        raise several_splits([f"{start}[0-9]*" for start in starts], folder_of(own[0].url))
    return own


class _Numbered(NamedTuple):
    """A file whose name says which others there are, as "a-1-of-4" does, and the pattern that found it."""

    url: str
    name: re.Match[str]
    pattern: str


def _check_sets(listed: list[_Numbered]) -> None:
    sets = defaultdict(list)
    for file in listed:
        sets[file.name[1]].append(file)
    for files in sets.values():
        # One set may be spread over several folders, or each folder may have its own.
        is_one = len({int(file.name[2]) for file in files}) == len(files)
        folders = defaultdict(list)
        for file in files:
            folders[None if is_one else folder_of(file.url)].append(file)
        for own in folders.values():
            _check_set(own)


def _check_set(files: list[_Numbered]) -> None:
    url, name, _ = files[0]
    total = int(name[3])
    present: dict[int, str] = {}
    choose = "give a list or a brace pattern of the files to read"
    for file in files:
        first_seen = present.setdefault(int(file.name[2]), file.url)
        if first_seen != file.url or int(file.name[3]) != total:
            other = basename(url if first_seen == file.url else first_seen)
            cause = f"it may hold the same samples as {other}"
            raise DataError(cause, file=redact(file.url), fix=f"remove one of the two, or {choose}")
    globs = {file.pattern for file in files}
    first = int(total in present)
    for number in range(first, first + total):
        wanted = f"{name[1] or ''}{number:0{len(name[2])}}{name.string[name.end(2) :]}"
        if number not in present and any(fnmatch.fnmatchcase(wanted, glob) for glob in globs):
            raise DataError(
                f"it is missing: the names say that there are {total} files, and {len(present)} are here",
                file=redact(join(folder_of(url), wanted)),
                fix=f"copy it here, or {choose}",
            )


def _classes_of_tfds(folder: Probe) -> list[str] | None:
    """None if the images have other classes than their objects, since a Task may be after either."""
    of_objects = next((name for name in _NAMED_BY_TFDS if folder.has(f"{name}.labels.txt")), "label")
    files = filter(folder.has, {"label.labels.txt", f"{of_objects}.labels.txt"})
    texts = {decode_text(folder.read(url), file=redact(url)) for url in map(folder.url_of, files)}
    return texts.pop().splitlines() if len(texts) == 1 else None


def _label_map(folder: Probe, data_file: str) -> str | None:
    """The folder's only one, or else the one that is named after the data, as Roboflow's is."""
    try:
        maps = {url: name[1] for url in folder.files if (name := _LABEL_MAP.fullmatch(basename(url)))}
    except Unavailable:  # not every server lists its folders
        return None
    own = [url for url, start in maps.items() if len(maps) == 1 or (start and data_file.startswith(start))]
    return own[0] if len(own) == 1 else None


def _stated_counts(folder: Probe, names: list[re.Match[str]]) -> list[int] | None:
    """None for the data sets of early versions of TFDS, which state no count for each file."""
    url = folder.url_of("dataset_info.json")
    data = folder.read(url)
    try:
        lengths = {split["name"]: split.get("shardLengths") for split in parse_json(data)["splits"]}
        if not all(lengths[name[1]] for name in names):
            return None
        counts = [int(lengths[name[1]][int(name[2])]) for name in names]
        same_files = all(len(lengths[name[1]]) == int(name[3]) for name in names)
        if same_files and all(0 <= count < 1 << 40 for count in counts):
            return counts
        cause = "it states other numbers of files or samples"
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, DataError) as error:
        cause = getattr(error, "cause", f"{type(error).__name__}: {error}")
    raise DataError(
        f"it does not describe {names[0].string} ({cause})",
        file=redact(url),
        fix="copy it again with its data set, remove it, or pass length=",
    )
