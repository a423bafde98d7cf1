"""`flash-data cache`: lists or clears the caches in a folder."""

from __future__ import annotations

import argparse
import time

from flash_data.cache.folder import clear_caches, list_caches
from flash_data.cli.report import Report, counted, in_bytes, table

_KEY_SHOWN = 12


def run(args: argparse.Namespace) -> Report:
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
