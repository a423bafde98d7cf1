"""A folder of predictions and its commit record. A file gets its visible name only once it is committed."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from flash_data.core.fields import FILE
from flash_data.errors import DataError
from flash_data.lightning.predictions.rows import SOURCE, common_schema, conformed
from flash_data.support.files import not_ours, replacing, sync_folder
from flash_data.support.locks import Claim
from flash_data.support.optional import require

pq: Any = require("pyarrow.parquet", "arrow")

FORMAT, VERSION = "flash_data.predictions", 1
NOTES = "_flash_data"  # readers of Parquet pass over names that begin so
START_AGAIN = "write to another folder, or remove this one to start again."
_LOCK_SECONDS = 3.0  # a job that was killed just now may still be ending


class Folder:
    """Every rank stages files. Only rank 0 opens the folder, and commits them.

    Attributes:
        job: Names this run, so that what a rank of a killed one still stages is never committed.
        schema: That of the visible files, if there are any.
    """

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.job, self._notes = path, job, path / NOTES
        self.marker = self._notes / f"{job}.staged"  # shows the other ranks that they see rank 0's folder
        self.record: dict[str, Any] = {}
        self.schema: Any = None
        self._claim: Claim | None = None

    def open(self) -> None:
        """Takes the lock, completes the last commit, and drops what was staged after it."""
        if self.path.exists() and not self._notes.is_dir() and any(self.path.iterdir()):
            raise not_ours(self.path)
        self._notes.mkdir(parents=True, exist_ok=True)
        sync_folder(self.path.parent)
        self._claim = Claim(self._notes / "lock", 0o666)
        if not self._claim.take(_LOCK_SECONDS):
            raise RuntimeError(f"Another job is writing to {self.path}. End it, or write to another folder.")
        self.record = self._read()
        self.schema = pq.read_schema(parts[0]) if (parts := self._parts()) else None
        self._publish()
        if (found := len(self._parts())) != self.record["files"]:
            cause = f"it has {found} files of predictions, and {self.record['files']} were written"
            raise DataError(cause, file=str(self.path), fix=f"restore them, {START_AGAIN}")
        for path in self._notes.glob("*.staged"):
            path.unlink(missing_ok=True)

    def begin(self, origin: dict[str, Any]) -> None:
        self._write(self.record | origin | {"job": self.job})
        self.marker.touch()

    def stage(self, table: Any, number: int, rank: int) -> str:
        name = f"{self.job}-{number}-{rank}.staged"
        self._save(table, self._notes / name)
        return name

    def commit(self, staged: dict[int, str], loader_state: dict[str, Any]) -> None:
        """Replacing the record is what commits these ranks' files, together with the position."""
        if self._read().get("job") != self.job:  # a lock may not reach other hosts
            raise RuntimeError(f"Another job has taken over {self.path}, so this one stops.")
        if staged:
            self._schema_with([self._notes / name for name in staged.values()])  # refuses other types
        number, files = self.record["commits"], self.record["files"] + len(staged)
        moves = {name: f"part-{number:06d}-{rank:05d}.parquet" for rank, name in staged.items()}
        changes = {"commits": number + 1, "files": files, "moves": moves, "loader": loader_state}
        self._write(self.record | changes)
        self._publish()

    def close(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self.marker.unlink(missing_ok=True)

    def _publish(self) -> None:
        moves = {self._notes / Path(old).name: Path(new).name for old, new in self.record["moves"].items()}
        if not (staged := [path for path in moves if path.exists()]):
            return
        schema = self._schema_with(staged)
        # A column that had only None now has a type. The first file changes last, and so shows that all have.
        earlier = self._parts()[::-1] if schema != self.schema else []
        for path in [*staged, *earlier]:
            if pq.read_schema(path) != schema:
                self._save(conformed(pq.read_table(path, partitioning=None), schema), path)
        self.schema = schema
        for path in staged:
            os.replace(path, self.path / moves[path])
        sync_folder(self.path)

    def _schema_with(self, staged: list[Path]) -> Any:
        return common_schema([self.schema, *map(pq.read_schema, staged)])

    def _parts(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def _save(self, table: Any, path: Path) -> None:
        with replacing(path, self._notes / f"{self.job}-{path.stem}-new.staged") as file:
            pq.write_table(table, file, use_dictionary=[FILE, SOURCE], write_page_checksum=True)

    def _write(self, record: dict[str, Any]) -> None:
        with replacing(self._notes / "commit.json", self._notes / f"{self.job}-record.staged") as file:
            file.write(json.dumps(record).encode())
        self.record = record

    def _read(self) -> dict[str, Any]:
        path = self._notes / "commit.json"
        empty = {"format": FORMAT, "version": VERSION, "commits": 0, "files": 0, "moves": {}, "loader": None}
        try:
            record: Any = json.loads(path.read_bytes()) if path.exists() else empty
            if record["version"] > VERSION:
                cause = f"it has format version {record['version']}, and this release reads up to {VERSION}"
                raise DataError(cause, file=str(path), fix="upgrade flash-data.")
            return record | {name: record[name] for name in empty}
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise DataError("the commit record is damaged", file=str(path), fix=START_AGAIN) from error
