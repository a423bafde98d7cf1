"""Which of the files that some paths stand for are recordings, and which are their labels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable

from flash_data.codecs.text import is_text
from flash_data.errors import DataError
from flash_data.events.formats import (
    BOXES_SUFFIX,
    INTERVALS_SUFFIX,
    READ_AS,
    SUFFIXES,
    TEXT_SUFFIXES,
    format_of,
    has_side_name,
    is_never_a_recording,
    is_tar_name,
    is_text_of_events,
    name_of,
    rising_share,
)
from flash_data.events.formats.base import OtherData
from flash_data.events.formats.recording import Recording
from flash_data.io import patterns, remote
from flash_data.io.urls import folder_of, is_http, split_tail
from flash_data.sources.split_names import refuse_several_splits, split_of

_OF_CAMERAS = (".aedat", ".aedat4", ".es", ".raw")
_OF_ARRAYS = (".h5", ".hdf5", ".npy", ".npz")
_OF_OTHERS = re.compile(
    r"\.(json|ya?ml|toml|ini|cfg|xml|md|pdf|py|m|png|jpe?g|mp4|avi|zip|ckpt|bias|(tmp_)?index)$"
)
_DIGITS = re.compile(r"\d+")
_LOOKED_AT = 8
_HEAD_BYTES = 4096
_NEARLY_SORTED = 0.75  # in other data, about half of the times fall
_LABEL_FILE = re.compile(f"(.*)({re.escape(BOXES_SUFFIX)}|{re.escape(INTERVALS_SUFFIX)})", re.IGNORECASE)
_SUFFIX = re.compile(
    r"(\.(dat|raw|aedat4?))?(\.\w+)?$", re.IGNORECASE
)  # a converted file may keep its old one
_ENDING = re.compile(r"_(td|cd|events)$", re.IGNORECASE)


def are_shards(paths: list[str], format: str | None) -> bool:
    if len(paths) != 1 or not os.path.isdir(paths[0]):
        return bool(paths) and (is_tar_name(paths[0]) or paths[0].startswith("pipe:"))
    if not any(map(is_tar_name, patterns.entries(paths[0])[0])):
        return False
    # An archive that lies beside its unpacked contents is not the data.
    names = patterns.files_below(paths[0])
    others = [name for name in names if not is_tar_name(name) and ("/" in name or name.endswith(SUFFIXES))]
    return not _recordings_among({remote.join(paths[0], name): name for name in others}, format)


def find_recordings(paths: list[str], format: str | None) -> tuple[list[str], set[str] | None, bool]:
    """The recordings, all listed files if only folders were given, and whether there were subfolders."""
    urls: list[str] = []
    listed: set[str] | None = set()
    nested = False
    each = ([path] if os.path.lexists(path) else patterns.expand_braces(path) for path in paths)
    for path in itertools.chain.from_iterable(each):
        if (remote.is_local(path) or not name_of(path).endswith(SUFFIXES)) and patterns.is_folder(path):
            folder = remote.local_path(path) if remote.is_local(path) else path
            names = {remote.join(folder, name): name for name in patterns.files_below(folder)}
            own = _recordings_among(names, format)
            by_name = all(split_of(os.path.basename(names[url])) for url in own)  # as in SHD
            refuse_several_splits((names[url] for url in own), folder, by_file_name=by_name)
            nested = nested or any("/" in names[url] for url in own)
            if listed is not None:
                listed.update(names)
        else:
            files = [file for files, _ in patterns.find_each(path) for file in files]
            names = {file.url: name_of(file.url) for file in files if file.found_by != "name"}
            wanted = set(_recordings_among(names, format))
            own = [file.url for file in files if file.found_by == "name" or file.url in wanted]
            listed = None
        if not own:
            raise DataError(
                f"There are no event recordings among its {len(names)} files, {list(names.values())[:3]}",
                file=remote.redact(path),
                fix=f"Check the path, or name one file. Unless you pass format=, recordings end in "
                f"{', '.join(SUFFIXES + TEXT_SUFFIXES)}.",
            )
        urls += own
    if not urls:
        raise DataError("The list of recordings is empty", fix="Check the pattern that made it.")
    return urls, listed, nested


def _recordings_among(paths: dict[str, str], format: str | None) -> list[str]:
    """Of these URLs, each with its path below the folder. Text counts only where there is nothing else."""
    paths = {url: path.lower() for url, path in paths.items() if not is_never_a_recording(url)}
    if format is not None:
        paths = {url: path for url, path in paths.items() if not _OF_OTHERS.search(path)}
        return _without_side_files(paths, _series_finder(list(paths.values())), format)
    binary = {url: path for url, path in paths.items() if path.endswith(SUFFIXES)}
    text = {url: path for url, path in paths.items() if path.endswith(TEXT_SUFFIXES)}
    series_of = _series_finder([*binary.values(), *text.values()])
    return _without_side_files(binary, series_of, None) or _without_side_files(text, series_of, None)


def _series_finder(paths: list[str]) -> Callable[[str], str | None]:
    """A function that names the series of a file that may be no recording, and gives None for the others."""
    has_plain = any(map(_is_plainly_named, paths))
    has_nested = any("/" in path and not has_side_name(path) for path in paths)

    @functools.cache  # most names differ only in their numbers
    def series_in(folder: str, name: str) -> str | None:
        if _is_plainly_named(name):
            return None
        if not has_side_name(name) and has_side_name(folder):
            return folder
        stands_apart = has_plain or (has_nested and not folder) or split_of(name)
        return name if stands_apart or has_side_name(name) else None

    def series_of(path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        return None if name.endswith(_OF_CAMERAS) else series_in(folder, _DIGITS.sub("0", name))

    return series_of


def _is_plainly_named(path: str) -> bool:
    name = path.rpartition("/")[2]
    is_likely = name.endswith((".bin", ".dat")) or "event" in name
    return name.endswith(_OF_CAMERAS) or (is_likely and not has_side_name(name))


def _without_side_files(
    paths: dict[str, str], series_of: Callable[[str], str | None], format: str | None
) -> list[str]:
    """A series of doubtful files stays or goes as one, so that a damaged one among them is reported."""
    series = defaultdict(list)
    for url, path in paths.items():
        series[series_of(path)].append(url)
    kept = set(series.pop(None, []))
    for urls in series.values():
        if any(_may_hold_events(url, format) for url in urls[:: -(-len(urls) // _LOOKED_AT)]):
            kept.update(urls)
    return [url for url in paths if url in kept]


def _may_hold_events(url: str, format: str | None) -> bool:
    """False only for a file that is known to hold something else."""
    try:
        head = remote.read_bytes(url, _HEAD_BYTES)
        is_array = name_of(url).endswith(_OF_ARRAYS)  # and damaged, if it holds text
        kind = format_of(url, head) or (
            "text" if is_text(head) and not is_array else READ_AS.get(format or "")
        )
        if kind == "text":
            return is_text_of_events(head, needs_header=False) or _opens_as_text(head)
        if kind == "bin":
            return not head or rising_share(head) > _NEARLY_SORTED
        if kind in ("npy", "npz", "hdf5"):
            Recording(url).sensor()
        return True
    except DataError as error:
        return not isinstance(error, OtherData) and "pickled" not in error.cause


def _opens_as_text(head: bytes) -> bool:
    with contextlib.suppress(DataError):
        Recording("head.txt", data=head).sensor()
        return True
    return False


class LabelFiles:
    """The label files beside recordings, whatever the letter case of their suffixes.

    Args:
        files: All the files beside them, where those are known.
    """

    def __init__(self, urls: list[str], files: set[str] | None) -> None:
        self.listed: dict[str, dict[str, str]] = {}
        self._unlisted: set[str] = set()
        if files is None:
            files = set()
            for folder in {folder_of(url) for url in urls}:
                self._unlisted.add(folder)
                with contextlib.suppress(DataError):
                    if not is_http(folder):  # a web server need not list its folders
                        files.update(remote.join(folder, name) for name in patterns.entries(folder)[0])
                        self._unlisted.remove(folder)
        for url in sorted(url for url in files if name_of(url).endswith((BOXES_SUFFIX, INTERVALS_SUFFIX))):
            if found := _LABEL_FILE.fullmatch(split_tail(url)[0]):
                self.listed.setdefault(found[1], {})[found[2].lower()] = url

    def of(self, url: str) -> dict[str, str]:
        if not self.listed and not self._unlisted:
            return {}
        head, tail = split_tail(url)
        name = _SUFFIX.sub("", head, count=1)
        stem = _ENDING.sub("", name)
        if folder_of(url) not in self._unlisted or head.lower().endswith(".bin"):  # too small to ask about
            return dict(sorted((self.listed.get(stem, {}) | self.listed.get(name, {})).items()))
        found = {}
        for suffix in (BOXES_SUFFIX, INTERVALS_SUFFIX):
            spellings = (stem + one + tail for one in (suffix, suffix[:-3] + suffix[-3:].upper()))
            if label_file := next(filter(remote.exists, spellings), None):
                found[suffix] = label_file
        return found
