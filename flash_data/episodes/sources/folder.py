"""A data set's files by relative name, on a disk, behind a URL or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Unavailable, retried
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_http
from flash_data.support.optional import require

_POINTER_BYTES = 1024  # the most that Git LFS allows a pointer
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_INFO = "meta/info.json"
_DOWNLOADS = 8
_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")
T = TypeVar("T")


@dataclass(frozen=True)
class DatasetFile:
    url: str
    size: int | None = None
    version: str | None = None
    exists: bool = True
    options: Options = field(default=None, compare=False, repr=False)


def states_of(files: Iterable[DatasetFile]) -> tuple[str, ...]:
    """They change when the files do."""
    return tuple(f"{remote.redact(file.url)}:{file.size}:{file.version}" for file in files)


def refuse_pointer(file: DatasetFile) -> None:
    if file.size is None or file.size < _POINTER_BYTES:
        remote.read_bytes(file.url, _POINTER_BYTES, options=file.options)  # which refuses it


def open_folder(root: str | Path, revision: str | None, options: Options) -> Folder:
    text = os.fspath(root)
    if isinstance(root, str) and _HUB_ID.fullmatch(text) and not os.path.isdir(text):
        return _from_hub(text, revision)
    if revision is not None:
        raise ValueError(f"revision= is for Hub ids such as 'lerobot/pusht', not for {remote.redact(text)}.")
    return Folder(remote.local_path(text) if remote.is_local(text) else text, options)


def _from_hub(repo: str, revision: str | None) -> Folder:
    hub_home = os.environ.get("HF_HOME", "~/.cache/huggingface")
    recorded = remote.local_path(f"{os.environ.get('HF_LEROBOT_HOME', f'{hub_home}/lerobot')}/{repo}")
    if revision is None and os.path.isfile(f"{recorded}/{_INFO}"):
        return Folder(recorded, None)  # where LeRobot records data sets
    if os.path.isdir(repo.partition("/")[0]):
        return Folder(remote.local_path(repo), None)  # a mistyped path, which is no reason to go online
    return HubFolder(repo, revision)


class Folder:
    """Each top-level subfolder is listed once, when first asked about. Web servers are not listed."""

    def __init__(self, root: str, options: Options) -> None:
        self.root, self.options = root, options
        self.name = remote.redact(root)
        self.listable = not is_http(root)
        self._listings: dict[str, dict[str, FileInfo]] = {}

    def has(self, name: str) -> bool:
        if self.listable and "/" in name:
            return name in self._listing(name)
        return remote.exists(self.url(name), options=self.options)

    def url(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise DataError(f"the path {name!r} leads out of the data set", file=self.name, fix="correct it")
        return remote.join(self.root, name)

    def file(self, name: str) -> DatasetFile:
        info = self._listing(name).get(name) if self.listable and "/" in name else FileInfo()
        return DatasetFile(
            self.url(name), *(info or FileInfo()), exists=info is not None, options=self.options
        )

    def under(self, prefix: str, suffix: str) -> list[str]:
        """The names that start and end so, with their numbers in ascending order."""
        names = self._listing(prefix) if self.listable else ()
        return sorted(
            (name for name in names if name.startswith(prefix) and name.endswith(suffix)), key=_natural
        )

    def read(self, name: str) -> bytes:
        self.fetch([name])
        return remote.read_bytes(self.url(name), options=self.options)

    def fetch(self, names: Sequence[str]) -> None:
        """Make these files readable at their URLs."""

    def _listing(self, name: str) -> dict[str, FileInfo]:
        top = name.partition("/")[0]
        if top not in self._listings:
            self._listings[top] = dict(self._list(top))
        return self._listings[top]

    def _list(self, top: str) -> Iterable[tuple[str, FileInfo]]:
        infos = patterns.infos_below(self.url(top), self.options)
        return ((f"{top}/{name}", info) for name, info in infos.items())


def _natural(name: str) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,18})", name))]


class HubFolder(Folder):
    """A snapshot in huggingface_hub's cache, into which only the files asked for are downloaded."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self._repo = repo
        info = Path(self._download(_INFO, revision or self._version_tag()))
        super().__init__(str(info.parents[1]), None)
        self._commit = info.parents[1].name
        self._online = self._tree()
        self.fetch(self.under("meta/", ""))  # all of it, so that it reads the same when offline

    def _tree(self) -> dict[str, FileInfo] | None:
        hub = require("huggingface_hub", "episodes")
        if hub.constants.HF_HUB_OFFLINE:
            return None

        def listing() -> dict[str, FileInfo]:
            entries = hub.list_repo_tree(
                self._repo, recursive=True, revision=self._commit, repo_type="dataset"
            )
            return {
                entry.path: FileInfo(entry.size, self._commit) for entry in entries if hasattr(entry, "size")
            }

        return self._ask(listing)

    def _version_tag(self) -> str | None:
        """As LeRobot does, prefer the tag of the newest format that can be read to the main branch."""
        hub = require("huggingface_hub", "episodes")
        tags = None
        if not hub.constants.HF_HUB_OFFLINE:
            with suppress(Unavailable):  # the download will say what is wrong
                refs = self._ask(lambda: hub.list_repo_refs(self._repo, repo_type="dataset"))
                tags = refs and [ref.name for ref in (*refs.tags, *refs.branches)]
        for tag in _VERSION_TAGS:
            if tags is None:
                cached = hub.try_to_load_from_cache(self._repo, _INFO, revision=tag, repo_type="dataset")
                if isinstance(cached, str):
                    return tag
            elif tag in tags:
                return tag
        return None

    def _ask(self, question: Callable[[], T]) -> T | None:
        """The Hub's answer, or None without a connection. A 429 or 503 is tried again."""

        def attempt() -> T | None:
            try:
                return question()
            except Exception as error:  # whichever its HTTP client raises
                if getattr(error, "response", None) is None:
                    return None
                raise

        return retried(attempt, f"hf://datasets/{self._repo}", None)

    def _list(self, top: str) -> Iterable[tuple[str, FileInfo]]:
        if self._online is None:
            return ((name, FileInfo(info.size, self._commit)) for name, info in super()._list(top))
        shown = (name for name in self._online if name.startswith(f"{top}/") and "/." not in name)
        return ((name, self._online[name]) for name in shown)

    def fetch(self, names: Sequence[str]) -> None:
        absent = [name for name in names if not os.path.exists(self.url(name))]
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(lambda name: self._download(name, self._commit), absent))

    def _download(self, name: str, revision: str | None) -> str:
        hub = require("huggingface_hub", "episodes")
        try:
            return hub.hf_hub_download(self._repo, name, repo_type="dataset", revision=revision)
        except Exception as error:  # as above
            reason = str(error).strip().partition("\n")[0]
            raise DataError(
                f"it is no local folder, and {name} cannot be had from the Hugging Face Hub ({reason})",
                file=self._repo,
                fix="check the path or id and the revision; for a private data set, run `hf auth login`",
            ) from error
