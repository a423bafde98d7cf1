"""The formats of recordings, told by name and by first bytes. This module imports nothing heavy."""

from __future__ import annotations

import re
from collections.abc import Sequence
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
_NOTES = (".", "readme", "license", "licence", "thumbs.db", "desktop.ini")
_PROPHESEE = re.compile(rb"% ?(evt \d|format EVT|Data file containing)", re.IGNORECASE)


def plain_name(url: str) -> str:
    """The URL without the query that a signed address ends in."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def is_recording_name(url: str) -> bool:
    name = plain_name(url).rpartition("/")[2].lower()
    return name.endswith(SUFFIXES) and not name.startswith(".") and not name.endswith(_SIDECARS)


def recordings_among(urls: Sequence[str], format: str | None) -> list[str]:
    """With a format, any file is one, but for labels and notes."""
    if format is None and (found := list(filter(is_recording_name, urls))):
        return found
    names = (plain_name(url).rpartition("/")[2].lower() for url in urls)
    return [
        url
        for url, name in zip(urls, names, strict=True)
        if (format or name.endswith(TEXT_SUFFIXES))
        and not name.startswith(_NOTES)
        and not name.endswith(_SIDECARS)
    ]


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
        return _rises_like_nmnist(head)
    if found == "npy":
        return all(f"('{field}',".encode() in head for field in "xyp")
    if found == "npz":
        is_named_so = "event" in url.lower() or "dvs" in url.lower()
        return is_named_so and re.match(rb"(events|[xytp])\.npy", head[30:]) is not None
    if found == "hdf5":
        return b"events\0" in head or b"spikes\0" in head or b"CD\0" in head
    return found not in (None, "text")


def _rises_like_nmnist(head: bytes) -> bool:
    records = [head[start : start + 5] for start in range(0, len(head) - 4, 5)]
    times = [int.from_bytes(record[2:], "big") & 0x7FFFFF for record in records if record[1] != 240]
    return len(set(times)) > 1 and times == sorted(times)
