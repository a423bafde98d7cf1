"""The command's grammar, output and exit status. It imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from flash_data import __version__
from flash_data.cli.report import STAGES, Report, printable
from flash_data.errors import DataError
from flash_data.io.urls import scrub

_CANNOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, or 1 if it found bad data, or 2 if it could not run."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return _CANNOT_RUN
    try:
        from flash_data.cli import commands  # not needed for --help

        # What users' code prints must not spoil the report.
        with contextlib.redirect_stdout(sys.stderr), _safe_logs():
            report: Report = getattr(commands, args.command)(args)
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


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(scrub(message, "")))  # it quotes arguments, which a glob may have given


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="flash-data",
        description="Look at your data, check it, pack it, and find what slows its loading.",
        epilog="Exit status: 0 if all is well, 1 if bad data was found, 2 if the command could not run.",
    )
    parser.add_argument("--version", action="version", version=f"flash-data {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(example: str, summary: str, details: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        epilog = f"Example: flash-data {example}"
        return subparsers.add_parser(example.split()[0], help=summary, description=description, epilog=epilog)

    inspect = command(
        "inspect 'data/train-{000..031}.tar'",
        "show format, fields, shapes and shard sizes, and the YAML that loads them",
        "Reads only a quick sample, however large the data.",
    )
    check = command(
        "check photos/",
        "decode every sample and list the bad ones",
        "Given a config, samples also go through its transform and Task. Exits with 1 if any is bad.",
    )
    index = command(
        "index 'data/train-*.tar'",
        "count the samples in tar shards, so that loaders have a length",
        "Writes flash-data-index.json beside the shards. Progress bars and estimated_stepping_batches then "
        "know the number of steps; the order of samples does not change.",
    )
    preview = command(
        "preview config.yaml -o batch.png",
        "draw a batch as the model receives it",
        "Images with boxes and class names, event frames, or a window's frames and action curves.",
    )
    doctor = command(
        "doctor config.yaml",
        "time each stage of loading, and name the change that would help most",
        "Runs the loader alone, without training.",
    )
    pack = command(
        "pack photos/ -o photos.pack",
        "write a source as a pack, a .beton file or tar shards",
        "By default images keep their bytes. An interrupted run goes on when it is started again.",
    )
    cache = command(
        "cache list cache/",
        "list or clear the caches in a folder",
        "Clearing removes nothing but caches, and does not disturb running jobs.",
    )

    for each in (inspect, check, index, pack):
        text = "a file, folder, glob, brace pattern or URL (several make one source), or a YAML config"
        each.add_argument("source", metavar="SOURCE", nargs="+", help=text)
        text = "in tar shards, whether a.1.jpg is the field 1.jpg of a, or jpg of the key a.1"
        each.add_argument("--dots", choices=("auto", "field", "key"), default="auto", help=text)
    for each in (inspect, check, index, pack, preview, doctor):
        text = "true: photos and their targets are upright, as EXIF says; false: they are as stored"
        each.add_argument("--exif", choices=("true", "false"), type=str.lower, help=text)
    for each in (preview, doctor):
        text = "a LightningCLI config ending in .yaml, or the data's own path or URL"
        each.add_argument("source", metavar="CONFIG", nargs="+", help=text)
    for each in (inspect, check, index, pack, preview, doctor):
        default = "all" if each in (check, index) else "the first it has"
        each.add_argument("--stage", choices=STAGES, help=f"which data of a config (default: {default})")
    for each in (check, preview, doctor):
        text = "the model's class path, such as train.Classifier (default: the config's)"
        each.add_argument("--model", metavar="CLASS", help=text)

    _add_count(inspect, "--samples", "how many to read", 64)
    _add_count(check, "--workers", "threads (default: one per core)")

    where = index.add_mutually_exclusive_group()
    text = "write here, if the shards' folder is read-only"
    where.add_argument("-o", "--output", metavar="FILE", help=text)
    where.add_argument("--count-only", action="store_true", help="write nothing")
    _add_count(index, "--workers", "shards counted at once (default: two per core)")

    text = "default: %(default)s"
    preview.add_argument("-o", "--output", type=_png, default="preview.png", metavar="PNG", help=text)

    text = "how long to load (default: %(default)s)"
    doctor.add_argument("--seconds", type=_duration, default=5, metavar="S", help=text)
    doctor.add_argument("--device", help="where batches go, such as cpu or cuda:0 (default: as the Trainer)")

    text = "NAME.beton for FFCV's format, NAME-%%06d.tar or NAME.tar for tar, or else a pack's folder"
    pack.add_argument("-o", "--output", required=True, metavar="PATH", help=text)
    text = "store images as they are, as new JPEGs, or decoded (default: %(default)s)"
    pack.add_argument("--images", choices=("original", "jpg", "raw"), default="original", help=text)
    _add_count(pack, "--max-resolution", "shrink images whose longer side is above this")
    _add_count(pack, "--jpeg-quality", "for images that are encoded again", 90)
    _add_count(pack, "--shard-mb", "the size of a tar shard, in megabytes")
    _add_count(pack, "--workers", "default: one per core")
    pack.add_argument("--overwrite", action="store_true", help="replace what flash-data wrote there before")

    cache.add_argument("action", choices=("list", "clear"))
    cache.add_argument("folder", metavar="FOLDER", type=Path, help="the folder that was given as cache=")
    cache.add_argument("--key", default="", help="only the caches whose key starts with this")

    for each in subparsers.choices.values():
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        each.add_argument("--quiet", action="store_true", help="show no progress bar")
        each.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def _add_count(command: argparse.ArgumentParser, flag: str, text: str, default: int | None = None) -> None:
    text += "" if default is None else " (default: %(default)s)"
    command.add_argument(flag, type=_count, default=default, metavar="N", help=text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _png(text: str) -> Path:
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png")
    return Path(text)


def _duration(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)
