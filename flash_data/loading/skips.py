"""What `on_error="skip"` has left out, and the budget for it."""

from __future__ import annotations

import logging
import threading

from flash_data.errors import DataError

log = logging.getLogger("flash_data")
_ALWAYS_ALLOWED = 100
_LOGGED_AT_ONCE = 10
_REMEMBERED = 1000


class Skips:
    """One rank's skipped samples and shards. The budget starts again with each epoch."""

    def __init__(self, budget: int | float) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._samples = self._shards = self._seen = 0
        self._reported = True
        self.total = 0
        self.errors: dict[str, DataError] = {}

    def start_epoch(self) -> None:
        self._samples = self._shards = self._seen = 0

    def add_batch(self, size: int, errors: list[DataError]) -> None:
        self._seen += size
        for error in errors:
            self._samples += 1
            self._note(error, "a sample")

    def add_shard(self, error: DataError) -> None:
        with self._lock:  # lanes call this from their threads
            self._shards += 1
            self._note(error, "the rest of a shard")

    def report(self) -> None:
        if not self._reported:
            self._reported = True
            more = f" The first {_REMEMBERED} are listed." if len(self.errors) == _REMEMBERED else ""
            log.warning(
                "Skipped bad data %d time(s) in all.%s\n  %s", self.total, more, "\n  ".join(self.errors)
            )

    def _note(self, error: DataError, what: str) -> None:
        self.total += 1
        self._reported = False
        if len(self.errors) < _REMEMBERED:
            self.errors[str(error)] = DataError(
                error.cause, file=error.file, sample=error.sample, fix=error.fix
            )
        faults = self._samples + self._shards
        if faults <= _LOGGED_AT_ONCE:
            log.warning("Skipping %s: %s", what, error)
        allowed = self._budget
        if isinstance(allowed, float):
            allowed = max(_ALWAYS_ALLOWED, int(allowed * self._seen))
        if faults > allowed:
            raise DataError(
                f"{error.cause}. That makes {faults} faults in this epoch on this rank, past the budget of "
                f"{allowed}",
                file=error.file,
                sample=error.sample,
                fix="list the bad samples with `flash-data check`, or raise max_skipped.",
            ) from error
