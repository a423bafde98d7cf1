"""Output and exit status. It imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

from flash_data.cli.arguments import make_parser
from flash_data.cli.report import Report, printable
from flash_data.errors import DataError

_CANNOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, or 1 if it found bad data, or 2 if it could not run."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return _CANNOT_RUN
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what users' code prints must not spoil the report
            report: Report = _run(args)
    except KeyboardInterrupt:
        print("flash-data: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        message = _describe(error)
        _write(f"flash-data {args.command}: {message}", error=True)
        if args.json:
            _write(json.dumps({"error": message}, indent=2))
        return _CANNOT_RUN
    _write(json.dumps(report.data, indent=2, default=str) if args.json else "\n".join(report.lines))
    return report.status


def _run(args: argparse.Namespace) -> Report:
    from flash_data.cli import cache, check, doctor, index, inspect, pack, preview  # not needed for --help

    modules = {"cache": cache, "check": check, "doctor": doctor, "index": index, "inspect": inspect}
    return (modules | {"pack": pack, "preview": preview})[args.command].run(args)


def _describe(error: Exception) -> str:
    # A note of one line names the sample; a longer one is a worker's traceback.
    text = "\n".join([str(error), *(note for note in getattr(error, "__notes__", ()) if "\n" not in note)])
    if isinstance(error, DataError | OSError | ValueError | ImportError):
        return text
    return f"{type(error).__name__}: {text}\n(--traceback shows where it was raised)"


def _write(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
