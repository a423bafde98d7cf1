"""Writes units into parts, on several processes or threads. Each writes its own files."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_EXCEPTION,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from flash_data.cache.freshness import data_files
from flash_data.pack.arrow_store import Value, checksum, write_part
from flash_data.pack.draft import Draft
from flash_data.pack.schema import Schema
from flash_data.pack.units import Units
from flash_data.support import host
from flash_data.support.files import Access, are_unchanged, noting_files, versions_of
from flash_data.support.randomness import key_of
from flash_data.support.seeding import seed_globals

PART_BYTES = 128 << 20
VALUE_OVERHEAD = 120  # what Python adds to each value that waits in memory
_job: PackJob | None = None

Row = list[Value]


@dataclass
class _WaitingRows:
    """Samples that wait to be written. `groups` has the episode or recording of each record."""

    rows: list[Row] = field(default_factory=list)
    groups: list[str | None] = field(default_factory=list)
    size: int = 0


@dataclass
class PackJob:
    units: Units
    schema: Schema
    draft: Draft
    batch: int
    threads: int = 1
    seed: int = field(default_factory=torch.initial_seed)
    written: Any = field(default_factory=lambda: host.CONTEXT.Value("q", 0))
    stopped: Any = field(default_factory=lambda: host.CONTEXT.RawValue("b", 0))

    def write_unit(self, unit: int, report: Callable[[], object] = lambda: None) -> None:
        receipts = self.draft.receipts(unit)
        number, done = len(receipts), sum(receipt["rows"] for receipt in receipts)
        part, located, opened = _WaitingRows(), set[str](), set[str]()
        with noting_files(opened) if self.units.runs_user_code else nullcontext():
            for refs, batch in self._encoded(unit, done):
                if self.stopped.value:
                    return
                files, groups = self.units.origins(refs)
                located |= files
                if self.units.repeats_samples:  # one without a name is known by its content
                    groups = [name or str(_checksums(row)) for name, row in zip(groups, batch, strict=True)]
                for at, row in enumerate(batch):
                    if part.size >= PART_BYTES:
                        self._keep(unit, number, part, located, opened, last=False)
                        number, part, located = number + 1, _WaitingRows(), files
                    part.rows.append(row)
                    part.groups += groups[at : at + 1]
                    part.size += row_bytes(row)
                with self.written.get_lock():
                    self.written.value += len(batch)
                report()
        self._keep(unit, number, part, located, opened, last=True)

    def still_matches(self, unit: int) -> bool:
        """Whether the files that were read are unchanged, and a unit's ends still give what was written."""
        receipts = [receipt for receipt in self.draft.receipts(unit) if receipt["rows"]]
        if not all(are_unchanged(receipt["opened"]) for receipt in receipts):
            return False
        spots = {0: receipts[0]["ends"][0]} if receipts else {}
        if receipts and self.units.indexed:
            spots[sum(receipt["rows"] for receipt in receipts) - 1] = receipts[-1]["ends"][1]
        for spot, expected in spots.items():
            refs = list(itertools.islice(self.units.refs(unit, spot), 1))
            if [_checksums(row) for row in self._encode(unit, spot, refs, None)] != [expected]:
                return False
        return True

    def _keep(
        self, unit: int, number: int, part: _WaitingRows, located: set[str], opened: set[str], last: bool
    ) -> None:
        rows = part.rows
        read = [path for path in data_files(opened) if not path.startswith(str(self.draft.folder))]
        opened.clear()
        receipt = {
            "part": write_part(self.draft.part_path(unit, number), self.schema.specs, rows) if rows else None,
            "rows": len(rows),
            "largest": max((sum(len(data) for _, data in row) for row in rows), default=0),
            "ends": [_checksums(row) for row in rows[:1] + rows[-1:]],
            "groups": [[name, len(list(run))] for name, run in itertools.groupby(part.groups)],
            "opened": versions_of(read),
            "access": Access(self.draft.folder).allowed([*located, *read]),
            "last": last,
        }
        self.draft.save_receipt(unit, number, receipt)

    def _encoded(self, unit: int, first: int) -> Iterator[tuple[list[Any], list[Row]]]:
        """With fewer units than workers, threads share a unit's encoding. Users' code stays on this one."""
        refs = self.units.refs(unit, first)
        pending: deque[tuple[list[Any], Future[list[Row]]]] = deque()
        with ThreadPoolExecutor(self.threads) as pool:
            while batch := list(itertools.islice(refs, self.batch)):
                if self.threads == 1:
                    yield batch, self._encode(unit, first, batch, None)
                else:
                    samples = self.units.load(batch) if self.units.traits.user_code else None
                    pending.append((batch, pool.submit(self._encode, unit, first, batch, samples)))
                    if len(pending) > self.threads:
                        earlier, rows = pending.popleft()
                        yield earlier, rows.result()
                first += len(batch)
            for earlier, rows in pending:
                yield earlier, rows.result()

    def _encode(self, unit: int, first: int, refs: list[Any], samples: list[Any] | None) -> list[Row]:
        rows: list[Row] = []
        samples = self.units.load(refs) if samples is None else samples
        try:
            for seed, sample in enumerate(samples, (unit << 32) + first):
                rows.append(self.schema.encode(sample, seed))
        except Exception:
            with self.units.naming(refs[len(rows)], first + len(rows)):
                raise
        return rows


def row_bytes(row: Row) -> int:
    return sum([len(data) for _, data in row]) + VALUE_OVERHEAD * len(row)


def _checksums(row: Row) -> list[int]:
    return list(map(checksum, row))


def run(job: PackJob, units: Sequence[int], workers: int, report: Callable[[], object]) -> None:
    """Write these units, calling `report` now and then. The first error stops them all."""
    at_once = max(1, min(workers, len(units)))
    job.threads = max(1, workers // at_once)
    forks = at_once > 1 and not job.units.traits.threads_only and not multiprocessing.current_process().daemon
    pool: Executor
    if forks:
        pool = ProcessPoolExecutor(at_once, host.CONTEXT, _start_worker, (job, os.getpid()))
    elif at_once > 1 and (job.units.traits.threads_only or not job.units.traits.user_code):
        pool = ThreadPoolExecutor(at_once)
    else:  # on the caller's thread, where its connections and handles were made
        for unit in units:
            job.write_unit(unit, report)
        return
    with pool:
        try:
            with host.starting("num_workers=0"):
                futures = [pool.submit(_write_unit if forks else job.write_unit, unit) for unit in units]
            waiting = set(futures)
            while waiting:
                done, waiting = wait(waiting, 0.2, FIRST_EXCEPTION)
                report()
                for future in done:
                    future.result()
        except BaseException as error:
            job.stopped.value = 1
            pool.shutdown(cancel_futures=True)
            if isinstance(error, BrokenProcessPool):
                raise RuntimeError(
                    "A worker died, perhaps for lack of memory. Run the same call again to continue, with "
                    "fewer workers; with num_workers=0 a crash in the dataset shows where it happens."
                ) from error
            raise


def _start_worker(job: PackJob, parent: int) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    host.end_with_parent(parent, 0.1)


def _write_unit(unit: int) -> None:
    assert _job is not None
    seed_globals(key_of(_job.seed, unit))  # forks would otherwise all draw the same numbers
    _job.write_unit(unit)
