"""What a subcommand returns, and how it is written for people."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flash_data.errors import DataError

STAGES = ("train", "val", "test", "predict")


@dataclass
class Report:
    """One result, as `data` for --json and as `lines` of text."""

    data: dict[str, Any]
    lines: list[str]
    status: int = 0


def progress(args: argparse.Namespace, what: str, total: float | None, unit: str, **options: Any) -> Any:
    """A bar on stderr, where that is a terminal."""
    from tqdm import tqdm

    hidden = True if args.quiet else None
    return tqdm(desc=what, total=total, unit=f" {unit}", leave=False, disable=hidden, **options)


def printable(text: object) -> str:
    """Names from the data may hold line ends and terminal escapes: show them, do not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith(("ch", "s")) else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def fault(error: DataError) -> dict[str, Any]:
    return {"file": error.file, "sample": error.sample, "cause": error.cause, "fix": error.fix}
