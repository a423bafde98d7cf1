"""Decides which steps make a commit. No rank waits for another here, so the loader's collectives cannot jam.

The first rank whose rows are due puts its step in the ranks' store, as the next cut. Each rank stages its
rows up to that step once it has passed it, and rank 0 commits them when all have said so.
"""

from __future__ import annotations

import json
import math
import time
from collections import deque
from typing import Any, NamedTuple

from flash_data.lightning.predictions.folder import Folder
from flash_data.lightning.predictions.rows import common_schema, conformed, pa
from flash_data.loading.plan.steps import Identity, Position, to_state
from flash_data.loading.run.ranks import Ranks

MOST_BYTES = 64 << 20
FEWEST_SECONDS, MOST_SECONDS = 2.0, 60.0
_TABLE_BYTES = 4096  # about what a batch takes besides its values


class _Held(NamedTuple):
    position: Position
    table: Any
    size: int
    since: float


class Commits:
    """One rank's part in writing one source's rows.

    Args:
        last_step: The last that every rank is sure to take. It is infinite unless the batches are limited.
        store: Shared by the ranks; None if this one writes alone.
    """

    def __init__(
        self, folder: Folder, identity: Identity, start: Position, last_step: float, ranks: Ranks, store: Any
    ) -> None:
        self._folder, self._identity, self._ranks, self._store = folder, identity, ranks, store
        self._position, self._last_step, self._schema = start, last_step, folder.schema
        self._reached: float = start.step
        self._cut: float | None = None
        self._held: deque[_Held] = deque()
        self._reports: deque[tuple[str | None, dict[str, Any]]] = deque()
        self._bytes = self._staged = self._committed = 0
        self._has_staged_all, self._began = False, time.monotonic()

    @property
    def is_done(self) -> bool:
        return self._has_staged_all and (self._ranks.rank > 0 or self._committed == self._staged)

    def add(self, position: Position, table: Any) -> None:
        self._schema = common_schema([self._schema, table.schema])
        self._reached = min(position.step, self._last_step)
        if position.step <= self._last_step:  # skipped batches can take a rank past the others' limit
            size = table.get_total_buffer_size() + _TABLE_BYTES
            self._held.append(_Held(position, table, size, time.monotonic()))
            self._bytes += size

    def end(self) -> None:
        self._reached = self._last_step

    def advance(self) -> int:
        """Stages and commits what it can. Returns the number of new commits."""
        before = self._committed
        while not self._has_staged_all and (self._cut is not None or self._is_due()):
            self._cut = self._agreed_cut() if self._cut is None else self._cut
            if self._cut > self._reached:
                break
            self._stage(self._cut)
        while self._ranks.rank == 0 and self._committed < self._staged and (reports := self._all_reports()):
            # Ranks that have skipped the last steps before the cut know only an earlier position.
            state = max((state for _, state in reports), key=lambda state: state["position"]["step"])
            self._folder.commit({rank: name for rank, (name, _) in enumerate(reports) if name}, state)
            self._committed += 1
        return self._committed - before

    def _is_due(self) -> bool:
        if self._reached == self._last_step or self._bytes >= MOST_BYTES:
            return True
        # Soon at first. Later the wait grows with the ranks, so that all together make under a file a second.
        now = time.monotonic()
        seconds = min(max(FEWEST_SECONDS, (now - self._began) / 2), MOST_SECONDS + self._ranks.world_size)
        return bool(self._held) and now - self._held[0].since >= seconds

    def _agreed_cut(self) -> float:
        if self._store is None:
            return self._reached
        return float(self._store.compare_set(f"{self._staged}/cut", "", str(self._reached)))

    def _stage(self, cut: float) -> None:
        tables, number, rank = [], self._staged, self._ranks.rank
        while self._held and self._held[0].position.step <= cut:
            self._position, table, size, _ = self._held.popleft()
            self._bytes -= size
            tables.append(conformed(table, self._schema))
        name = self._folder.stage(pa.concat_tables(tables), number, rank) if tables else None
        position = self._position.finished() if cut == math.inf else self._position
        report = name, to_state(position, self._identity)
        if rank == 0:
            self._reports.append(report)
        else:
            self._store.set(f"{number}/{rank}", json.dumps(report))
            self._store.add(f"{number}/reports", 1)
        self._staged, self._cut, self._has_staged_all = number + 1, None, cut == self._last_step

    def _all_reports(self) -> list[Any]:
        """Each rank's file and position for the next commit, or nothing while one is missing."""
        keys = [f"{self._committed}/{rank}" for rank in range(1, self._ranks.world_size)]
        if keys and self._store.add(f"{self._committed}/reports", 0) < len(keys):
            return []
        reports = [self._reports.popleft(), *(json.loads(self._store.get(key)) for key in keys)]
        for key in keys:
            self._store.delete_key(key)
        return reports
