"""`Probe`: the look at paths and URLs by which their format is told."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from flash_data.core.reader import Shard
from flash_data.errors import DataError
from flash_data.io import patterns, remote

_HEAD_BYTES = 4096
_NAMES_A_FOLDER = 64


class Probe:
    """What an opener may ask about the user's paths. Each answer is fetched once, when first needed.

    Args:
        urls: A path, URL, glob or brace pattern, or a list of those.
        storage_options: As `WebDataset` takes them.

    Attributes:
        urls: As a list.
    """

    def __init__(self, urls: patterns.Urls, *, storage_options: dict[str, Any] | None = None) -> None:
        self.urls, self._options = patterns.as_list(urls), storage_options
        self._present: dict[str, bool] = {}

    @cached_property
    def folder(self) -> str | None:
        """The URL, when exactly one folder was given."""
        if len(self.urls) != 1 or not patterns.is_folder(self.urls[0], self._options):
            return None
        return remote.local_path(self.urls[0]) if remote.is_local(self.urls[0]) else self.urls[0]

    def has(self, relative: str) -> bool:
        """Whether `folder` holds this file or folder."""
        if relative not in self._present:
            self._present[relative] = bool(
                self.folder and remote.exists(self.url_of(relative), options=self._options)
            )
        return self._present[relative]

    def url_of(self, relative: str) -> str:
        """The path or URL of a file in `folder`. Raises DataError if the name leads out of it."""
        assert self.folder is not None, "The paths are not one folder."
        if {"", ".."} & set(re.split(r"[/\\]", relative)) or "\0" in relative:
            cause = f"the name {relative!r} leads out of the folder"
            raise DataError(cause, file=remote.redact(self.folder), fix="move the file inside")
        return remote.join(self.folder, relative)

    def read(self, url: str, limit: int | None = None) -> bytes:
        """A small file, or its first `limit` bytes. Raises DataError if it cannot be had."""
        return remote.read_bytes(url, limit, options=self._options)

    @cached_property
    def shards(self) -> list[Shard]:
        """`files`, with their sizes where a listing has told them."""
        if self.folder is None:
            found = [
                file for files, _ in patterns.find_each(self.urls, options=self._options) for file in files
            ]
        else:
            found = patterns.list_folder(self.folder, self._options)[0]
        return [Shard(file.url, file.info.size) for file in found]

    @cached_property
    def files(self) -> list[str]:
        """The files that the paths stand for. Of a folder, its direct files, which may be none."""
        return [shard.name for shard in self.shards]

    @cached_property
    def head(self) -> bytes:
        """The first 4 KB of the first file."""
        return self.read(self.files[0], _HEAD_BYTES) if self.files else b""

    @cached_property
    def sample_names(self) -> list[str]:
        """Some names from all depths of `folder`, relative to it."""
        return [prefix + name for prefix, names in self._listing.items() for name in names[:_NAMES_A_FOLDER]]

    @cached_property
    def _listing(self) -> dict[str, list[str]]:
        return patterns.walk(self.folder, self._options) if self.folder else {}
