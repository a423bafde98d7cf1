"""`flash-data index`: counts the samples in tar shards, and writes that down beside them."""

from __future__ import annotations

import argparse
from typing import Any

from flash_data.cli.opening import Opened, kind_of, open_sources
from flash_data.cli.report import Report, counted, printable, progress
from flash_data.core.reader import IndexedReader
from flash_data.io.remote import redact
from flash_data.sources.derived.wrapper import layers
from flash_data.sources.shards.webdataset import TarReader


def run(args: argparse.Namespace) -> Report:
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
    total, written = (
        sum(done.counts[shard.name] for shard in reader.shards()),
        list(map(redact, done.written)),
    )
    text = f"{counted(total, 'sample')} in {counted(len(done.counts), 'shard')}."
    text += f" Wrote {', '.join(written)}" if written else ""
    return {"samples": total, "shards": done.counts, "written": written}, text
