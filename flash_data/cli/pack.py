"""`flash-data pack`: writes any source as a pack, a .beton file or tar shards."""

from __future__ import annotations

import argparse
import re
import sys

from flash_data.cli.opening import open_sources
from flash_data.cli.report import Report, counted

_NUMBER = re.compile(r"%\d*d")


def run(args: argparse.Namespace) -> Report:
    from flash_data.pack import DatasetWriter, RGBImageField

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
