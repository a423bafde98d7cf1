"""Output and exit status. It imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from flash_data.cli.arguments import make_parser
from flash_data.cli.report import Report, printable
from flash_data.errors import DataError
from flash_data.io.urls import scrub

_CANNOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, or 1 if it found bad data, or 2 if it could not run."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return _CANNOT_RUN
    try:
        # What users' code prints must not spoil the report.
        with contextlib.redirect_stdout(sys.stderr), _safe_logs():
            report: Report = _run(args)
    except KeyboardInterrupt:
        print("flash-data: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if args.traceback:
            _print(_safe("".join(traceback.format_exception(error)).rstrip()), sys.stderr)
        message = _describe(error)
        _print(_safe(f"flash-data {args.command}: {message}"), sys.stderr)
        if args.json:
            _print(_as_json({"error": message}), sys.stdout)
        return _CANNOT_RUN
    _print(_as_json(report.data) if args.json else _safe("\n".join(report.lines)), sys.stdout)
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


def _safe(text: str) -> str:
    """Without passwords, signatures and terminal escapes."""
    return "\n".join(map(printable, scrub(text, "").split("\n")))


def _as_json(data: dict[str, Any]) -> str:
    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {scrubbed(name): scrubbed(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(scrubbed, value))
        return scrub(value, "") if isinstance(value, str) else value

    return json.dumps(scrubbed(data), indent=2, default=lambda value: scrub(str(value), ""))


@contextlib.contextmanager
def _safe_logs() -> Iterator[None]:
    """Whichever handler prints a message, ours or a library's, it gets the safe text."""
    make = logging.getLogRecordFactory()

    def make_safe(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        with contextlib.suppress(TypeError, ValueError):  # logging reports a bad format itself
            record.msg, record.args = _safe(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(make_safe)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)


def _print(text: str, stream: Any) -> None:
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
