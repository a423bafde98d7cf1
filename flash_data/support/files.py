"""Local files: which ones users' code reads, and what a writer owes the user.

A writer replaces only our own files, and lets nobody new read the data.
"""

from __future__ import annotations

import functools
import operator
import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib")})
_NO_DATA = (*LIBRARIES, "/proc/", "/sys/", "/dev/null", "/dev/urandom")
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_local = threading.local()

Versions = Mapping[str, list[int] | None]
if TYPE_CHECKING:
    from PIL.Image import Image

MARK = "flash-data"
EVERYONE, GROUP, OWNER = 0o777, 0o770, 0o700
_HEAD_BYTES = 512


@contextmanager
def noting_files(paths: set[str]) -> Iterator[None]:
    """Adds what this thread reads or lists to `paths`. Files that C code opens by itself are not seen."""
    _listen()
    outer = getattr(_local, "paths", None)
    _local.paths = paths
    try:
        yield
    finally:
        _local.paths = outer
        if outer is not None:
            outer |= paths


def version_of(path: str) -> list[int] | None:
    """Changes when the file does. Unlike the time of modification, that of change cannot be set back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def versions_of(paths: Iterable[str]) -> Versions:
    return {path: version_of(path) for path in sorted(paths)}


def are_unchanged(versions: Versions) -> bool:
    return all(version_of(path) == version for path, version in versions.items())


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (paths := getattr(_local, "paths", None)) is None:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_EXCL):
        return
    path = "." if arguments[0] is None else arguments[0]
    is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    if isinstance(path, str | bytes | os.PathLike) and not is_import:
        path = os.fsdecode(path)
        if not path.startswith(_NO_DATA):
            paths.add(path)


def not_ours(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} is in the way, and nothing shows that flash-data wrote it. "
        "Choose another path, or remove it yourself."
    )


def head_of(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """Empty for what is no plain file, or cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def save_picture(image: Image, path: str | Path) -> None:
    """As a PNG with our mark. It replaces only a picture that has the mark."""
    from PIL.PngImagePlugin import PngInfo

    if os.path.lexists(path) and f"tEXtSoftware\0{MARK}".encode() not in head_of(Path(path)):
        raise not_ours(Path(path))
    notes = PngInfo()
    notes.add_text("Software", MARK)
    image.save(path, format="PNG", pnginfo=notes)


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """Writes `draft` and then renames it, so that even after a power cut `path` is whole."""
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Makes its names outlast a power cut. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Access:
    """Says which permissions a copy of some files may have, if it is made in `folder`."""

    def __init__(self, folder: Path) -> None:
        folder = folder.resolve()
        self._group = folder.stat().st_gid if folder.stat().st_mode & stat.S_ISGID else _own_group()
        self._folders = dict.fromkeys(map(str, folder.parents), EVERYONE)  # these guard the copy too

    def allowed(self, files: Iterable[str]) -> int:
        return functools.reduce(operator.and_, map(self._file, files), EVERYONE)

    def _file(self, path: str) -> int:
        if "://" in path or path.startswith("pipe:"):
            return OWNER  # it may have taken a password
        if os.path.islink(path):
            path = os.path.realpath(path)
        return self._permitted(path, stat.S_IROTH) & self._folder(os.path.dirname(os.path.abspath(path)))

    def _folder(self, path: str) -> int:
        if path not in self._folders:
            real = os.path.realpath(path)
            if real != path:
                self._folders[path] = self._folder(real)
            elif (parent := os.path.dirname(path)) == path:
                self._folders[path] = EVERYONE
            else:
                self._folders[path] = self._permitted(path, stat.S_IXOTH) & self._folder(parent)
        return self._folders[path]

    def _permitted(self, path: str, bit: int) -> int:
        """`bit` is the permission that others need."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return EVERYONE
        if not status.st_mode & bit << 3:
            return OWNER
        if status.st_mode & bit:
            return EVERYONE
        return GROUP if status.st_gid == self._group else OWNER


def restrict(path: Path, allowed: int) -> None:
    if (mode := path.stat().st_mode & EVERYONE) & ~allowed:
        path.chmod(mode & allowed)


def _own_group() -> int:
    return os.getegid() if hasattr(os, "getegid") else 0
