"""Paths and URLs as text: telling them apart, joining them, and keeping their secrets."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://|(zip|tar|(simple|file|block)cache)::")
_TOP_OF_ARCHIVE = re.compile(r"^((?:\w+cache::)*(?:zip|tar))(?=::)")  # fsspec's short form of "zip://::"
_NOT_A_HOST = r"(?<!zip://)(?<!tar://)"  # what follows these is a member's name
_USER = re.compile(rf"(?<=://){_NOT_A_HOST}[^/?#]*@")
# Secret keys often hold a "/".
_USER_WITH_SLASH = re.compile(rf"(?<=://){_NOT_A_HOST}[^/:?@\[]+:(?!\d+[/?]|:)[^@]*@([^/?#]*@)?")
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]+://[^\s'\"<>]+")
_QUERY_IN_TEXT = re.compile(r"\?[\w.-]+=[^\s'\"<>]*")
_SECRET_OPTION = re.compile(r"key|secret|token|passw|auth|cookie|credential|connection_string", re.IGNORECASE)
_SHARD_IN_COMMAND = re.compile(r"(?<![^\s/'\"])[\w.+-]+\.(?:tar|tgz)(?:\.\w+)?(?![^\s?'\";|)])")
_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|sig|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|.*token"
    r"|s[eptv]|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)


def as_text(url: str | os.PathLike[str]) -> str:
    """What the user gave, as text. A Path is never a command, and nor is the name of a file that is there."""
    text = os.fspath(url)
    is_file = is_pipe(text) and (not isinstance(url, str) or os.path.lexists(text))
    return f"./{text}" if is_file else text


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def is_chain(url: str) -> bool:
    """Whether one fsspec file system reads through another, as in `zip://a.tar::s3://bucket/all.zip`."""
    return "::" in url and not (is_local(url) or is_http(url) or is_s3(url))


def is_local(url: str | os.PathLike[str]) -> bool:
    url = url if isinstance(url, str) else as_text(url)
    return url.startswith(("/", "file://")) or not (is_pipe(url) or _SCHEME.match(url))


def local_path(url: str | os.PathLike[str]) -> str:
    """The absolute path of a local file. Being absolute, it can never be taken for a command or a URL.

    Its separator is "/" on Windows too, so that paths and URLs are taken apart alike.
    """
    path = os.fspath(url)
    if path.startswith("file://"):
        path = path[8:] if os.path.splitdrive(path[8:])[0] else path[7:]
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def redact(url: str | os.PathLike[str]) -> str:
    """A name that is safe to log: no user, password or query, and of a command only program and shard."""
    url = as_text(url)
    if is_pipe(url):
        program = re.match(r"\s*([\w./+-]+)(?:\s|$)", url[5:])
        shards = _SHARD_IN_COMMAND.findall(url[5:])
        return f"pipe:{os.path.basename(program[1]) if program else 'sh'} ... {''.join(shards[-1:])}".rstrip()
    if is_local(url):
        return url
    return without_user(url).partition("?")[0]


def identity(url: str) -> str:
    """The URL less what is known to only grant access. Other secrets may remain: hash it, never show it."""
    if is_pipe(url):
        return url
    if not is_http(url) and "?" not in url:
        return without_user(url)
    address, _, query = without_user(url).partition("?")
    kept = (pair for pair in query.split("&") if not _SIGNATURE.fullmatch(pair.partition("=")[0]))
    return f"{address}?{'&'.join(kept)}"


def without_user(url: str) -> str:
    return _USER_WITH_SLASH.sub("", _USER.sub("", url)) if "@" in url else url


def credentials(url: str) -> tuple[str, str] | None:
    """The user and password written into a URL."""
    found = _USER.search(url) or _USER_WITH_SLASH.search(url)
    if found is None:
        return None
    user, _, password = found[0][:-1].partition(":")
    return unquote(user), unquote(password)


def scrub(text: str, url: str, options: Mapping[str, Any] | None = None) -> str:
    """Another library's message about `url` and its `storage_options`, less whatever could be a secret."""
    text = _URL_IN_TEXT.sub(lambda found: redact(found[0]), text)
    query = url.partition("?")[2]
    values = [pair.partition("=")[2] for pair in query.split("&")] + list(_secrets_in(options or {}))
    for secret in (query, *(value for value in values if len(value) > 5), *(credentials(url) or ())):
        if len(secret) > 2:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return _QUERY_IN_TEXT.sub("", text)  # such as that of a redirect


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            yield value
            yield value.rpartition(" ")[2]  # as in "Bearer ..."


def split_tail(url: str) -> tuple[str, str]:
    """The part that ends with the file's name, and what follows: a query, or the rest of an fsspec chain."""
    if is_local(url):
        return url, ""
    scheme, mark, rest = _TOP_OF_ARCHIVE.sub(r"\1://", url).partition("://")
    name = rest.partition("?" if scheme.lower().endswith(("http", "https")) else "::")[0]
    if is_s3(url):  # a key may hold "::"
        name = rest
    return scheme + mark + name, rest[len(name) :]


def join(folder: str, relative: str) -> str:
    """The URL of a file inside a folder. A query, which may be what grants access, is kept."""
    head, tail = split_tail(folder)
    return f"{head.removesuffix('/')}/{quote(relative) if is_http(folder) else relative}{tail}"


def basename(url: str) -> str:
    name = split_tail(url)[0].rpartition("/")[2]
    return unquote(name) if is_http(url) else name


def folder_of(url: str) -> str:
    """The folder that a path or URL lies in, without its last slash."""
    head, tail = split_tail(url)
    scheme, mark, path = head.rpartition("://")
    return scheme + mark + posixpath.dirname(path) + tail
