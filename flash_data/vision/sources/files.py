"""The base of sources whose samples are image files below one folder."""

from __future__ import annotations

import copy
import hashlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from flash_data.codecs import images
from flash_data.codecs.text import decode_text
from flash_data.core.fields import KEY
from flash_data.core.image import EncodedImage, has_unclear_turn, shown, turn_of, unclear_turn
from flash_data.core.reader import IndexedReader, Location, Ref
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import basename, folder_of, identity, is_http, split_tail
from flash_data.sources.base import IndexedSource, IndexedSourceReader, Source
from flash_data.sources.dataset import run_starts, scattered_names
from flash_data.support.files import version_of

T = TypeVar("T")
_PARALLEL_DOWNLOADS = 8
# In a shard the rarer ones stay bytes, which users' own code may be decoding.
_RARER_EXTENSIONS = {"dib", "j2c", "j2k", "jpf", "jpx", "mpo", "pcx", "pnm", "qoi", "sgi", "tga"}
FILE_EXTENSIONS = images.IMAGE_EXTENSIONS | _RARER_EXTENSIONS
# Pillow reads some of these, and others with a plugin. They are samples, so that none is lost in silence.
_EXOTIC_EXTENSIONS = frozenset(
    {"apng", "dcm", "dds", "exr", "heic", "heif", "hif", "jfi", "jif", "jpc", "jxl", "pjp", "pjpeg", "psd"}
)
_RAW_EXTENSIONS = frozenset({"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"})
_UNUSUAL_EXTENSIONS = _EXOTIC_EXTENSIONS | _RAW_EXTENSIONS
_MOST_LABEL_BYTES = 16 << 20
_USUAL_BYTES = 64 << 10


class Names:
    """Strings in two flat buffers. Millions of objects would be copied, page by page, into forked workers."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [name.encode("utf-8", "surrogatepass") for name in names]
        self.text = b"".join(encoded)
        self._bounds = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def take(self, indices: np.ndarray) -> list[str]:
        spans = zip(self._bounds[indices].tolist(), self._bounds[indices + 1].tolist(), strict=True)
        return [self.text[start:end].decode("utf-8", "surrogatepass") for start, end in spans]

    def __iter__(self) -> Iterator[str]:
        return iter(self.take(np.arange(len(self))))

    def without_secrets(self) -> bytes:
        """The text, less the passwords and signatures of any URLs, which change while the files do not."""
        if b"://" not in self.text:
            return self.text
        plain = (name if remote.is_local(name) else identity(name).removesuffix("?") for name in self)
        return Names(plain).text


def _is_image_name(relative: str) -> bool:
    """Whether a path inside a folder names an image. Hidden files and folders never do."""
    hidden = relative.startswith((".", "__MACOSX/")) or "/." in relative or "/__MACOSX/" in relative
    return not hidden and relative.rpartition(".")[2].lower() in FILE_EXTENSIONS


def images_among(names: Iterable[str]) -> list[str]:
    """Also those of unusual kinds, unless a usual one of the same name lies beside them, as a copy does."""
    listed = list(names)
    usual = list(filter(_is_image_name, listed))
    if len(usual) == len(listed):
        return usual
    stems = {name.rpartition(".")[0] for name in usual}

    def is_unusual(name: str) -> bool:
        stem, _, extension = name.rpartition(".")
        return extension.lower() in _UNUSUAL_EXTENSIONS and stem not in stems

    return [name for name in listed if _is_image_name(name) or is_unusual(name)]


def without_slash(url: str) -> str:
    head, tail = split_tail(url)
    return head.rstrip("/") + tail


def lines_of(data: bytes, file: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = map(str.strip, decode_text(data, file=file).splitlines() if data.strip() else ())
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def read_lines(url: str) -> list[str]:
    return [line for _, line in lines_of(remote.read_bytes(url), remote.redact(url))]


def read_labels(url: str, limit: int = _MOST_LABEL_BYTES) -> bytes:
    """A file of one image's objects, which is refused before it is read whole if it is too large."""
    data = remote.read_bytes(url, _USUAL_BYTES)  # room for the limit would be slow to get for each file
    if len(data) == _USUAL_BYTES:
        data = remote.read_bytes(url, limit + 1)
    if len(data) > limit:
        cause = f"the file is larger than the limit of {limit >> 20} MiB"
        raise DataError(cause, file=remote.redact(url), fix="check that it is the right file, and shorten it")
    return data


def images_below(url: str, *, outputs: bool = True) -> list[str]:
    """Without `outputs`, subfolders such as runs and wandb are left out."""
    leave_out = () if outputs else tuple(f"{name}/" for name in patterns.OUTPUT_FOLDERS)
    return without_raw(images_among(patterns.files_below(url, leave_out=leave_out)), url)


def without_raw(names: list[str], folder: str) -> list[str]:
    """Refuses a camera's raw files. Pillow would read many as TIFF, and give their thumbnails."""
    for name in names:
        if name.rpartition(".")[2].lower() in _RAW_EXTENSIONS:
            raise DataError(
                f"{name!r} is a camera's raw file, which cannot be decoded",
                file=remote.redact(folder),
                fix="put a JPEG or PNG of the same name beside each such file, or move them out",
            )
    return names


def is_number(text: str) -> bool:
    """Whether it is all digits, and an int64 holds it."""
    return text.isascii() and text.isdigit() and len(text) < 19


def distinct_classes(classes: Sequence[str] | None) -> list[str] | None:
    if classes is not None and (isinstance(classes, str) or len(set(classes)) != len(classes)):
        raise ValueError("classes must be a list of different names.")
    return None if classes is None else list(classes)


class FileSource(IndexedSource):
    """Subclasses give `_names`, relative to `root`, on first use: the files may not exist before then."""

    _exif_of_format: bool | None = None  # True where the format's targets always lie on the upright photo

    def __init__(self, root: str | Path, exif: bool | None) -> None:
        url = os.fspath(root)
        place = remote.local_path(url) if url and remote.is_local(url) else url
        self.root = without_slash(place) or url  # "/" keeps its slash
        self.exif = exif

    @property
    def _names(self) -> Names:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _is_local(self) -> bool:
        return remote.is_local(self.root)

    def _url(self, name: str) -> str:
        if not self.root or (self._is_local and name.startswith("/")):
            return name
        return f"{self.root}/{name}" if self._is_local else remote.join(self.root, name)

    def _name(self, url: str) -> str:
        """The path below the root. An image elsewhere keeps its whole URL, which is no key as it is."""
        if self._is_local:
            return url.removeprefix(f"{self.root}/")
        (head, tail), (root, own_tail) = split_tail(url), split_tail(self.root)
        if tail != own_tail or not head.startswith(f"{root}/"):
            return url
        name = head.removeprefix(f"{root}/")
        return unquote(name) if is_http(url) else name

    def _read(self, indices: np.ndarray) -> tuple[list[str], list[EncodedImage]]:
        names = self._names.take(indices)
        exif = self._exif_of_format if self.exif is None else self.exif
        contents = self._contents([self._url(name) for name in names])
        return names, [EncodedImage(data, exif=exif) for data in contents]

    def _contents(self, urls: Sequence[str]) -> list[bytes]:
        return images.read_files(urls) if self._is_local else self._each(remote.read_bytes, urls)

    def _each(self, read: Callable[[str], T], urls: Iterable[str]) -> list[T]:
        if self._is_local:
            return list(map(read, urls))
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(read, urls))

    def _fit_to_targets(
        self, names: list[str], found: list[EncodedImage], stated: np.ndarray, has_targets: Sequence[bool]
    ) -> None:
        """Refuses an image of another size than its targets, or that may be turned otherwise than they are.

        Args:
            stated: [B, 2], the widths and heights that the targets were drawn on, where they are above 0.
        """
        sizes = self._sizes(found)
        is_stated = np.min(stated, axis=1) > 0
        for row in np.flatnonzero(list(map(has_unclear_turn, found))).tolist():
            # Some tools state the stored size and draw on the upright photo, so that size shows nothing.
            if is_stated[row] and tuple(stated[row]) != images.image_size(found[row].data):
                found[row].exif = True
            elif has_targets[row]:
                raise unclear_turn(remote.redact(self._url(names[row])))
            else:
                is_stated[row] = False
        differs = (sizes != stated).any(1) & is_stated
        if differs.any():
            row = int(differs.argmax())
            width, height = sizes[row]
            stated_width, stated_height = stated[row]
            fix = "use the original images, or correct the annotations"
            if (width, height) == (stated_height, stated_width) and images.orientation(found[row].data) > 4:
                fix = f"pass exif={not found[row].exif}"
            drawn_on = f"{stated_width} x {stated_height}"
            cause = f"the image is {width} x {height}, but its targets were drawn on one of {drawn_on}"
            raise DataError(cause, file=remote.redact(self._url(names[row])), fix=fix)

    def _fit_to_maps(
        self, names: list[str], found: list[EncodedImage], maps: Sequence[EncodedImage | np.ndarray]
    ) -> None:
        """The same for label maps. One with an EXIF orientation of its own is turned if its image is."""
        stated = np.zeros((len(maps), 2), np.int64)
        for row, (image, label_map) in enumerate(zip(found, maps, strict=True)):
            if isinstance(label_map, EncodedImage):
                label_map.exif = image.exif
                if has_unclear_turn(label_map) and turn_of(label_map) != turn_of(image):
                    raise unclear_turn(remote.redact(self._url(names[row])))
                stated[row] = images.image_size(shown(label_map))
            elif label_map.ndim == 2:
                stated[row] = label_map.shape[::-1]
        self._fit_to_targets(names, found, stated, [True] * len(maps))
        for image, label_map in zip(found, maps, strict=True):
            if isinstance(label_map, EncodedImage):
                label_map.exif = image.exif  # which the size may just have settled

    @staticmethod
    def _sizes(found: list[EncodedImage]) -> np.ndarray:
        return images.sizes(list(map(shown, found)))

    def _with_exif(self, exif: bool) -> Source:
        """The targets depend on it, so no map could say it afterwards."""
        told = copy.copy(self)
        told.exif = exif if self.exif is None else self.exif
        return told

    @cached_property
    def _image_ids(self) -> np.ndarray:
        """The files' own numbers, if each has another as its name. Otherwise their positions."""
        stems = [posixpath.splitext(basename(name))[0] for name in self._names]
        if all(map(is_number, stems)):
            numbers = np.array(list(map(int, stems)))
            if len(np.unique(numbers)) == len(numbers):
                return numbers
        return np.arange(len(stems))

    def _numbered(
        self, positions: np.ndarray, names: list[str], found: list[EncodedImage]
    ) -> list[dict[str, Any]]:
        """Samples without their targets, for formats that have no image ids."""
        rows = zip(found, self._image_ids[positions].tolist(), map(remote.redact, names), strict=True)
        return [{"image": image, "image_id": image_id, KEY: name} for image, image_id, name in rows]

    def _positions(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        positions = np.asarray(indices, np.int64)
        return np.where(positions < 0, positions + len(self), positions)

    def _other_files(self) -> Iterable[str]:
        """The URLs of each image's own annotation."""
        return ()

    def _shared_files(self) -> Iterable[str]:
        """The URLs of the files that annotate or name all images."""
        return ()

    def _labels(self) -> np.ndarray | None:
        return None

    def _copies(self) -> np.ndarray | None:
        """A number for each sample's file, if some come twice. `split` keeps those together."""
        return None

    def _settings(self) -> tuple[Any, ...]:
        """What else decides the samples' values, beside the image files."""
        return ()

    def make_reader(self) -> IndexedReader:
        return _FileReader(self)


class _FileReader(IndexedSourceReader[FileSource]):
    def locate(self, ref: Ref) -> Location:
        name = self.source._names.take(np.array([ref]))[0]
        return remote.redact(self.source._url(name)), remote.redact(name)

    def labels(self) -> np.ndarray | None:
        own = super().labels()
        return self.source._labels() if own is None else own

    def groups(self) -> np.ndarray | None:
        copies = self.source._copies()
        return None if copies is None else run_starts(copies)

    def group_keys(self) -> Sequence[str] | None:
        copies = self.source._copies()
        return None if copies is None else scattered_names(copies)

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(self.source._names.without_secrets(), digest_size=8)
        return f"{len(self)} images {digest.hexdigest()}"

    def cache_key(self) -> object:
        """Changes when any file's name, size or time does."""
        source = self.source
        digest = hashlib.blake2b(source._names.without_secrets(), digest_size=16)
        urls = chain(map(source._url, source._names), source._other_files())
        for version in map(version_of, urls) if source._is_local else _remote_versions(list(urls)):
            digest.update(repr(version).encode())
        return type(source), remote.redact(source.root), source.exif, digest.hexdigest(), source._settings()


def annotation_files(source: object) -> Iterator[str]:
    """The files beside the images that a source reads, if it is a FileSource."""
    if isinstance(source, FileSource):
        yield from source._shared_files()
        yield from source._other_files()


def would_list(source: object, file: Path) -> bool:
    """Whether a new image there would lie among a source's own, or beside its class folders."""
    if not isinstance(source, FileSource) or not source._is_local:
        return False
    folder = remote.local_path(file.parent)
    own = (posixpath.dirname(source._url(name)) for name in source._names)
    return folder in own or (folder == source.root and type(source).__name__ == "ImageFolder")


def _remote_versions(urls: list[str]) -> Iterator[Any]:
    """A store's listing has the versions of a whole folder. A web server must be asked for each file."""
    for folder in sorted({folder_of(url) for url in urls if not is_http(url)}):
        if remote.exists(folder):
            yield from (file.info for file in patterns.list_folder(folder)[0])
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        yield from pool.map(_web_version, filter(is_http, urls))


def _web_version(url: str) -> Any:
    try:
        return remote.stat(url)
    except Unavailable as error:
        if error.status not in (403, 404, 410):
            raise
        return None
