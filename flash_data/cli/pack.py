"""`flash-data pack`: writes any source as a pack, a .beton file or tar shards."""

from __future__ import annotations

import argparse

from flash_data.cli.opening import open_sources
from flash_data.cli.report import Report, counted


def run(args: argparse.Namespace) -> Report:
    from flash_data.pack import DatasetWriter, RGBImageField

    source = open_sources(args, every_stage=False)[0].source
    image = RGBImageField(
        write_mode=args.images, max_resolution=args.max_resolution, jpeg_quality=args.jpeg_quality
    )
    options = {} if args.shard_mb is None else {"shard_bytes": args.shard_mb * 1_000_000}
    writer = DatasetWriter(
        args.output,
        num_workers=args.workers,
        overwrite=args.overwrite,
        progress=not args.quiet,
        image=image,
        **options,
    )
    samples = writer.from_source(source)
    return Report(
        {"samples": samples, "output": args.output}, [f"Wrote {counted(samples, 'sample')} to {args.output}"]
    )
