"""Cuts a source into units, ranges of indices or shards, which workers write into parts independently."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from flash_data.cache.freshness import data_files
from flash_data.core.reader import Epoch, IndexedReader, Reader, Ref, ShardedReader, readers_in
from flash_data.core.records import approximate_size
from flash_data.errors import DataError, printable
from flash_data.pack.arrow_store import Groups, Value, checksum, write_part
from flash_data.pack.draft import Draft
from flash_data.pack.schema import Schema
from flash_data.sources.base import Source
from flash_data.sources.derived.mapped import users_objects
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.split import group_in_key
from flash_data.sources.derived.wrapper import Wrapper
from flash_data.support import host
from flash_data.support.files import Access, are_unchanged, noting_files, versions_of
from flash_data.support.optional import is_instance
from flash_data.support.randomness import key_of
from flash_data.support.seeding import seed_globals

PART_BYTES = 128 << 20
_VALUE_OVERHEAD = 120  # what Python adds to each value that waits in memory
_INSPECTED, _INSPECTED_BYTES = 16, 64 << 20
_job: PackJob | None = None

T = TypeVar("T")
Row = list[Value]
_Batch = tuple[int, int, list[Ref], list[Any] | None]  # unit, place in it, refs, and samples if loaded


class Units:
    """Refs are indices or records, as the reader's `load` takes them."""

    def __init__(self, source: Source) -> None:
        self.source, self.reader = source, source.make_reader()
        self.traits = self.reader.traits()
        if self.traits.batched:
            raise TypeError(f"{type(source).__name__} makes finished batches. Write the data that it reads.")
        self.indexed = isinstance(self.reader, IndexedReader)
        self.repeatable = self.indexed or self.traits.split == "shards"
        self.runs_user_code = bool(users_objects(self.reader)) or not self.repeatable
        self.rows = 1  # in each unit of an indexed source
        reader: Any = self.reader
        self._view = reader if self.indexed else reader.for_epoch(Epoch())
        self._begun: Iterator[Ref] | None = None
        readers = [] if self.indexed else readers_in(reader)
        mixes = [each for each in readers if isinstance(each, MixReader)]
        self.repeats_samples = any(mix.weights is not None for mix in mixes)
        self._names_groups = self.repeats_samples or any(map(_has_groups, readers))

    def __len__(self) -> int:
        return -(-len(self._view) // self.rows) if self.indexed else len(self._view.shards())

    def samples(self) -> int | None:
        if self.indexed:
            return len(self._view)
        return self._view.count() if self.repeatable else None

    def refs(self, unit: int, skip: int = 0) -> Iterator[Any]:
        if self.indexed:
            return iter(range(unit * self.rows + skip, min(len(self._view), (unit + 1) * self.rows)))
        begun, self._begun = self._begun, None
        records = begun or (record for chunk in self._view.chunks(unit, None) for record in chunk.records)
        return itertools.islice(records, skip, None)

    def groups(self) -> Groups | None:
        """Those of an indexed source."""
        starts = self._view.groups() if self.indexed and len(self._view) else None
        if starts is None:
            return None
        names = self._view.group_keys()
        return Groups(starts.tolist(), None if names is None else list(names))

    def origins(self, refs: list[Ref]) -> tuple[set[str], list[str | None]]:
        """The files that these samples come from, and for records each one's episode or recording."""
        files, keys = zip(*map(self.reader.locate, refs), strict=True)
        if self._names_groups:
            groups = [group_in_key(name) or name for name in map(self._view.group_key, refs)]
        else:
            groups = [] if self.indexed else list(map(group_in_key, keys))
        return set(files) - {None}, groups

    def load(self, refs: list[Ref]) -> list[Any]:
        if not self.indexed and (errors := [ref for ref in refs if isinstance(ref, Exception)]):
            raise errors[0]
        try:
            return list(self.reader.load(np.array(refs, np.int64) if self.indexed else refs))
        except Exception:
            if len(refs) == 1:
                with self.naming(refs[0]):
                    raise
            for ref in refs:
                self.load([ref])
            raise

    @contextmanager
    def naming(self, ref: Ref, number: int | None = None) -> Iterator[None]:
        """Adds the file and the sample to an error. `number` is the sample's place in its unit."""
        try:
            yield
        except Exception as error:
            file, key = self.reader.locate(ref)
            key = number if key is None else key
            fault = next((part for part in (error, *error.args) if isinstance(part, DataError)), None)
            if fault is None:
                error.add_note(printable(f"While writing sample {key!r}" + (f" of {file}." if file else ".")))
            else:
                fault.file = fault.file or file
                fault.sample = key if fault.sample is None else fault.sample
            raise

    def inspect(self) -> list[Any]:
        """A few samples: from all over an indexed source, and from the start of any other."""
        refs: Iterable[Any]
        if self.indexed:
            count = len(self._view)
            wanted = min(count, _INSPECTED)
            refs = [number * count // wanted for number in range(wanted)]
        elif self.repeatable:
            refs = itertools.chain.from_iterable(map(self.refs, range(len(self))))
        else:  # it may not start a second time
            refs, self._begun = itertools.tee(self.refs(0))
        samples, size = [], 0
        for ref in itertools.islice(refs, _INSPECTED):
            samples += self.load([ref])
            if (size := size + approximate_size(samples[-1])) > _INSPECTED_BYTES:
                break
        return samples


def _has_groups(reader: Reader) -> bool:
    if isinstance(reader, IndexedReader):
        return reader.groups() is not None
    if isinstance(reader, Wrapper | MixReader):  # they only pass on what is below
        return False
    is_table = is_instance(reader, "flash_data.sources.tables.streamed", "StreamedTable")  # needs pyarrow
    names_each_sample = is_table or reader.traits().split != "shards"
    return not names_each_sample and type(reader).group_key is not ShardedReader.group_key  # type: ignore[attr-defined]


@dataclass
class _WaitingRows:
    """Samples that wait to be written, with the files that hold them and each record's episode."""

    files: set[str] = field(default_factory=set)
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
        number = len(receipts)
        done = sum(receipt["rows"] for receipt in receipts)
        part = _WaitingRows()
        opened: set[str] = set()
        with noting_files(opened) if self.units.runs_user_code else nullcontext():
            for refs, batch in self._encoded(unit, done):
                if self.stopped.value:
                    return
                files, groups = self.units.origins(refs)
                part.files |= files
                if self.units.repeats_samples:  # one without a name is known by its content
                    groups = [name or str(_checksums(row)) for name, row in zip(groups, batch, strict=True)]
                for at, row in enumerate(batch):
                    if part.size >= PART_BYTES:
                        self._keep(unit, number, part, opened, last=False)
                        number += 1
                        part = _WaitingRows(files)
                    part.rows.append(row)
                    part.groups += groups[at : at + 1]
                    part.size += row_bytes(row)
                with self.written.get_lock():
                    self.written.value += len(batch)
                report()
        self._keep(unit, number, part, opened, last=True)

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
            _, rows = self._encode((unit, spot, refs, None))
            if list(map(_checksums, rows)) != [expected]:
                return False
        return True

    def _keep(self, unit: int, number: int, part: _WaitingRows, opened: set[str], last: bool) -> None:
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
            "access": Access(self.draft.folder).allowed([*part.files, *read]),
            "last": last,
        }
        self.draft.save_receipt(unit, number, receipt)

    def _encoded(self, unit: int, first: int) -> Iterator[tuple[list[Ref], list[Row]]]:
        """With fewer units than workers, threads share a unit's encoding. Users' code stays on this one."""

        def batches(start: int) -> Iterator[_Batch]:
            all_refs = self.units.refs(unit, start)
            while refs := list(itertools.islice(all_refs, self.batch)):
                yield unit, start, refs, self.units.load(refs) if self.units.traits.user_code else None
                start += len(refs)

        if self.threads == 1:
            yield from map(self._encode, batches(first))
        else:
            with futures.ThreadPoolExecutor(self.threads) as pool:
                yield from map_ahead(pool, self._encode, batches(first), self.threads)

    def _encode(self, batch: _Batch) -> tuple[list[Ref], list[Row]]:
        unit, first, refs, samples = batch
        rows: list[Row] = []
        samples = self.units.load(refs) if samples is None else samples
        try:
            for seed, sample in enumerate(samples, (unit << 32) + first):
                rows.append(self.schema.encode(sample, seed))
        except Exception:
            with self.units.naming(refs[len(rows)], first + len(rows)):
                raise
        return refs, rows


def map_ahead(
    pool: futures.Executor, function: Callable[[Any], T], items: Iterable[Any], ahead: int
) -> Iterator[T]:
    """As `pool.map`, which would take all the items at once."""
    pending: deque[futures.Future[T]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def row_bytes(row: Row) -> int:
    return sum([len(data) for _, data in row]) + _VALUE_OVERHEAD * len(row)


def _checksums(row: Row) -> list[int]:
    return list(map(checksum, row))


def run(job: PackJob, units: Sequence[int], workers: int, report: Callable[[], object]) -> None:
    """Write these units, calling `report` now and then. The first error stops them all."""
    processes = min(workers, len(units))
    if processes < 2 or job.units.traits.threads_only or multiprocessing.current_process().daemon:
        job.threads = max(1, workers)
        for unit in units:  # on the caller's thread, where its connections and handles were made
            job.write_unit(unit, report)
        return
    job.threads = workers // processes
    with futures.ProcessPoolExecutor(processes, host.CONTEXT, _start_worker, (job, os.getpid())) as pool:
        try:
            with host.starting("num_workers=0"):
                waiting = {pool.submit(_write_unit, unit) for unit in units}
            while waiting:
                done, waiting = futures.wait(waiting, 0.2, futures.FIRST_EXCEPTION)
                report()
                for future in done:
                    future.result()
        except BaseException as error:
            job.stopped.value = 1
            pool.shutdown(cancel_futures=True)
            if isinstance(error, futures.BrokenExecutor):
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
