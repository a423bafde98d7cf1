"""The short subcommands: `index`, `preview`, `pack` and `cache`."""

from __future__ import annotations

import argparse
import re
import sys
import time
from typing import Any

from flash_data.cache.storage import clear_caches, list_caches
from flash_data.cli.config import load_config
from flash_data.cli.opening import Opened, assume_task, kind_of, open_sources
from flash_data.cli.report import Report, counted, in_bytes, printable, progress, table
from flash_data.core.reader import IndexedReader
from flash_data.io.remote import redact
from flash_data.sources.derived.wrapper import layers
from flash_data.sources.shards.webdataset import TarReader

_NUMBER = re.compile(r"%\d*d")
_KEY_SHOWN = 12


def index(args: argparse.Namespace) -> Report:
    """Count the samples in tar shards, and write that down beside them."""
    sources = open_sources(args, every_stage=True)
    if args.output and len(sources) > 1:
        raise ValueError("--output holds one source's index. Pick one with --stage.")
    results, lines = [], []
    for opened in sources:
        result, text = _index(opened, args)
        results.append({"name": opened.name or None, **result})
        lines.append(printable(f"{opened.name}: {text}" if opened.name else text))
    return Report({"sources": results}, lines)


def _index(opened: Opened, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    reader: Any = layers(opened.source.make_reader())[-1]
    if not isinstance(reader, TarReader):
        count = len(reader) if isinstance(reader, IndexedReader) else reader.count()
        if count is None:
            raise ValueError(
                f"Only tar shards can be indexed, and this is a {kind_of(opened.source)}. "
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
    total = sum(done.counts[shard.name] for shard in reader.shards())
    written = list(map(redact, done.written))
    text = f"{counted(total, 'sample')} in {counted(len(done.counts), 'shard')}."
    text += f" Wrote {', '.join(written)}" if written else ""
    return {"samples": total, "shards": done.counts, "written": written}, text


def preview(args: argparse.Namespace) -> Report:
    """Draw a config's first batch."""
    with progress(args, "Loading the config", 2, "steps") as bar:
        config = load_config(args)
        stage = config.stages(args.stage)[0]
        if not assume_task(config, stage):
            config.view.options["task"] = list
            config.notes.append("No Task was named and the samples differ in shape, so they are not stacked.")
        bar.set_description("Drawing a batch")
        bar.update()
        args.output.parent.mkdir(parents=True, exist_ok=True)
        image = config.data.show_batch(stage, model=config.model, path=args.output)
    data = {"stage": stage, "output": str(args.output), "size": list(image.size), "notes": config.notes}
    return Report(data, [*config.notes, f"Drew the first {stage} batch in {args.output}"])


def pack(args: argparse.Namespace) -> Report:
    """Write any source as a pack, a .beton file or tar shards."""
    from flash_data.pack import DatasetWriter, RGBImageField  # it needs pyarrow, and the others do not

    numbered = args.output.endswith(".tar") and _NUMBER.search(args.output)
    if re.search(r"\*|\{.*\}", args.output) or (args.shard_mb and not numbered):
        raise ValueError("To write several shards, give -o a place for their number, as in train-%06d.tar.")
    source = open_sources(args, every_stage=False)[0].source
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
    return Report(
        {"samples": samples, "output": written}, [f"Wrote {counted(samples, 'sample')} to {written}"]
    )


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
