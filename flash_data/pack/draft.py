"""The folder where a write is in progress: its plan, its finished parts, and the locks of its writers.

Locks end with their process, so a kill leaves nothing to clean up, and ranks need no process group.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flash_data.pack.arrow_store import PLAN
from flash_data.support import locks
from flash_data.support.files import not_ours

_CONTROL, _PRESENCE, _SHARES = range(3)  # bytes of the lock file
_BEFORE_THE_PLAN = re.compile(r"lock|\.pack-plan\.json\.\d+")
_OURS = re.compile(r"lock|whole|\d+|\.?(pack(-plan)?\.json|part-\d{6,}-\d{6,}\.(arrow|json))(\.\d+)?")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Draft:
    def __init__(self, folder: Path, needs_locks: bool = False) -> None:
        self.folder = folder
        self._needs_locks = needs_locks
        self._lock: int | None = None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def check_is_ours(self) -> None:
        """The folder will be emptied and removed, so it must hold nothing of the user's."""
        if self.folder.is_symlink() or self.folder.is_file():
            raise not_ours(self.folder)
        with suppress(FileNotFoundError):
            names = os.listdir(self.folder)
            ours = _OURS if PLAN in names else _BEFORE_THE_PLAN
            for name in names:
                if not ours.fullmatch(name) or (name == "lock" and _size(self.folder / name)):
                    raise not_ours(self.folder / name)

    @contextmanager
    def entering(self) -> Iterator[bool]:
        """Keeps other writers from starting or finishing meanwhile. Gives whether this one is alone."""
        while self._lock is None or self.is_gone():
            self.close()
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
                self._take(_CONTROL, "exclusive")
        try:
            alone = self._take(_PRESENCE, "exclusive", wait=False)
            self._take(_PRESENCE, "shared")
            yield alone
        finally:
            self._take(_CONTROL, "none")

    def take_control(self) -> None:
        self._take(_CONTROL, "exclusive")

    def claim(self, share: int) -> bool:
        """Make one rank's share of the units this process's, unless another is at work on it."""
        return self._take(_SHARES + share, "exclusive", wait=False)

    def is_gone(self) -> bool:
        """Whether another writer has finished the work and removed the folder."""
        try:
            return self._lock is None or not os.path.samestat(
                os.fstat(self._lock), os.stat(self.folder / "lock")
            )
        except OSError:
            return True

    def _take(self, byte: int, mode: locks.Mode, *, wait: bool = True) -> bool:
        assert self._lock is not None
        try:
            return locks.lock_byte(self._lock, byte, mode, wait=wait)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            if self._needs_locks:
                raise OSError(
                    f"Ranks need file locks, which {self.folder} lacks. Write from one process."
                ) from error
        return True

    def plan(self) -> dict[str, Any] | None:
        return _read(self.folder / PLAN)

    def save_plan(self, plan: dict[str, Any]) -> None:
        write_whole(self.folder / PLAN, json.dumps(plan).encode())

    def part_path(self, unit: int, number: int) -> Path:
        return self.folder / f"part-{unit:06}-{number:06}.arrow"

    def save_receipt(self, unit: int, number: int, receipt: dict[str, Any]) -> None:
        write_whole(self.part_path(unit, number).with_suffix(".json"), json.dumps(receipt).encode())

    def receipts(self, unit: int) -> list[dict[str, Any]]:
        """Those of a unit's first parts that are whole. `last` is set in the receipt that ends the unit."""
        found: list[dict[str, Any]] = []
        while not (found and found[-1]["last"]):
            path = self.part_path(unit, len(found))
            receipt = _read(path.with_suffix(".json"))
            if receipt is None or (receipt["part"] and _size(path) != receipt["part"]["bytes"]):
                break
            found.append(receipt)
        return found

    def is_done(self, unit: int) -> bool:
        return any(receipt["last"] for receipt in self.receipts(unit))

    def empty(self) -> None:
        """The plan goes last: it shows that the other files are ours."""
        for name in sorted(filter(_OURS.fullmatch, os.listdir(self.folder)), key=PLAN.__eq__):
            if name != "lock":
                (self.folder / name).unlink(missing_ok=True)

    def remove(self) -> None:
        if os.name == "nt":  # Windows removes no file that is open
            self.close()
        with suppress(OSError):
            self.empty()
            (self.folder / "lock").unlink()
            self.folder.rmdir()


def write_whole(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(data)
    draft.replace(path)


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None
