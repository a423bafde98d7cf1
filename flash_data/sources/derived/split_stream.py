"""Makes sure that a stream whose samples have no keys can be split by their content."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from flash_data.core.reader import Chunk, Epoch, ShardedReader, closing_chunks
from flash_data.sources.derived.tree import leaves
from flash_data.support.randomness import key_of

_COMPARED, _COMPARED_BYTES = 1024, 64 << 20


class ContentCheck:
    """A sample whose content changes would change sides. All parts of one split share this object."""

    def __init__(self, stream: ShardedReader) -> None:
        self._stream = stream
        self._started = False
        self._whole: tuple[int, int] | None = None  # the count and the sum of hashes of a whole pass

    def chunks(self, view: ShardedReader, cursor: Any) -> Iterator[Chunk]:
        """The view's chunks. Before the first sample without a key, the stream's start is read twice more."""
        with closing_chunks(view.chunks(0, cursor)) as chunks:
            for chunk in chunks:
                if not self._started and chunk.records:
                    if self.lacks_key(chunk.records[0]) and self._can_start_again():
                        break
                    self._started = True
                yield chunk
            else:
                return
        self._compare_starts()
        self._started = True
        yield from view.chunks(0, cursor)

    def lacks_key(self, record: Any) -> bool:
        return self._stream.locate(record)[1] is None

    def note_whole_pass(self, count: int, total: int) -> None:
        """Catches changes too rare for the start to show. A stream that has grown cannot be compared."""
        earlier, self._whole = self._whole, (count, total)
        if earlier is not None and earlier[0] == count and earlier[1] != total:
            self._whole = earlier
            raise self._refusal()

    def _can_start_again(self) -> bool:
        return not any(isinstance(leaf.cache_key(), Iterator) for leaf in leaves(self._stream))

    def _compare_starts(self) -> None:
        (once, ended), (twice, ended_too) = (self._start(number) for number in range(2))
        if ended and ended_too and len(once) == len(twice):
            is_steady = sorted(once) == sorted(twice)
            self._whole = len(once), sum(map(key_of, once))
        else:
            # Of a long stream that shuffles, some samples come again in other places.
            changed = {one for one, other in zip(once, twice, strict=False) if one != other}
            is_steady = not changed or not changed.isdisjoint(twice)
        if not is_steady:
            raise self._refusal()

    def _start(self, epoch: int) -> tuple[list[str], bool]:
        """The first samples' digests, and whether those are all."""
        view, size = self._stream.for_epoch(Epoch(number=epoch)), 0
        digests: list[str] = []
        with closing_chunks(view.chunks(0, None)) as chunks:
            for chunk in chunks:
                digests += (str(view.group_key(record)) for record in chunk.records)
                size += sum(chunk.sizes)
                if len(digests) >= _COMPARED or size >= _COMPARED_BYTES:
                    return digests, False
        return digests, True

    def _refusal(self) -> ValueError:
        return ValueError(
            f"Cannot split {self._stream.shards()[0].name}: it gave other samples when it was read again, so "
            "one sample could land in both parts. Yield dicts with a `__key__` that names each sample, or "
            "move the stream's random steps to augment=."
        )
