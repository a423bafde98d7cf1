"""A YOLO set's data.yaml and lists of images, and where the paths in them lead."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from flash_data.augment.objects import MOST_KEYPOINTS
from flash_data.codecs.text import decode_text
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.urls import basename, folder_of, is_http, split_tail
from flash_data.sources.split_names import is_split
from flash_data.vision.sources.files import images_among, read_labels, read_lines

MOST_CLASSES = 1 << 20
_MOST_PLACES = 1000
_MOST_DESCRIPTION_BYTES = 4 << 20
_LONGEST_PATH = 4096
_HEAD_BYTES = 1 << 20
_KEYS = [re.compile(rb"(?im)^\W{0,4}(%s)\W?\s*:" % key) for key in (b"names|nc", rb"(train|val|test)[a-z]*")]


class Description(NamedTuple):
    """What a data.yaml says.

    Attributes:
        places: By split, its folders of images or files that list them, as they are written.
        points: The number of keypoints, and of the values of each.
    """

    root: str
    places: dict[str, list[str]]
    classes: list[str] | None = None
    points: tuple[int, int] | None = None
    flip_pairs: list[list[int]] | None = None


def read_description(url: str) -> Description:
    """Every value is read as text, so a class "no" stays one, and nothing in the file is built or run."""
    file = remote.redact(url)
    text = decode_text(read_labels(url, _MOST_DESCRIPTION_BYTES), file=file)
    try:
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"not valid YAML: {getattr(error, 'problem', error)}"
        cause += f" at line {mark.line + 1}" if mark else ""
        raise DataError(cause, file=file, fix="correct it") from None
    if not isinstance(document, dict) or not {"names", "nc"} & document.keys():
        fix = "list the classes under `names`, and the images' folders under `train` and `val`"
        raise DataError("not the description of a YOLO data set", file=file, fix=fix)
    found: dict[str, Any] = {}
    for name, read, example in (
        ("path", _text, "path: ."),
        ("nc", _numbered, "nc: 2"),
        ("names", _classes, "names: [cat, dog]"),
        ("kpt_shape", _points, f"kpt_shape: [17, 3], with at most {MOST_KEYPOINTS:,} keypoints"),
        ("flip_idx", _pairs, "flip_idx: [0, 2, 1], which names each keypoint's mirror image"),
        *((name, _places, f"{name}: images/{name}") for name in document if is_split(name)),
    ):
        if document.get(name) not in (None, "", "null", "~", "None"):
            try:
                found[name] = read(document[name])
            except (TypeError, ValueError):
                fix = f"write it as in {example}"
                raise DataError(f"its `{name}` cannot be used", file=file, fix=fix) from None
    if "flip_idx" in found and "kpt_shape" in found and len(document["flip_idx"]) != found["kpt_shape"][0]:
        raise DataError("`flip_idx` and `kpt_shape` differ in their keypoints", file=file, fix="correct one")
    places = {name: found[name] for name in found if is_split(name)}
    classes = found.get("names") or found.get("nc")
    return Description(found.get("path", ""), places, classes, found.get("kpt_shape"), found.get("flip_idx"))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _texts(value: Any) -> list[str]:
    texts = list(map(_text, value if isinstance(value, list) else [value]))
    if sum(map(len, texts)) > _MOST_DESCRIPTION_BYTES:  # aliases can make more of it than the file holds
        raise ValueError
    return texts


def _places(value: Any) -> list[str]:
    places = _texts(value)
    if len(places) > _MOST_PLACES:
        raise ValueError
    return places


def _classes(value: Any) -> list[str]:
    if isinstance(value, list):
        return _texts(value)
    names = dict(zip(map(int, dict.keys(value)), _texts(list(value.values())), strict=True))
    if not 0 <= min(names) <= max(names) < MOST_CLASSES:
        raise ValueError
    return [names.get(number, "N/A") for number in range(max(names) + 1)]


def _numbered(count: Any) -> list[str]:
    if not 0 <= int(count) <= MOST_CLASSES:
        raise ValueError
    return list(map(str, range(int(count))))


def _points(value: Any) -> tuple[int, int]:
    count, values = map(int, _texts(value))
    if not 1 <= count <= MOST_KEYPOINTS or values not in (2, 3):
        raise ValueError
    return count, values


def _pairs(value: Any) -> list[list[int]]:
    mirrors = list(map(int, _texts(value)))
    if any(not 0 <= other < len(mirrors) or mirrors[other] != own for own, other in enumerate(mirrors)):
        raise ValueError
    return [[own, other] for own, other in enumerate(mirrors) if own < other]


def is_yaml(url: str) -> bool:
    return basename(url).lower().endswith((".yaml", ".yml"))


def is_description(url: str) -> bool:
    if not is_yaml(url):
        return False
    head = remote.read_bytes(url, _HEAD_BYTES).replace(b"\0", b"").replace(b"\r", b"\n")
    return all(key.search(head) for key in _KEYS)


def is_list(url: str) -> bool:
    """Whether it is a text file whose first line is an image's path."""
    if not basename(url).lower().endswith(".txt"):
        return False
    lines = remote.read_bytes(url, _LONGEST_PATH).replace(b"\0", b"").strip().splitlines()
    return bool(lines and images_among([basename(lines[0].strip().decode(errors="replace"))]))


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


def listed_in(file: str) -> list[str]:
    """The images that a list names."""
    lines = [line.replace("\\", "/") for line in read_lines(file)]
    ways: dict[str, tuple[str, str]] = {}
    shared = shared_start(lines)

    def url_of(line: str) -> str:
        folder = posixpath.dirname(line)
        if folder not in ways:  # the first line of a folder tells which of its parts to replace, and by what
            base, rest = way_to(line, file, "", shared)
            ways[folder] = base, line.removesuffix(rest)
        return located(ways[folder][0], line.removeprefix(ways[folder][1]))

    return list(map(url_of, lines))


def shared_start(paths: Sequence[str]) -> str:
    """What all paths begin with. If the data set was moved, its old place is a part of that."""
    return posixpath.commonprefix([path.replace("\\", "/") for path in paths])


def way_to(written: str, file: str, root: str, shared: str) -> tuple[str, str]:
    """Where a path in `file` starts, and the end of it that leads on from there.

    It is taken as written where that is there. A path from the machine that wrote it leads into the file's
    own folder only if all the file's paths have moved with it: one that alone is missing is another set's.
    """
    folder, written = folder_of(file), written.replace("\\", "/")
    start = located(folder, root.replace("\\", "/"))
    start = start if remote.is_local(start) == remote.is_local(folder) and remote.exists(start) else folder
    ways = [(start, written)]
    # Roboflow writes ../train/images or NAME/train/images for a folder beside the file.
    ways += [(start, written.removeprefix(above)) for above in ("../", f"{basename(folder)}/")]
    if re.match(r"/|\w:/|data/", written):
        cuts = [slash.end() for slash in re.finditer("/", written[:_LONGEST_PATH].rstrip("/"))][:-1]
        ways += [(folder, written[cut:]) for cut in cuts if cut <= len(shared)]
    for way in dict.fromkeys(ways):
        place = located(*way)
        # A remote description must not lead to this machine's files, nor a local one to a server.
        if remote.is_local(place) == remote.is_local(folder) and remote.exists(place):
            return way
    raise DataError(
        f"it names {remote.redact(written)!r:.200}, which is not there",
        file=remote.redact(file),
        fix="correct the path, or fetch the data; a `download` script is never run",
    )
