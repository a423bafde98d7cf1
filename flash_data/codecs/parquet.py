"""Opens Parquet files, on any storage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from flash_data.io import remote
from flash_data.io.local import LocalFile
from flash_data.io.transports import FileInfo, Options
from flash_data.support.optional import require

_READ_BUFFER = 1 << 20


@contextlib.contextmanager
def open_parquet(
    url: str,
    options: Options,
    metadata: Any = None,
    *,
    info: FileInfo | None = None,
    whole_groups: bool = False,
) -> Iterator[Any]:
    """A ParquetFile that checks its pages' checksums.

    Args:
        metadata: The footer, if it has been read before.
        info: The state that a local file must stay in. It is then not kept open between reads.
        whole_groups: Fetch a row group in a few large requests, and not a page at a time.
    """
    pa, pq = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow")
    with contextlib.ExitStack() as stack:
        if not remote.is_local(url):
            stream: Any = stack.enter_context(remote.open_seekable(url, options=options))
        elif info is None:
            stream = stack.enter_context(pa.OSFile(remote.local_path(url)))
        else:
            stream = LocalFile(remote.local_path(url), 0, info)
        yield pq.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_READ_BUFFER,
            pre_buffer=whole_groups,
            page_checksum_verification=True,
        )
