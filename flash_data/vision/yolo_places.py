"""Where the files of a YOLO data set lie, as its tools and their users put them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.vision.yolo_files import read_lines

_CLASS_LISTS = ("classes.txt", "labels/classes.txt", "obj.names")
_MOST_LEVELS = 3
_MOST_YAML_FILES = 8
_HEAD_BYTES = 1 << 20
_KEYS = [
    re.compile(rb"^\W{0,4}%s\W?\s*:" % key, re.MULTILINE) for key in (b"names", b"(train|val|valid|test)")
]


def labels_of(image: str) -> str:
    """The last folder "images" becomes "labels". Without one, the text file lies beside its image."""
    above, found, below = image.rpartition("/images/")
    return posixpath.splitext(f"{above}/labels/{below}" if found else image)[0] + ".txt"


def is_description(url: str) -> bool:
    if not url.lower().endswith((".yaml", ".yml")):
        return False
    head = remote.read_bytes(url, _HEAD_BYTES).replace(b"\0", b"").replace(b"\r", b"\n")
    return all(key.search(head) for key in _KEYS)


def description_in(folder: str, files: list[str] | None = None) -> str | None:
    """The folder's data.yaml, or else its only other description. `files` are its own, if known."""
    if remote.exists(usual := f"{folder}/data.yaml") and is_description(usual):
        return usual
    files = [file.url for file in patterns.list_folder(folder)[0]] if files is None else files
    found = list(
        filter(is_description, [url for url in files if url.endswith((".yaml", ".yml"))][:_MOST_YAML_FILES])
    )
    if len(found) > 1:
        cause = f"it has several YOLO descriptions ({', '.join(map(posixpath.basename, found))})"
        raise DataError(cause, file=remote.redact(folder), fix="give one of them to fd.vision.Yolo")
    return found[0] if found else None


def _folders_above(folder: str) -> Iterator[str]:
    """Up to the data set's root, which is at most two above the last folder "images"."""
    above, found, _ = f"{folder}/".rpartition("/images/")
    last = posixpath.dirname(above if found else folder)
    for _ in range(_MOST_LEVELS):
        folder = posixpath.dirname(folder)
        if len(folder) < len(last) or folder.endswith(("/", ":")):
            return
        yield folder


def description_near(folder: str) -> str | None:
    """For a folder of images, a data.yaml need not name any split."""
    for place in (folder, *_folders_above(folder)):
        if url := f"{place}/data.yaml" if remote.exists(f"{place}/data.yaml") else description_in(place):
            return url
    return None


def class_list_near(folder: str) -> list[str] | None:
    """As labelImg, Label Studio and Darknet write it."""
    places = (folder, posixpath.dirname(labels_of(f"{folder}/any")), *_folders_above(folder))
    urls = (f"{place}/{name}" for place in places for name in _CLASS_LISTS)
    return next((read_lines(url) or None for url in urls if remote.exists(url)), None)


def resolved(written: str, file: str, root: str) -> str:
    """What a path in `file` means. It may be relative to `root`, or be from the machine that wrote it."""
    folder, written, root = posixpath.dirname(file), written.replace("\\", "/"), root.replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".")]
    base = root if "://" in root else posixpath.join(folder, root)
    # Roboflow writes ../train/images for a folder beside the file.
    places = [f"{folder}/{'/'.join(parts[1:])}"] if parts[:1] == [".."] else []
    places += [posixpath.join(base, written), posixpath.join(folder, written)]
    if re.match(r"/|\w:/|data/", written):
        places += [f"{folder}/{'/'.join(parts[start:])}" for start in range(1, len(parts) - 1)]
    for place in places:
        scheme, mark, path = place.rpartition("://")
        place = scheme + mark + posixpath.normpath(path)
        # A remote description must not lead to this machine's files, nor a local one to a server.
        if remote.is_local(place) == remote.is_local(folder) and remote.exists(place):
            return place
    raise DataError(
        f"it names {written!r:.200}, which is not there",
        file=remote.redact(file),
        fix="correct the path, or fetch the data; a `download` script is never run",
    )
