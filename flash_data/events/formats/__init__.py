"""The formats of recordings, told by name and by first bytes. This module imports nothing heavy."""

from __future__ import annotations

import math
import re
from itertools import pairwise
from typing import Literal

SUFFIXES = (".aedat", ".aedat4", ".es", ".bin", ".dat", ".raw", ".h5", ".hdf5", ".npy", ".npz")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")  # recordings only where there are no others, as notes end so too
Format = Literal[
    "nmnist", "bin", "dat", "evt2", "evt21", "evt3", "aedat", "aedat4",
    "es", "hdf5", "npy", "npz", "text", "csv",
]  # fmt: skip
# The reader for each.
READ_AS = {
    **dict.fromkeys(("nmnist", "bin"), "bin"),
    **dict.fromkeys(("dat", "evt2", "evt21", "evt3"), "prophesee"),
    **dict.fromkeys(("text", "csv"), "text"),
    **{name: name for name in ("aedat", "aedat4", "es", "hdf5", "npy", "npz")},
}
TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz")
# By a file's first bytes. The first that fits counts.
_SIGNATURES = {
    b"#!AER-DAT4": "aedat4",
    b"#!AER-DAT": "aedat",
    b"Event Stream": "es",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
}
BOXES_SUFFIX = "_bbox.npy"
INTERVALS_SUFFIX = "_labels.csv"
_SIDECARS = (BOXES_SUFFIX, INTERVALS_SUFFIX)
_OUR_CACHE = re.compile(r"(^|/)[0-9a-f]{32}/(index|entries)[^/]*$")
# What lies beside recordings. A recording may be called so too, so only the content can rule a file out.
_SIDE_WORDS = re.compile(
    r"readme|licen[cs]e|citation|changelog|errata|requirements|checksum|config|setting|param|calib|trinsic"
    r"|rectif|matrix|distort|timestamp|truth|odometry|trajectory|trigger|label|annotation|mapping|metric|tfevents"
    r"|voxel|tensor"
    r"|(?<![a-z])(notes?|info|meta|metadata|index|lists?|log|stats|mean|std|imu|gyro|gps|gt|poses?|bias|biases"
    r"|times|ts|images|frames|depth|flow|masks?|bbox|boxes|classes|trials|splits?|sums)(?![a-z])"
)
SPELLINGS = {
    "x": ("x", "xs"),
    "y": ("y", "ys"),
    "t": ("t", "ts", "time", "times", "timestamp", "timestamps"),
    "p": ("p", "ps", "pol", "polarity", "polarities", "on"),
}
_FIELD_OF = {spelling: field for field, spellings in SPELLINGS.items() for spelling in spellings}
_NOT_A_NAME = re.compile(r"""["'#%]| ?[(\[].*?[)\]]|_[mun]?s\b""")  # quotes, comment signs and units
_PROPHESEE = re.compile(rb"% ?(evt \d|format EVT|Data file containing)", re.IGNORECASE)


def plain_name(url: str) -> str:
    """The URL without the query that a signed address ends in."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def name_of(url: str) -> str:
    """The file's own name, in lower case."""
    return plain_name(url).rpartition("/")[2].lower()


def is_never_a_recording(url: str) -> bool:
    """Hidden files, label files and our own cache."""
    name = name_of(url)
    is_cache = name.startswith(("index", "entries")) and _OUR_CACHE.search(plain_name(url)) is not None
    return is_cache or name.startswith(".") or name.endswith(_SIDECARS)


def has_side_name(name: str) -> bool:
    return _SIDE_WORDS.search(name.lower()) is not None


def is_recording_name(url: str) -> bool:
    name = name_of(url)
    fits = name.endswith(SUFFIXES) or (name.endswith(TEXT_SUFFIXES) and not has_side_name(name))
    return fits and not is_never_a_recording(url)


def is_tar_name(url: str) -> bool:
    return plain_name(url).lower().endswith(TAR_SUFFIXES)


def format_of(url: str, head: bytes) -> str | None:
    """The format's name. N-MNIST's and text have no header, and go by their suffixes."""
    name = plain_name(url).lower()
    for signature, found in _SIGNATURES.items():
        if head.startswith(signature):
            return found
    if name.endswith(".bin"):
        return "bin"
    if name.endswith(TEXT_SUFFIXES):
        return "text"
    if head.startswith(b"%") and (name.endswith((".dat", ".raw")) or _PROPHESEE.search(head)):
        return "prophesee"
    return None


def surely_events(url: str, head: bytes) -> bool:
    """Whether a file is a recording and could be nothing else, going by its first few kilobytes."""
    found = format_of(url, head)
    if found == "bin":
        return rising_share(head) == 1
    if found == "npy":
        return all(f"('{field}',".encode() in head for field in "xyp")
    if found == "npz":
        is_named_so = "event" in url.lower() or "dvs" in url.lower()
        return is_named_so and re.match(rb"(events|[xytp])\.npy", head[30:]) is not None
    if found == "hdf5":
        return b"events\0" in head or b"spikes\0" in head or b"CD\0" in head
    if found == "text":
        is_bare = "event" in name_of(url) and not re.search(rb"(?i)[a-df-z]", head)  # "e" is in numbers too
        return is_text_of_events(head, needs_header=not is_bare)
    return found is not None


def is_text_of_events(head: bytes, *, needs_header: bool) -> bool:
    """Whether most of the first lines have whole coordinates, a time and a polarity."""
    text = head.decode("ascii", "ignore").replace("\0", "")  # no other character matters here
    text = _NOT_A_NAME.sub("", text.lower())
    lines = filter(str.strip, text.splitlines())
    rows = [[cell.strip() for cell in line.split(separator_of(line))] for line in lines]
    for number, row in enumerate(rows):
        fields = [_FIELD_OF.get(cell, "") for cell in row]
        if set(fields) >= set("xytp"):
            return _mostly_events(rows[number + 1 :], fields)
    rows = [row for row in rows if not row[0][:1].isalpha() and len(row) > 2]  # less titles and sizes
    if needs_header or not rows or len(rows[0]) != 4:
        return False
    if len(rows) <= 4 and [_value(cell) for cell in rows[-1][:2]] == [0, 0]:  # a camera's matrix
        return False
    return any(_mostly_events(rows, list(order)) for order in ("txyp", "xytp", "xypt", "tpxy"))


def separator_of(line: str) -> str | None:
    """None stands for spaces. A comma comes last, as it may be a decimal one."""
    return next((sign for sign in ";\t|," if sign in line.strip()), None)


def _mostly_events(rows: list[list[str]], fields: list[str]) -> bool:
    fitting = 0
    for row in rows:
        values = dict(zip(fields, map(_value, row), strict=False))
        x, y, t, p = (values.get(field, math.nan) for field in "xytp")
        fitting += x % 1 == 0 and y % 1 == 0 and math.isfinite(t) and p in (-1, 0, 1, 2)
    return 2 * fitting >= len(rows)


def _value(cell: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(cell, cell).replace(",", "."))
    except ValueError:
        return math.nan


def rising_share(head: bytes) -> float:
    """The share of times that do not fall, if these are N-MNIST's records."""
    records = [head[start : start + 5] for start in range(0, len(head) - 4, 5)]
    times = [int.from_bytes(record[2:], "big") & 0x7FFFFF for record in records if record[1] != 240]
    return sum(a <= b for a, b in pairwise(times)) / (len(times) - 1) if len(set(times)) > 1 else 0
