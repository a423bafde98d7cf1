"""`flash-data check`: decodes every sample, on all cores, and lists the bad ones."""

from __future__ import annotations

import argparse
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from flash_data.cli.opening import (
    Opened,
    load_each,
    located,
    open_sources,
    plain_view,
)
from flash_data.cli.report import Report, counted, fault, printable, progress
from flash_data.core.collate import decode_images
from flash_data.core.reader import ShardedReader, closing_chunks
from flash_data.core.plan import Setting
from flash_data.core.task import bound, plan_of, replaced_steps
from flash_data.errors import DataError
from flash_data.loading.run.executors import default_workers
from flash_data.pack.packed import PackedReader
from flash_data.sources.base import IndexedSource
from flash_data.sources.derived.wrapper import layers
from flash_data.support.randomness import for_repeats, key_of

_PIECE = 32


def run(args: argparse.Namespace) -> Report:
    results, lines = [], []
    for opened in open_sources(args, every_stage=True, with_task=True):
        try:
            samples, bad = _Check(opened, args).run()
        finally:
            opened.source.make_reader().close()
        results.append({"name": opened.name or None, "samples": samples, "bad": list(map(fault, bad))})
        checked = counted(samples, "batch" if opened.source.make_reader().traits().batched else "sample")
        verdict = counted(len(bad), "fault") if bad else "all good"
        lines += [*map(printable, bad), f"{opened.name and f'{opened.name}: '}Checked {checked}: {verdict}."]
    ok = not any(result["bad"] for result in results)
    return Report({"ok": ok, "sources": results}, lines, status=0 if ok else 1)


class _Check:
    """One source. One pool reads shards and another decodes, so that a lone shard fills all cores too."""

    def __init__(self, opened: Opened, args: argparse.Namespace) -> None:
        self._source, self._args = opened.source, args
        self._task = None if opened.source.make_reader().traits().batched else opened.task
        if self._task is not None:
            self._task.receive_info(info := opened.source.make_info())
            bound(self._task, Setting(info=info))
        self._workers = args.workers or default_workers()
        self._lock = threading.Lock()
        self._stopping = False
        self._samples = 0

    def run(self) -> tuple[int, list[DataError]]:
        """The number of samples, and the faults in stored order."""
        source = self._source
        view = None if isinstance(source, IndexedSource) else plain_view(source)
        stated = len(source) if isinstance(source, IndexedSource) else plain_view(source).count()
        with (
            progress(self._args, "Checking", stated, "samples") as self._bar,
            ThreadPoolExecutor(self._workers) as self._decoders,
            ThreadPoolExecutor(self._workers) as readers,
        ):
            try:
                if view is None:
                    size = stated or 0
                    pieces = (np.arange(at, min(at + _PIECE, size)) for at in range(0, size, _PIECE))
                    bad = self._decode_all(pieces, ahead=2 * self._workers)
                else:
                    shards = view.shards()
                    ahead = 1 + self._workers // max(1, len(shards))
                    found = readers.map(lambda i: self._shard(view, i, ahead), range(len(shards)))
                    bad = [error for errors in found for error in errors]
            finally:
                self._stopping = True
        bad += self._checksums()
        if not bad and not self._samples:
            bad.append(DataError("the source has no samples", fix="check its path"))
        elif not bad and stated not in (None, self._samples):
            cause = f"the length is given as {stated}, but there are {self._samples} samples"
            bad.append(DataError(cause, fix="correct length=, or run `flash-data index` again"))
        return self._samples, bad

    def _checksums(self) -> list[DataError]:
        """A pack's checksums also cover values whose damage no decoder would notice."""
        reader = layers(self._source.make_reader())[-1]
        try:
            if isinstance(reader, PackedReader):
                reader.verify_files()
        except DataError as error:
            return [error]
        return []

    def _shard(self, view: ShardedReader, index: int, ahead: int) -> list[DataError]:
        ended: list[DataError] = []

        def pieces() -> Iterator[list[Any]]:
            try:
                with closing_chunks(view.chunks(index, None)) as chunks:
                    for chunk in chunks:
                        for at in range(0, len(chunk.records), _PIECE):
                            yield chunk.records[at : at + _PIECE]
            except DataError as error:
                file = error.file or view.shards()[index].name
                ended.append(DataError(error.cause, file=file, sample=error.sample, fix=error.fix))

        return [] if self._stopping else self._decode_all(pieces(), ahead) + ended

    def _decode_all(self, pieces: Iterable[Any], ahead: int) -> list[DataError]:
        bad: list[DataError] = []
        pending: deque[Future[list[DataError]]] = deque()
        for refs in pieces:
            if self._stopping:
                break
            pending.append(self._decoders.submit(self._decode, refs))
            if len(pending) > ahead:
                bad += pending.popleft().result()
        return bad + [error for future in pending for error in future.result()]

    def _decode(self, refs: Any) -> list[DataError]:
        bad = []
        for ref, sample in zip(refs, load_each(self._source, refs), strict=True):
            if isinstance(sample, DataError):
                bad.append(sample)
                continue
            try:
                decode_images(sample, rgb=True)  # whole, since a Task may decode only a crop
                self._run_task(sample)
            except ImportError:
                raise
            except Exception as error:
                bad.append(located(error, self._source, ref))
        with self._lock:
            self._samples += len(refs)
            self._bar.update(len(refs))
        return bad

    def _run_task(self, sample: Any) -> None:
        task = self._task
        if task is not None and not replaced_steps(task):
            plan = plan_of(task)
            seeds = for_repeats(np.array([key_of("check")], np.uint64), plan.repeats)
            plan.layout(plan.through_ops([sample], seeds))
        elif task is not None:
            task.prepare(sample.copy() if type(sample) is dict else sample)
