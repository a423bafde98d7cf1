"""Where the files of a YOLO data set lie, as its tools and their users put them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, is_http, split_tail
from flash_data.vision.yolo_files import read_lines

_CLASS_LISTS = ("classes.txt", "labels/classes.txt", "obj.names")
_MOST_LEVELS = 3
_LONGEST_PATH = 4096
_MOST_YAML_FILES = 8
_HEAD_BYTES = 1 << 20
_KEYS = [
    re.compile(rb"^\W{0,4}%s\W?\s*:" % key, re.MULTILINE) for key in (b"names", b"(train|val|valid|test)")
]


def without_slash(url: str) -> str:
    head, tail = split_tail(url)
    return head.rstrip("/") + tail


def folder_of(url: str) -> str:
    """A query, which may be what grants access, stays at the end. So it does in all that follows."""
    head, tail = split_tail(url)
    scheme, mark, path = head.rpartition("://")
    return scheme + mark + posixpath.dirname(path) + tail


def labels_of(image: str) -> str:
    """The last folder "images" becomes "labels". Without one, the text file lies beside its image."""
    head, tail = split_tail(image)
    above, found, below = head.rpartition("/images/")
    return posixpath.splitext(f"{above}/labels/{below}" if found else head)[0] + ".txt" + tail


def is_yaml(url: str) -> bool:
    return basename(url).lower().endswith((".yaml", ".yml"))


def is_description(url: str) -> bool:
    if not is_yaml(url):
        return False
    head = remote.read_bytes(url, _HEAD_BYTES).replace(b"\0", b"").replace(b"\r", b"\n")
    return all(key.search(head) for key in _KEYS)


def description_in(folder: str, files: list[str] | None = None) -> str | None:
    """The folder's data.yaml, or else its only other description. `files` are its own, if known."""
    if remote.exists(usual := remote.join(folder, "data.yaml")) and is_description(usual):
        return usual
    files = [file.url for file in patterns.list_folder(folder)[0]] if files is None else files
    found = list(filter(is_description, list(filter(is_yaml, files))[:_MOST_YAML_FILES]))
    if len(found) > 1:
        cause = f"it has several YOLO descriptions ({', '.join(map(basename, found))})"
        raise DataError(cause, file=remote.redact(folder), fix="give one of them to fd.vision.Yolo")
    return found[0] if found else None


def _folders_above(folder: str) -> Iterator[str]:
    """Up to the data set's root, which is at most two above the last folder "images"."""
    folder, tail = split_tail(folder)
    above, found, _ = f"{folder}/".rpartition("/images/")
    last = posixpath.dirname(above if found else folder)
    for _ in range(_MOST_LEVELS):
        folder = posixpath.dirname(folder)
        if len(folder) < len(last) or folder.endswith(("/", ":")):
            return
        yield folder + tail


def description_near(folder: str) -> str | None:
    """For a folder of images, a data.yaml need not name any split."""
    for place in (folder, *_folders_above(folder)):
        usual = remote.join(place, "data.yaml")
        if url := usual if remote.exists(usual) else description_in(place):
            return url
    return None


def class_list_near(folder: str) -> list[str] | None:
    """As labelImg, Label Studio and Darknet write it."""
    places = (folder, folder_of(labels_of(remote.join(folder, "any"))), *_folders_above(folder))
    urls = (remote.join(place, name) for place in places for name in _CLASS_LISTS)
    return next((read_lines(url) or None for url in urls if remote.exists(url)), None)


def located(base: str, path: str) -> str:
    """Where a path leads from the folder `base`. It never leaves a web server, which may have a password."""
    if not remote.is_local(path):
        return path
    if remote.is_local(base) or path.startswith("/"):
        return posixpath.normpath(posixpath.join(base, path))
    head, tail = split_tail(remote.join(base, path))
    scheme, mark, rest = head.partition("://")
    if is_http(head):
        host, _, rest = rest.partition("/")
        return f"{scheme}://{host}{posixpath.normpath('/' + rest.lstrip('/'))}{tail}"
    return scheme + mark + posixpath.normpath(rest) + tail


def resolved(written: str, file: str, root: str) -> str:
    """What a path in `file` means. It may be relative to `root`, or be from the machine that wrote it."""
    return located(*way_to(written, file, root))


def way_to(written: str, file: str, root: str) -> tuple[str, str]:
    """The folder from which `resolved` starts, and the end of `written` that leads on from there."""
    folder, written, root = folder_of(file), written.replace("\\", "/"), root.replace("\\", "/")
    parts = [part for part in written[:_LONGEST_PATH].split("/") if part not in ("", ".")]
    # Roboflow writes ../train/images for a folder beside the file.
    ways = [(folder, "/".join(parts[1:]))] if parts[:1] == [".."] else []
    ways += [(located(folder, root), written), (folder, written)]
    if re.match(r"/|\w:/|data/", written):
        ways += [(folder, "/".join(parts[start:])) for start in range(1, len(parts) - 1)]
    for way in ways:
        place = located(*way)
        # A remote description must not lead to this machine's files, nor a local one to a server.
        if remote.is_local(place) == remote.is_local(folder) and remote.exists(place):
            return way
    raise DataError(
        f"it names {remote.redact(written)!r:.200}, which is not there",
        file=remote.redact(file),
        fix="correct the path, or fetch the data; a `download` script is never run",
    )
