"""The subcommands, each a function from its arguments to a Report. The two long ones have their own files."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from flash_data.cache.storage import clear_caches, list_caches
from flash_data.cli import opening
from flash_data.cli.config import is_config, load_config, open_sources
from flash_data.cli.doctor import doctor as doctor
from flash_data.cli.inspect import inspect as inspect
from flash_data.cli.report import Report, counted, fault, in_bytes, printable, progress, table
from flash_data.core.collate import decode_images
from flash_data.core.plan import Setting, own_copy
from flash_data.core.reader import IndexedReader
from flash_data.core.task import Task, bound, plan_of, replaced_steps
from flash_data.errors import DataError
from flash_data.io.remote import redact
from flash_data.loading.run.executors import default_workers
from flash_data.loading.tasks import own_task
from flash_data.pack import DatasetWriter, RGBImageField
from flash_data.pack.packed import PackedReader
from flash_data.pack.work import map_ahead
from flash_data.sources.base import IndexedSource, Source, innermost
from flash_data.sources.derived.wrapper import layers
from flash_data.sources.shards.webdataset import TarReader
from flash_data.support.randomness import for_repeats, key_of
from flash_data.vision.sources.files import would_list

_NUMBER = re.compile(r"%\d*d")
_KEY_SHOWN = 12


def check(args: argparse.Namespace) -> Report:
    """Decode every sample, on all cores, and list the bad ones."""
    jobs: list[tuple[str, Source, Task | None]] = []
    if is_config(args.source) or args.model:
        config = load_config(args)
        for stage in config.stages(args.stage):
            given = config.task(stage)
            for name, source in config.sources(stage).items():
                jobs.append((name, source, None if given is None else own_task(given, stage)))
    else:
        jobs = [(name, source, None) for name, source in open_sources(args).items()]
    results, lines = [], []
    for name, source, task in jobs:
        with closing(source.make_reader()) as reader:
            batched = reader.traits().batched
            samples, bad = _check(source, None if batched else task, args)
        results.append({"name": name or None, "samples": samples, "bad": list(map(fault, bad))})
        verdict = counted(len(bad), "fault") if bad else "all good"
        text = f"Checked {counted(samples, 'batch' if batched else 'sample')}: {verdict}."
        lines += [*map(printable, bad), f"{name}: {text}" if name else text]
    ok = not any(result["bad"] for result in results)
    return Report({"ok": ok, "sources": results}, lines, status=0 if ok else 1)


def _check(source: Source, task: Task | None, args: argparse.Namespace) -> tuple[int, list[DataError]]:
    """The number of samples, and the faults in stored order."""
    if task is not None:
        task.receive_info(info := source.make_info())
        bound(task, Setting(info=info))
    stated = opening.stated_length(source)
    workers = args.workers or default_workers()
    parts: list[Iterable[Any]]
    if isinstance(source, IndexedSource):
        size, step = len(source), opening.PIECE
        parts = [(np.arange(start, min(start + step, size)) for start in range(0, size, step))]
    else:
        view = opening.plain_view(source)
        parts = [opening.pieces_of(view, shard) for shard in range(len(view.shards()))]

    def check_part(pieces: Iterable[Any]) -> tuple[int, list[DataError]]:
        count, faults = 0, []
        ahead = 1 + 2 * workers // len(parts)
        for read, found in map_ahead(decoders, lambda refs: _faults(source, task, refs), pieces, ahead):
            count += read
            faults += found
            bar.update(read)
        return count, faults

    # One pool reads and another decodes, so that a lone shard fills all cores too. The end of the second
    # stops the first.
    with (
        progress(args, "Checking", stated, "samples") as bar,
        ThreadPoolExecutor(workers) as readers,
        ThreadPoolExecutor(workers) as decoders,
    ):
        results = list(readers.map(check_part, parts))
    samples = sum(count for count, _ in results)
    bad = [error for _, faults in results for error in faults]
    try:
        if isinstance(reader := layers(source.make_reader())[-1], PackedReader):
            reader.verify_files()  # checksums also cover values whose damage no decoder would notice
    except DataError as error:
        bad.append(error)
    if not bad and not samples:
        bad.append(DataError("the source has no samples", fix="check its path"))
    elif not bad and stated not in (None, samples):
        cause = f"the length is given as {stated}, but there are {samples} samples"
        bad.append(DataError(cause, fix="correct length=, or run `flash-data index` again"))
    return samples, bad


def _faults(source: Source, task: Task | None, refs: Any) -> tuple[int, list[DataError]]:
    """How many of these records could be read, and what is wrong with them."""
    bad = []
    for ref, sample in zip(refs, opening.load_each(source, refs), strict=True):
        if isinstance(sample, DataError):
            bad.append(sample)
            continue
        try:
            decode_images(sample, rgb=True)  # whole, since a Task may decode only a crop
            if task is not None and replaced_steps(task):
                task.prepare(own_copy(sample))
            elif task is not None:
                plan = plan_of(task)
                seeds = for_repeats(np.array([key_of("check")], np.uint64), plan.repeats)
                plan.layout(plan.through_ops([sample], seeds))
        except Exception as error:
            bad.append(opening.fault_of(error, source, ref))
    return sum(not isinstance(ref, DataError) for ref in refs), bad


def index(args: argparse.Namespace) -> Report:
    """Count the samples in tar shards, and write that down beside them."""
    sources = open_sources(args)
    if args.output and len(sources) > 1:
        raise ValueError("--output holds one source's index. Pick one with --stage.")
    results, lines = [], []
    for name, source in sources.items():
        result, text = _index(source, args)
        results.append({"name": name or None, **result})
        lines.append(printable(f"{name}: {text}" if name else text))
    return Report({"sources": results}, lines)


def _index(source: Source, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    reader: Any = layers(source.make_reader())[-1]
    if not isinstance(reader, TarReader):
        count = len(reader) if isinstance(reader, IndexedReader) else reader.count()
        if count is None:
            raise ValueError(
                f"Only tar shards can be indexed, and this is a {opening.kind_of(source)}. "
                "`flash-data check` counts any source; a stream then takes that count as length=."
            )
        text = f"{counted(count, 'sample')}. This source knows its length and needs no index."
        return {"samples": count, "shards": {}, "written": []}, text
    with progress(args, "Counting", len(reader.shards()), "shards") as bar:
        done = reader.index(
            workers=args.workers,
            progress=lambda *_: bar.update(),
            write=not args.count_only,
            output=args.output,
        )
    total = sum(done.counts.values())
    written = list(map(redact, done.written))
    text = f"{counted(total, 'sample')} in {counted(len(done.counts), 'shard')}."
    text += f" Wrote {', '.join(written)}" if written else ""
    return {"samples": total, "shards": done.counts, "written": written}, text


def preview(args: argparse.Namespace) -> Report:
    """Draw a config's first batch."""
    with progress(args, "Drawing a batch", None, "", bar_format="{desc}"):
        config = load_config(args)
        stage = config.stages(args.stage)[0]
        if not opening.assume_task(config, stage):
            config.view.options["task"] = list
            config.notes.append("No Task was named and the samples differ in shape, so they are not stacked.")
        if any(would_list(innermost(source), args.output) for source in config.sources(stage).values()):
            raise ValueError(f"{args.output} would lie among the data set's images. Give -o another folder.")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        image = config.data.show_batch(stage, model=config.model, path=args.output)
    data = {"stage": stage, "output": str(args.output), "size": list(image.size), "notes": config.notes}
    return Report(data, [*config.notes, f"Drew the first {stage} batch in {args.output}"])


def pack(args: argparse.Namespace) -> Report:
    """Write any source as a pack, a .beton file or tar shards."""
    numbered = args.output.endswith(".tar") and _NUMBER.search(args.output)
    if re.search(r"\*|\{.*\}", args.output) or (args.shard_mb and not numbered):
        raise ValueError("To write several shards, give -o a place for their number, as in train-%06d.tar.")
    source = next(iter(open_sources(args).values()))
    image = RGBImageField(
        write_mode=args.images, max_resolution=args.max_resolution, jpeg_quality=args.jpeg_quality
    )
    options = {} if args.shard_mb is None else {"shard_bytes": args.shard_mb * 1_000_000}
    writer = DatasetWriter(
        args.output,
        num_workers=args.workers,
        overwrite=args.overwrite,
        progress=not args.quiet and sys.stderr.isatty(),
        image=image,
        **options,
    )
    try:
        samples = writer.from_source(source)
    except FileExistsError as error:
        raise FileExistsError(str(error).replace("overwrite=True", "--overwrite")) from error
    written = _NUMBER.sub("*", args.output) if numbered else args.output
    text = f"Wrote {counted(samples, 'sample')} to {written}"
    return Report({"samples": samples, "output": written}, [text])


def cache(args: argparse.Namespace) -> Report:
    """List or clear the caches in a folder."""
    if not args.folder.expanduser().is_dir():
        raise NotADirectoryError(f"There is no folder {args.folder}. Give the one that was passed as cache=.")
    if args.action == "clear":
        caches = clear_caches(args.folder, args.key)
    else:
        caches = [cache for cache in list_caches(args.folder) if cache.key.startswith(args.key)]
    if args.key and not caches:
        raise ValueError(f"No cache in {args.folder} has a key that starts with {args.key!r}.")
    rows = [
        (
            cache.key[:_KEY_SHOWN],
            f"{cache.samples:,}",
            in_bytes(cache.bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(cache.used)),
            cache.description,
        )
        for cache in caches
    ]
    lines = table([("key", "samples", "size", "last used", "of"), *rows]) if rows else []
    total = f"{counted(len(caches), 'cache')}, {in_bytes(sum(cache.bytes for cache in caches))}"
    lines.append(f"Removed {total}." if args.action == "clear" else f"{total}.")
    return Report({"action": args.action, "caches": [cache._asdict() for cache in caches]}, lines)
