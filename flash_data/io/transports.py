"""What a single request to remote storage is, and what its failures mean."""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import re
import ssl
import tarfile
import time
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

Options = Mapping[str, Any] | None

TIMEOUT = 20.0
_SURELY_A_TIME = 10**9
OWN_OPTIONS = ("timeout", "retries")
PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 509, *range(520, 525)})


class FileInfo(NamedTuple):
    """What tells one state of a file from another. Either part may be unknown."""

    size: int | None = None
    version: str | None = None


class Refused(Exception):
    """An answer that asking again would not change. `status` is HTTP's number for it."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Request:
    """One request. After `get`, `start` is where the body really begins: some servers ignore ranges."""

    info = FileInfo()
    start = 0
    seeks = False
    is_folder = False

    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self.options = options or {}

    def stat(self) -> FileInfo:
        raise NotImplementedError

    def get(self, start: int, end: int | None) -> None:
        raise NotImplementedError

    def read(self, most: int) -> bytes:
        raise NotImplementedError

    def interrupt(self) -> None:
        """From another thread: make a blocked call return, where that is possible."""

    def close(self) -> None:
        pass


def as_refusal(error: Exception) -> Refused | None:
    """The lasting cause behind an error, or None if another try may succeed."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return Refused("not found (404)", 404)
    if isinstance(error, zipfile.BadZipFile | tarfile.TarError | zlib.error):
        return Refused(f"the archive is damaged ({error})")
    if isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden")):
        return Refused(f"access denied (403): {error}", 403)
    status = _status_of(error) or _status_of(error.__cause__)
    if status is not None:
        passing = status in PASSING_STATUSES or "RequestTimeout" in str(error.__cause__)  # S3 sends it as 400
        return None if passing else Refused(f"the server answered {status}: {error}", status)
    reason = error.args[0] if error.args else None  # urllib3 wraps what went wrong
    lasting = (
        ssl.SSLCertVerificationError | http.client.InvalidURL | ValueError | TypeError | NotImplementedError
    )
    if (
        isinstance(reason, lasting)
        or isinstance(error, lasting)
        or type(error).__name__ == "ParamValidationError"
    ):
        return Refused(f"{type(error).__name__}: {error}")
    if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return Refused(f'{error} (a public bucket needs storage_options={{"anon": True}})', 403)
    return None


def asked_wait(error: Exception) -> float | None:
    """The seconds for which a rate limit asks us to stay away; 0 if it does not say. None if it is none."""
    headers = {}
    for holder in (error, error.__cause__):
        answer = getattr(holder, "response", holder)
        if isinstance(answer, dict):  # botocore's
            headers.update(answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
        else:
            headers.update(
                {name.lower(): value for name, value in (getattr(answer, "headers", None) or {}).items()}
            )
    after = headers.get("retry-after", "").strip()
    with contextlib.suppress(ValueError):
        return max(0, float(after) if after[:1].isdigit() else _seconds_until(after, headers.get("date")))
    if 429 not in (_status_of(error), _status_of(error.__cause__)) and "SlowDown" not in str(error.__cause__):
        return None
    # The IETF draft's header, which the Hugging Face Hub sends, and its forerunners, which may give a time.
    resets = re.findall(r"\b(?:t|reset)=(\d+)", headers.get("ratelimit", ""))
    resets += [headers.get(name, "") for name in ("ratelimit-reset", "x-ratelimit-reset")]
    reset = max((int(text) for text in resets if text.isdigit()), default=0)
    return max(0, reset - time.time()) if reset > _SURELY_A_TIME else reset


def _seconds_until(date: str, server_date: str | None) -> float:
    """By the server's own clock, where it tells that."""
    now = email.utils.parsedate_to_datetime(server_date).timestamp() if server_date else time.time()
    return email.utils.parsedate_to_datetime(date).timestamp() - now


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, wherever the usual clients keep it."""
    answer = getattr(error, "response", None)
    if isinstance(answer, dict):
        places = [answer.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    elif type(error).__name__ == "HttpError":  # gcsfs's; the `code` of aiohttp's errors is no server's answer
        places = [getattr(error, "code", None)]
    else:
        places = [
            getattr(holder, name, None) for holder in (error, answer) for name in ("status", "status_code")
        ]
    return next((status for status in places if isinstance(status, int) and 300 <= status < 600), None)


def range_header(start: int, end: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end is not None else {}


def body_place(content_range: str | None, length: int | None) -> tuple[int, int | None]:
    """Where a body starts, and the size of the whole file."""
    found = re.match(r"bytes (\d+)-\d+/(\d+)?", content_range or "")
    return (int(found[1]), int(found[2]) if found[2] else None) if found else (0, length)
