"""Several files, local or remote, as one range of byte addresses that can be gathered from."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from cachetools import LRUCache

from flash_data.errors import LFS_POINTER, DataError
from flash_data.io import remote
from flash_data.io.local import CAN_PLACE, AddressRange, Watch
from flash_data.io.transfer import Download
from flash_data.io.transports import Options
from flash_data.support import locks

_FILE_ALIGNMENT = 1 << 22  # no page lies in two files
_SMALL_PAGE = max(1 << 14, mmap.PAGESIZE)  # madvise takes whole pages
_SMALL_BUDGET = 256 << 20
_LEAST_BUDGET = 8 << 20
_REQUESTS_AT_ONCE = 16
_TRUSTED_BYTES = 256 << 20
_MOST_MAPPINGS = 40_000  # Linux allows a process 65,530


def open_flat(urls: Sequence[str], sizes: Sequence[int], options: Options, window: int | None) -> Flat:
    """With a `window`, reads cluster in blocks, of which about that many bytes are in use at a time."""
    page = _SMALL_PAGE if window is None else min(_FILE_ALIGNMENT // 4, max(_SMALL_PAGE, window // 256))
    page = 1 << page.bit_length() - 1
    budget = _SMALL_BUDGET if window is None else max(3 * window, _LEAST_BUDGET)
    if CAN_PLACE and all(map(remote.is_local, urls)) and len(urls) <= _MOST_MAPPINGS:
        return MemoryMapped(urls, sizes, page if window else 0, budget)
    return Paged(urls, sizes, page, budget, options)


class Flat:
    """File `n` starts at address `bases[n]`. Callers check that each span lies inside a file."""

    def __init__(self, urls: Sequence[str], sizes: Sequence[int]) -> None:
        self.urls, self.sizes = list(urls), np.array(sizes, np.int64)
        room = (self.sizes // _FILE_ALIGNMENT + 1) * _FILE_ALIGNMENT
        self.bases = np.cumsum(room) - room
        self._length = int(room.sum())

    def views(self, starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """Read-only bytes, which stay valid for as long as they are held."""
        raise NotImplementedError

    def rows(self, starts: np.ndarray, size: int) -> np.ndarray:
        """A fresh uint8 array with `size` bytes from each start."""
        joined = bytearray().join(self.views(starts, np.full(len(starts), size)))
        return np.frombuffer(joined, np.uint8).reshape(len(starts), size)

    def check(self) -> None:
        """Call once a batch. Raises if a file has changed in a way that reading would not show."""

    def _wrong_size(self, number: int, found: int | None, options: Options = None) -> DataError:
        if found:  # a Git LFS pointer is refused as one
            remote.read_bytes(self.urls[number], len(LFS_POINTER), options=options)
        return DataError(
            f"the file has {found} bytes, where {self.sizes[number]} were written",
            file=remote.redact(self.urls[number]),
            fix="copy it again",
        )


class MemoryMapped(Flat):
    """Maps the files side by side, so that one NumPy call gathers from them all. It keeps none open."""

    def __init__(self, urls: Sequence[str], sizes: Sequence[int], page: int, budget: int) -> None:
        super().__init__(urls, sizes)
        self._page = page
        self._most_pages = budget // max(page, 1)
        self._recent: set[int] = set()
        for number, url in enumerate(urls):  # first, or a wrong size would decide how much is reserved
            with remote.local_errors(url):
                if (found := os.stat(remote.local_path(url)).st_size) != sizes[number]:
                    raise self._wrong_size(number, found)
        self._watch = Watch([remote.local_path(url) for url in urls])
        room = AddressRange(self._length)
        self._range, self._bytes, self._view = room.memory, room.bytes, room.bytes.data
        for url, size, base in zip(urls, sizes, self.bases.tolist(), strict=True):
            with remote.local_errors(url), open(remote.local_path(url), "rb", buffering=0) as file:
                room.place(file.fileno(), size, base)

    def views(self, starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        self._read_ahead(starts)
        view = self._view
        return [view[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def rows(self, starts: np.ndarray, size: int) -> np.ndarray:
        self._read_ahead(starts)
        return np.ndarray((len(self._bytes) - size + 1, size), np.uint8, self._bytes, 0, (1, 1))[starts]

    def check(self) -> None:
        self._watch.check()

    def _read_ahead(self, starts: np.ndarray) -> None:
        """Has the kernel read a whole page of a block at its first use, in place of many small pieces."""
        if self._page:
            if len(self._recent) > self._most_pages:
                self._recent = set()
            for page in set((starts // self._page).tolist()).difference(self._recent):
                self._recent.add(page)
                self._range.madvise(mmap.MADV_WILLNEED, page * self._page, self._page)


class Paged(Flat):
    """Fetches the pages that a batch needs side by side, and keeps the most recently used."""

    def __init__(
        self, urls: Sequence[str], sizes: Sequence[int], page: int, budget: int, options: Options
    ) -> None:
        super().__init__(urls, sizes)
        self._page, self._options = page, options
        self._most_pages = budget // page
        self._confirmed: set[int] = set()
        self._start_afresh()
        locks.after_fork(self, Paged._start_afresh)  # its threads do not come along

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._pages = LRUCache[int, bytes | Future[dict[int, bytes]]](self._most_pages)
        self._pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "flash_data-pages")

    def views(self, starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        size = self._page
        if sizes.sum() > _TRUSTED_BYTES:
            self._confirm(set((self.bases.searchsorted(starts, "right") - 1).tolist()))
        spans = list(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))
        touched = [range(start // size, -(-end // size) if end > start else 0) for start, end in spans]
        pages = self._get(sorted(set(itertools.chain.from_iterable(touched))))
        views = []
        for (start, end), numbers in zip(spans, touched, strict=True):
            pieces = (pages[n][max(start - n * size, 0) : end - n * size] for n in numbers)
            views.append(memoryview(b"".join(pieces)))
        return views

    def _confirm(self, numbers: set[int]) -> None:
        """The files' sizes are only declared, and nothing else bounds what is about to be allocated."""
        for number in numbers - self._confirmed:
            found = remote.stat(self.urls[number], options=self._options).size
            if found not in (None, self.sizes[number]):
                raise self._wrong_size(number, found, self._options)
            self._confirmed.add(number)

    def _get(self, wanted: list[int]) -> dict[int, memoryview]:
        with self._lock:
            held = {page: self._pages[page] for page in wanted if page in self._pages}
            runs: list[list[int]] = []
            for page in itertools.filterfalse(held.__contains__, wanted):
                if runs and self._continues(runs[-1], page):
                    runs[-1].append(page)
                else:
                    runs.append([page])
            for run in runs:
                coming = dict.fromkeys(run, self._pool.submit(self._fetch, run))
                self._pages.update(coming)
                held.update(coming)
        return {n: memoryview(p.result()[n] if isinstance(p, Future) else p) for n, p in held.items()}

    def _continues(self, run: list[int], page: int) -> bool:
        may_start_a_file = page * self._page % _FILE_ALIGNMENT == 0
        return page == run[-1] + 1 and not may_start_a_file

    def _fetch(self, run: list[int]) -> dict[int, bytes]:
        pages: dict[int, bytes] = {}
        try:
            data = self._read(run[0] * self._page, len(run) * self._page)
            pages = {page: data[at * self._page : (at + 1) * self._page] for at, page in enumerate(run)}
            return pages
        finally:
            with self._lock:  # after a failure, the next batch asks again
                for page in run:
                    if page in pages and page in self._pages:
                        self._pages[page] = pages[page]
                    else:
                        self._pages.pop(page, None)

    def _read(self, address: int, size: int) -> bytes:
        number = int(self.bases.searchsorted(address, "right")) - 1
        url, start = self.urls[number], address - int(self.bases[number])
        end = min(start + size, int(self.sizes[number]))
        found: int | None
        if remote.is_local(url):
            with remote.local_errors(url), open(remote.local_path(url), "rb", buffering=0) as file:
                file.seek(start)
                data = file.read(end - start)
                found = os.fstat(file.fileno()).st_size
        else:
            download = Download(url, self._options, start, end)
            data = download.read_all()
            found = download.info.size if download.info else None
        if len(data) != end - start or found not in (None, self.sizes[number]):
            raise self._wrong_size(number, found, self._options)
        return data
