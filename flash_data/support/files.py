"""What every writer owes the user: it replaces only our own files, and lets nobody new read the data."""

from __future__ import annotations

import functools
import operator
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MARK = "flash-data"
EVERYONE, GROUP, OWNER = 0o777, 0o770, 0o700
_HEAD_BYTES = 512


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
