"""Where the images that an annotation file names lie in the folder that was given."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from urllib.parse import unquote

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import is_http, redact
from flash_data.sources.split_names import split_of

# Leads from a name in the file to a path in the folder, or to None if the name is of another folder.
_Way = Callable[[str], str | None]
_PROBES = 8
# Label Studio writes where its server has an image, and exports the image under the last part of that.
_SERVED = re.compile(r"://|/\?d=|^(/|\.\./)(.*/)?upload/|^images/\d+/[0-9a-f]{8}-")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def plain_name(name: str) -> str:
    """With forward slashes, and without the signature of a URL."""
    return (redact(name) if "://" in name else name).replace("\\", "/")


def split_named_by(url: str) -> set[str]:
    """The splits that the last two parts of a path speak of."""
    return set(filter(None, map(split_of, redact(url).rstrip("/").split("/")[-2:])))


class ImagePaths:
    """One way must fit all the names of a kind, so a missing image is never taken from another folder.

    Args:
        root: The folder of images.
        url: Gives the URL of a path in it.
    """

    def __init__(self, root: str, url: Callable[[str], str]) -> None:
        self._root, self._url, self._is_local = path_of(root), url, remote.is_local(root)
        self._listing = cache(self._list)
        self._relative = cache(partial(posixpath.relpath, start=self._root))

    def find(self, names: Sequence[str], file: str, folders: Sequence[str] = ("images",)) -> list[str | None]:
        """Each one's path in the folder, or None if it lies in another. A missing image keeps its name.

        Args:
            file: The annotation file.
            folders: The subfolders in which its tool keeps images.
        """
        kinds = defaultdict(list)
        for at, name in enumerate(names):
            kinds[_kind_of(name) if "/" in name else ""].append(at)
        found: list[str | None] = list(names)
        for kind, places in kinds.items():
            own = [names[at] for at in places]
            for at, path in zip(places, self._best(own, self._ways(kind, own, file, folders)), strict=True):
                found[at] = path
        return found

    def inside(self, name: str, base: str | None = None) -> str | None:
        """The shortest path of a name that is relative to `base`, if that is in the folder."""
        folder, last = posixpath.split(posixpath.join(base or self._root, name))
        below = self._relative(folder)
        return None if below.split("/")[0] == ".." else f"{below}/{last}".removeprefix("./")

    def _ways(self, kind: str, names: list[str], file: str, folders: Sequence[str]) -> Iterator[_Way]:
        yield str
        if kind == "served":
            if len(set(map(_last_part, names))) == len(set(names)):
                yield lambda name: f"images/{_last_part(name)}"
                yield _last_part
        elif kind == "absolute":  # of another machine: what is kept of it must still name a folder
            above = names[0].split("/")[:-1]
            for depth in range(1, len(above) + 1):
                prefix = "/".join(above[:depth]) + "/"
                is_named = depth < len(above) or above[-1] == posixpath.basename(self._root)
                if is_named and split_named_by(prefix) <= split_named_by(self._root):
                    yield partial(_without, prefix)
        else:
            parts = self._root.split("/")
            bases = [posixpath.dirname(path_of(file))]
            bases += ["/".join(parts[:depth]) + "/" for depth in range(len(parts), 0, -1)]
            bases += [f"{self._root}/{folder}" for folder in folders]
            yield from (partial(self.inside, base=base) for base in bases)

    def _best(self, names: list[str], ways: Iterator[_Way]) -> Sequence[str | None]:
        best: Sequence[str | None] = names
        most = 0.0
        for way in ways:
            paths = list(map(way, names))
            inside = list(filter(None, paths))
            probes = inside[:: len(inside) // (_PROBES + 1) + 1]
            missed = [path for path in probes if not remote.exists(self._url(path))]
            lost = sum(self._spelled(path) == path for path in missed)
            share = 1 - lost / len(probes) if probes else 0
            if share > most:
                # A store is slow to list, so it is only listed once a name has been missed.
                is_listed = self._is_local or missed
                best, most = [path and self._spelled(path) for path in paths] if is_listed else paths, share
            if share > 0.5:
                break
        return best

    def _spelled(self, path: str) -> str:
        """As its folder spells it."""
        last = path.rpartition("/")[2]
        folder = path.removesuffix(last)
        names, by_spelling = self._listing(folder)
        return path if last in names else folder + by_spelling().get(_spelling(last), last)

    def _list(self, folder: str) -> tuple[set[str], Callable[[], dict[str, str]]]:
        url = self._url(folder) or "."
        try:  # `entries` also sorts and sifts, which is slow for a large folder
            names = os.listdir(remote.local_path(url)) if remote.is_local(url) else patterns.entries(url)[0]
        except (DataError, OSError, ValueError):  # it is missing, or its server lists nothing
            names = []
        return set(names), cache(lambda: {_spelling(name): name for name in names})


def path_of(url: str) -> str:
    """A path or URL in a form that can be compared with others."""
    if remote.is_local(url):
        return "/" + remote.local_path(url).lstrip("/")
    return posixpath.normpath("/" + (unquote(redact(url)) if is_http(url) else redact(url)))


def _kind_of(name: str) -> str:
    return "served" if _SERVED.search(name) else "absolute" if _ABSOLUTE.match(name) else ""


def _spelling(name: str) -> str:
    """The same for an extension in any case, for macOS's accents, and for VoTT's %20."""
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", unquote(name)))
    return stem + extension.lower()


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].removeprefix("?d=")


def _without(prefix: str, name: str) -> str | None:
    return name.removeprefix(prefix) if name.startswith(prefix) else None
