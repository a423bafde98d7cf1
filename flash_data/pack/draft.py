"""The folder where a write is in progress: its plan, its finished parts, and the locks of its writers.

Locks end with their process, so a kill leaves nothing to clean up, and ranks need no process group.
"""

from __future__ import annotations

import errno
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from flash_data.io import remote
from flash_data.pack.arrow_store import PLAN
from flash_data.support import locks
from flash_data.support.files import not_ours

# "lock" is held to start or to finish. Each writer holds a file of its own, and one for each share it has.
_LOCK = re.compile(r"lock(-writer-[0-9a-f]{32}|-share-\d+)?")
_BEFORE_THE_PLAN = re.compile(r"pack-plan\.json\.\d+\.tmp")
_OURS = re.compile(r"whole|\d+|\.?(pack(-plan)?\.json|part-\d{6,}-\d{6,}\.(arrow|json))(\.\d+(\.tmp)?)?")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Draft:
    def __init__(self, folder: Path, needs_locks: bool = False) -> None:
        self.folder = folder
        self._needs_locks = needs_locks
        self._control: locks.Claim | None = None
        self._held: dict[str, locks.Claim] = {}

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
        if self._control is not None:
            self._control.close()
            self._control = None

    def check_is_ours(self) -> None:
        """The folder will be emptied and removed, so it must hold nothing of the user's."""
        if self.folder.is_symlink() or self.folder.is_file():
            raise not_ours(self.folder)
        with suppress(FileNotFoundError):
            names = os.listdir(self.folder)
            ours = _OURS if PLAN in names else _BEFORE_THE_PLAN
            for name in names:
                is_lock = _LOCK.fullmatch(name) and not _size(self.folder / name)
                if not is_lock and not ours.fullmatch(name):
                    raise not_ours(self.folder / name)

    @contextmanager
    def entering(self) -> Iterator[bool]:
        """Keeps other writers from starting or finishing meanwhile. Gives whether this one is alone."""
        while self.is_gone():
            self.close()
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._control = locks.Claim(self.folder / "lock", 0o666)
                self.take_control()
        try:
            writers = [path.name for path in self.folder.glob("lock-writer-*")]
            alone = all(map(self._is_abandoned, writers))
            self._hold(f"lock-writer-{uuid.uuid4().hex}")
            yield alone
        finally:
            self._give_up_control()

    def take_control(self) -> None:
        if self._control is not None:
            self._take(self._control, math.inf)

    def claim(self, share: int) -> bool:
        """Make one rank's share of the units this writer's, unless another is at work on it."""
        self.take_control()  # so that no lock file is made while the folder is being removed
        try:
            return self.is_gone() or self._hold(f"lock-share-{share}")
        finally:
            self._give_up_control()

    def is_gone(self) -> bool:
        """Whether another writer has finished the work and removed the folder."""
        if self._control is None or self._control.descriptor is None:
            return True
        try:
            return not os.path.samestat(os.fstat(self._control.descriptor), os.stat(self.folder / "lock"))
        except OSError:
            return True

    def _give_up_control(self) -> None:
        if self._control is not None:
            self._control.release()

    def _hold(self, name: str) -> bool:
        if name not in self._held:
            self._held[name] = locks.Claim(self.folder / name, 0o666)
        return self._take(self._held[name], 0)

    def _is_abandoned(self, name: str) -> bool:
        with closing(locks.Claim(self.folder / name, 0o666)) as claim:
            return self._take(claim, 0)

    def _take(self, claim: locks.Claim, seconds: float) -> bool:
        try:
            return claim.take(seconds)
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
        remote.write_bytes(self.folder / PLAN, json.dumps(plan).encode())

    def part_path(self, unit: int, number: int) -> Path:
        return self.folder / f"part-{unit:06}-{number:06}.arrow"

    def save_receipt(self, unit: int, number: int, receipt: dict[str, Any]) -> None:
        remote.write_bytes(self.part_path(unit, number).with_suffix(".json"), json.dumps(receipt).encode())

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
            (self.folder / name).unlink(missing_ok=True)

    def remove(self) -> None:
        if os.name == "nt":  # Windows removes no file that is open
            self.close()
        with suppress(OSError):
            self.empty()
            for name in sorted(filter(_LOCK.fullmatch, os.listdir(self.folder)), reverse=True):  # "lock" last
                (self.folder / name).unlink()
            self.folder.rmdir()


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None
