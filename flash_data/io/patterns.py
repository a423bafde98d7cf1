"""From what the user wrote (paths, URLs, globs, brace patterns, folders) to a list of files."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import heapq
import html
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote, urljoin

import bracex

from flash_data.errors import DataError
from flash_data.io import remote, transports
from flash_data.io.transfer import Download, Unavailable, retried
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import (
    as_text,
    basename,
    is_http,
    is_local,
    is_pipe,
    join,
    local_path,
    redact,
    split_tail,
)

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Entry = tuple[str, bool, FileInfo]  # its name, whether it is a folder, and what came for free

MAX_FILES = 5_000_000
# What a shell takes as text: an escaped character, a quotation, a comment, or a group of commands.
_SHELL_TEXT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\s)#[^\n]*|\{(?=\s)""", re.DOTALL)
_SHARD_NAME = re.compile(r"([\w.,/{}+=%@-]+\.(?:tar|tgz|tbz2?|txz|tzst)\b[\w.]*)")
_HIDE, _SHOW = str.maketrans("{,}", "\ufdd0\ufdd1\ufdd2"), str.maketrans("\ufdd0\ufdd1\ufdd2", "{,}")
_MAGIC = re.compile(r"[*?\[]")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")
_LINK = re.compile(r"""href\s*=\s*["']([^"'?#]+)["']""", re.IGNORECASE)
_JUNK = frozenset({"thumbs.db", "desktop.ini", "__macosx"})
_LISTING_BYTES = 64 << 20
_FEW = 8
_WALKED_LOCALLY, _WALKED_REMOTELY = 128, 24
_TELLING = re.compile(r"train|val|test|ima?g|label|annot|mask", re.IGNORECASE)
OUTPUT_FOLDERS = ("runs", "lightning_logs", "wandb", "venv", "node_modules")
_DEEPEST = 32


class File(NamedTuple):
    """`info` holds what came for free. `found_by` is "name", "glob" or "folder"."""

    url: str
    info: FileInfo = FileInfo()
    found_by: str = "name"


def expand(urls: Urls, *, options: Options = None) -> list[str]:
    """The files, in the order given; matches and a folder's direct files are sorted. Paths are absolute."""
    return [file.url for files, _ in find_each(urls, options=options) for file in files]


def find_each(urls: Urls, *, options: Options = None) -> Iterator[tuple[list[File], str]]:
    """The files of each name that is left once braces are expanded. Matching nothing is a DataError."""
    names = [name for url in as_list(urls) for name in _alternatives(url)]
    if not names:
        raise DataError("the list of files is empty", fix="check the pattern that made the list")
    return ((_matches(name, options, ask=len(names) <= _FEW), name) for name in names)


def as_list(urls: Urls) -> list[str]:
    return [as_text(url) for url in ([urls] if isinstance(urls, str | os.PathLike) else urls)]


def expand_braces(pattern: str) -> list[str]:
    """`{000..015}`, `{0..8..2}` and `{a,b}`, also nested. Other braces, such as `${HOME}`, stay."""
    if "{" not in pattern:
        return [pattern]
    try:
        escaped = pattern.replace("\\", "\\\\")  # Windows' separator escapes nothing
        names = bracex.expand(escaped, limit=MAX_FILES)
    except bracex.ExpansionLimitException:
        cause = f"the pattern stands for more than {MAX_FILES:,} files"
        raise DataError(cause, file=redact(pattern), fix="check its ranges") from None
    if is_pipe(pattern):
        return names
    return [f"./{name}" if is_pipe(name) else name for name in names]  # a file may be "{pipe:rm a,b}.tar"


def is_folder(url: str, options: Options = None) -> bool:
    if is_local(url):
        return os.path.isdir(local_path(url))
    if is_pipe(url) or _has_magic(url) or len(expand_braces(url)) > 1:
        return False
    if split_tail(url)[0].endswith("/"):
        return True
    if is_http(url) and _FILE_SUFFIX.search(basename(url)):
        return False
    try:
        return Download(url, options).describe().is_folder
    except Unavailable as error:
        return is_http(url) and error.status == 404  # a web server need not have a page for a folder


def list_folder(url: str, options: Options = None) -> tuple[list[File], list[str]]:
    """A folder's files and the URLs of its subfolders, both sorted, without hidden ones."""
    url = local_path(url) if is_local(url) else url
    listed = _listed(url, options)
    files = [File(join(url, name), info, "folder") for name, is_inner, info in listed if not is_inner]
    return files, [join(url, name) for name, is_inner, _ in listed if is_inner]


def entries(url: str, options: Options = None) -> tuple[list[str], list[str]]:
    """As `list_folder`, but only the names."""
    listed = _listed(url, options)
    files = [name for name, is_inner, _ in listed if not is_inner]
    return files, [name for name, is_inner, _ in listed if is_inner]


def files_below(url: str, options: Options = None, *, leave_out: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths of the files at any depth, relative to the folder. A folder's own come first.

    Args:
        leave_out: Subfolders whose names, with a slash after them, start so are not entered.
    """

    def below(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(local_path(folder)) if is_local(folder) else folder
        if real in above or len(above) > _DEEPEST:
            cause = f"the folder links to one above it, or is nested more than {_DEEPEST} deep"
            raise DataError(cause, file=redact(folder), fix="remove the link, or flatten the folders")
        files, folders = entries(folder, options)
        yield from (prefix + name for name in files)
        for name in folders:
            if not f"{name}/".startswith(leave_out):
                yield from below(join(folder, name), f"{prefix}{name}/", (*above, real))

    return below(url, "", ())


def infos_below(url: str, options: Options = None) -> dict[str, FileInfo]:
    """The size and version of each of `files_below`, with few requests. A missing folder has none."""
    if not is_local(url):
        found = retried(lambda: _found_in_store(url, options), url, options)
        return {name: info for name, info in found.items() if not any(map(_hidden, name.split("/")))}
    folder = local_path(url)
    paths = {name: f"{folder}/{name}" for name in files_below(folder)} if os.path.isdir(folder) else {}
    return {name: remote.stat(path) for name, path in paths.items() if os.path.isfile(path)}


def walk(url: str, options: Options = None, enter: Callable[[str], bool] = bool) -> dict[str, list[str]]:
    """The files of a bounded number of folders from all depths, by the folder's path and a slash."""
    most = _WALKED_LOCALLY if is_local(url) else _WALKED_REMOTELY
    waiting = [(0, "")]
    found: dict[str, list[str]] = {}
    while waiting and len(found) < most:
        cost, prefix = heapq.heappop(waiting)
        with contextlib.suppress(Unavailable):  # not every server lists its folders
            found[prefix], inner = entries(join(url, prefix[:-1]) if prefix else url, options)
            inner = [prefix + name + "/" for name in inner if name not in OUTPUT_FOLDERS]
            # A folder's later subfolders wait longer, so that many class folders cannot hide the others.
            inner.sort(key=lambda path: not _TELLING.search(path, len(prefix)))
            for place, path in enumerate(itertools.islice(filter(enter, inner), most)):
                heapq.heappush(waiting, (cost + 1 + place, path))
    return found


def _alternatives(url: str) -> list[str]:
    if not url:
        raise DataError("a path is empty", fix="check the variable or setting that it came from")
    if "{" not in url or (is_local(url) and os.path.lexists(local_path(url))):
        return [url]
    if is_pipe(url):
        return [command.translate(_SHOW) for command in expand_braces(_SHELL_TEXT.sub(_hide_braces, url))]
    return expand_braces(url)


def _hide_braces(text: re.Match[str]) -> str:
    """All but those in a shard's name, which needs quotes if it has a query."""
    pieces = _SHARD_NAME.split(text[0]) if text[0][0] in "'\"" else [text[0]]
    return "".join(piece if number % 2 else piece.translate(_HIDE) for number, piece in enumerate(pieces))


def _has_magic(url: str) -> bool:
    path = url if is_local(url) else split_tail(url)[0].split("://", 1)[-1]
    return bool(_MAGIC.search(path.partition("/")[2] if is_http(url) else path.partition("?versionId=")[0]))


def _hidden(name: str) -> bool:
    return not name or name.startswith(".") or name.lower() in _JUNK


def _matches(url: str, options: Options, ask: bool) -> list[File]:
    if is_pipe(url):
        return [File(url)]
    if is_local(url):
        url = local_path(url)
    if _has_magic(url) and not (is_local(url) and os.path.lexists(url)):
        files, problem = _glob(url, options), "no file matches this pattern"
    elif _may_be_folder(url, ask) and is_folder(url, options):
        files, problem = list_folder(url, options)[0], "this folder has no files directly in it"
    else:
        files, problem = [File(url)], ""
    if not files:
        raise DataError(problem, file=redact(url), fix="check the path; use ** to look into subfolders")
    return [file._replace(info=remote.stat(file.url)) for file in files] if is_local(url) else files


def _may_be_folder(url: str, ask: bool) -> bool:
    """Spares a request for each name of a long list."""
    return is_local(url) or not basename(url) or (ask and not _FILE_SUFFIX.search(basename(url)))


def _glob(url: str, options: Options) -> list[File]:
    if is_local(url):
        root = url
        # The folders that exist are meant as written, brackets and all.
        while not os.path.isdir(root) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        paths = glob.glob(os.path.join(glob.escape(root), os.path.relpath(url, root)), recursive=True)
        paths = sorted(path.replace(os.sep, "/") for path in paths)
        kept = (path for path in paths if not os.path.isdir(path) and not _hidden(basename(path)))
        return [File(path, found_by="glob") for path in kept]
    head, tail = split_tail(url)
    parts = head.split("/")
    fixed = 3 if is_http(url) else 2
    fixed += len(list(itertools.takewhile(lambda part: not _MAGIC.search(part), parts[fixed:])))
    folder, wanted = "/".join(parts[:fixed]) + "/" + tail, parts[fixed:]
    if is_http(url):
        return _glob_pages(folder, wanted, options)

    def attempt() -> list[File]:
        system, root = transports.filesystem(folder, options)
        system.invalidate_cache()
        prefix = root.rstrip("/") + "/" if root else ""
        return [
            File(join(folder, path.removeprefix(prefix)), transports.info_of(details), "glob")
            for path, details in sorted(system.glob(prefix + "/".join(wanted), detail=True).items())
            if details.get("type") != "directory" and not _hidden(path.rpartition("/")[2])
        ]

    return retried(attempt, url, options)


def _glob_pages(folder: str, wanted: list[str], options: Options) -> list[File]:
    if "**" in wanted:
        raise DataError("** does not work over HTTP", file=redact(folder), fix="use * for each level")
    files, folders = list_folder(folder, options)
    if len(wanted) == 1:
        matching = (file for file in files if fnmatch.fnmatchcase(basename(file.url), wanted[0]))
        return [file._replace(found_by="glob") for file in matching]
    inner = (child for child in folders if fnmatch.fnmatchcase(basename(child), wanted[0]))
    return [file for child in inner for file in _glob_pages(child, wanted[1:], options)]


def _listed(url: str, options: Options) -> list[_Entry]:
    if is_local(url):
        unknown = FileInfo()
        with remote.local_errors(url), os.scandir(local_path(url)) as found:
            listed = [(entry.name, entry.is_dir(), unknown) for entry in found]
    elif is_http(url):
        listed = _links(url, options)
    else:
        listed = retried(lambda: _listing(url, options), url, options)
    return sorted((entry for entry in listed if not _hidden(entry[0])), key=itemgetter(0))


def _found_in_store(url: str, options: Options) -> dict[str, FileInfo]:
    system, path = transports.filesystem(url, options)
    system.invalidate_cache()
    try:
        found = system.find(path, detail=True)
    except FileNotFoundError:
        return {}
    skip = len(path.strip("/"))
    return {
        name.lstrip("/")[skip:].lstrip("/"): transports.info_of(details) for name, details in found.items()
    }


def _listing(url: str, options: Options) -> list[_Entry]:
    system, path = transports.filesystem(url, options)
    system.invalidate_cache(path)
    listed = []
    for entry in system.ls(path, detail=True):
        if entry["name"].strip("/") != path.strip("/"):
            name = entry["name"].rstrip("/").rpartition("/")[2]
            listed.append((name, entry["type"] == "directory", transports.info_of(entry)))
    return listed


def _links(url: str, options: Options) -> list[_Entry]:
    """The entries of a web server's page for a folder. Links that lead elsewhere are left out."""
    try:
        page = remote.read_bytes(join(url, ""), _LISTING_BYTES, options=options).decode(errors="replace")
    except Unavailable as error:
        error.fix = "check the address; where the server lists no folders, name the files: a-{000..015}.tar"
        raise
    base = unquote(redact(join(url, "")))
    targets = {unquote(urljoin(redact(join(url, "")), html.unescape(link))) for link in _LINK.findall(page)}
    names = (target.removeprefix(base) for target in targets if target.startswith(base))
    return [
        (name.rstrip("/"), name.endswith("/"), FileInfo()) for name in names if "/" not in name.rstrip("/")
    ]
