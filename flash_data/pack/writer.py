"""`DatasetWriter`, and one run of it: plan, write this rank's share, wait for the others, finish."""

from __future__ import annotations

import functools
import logging
import math
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset
from tqdm.auto import tqdm

from flash_data.cache.key import key_and_paths
from flash_data.codecs.stored import Spec
from flash_data.codecs.tar.samples import Record
from flash_data.core.reader import Chunk, Location, Reader, Traits, chunked, leaves
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.loading.run.executors import default_workers
from flash_data.pack import work
from flash_data.pack.arrow_store import VERSION, Groups
from flash_data.pack.draft import Draft
from flash_data.pack.fields import Field, RGBImageField, field_for
from flash_data.pack.outputs import Output, Written, output_for
from flash_data.pack.schema import Schema, TooNarrow, infer
from flash_data.pack.work import Units
from flash_data.sources.base import BackedSource, IndexedSource
from flash_data.sources.convert import as_source
from flash_data.sources.dataset import MapDataset
from flash_data.sources.derived.split import group_in_key
from flash_data.sources.derived.wrapper import ShardedWrapper
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.support.files import Access
from flash_data.support.optional import require
from flash_data.vision.sources.files import annotation_files

logger = logging.getLogger("flash_data")

GRACE_SECONDS = 20.0  # after which the shares of ranks that have not come are taken over
_FEWEST_UNITS, _FEWEST_ROWS = 16, 16
_USUAL_UNITS, _SMALL_UNIT = 1024, 8 << 20
_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20
_IMPORTED = time.time()
_known_results: set[tuple[Path, int]] = set()


class DatasetWriter:
    """Writes samples, in their order, as a pack, a .beton file or webdataset shards.

    After a kill, the same call continues. Under torchrun, every rank makes the call and they share the work.

    Args:
        path: A name ending in ".beton" is written for FFCV. One ending in ".tar" is a shard, or several
            if it has a place for a number, as in "train-%06d.tar". Anything else is a pack's folder.
        fields: A field for each value: tuples are matched in order, dicts by name. By default inferred.
        num_workers: By default, and for -1, one for each core. 0 works in the calling process.
        image: The field that images get when fields are inferred.
        overwrite: Replace what this writer wrote at `path` before, once the new data is complete.
        progress: Show a progress bar.
        shard_bytes: About the size of each tar shard.
    """

    def __init__(
        self,
        path: str | Path,
        fields: Mapping[str, Field] | None = None,
        num_workers: int | None = None,
        *,
        image: RGBImageField | None = None,
        overwrite: bool = False,
        progress: bool = True,
        shard_bytes: int = 256 << 20,
    ) -> None:
        if not remote.is_local(os.fspath(path)):
            raise ValueError(
                f"Cannot write to {remote.redact(str(path))}. Write to a local path, then copy it."
            )
        if (num_workers is not None and num_workers < -1) or shard_bytes < 1:
            raise ValueError("num_workers must not be negative, and shard_bytes must be positive.")
        if fields is not None and (not isinstance(fields, Mapping) or not fields):
            raise TypeError('fields must be a dict such as {"label": fd.pack.IntField()}, or None.')
        if image is not None and (fields is not None or not isinstance(image, RGBImageField)):
            raise TypeError("image= takes an RGBImageField, and is only for when no fields are given.")
        require("pyarrow", "arrow")
        self._output = output_for(Path(remote.local_path(os.fspath(path))).absolute(), shard_bytes)
        self._fields = None if fields is None else Schema(dict(fields), False, self._output.for_ffcv).fields
        self._image = image or RGBImageField()
        self._workers = default_workers() if num_workers is None or num_workers == -1 else num_workers
        self._overwrite, self._progress = overwrite, progress

    def from_indexed_dataset(self, dataset: Any, indices: Sequence[int] | None = None) -> int:
        """Write anything with `len()` and `[i]`, or those of its samples at `indices`. Returns how many."""
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, str):
            raise TypeError(f"A {type(dataset).__name__} is not an indexed dataset. Use from_source for it.")
        if indices is not None:
            dataset = Subset(dataset, indices)
        return self.from_source(dataset if isinstance(dataset, IndexedSource) else MapDataset(dataset))

    def from_webdataset(
        self,
        shards: str | Path | Sequence[str | Path],
        pipeline: Callable[[Any], Iterable[Any]] | None = None,
    ) -> int:
        """Write the samples of tar shards. Returns how many.

        Args:
            shards: As `fd.WebDataset` takes them.
            pipeline: Takes one shard as a webdataset of undecoded samples and returns what to write, as in
                `lambda shard: shard.decode("rgb8").to_tuple("jpg", "cls")`. It needs the webdataset package.
        """
        source = WebDataset(shards)
        if pipeline is None:
            return self.from_source(source)
        return self.from_source(BackedSource(_Piped(source.make_reader(), pipeline), source))

    def from_source(self, source: Any) -> int:
        """Write anything that `fd.as_source` takes, in its stored order. Returns the number of samples."""
        units = Units(as_source(source))
        return _Writing(
            self._output, units, self._fields, self._image, self._workers, self._overwrite, self._progress
        ).run()


class _Piped(ShardedWrapper):
    """Each shard through a function written for webdataset. Our reader feeds it, so damage is noticed."""

    def __init__(self, inner: Reader, pipeline: Callable[[Any], Iterable[Any]]) -> None:
        super().__init__(inner)
        self._pipeline = pipeline

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        group = None  # of the last sample that went in, as tuples come out without a key

        def samples() -> Iterator[dict[str, Any]]:
            nonlocal group
            for chunk in self.inner.chunks(index, None):
                for sample in map(_undecoded, chunk.records):
                    group = group_in_key(sample["__key__"])
                    yield sample

        output = self._pipeline(require("webdataset", "webdataset").FluidWrapper(samples))
        if not isinstance(output, Iterable):
            raise TypeError(
                "pipeline must take a webdataset and return one, as in lambda d: d.decode('rgb8')."
            )
        name = self.shards()[index].name
        return chunked((name, f"{group}{n}" if group else n, sample) for n, sample in enumerate(output))

    def load(self, refs: Any) -> Sequence[Any]:
        return [sample for _, _, sample in refs]

    def locate(self, ref: Any) -> Location:
        name, number, sample = ref
        return name, sample.get("__key__", number) if isinstance(sample, dict) else number

    def count(self) -> int | None:
        return None  # the pipeline may filter

    def traits(self) -> Traits:
        return Traits(user_code=True)

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self._pipeline


def _undecoded(record: Record | Exception) -> dict[str, Any]:
    if isinstance(record, Exception):
        raise record
    shard, key, names, *members = record
    return {"__key__": key, "__url__": shard, **dict(zip(names, map(bytes, members), strict=True))}


@dataclass
class _Writing:
    output: Output
    units: Units
    fields: dict[str, Field] | None
    image: RGBImageField
    workers: int
    overwrite: bool
    progress: bool

    def __post_init__(self) -> None:
        self._rank, self._world = _ranks()
        self._draft = Draft(self.output.draft, needs_locks=self._world > 1)
        self._began = time.monotonic()
        self._count: int | None = None

    def run(self) -> int:
        """Returns the number of samples."""
        if self._is_needed():
            with closing(self._draft), closing(self.units.reader):
                self._write()
        with suppress(FileNotFoundError):
            _known_results.add((self.output.last, self.output.last.stat().st_mtime_ns))
        return self.output.count() if self._count is None else self._count

    def _is_needed(self) -> bool:
        """False for a rank that comes after the others have finished."""
        result = self.output.last
        if self._world > 1 and result.exists():
            status = result.stat()
            if status.st_mtime > _process_start() and (result, status.st_mtime_ns) not in _known_results:
                return False
        self._draft.check_is_ours()
        if self.output.is_taken() and not self.overwrite:
            raise FileExistsError(f"{self.output.path} exists. Pass overwrite=True to replace it.")
        self.output.replaced_files()
        return True

    def _write(self) -> None:
        with self._draft.entering() as alone:
            try:
                plan = self._plan(alone) if self._is_needed() else None
            finally:
                if alone and self._draft.plan() is None:
                    self._draft.remove()
        while plan is not None:
            try:
                return self._carry_out(plan)
            except TooNarrow as narrow:
                name, wider, error = narrow.args
                field = field_for(wider)
                if self._world > 1 or not self.units.repeatable:
                    error.fix = f"it was inferred from a few samples; pass `fields`, with {field!r}"
                    raise error from None
                logger.warning("Writing starts again with %r, because of %s", field, error.cause)
                plan["specs"][name] = wider.to_json()
                self._draft.empty()
                self._draft.save_plan(plan)

    def _plan(self, alone: bool) -> dict[str, Any]:
        source = self.units.source
        old = self._draft.plan()
        request = [VERSION, self.units.reader.fingerprint(), repr(self.fields), repr(self.image)]
        if not alone:
            if self._world == 1 or old is None or old["request"] != request:
                raise FileExistsError(f"Another process is writing {self.output.path}.")
            return old
        key, paths = key_and_paths(source) if self.units.repeatable else (None, set())
        if old is not None and key is not None and (old["request"], old["key"]) == (request, key):
            with suppress(TooNarrow):  # samples show what no key can, such as another database
                if all(map(self._job(old).still_matches, range(len(self.units)))):
                    return old
        if old is not None:
            logger.warning(
                "Writing %s from the start: the data or its code may have changed since it was begun.",
                self.output.path,
            )
        self._draft.empty()
        labels = [file for leaf in leaves(self.units.reader) for file in annotation_files(leaf.owner())]
        access = Access(self._draft.folder).allowed([*paths, *labels])
        plan = {"request": request, "key": key, "access": access, **self._measure()}
        self._draft.save_plan(plan)
        return plan

    def _measure(self) -> dict[str, Any]:
        """The fields, and the size of a unit. Neither depends on the number of workers or ranks."""
        samples = self.units.inspect()
        specs = infer(samples, self.output.for_ffcv) if self.fields is None else {}
        if self.fields is None and not specs:
            cause = (
                "the first sample has no values" if samples else "there are no samples to infer fields from"
            )
            raise DataError(cause, fix="check the source, or pass `fields`")
        plan: dict[str, Any] = {"specs": {name: spec.to_json() for name, spec in specs.items()}}
        schema = self._schema(plan)
        loaded = [1]
        stored = [1]
        for sample in samples[:: max(1, len(samples) // 4)]:
            loaded.append(approximate_size(sample))
            with suppress(DataError, TooNarrow):  # writing will name the sample
                stored.append(work.row_bytes(schema.encode(sample, 0)))
        size = max(stored)
        count = (self.units.samples() or 0) if self.units.indexed else 0
        unit_bytes = min(work.PART_BYTES // 2, max(_SMALL_UNIT, size * count // _USUAL_UNITS))
        most_rows = max(_FEWEST_ROWS, math.ceil(count / _FEWEST_UNITS))
        plan["rows"] = max(1, min(unit_bytes // size, most_rows))
        plan["batch"] = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(size, *loaded)))
        return plan

    def _schema(self, plan: dict[str, Any]) -> Schema:
        inferred = {name: field_for(Spec.from_json(spec), self.image) for name, spec in plan["specs"].items()}
        return Schema(self.fields or inferred, self.fields is None, self.output.for_ffcv)

    def _job(self, plan: dict[str, Any]) -> work.PackJob:
        self.units.rows = plan["rows"]
        return work.PackJob(self.units, self._schema(plan), self._draft, plan["batch"])

    def _carry_out(self, plan: dict[str, Any]) -> None:
        job, draft = self._job(plan), self._draft
        # This rank's share comes first.
        ranks = [(self._rank + ahead) % self._world for ahead in range(self._world)]
        shares = {rank: list(range(rank, len(self.units), self._world)) for rank in ranks}
        done_before = sum(receipt["rows"] for unit in shares[self._rank] for receipt in draft.receipts(unit))
        with self._progress_bar(done_before) as bar:

            def report() -> None:
                bar.update(done_before + job.written.value - bar.n)

            while shares and not draft.is_gone():
                overdue = time.monotonic() - self._began > GRACE_SECONDS
                for rank, share in list(shares.items()):
                    is_mine = (rank == self._rank or overdue) and draft.claim(rank)
                    shares[rank] = left = [unit for unit in share if not draft.is_done(unit)]
                    if left and is_mine and not draft.is_gone():
                        work.run(job, left, self.workers, report)
                    if is_mine or not left:
                        del shares[rank]
                if shares:
                    time.sleep(0.2)
        draft.take_control()
        if not draft.is_gone():
            self._finish(job.schema, plan)

    def _progress_bar(self, done: int) -> tqdm:
        title, total = f"Writing {self.output.path.name!r}", self.units.samples()
        if self._world > 1:
            title, total = f"{title} (rank 0 of {self._world})", None
        hidden = not self.progress or self._rank > 0
        return tqdm(desc=title, total=total, initial=done, unit=" samples", disable=hidden)

    def _finish(self, schema: Schema, plan: dict[str, Any]) -> None:
        by_unit = [self._draft.receipts(unit) for unit in range(len(self.units))]
        if not all(receipts and receipts[-1]["last"] for receipts in by_unit):
            raise OSError(
                f"Parts have gone from {self._draft.folder}. Run the same call again to write them."
            )
        classes: Sequence[str | None] | None = self.units.source.classes
        if classes is not None:
            classes = [None if name is None else str(name) for name in classes]
        filled = [receipt for receipts in by_unit for receipt in receipts if receipt["rows"]]
        access = functools.reduce(operator.and_, (receipt["access"] for receipt in filled), plan["access"])
        groups = self.units.groups() or _groups_in(filled)
        self.output.finish(Written(schema.specs, filled, classes, groups, access))
        self._count = sum(receipt["rows"] for receipt in filled)
        self._draft.remove()


def _groups_in(receipts: list[dict[str, Any]]) -> Groups | None:
    runs = [run for receipt in receipts for run in receipt["groups"]]
    if all(name is None for name, _ in runs):
        return None
    starts: list[int] = []
    names: list[str] = []
    row = 0
    for name, length in runs:
        if name is None:  # in a Mix, beside episodes
            starts += range(row, row + length)
            names += (f"sample {number}" for number in range(row, row + length))
        elif names[-1:] != [name]:
            starts.append(row)
            names.append(name)
        row += length
    return Groups(starts, names)


def _ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _process_start() -> float:
    """A result that is newer than this, and that this process has not seen, is its own job's work."""
    with suppress(OSError, ValueError, IndexError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return _IMPORTED
