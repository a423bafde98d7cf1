"""Reader: what a loader asks of a source. Built-in sources and wrappers are written against it too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flash_data.core.info import Info
from flash_data.io.urls import is_chain, split_tail
from flash_data.sources.order import Order, block_order, shuffled_order
from flash_data.sources.protocol import CacheSettings, Chunk, Epoch, Location, Shard, Spread, Traits
from flash_data.sources.streams.state import digest
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.core.chain import Chain

Record = Any  # whatever pickles; only the reader that made it knows what it is
Ref = Any  # an index or a Record
_ITERATION_BATCH = 32


class Reader:
    """What both shapes of reader share. Subclass `IndexedReader` or `ShardedReader`.

    Attributes:
        info: What is known of the samples without a pass.
    """

    info: Info = Info()

    def load(self, refs: Any) -> Sequence[Any]:
        """The samples. It runs in the workers, on several threads at once or after a fork.

        Args:
            refs: An int64 array of indices, or a list of records. Do not change it.

        Returns:
            A Batch, or a list with a sample for each.

        Raises:
            DataError: A sample is damaged. The loader then asks for each alone, to find out which.
        """
        raise NotImplementedError

    def locate(self, ref: Ref) -> Location:
        """The file and the key of one index or record, where known. They go into errors and predictions."""
        return None, None

    def traits(self) -> Traits:
        """How it wants to be run."""
        return Traits()

    def fingerprint(self) -> str:
        """Changes when a saved position would mean other samples, but not when the data is only moved."""
        raise NotImplementedError

    def toggle_sizes(self) -> None:
        """Learn or forget the shards' sizes, which a checkpoint made on other storage may or may not know."""

    def owner(self) -> object:
        """The object whose class a cache key covers, and with which a cache in memory lives."""
        return self

    def cache_key(self) -> object:
        """Whatever decides the samples' values: plain values (paths, sizes, times), callables and objects."""
        return self.owner()

    def cache_inside(self, settings: CacheSettings) -> Reader | None:
        """A copy that caches something smaller than its samples, such as the frames that windows share."""
        return None

    def cached(self, settings: CacheSettings, chain: Chain[Any] | None) -> tuple[Reader, bool]:
        """A reader that keeps the samples as they are first loaded.

        Args:
            settings: Where, and how much.
            chain: If given, the samples are kept after its Task's `prepare`, where that is worth it.

        Returns:
            The reader, and whether its samples are prepared.
        """
        from flash_data.sources.cache import cached

        inside = self.cache_inside(settings)
        return (cached(self, settings, chain), chain is not None) if inside is None else (inside, False)

    def close(self) -> None:
        """Release files and threads. They are opened again if the reader is used again."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class IndexedReader(Reader):
    """Random access. Define `__len__` and `load`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        size = len(self)
        for start in range(0, size, _ITERATION_BATCH):
            yield from self.load(np.arange(start, min(size, start + _ITERATION_BATCH)))

    def locate(self, ref: Ref) -> Location:
        return None, int(ref)

    def fingerprint(self) -> str:
        return f"{len(self)} samples"

    def groups(self) -> np.ndarray | None:
        """The ascending first indices of the runs that `split` keeps whole, such as episodes."""
        return None

    def group_keys(self) -> Sequence[str] | None:
        """For each of `groups`, the `group_key` of a sharded form of this data, so that both split alike."""
        return None

    def blocks(self) -> tuple[np.ndarray, int] | None:
        """For block shuffling: each block's first index, and in windows of how many samples to mix."""
        return None

    def labels(self) -> np.ndarray | None:
        """Every sample's class, where that is known without loading the samples."""
        return None

    def epoch_size(self) -> int:
        """The number of samples in an epoch, on all ranks together."""
        return len(self)

    def order(self, epoch: Epoch) -> Order:
        """A function from an array of positions in the epoch, which lie below `epoch_size()`, to indices."""
        if not epoch.shuffle:
            return lambda positions: positions
        blocks = self.blocks()
        if blocks is None:
            return shuffled_order(epoch.key("order"), len(self))
        return block_order(epoch.key("order"), len(self), *blocks)

    def may_repeat(self) -> bool:
        """Whether `order` can give an index twice. Each draw then gets its own augmentation."""
        return False


class ShardedReader(Reader):
    """Parts that are each read in sequence. Define `shards`, `chunks` and `load`."""

    def shards(self) -> Sequence[Shard]:
        """The parts, in the same order on every rank."""
        raise NotImplementedError

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        """Read one shard. The loader calls this a shard or two early, so that a download can begin.

        Args:
            index: The shard's place in `shards()`.
            cursor: That of a chunk which it once gave, to start there. None is the shard's start.

        Returns:
            The records, the same every time.

        Raises:
            DataError: The rest of the shard cannot be read.
        """
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        view = self.for_epoch(Epoch())
        for index in range(len(view.shards())):
            for chunk in view.chunks(index, None):
                for record in chunk.records:
                    if isinstance(record, Exception):
                        raise record
                    yield self.load([record])[0]

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        """The reader whose `shards`, `chunks` and `count` describe this epoch. Cheap, without effects."""
        return self

    def spread(self) -> Spread:
        """Asked when a shuffled epoch starts. It may take a bounded look at the data."""
        return Spread()

    def has_steady_shards(self) -> bool:
        """Whether a shard, or a part of one, has the same records in every epoch."""
        return type(self).for_epoch is ShardedReader.for_epoch

    def count(self) -> int | None:
        """The number of records on all ranks together, where known."""
        counts = [shard.samples for shard in self.shards()]
        return sum(filter(None, counts)) if counts and None not in counts else None

    def group_key(self, record: Record) -> str | None:
        """Names the recording or episode that a record is part of, which `split` keeps whole."""
        return None

    def tag(self, record: Record) -> str | None:
        """Tells a record from the others in its shard, in any process."""
        key = self.locate(record)[1]
        return digest(record) if key is None else str(key)

    def digest(self, record: Record) -> str | None:
        """Tells a stream's records apart, the same on every rank. The loader checks its split with this."""
        return None

    def fingerprint(self) -> str:
        shards = self.shards()
        parts = (f"{_file_name(shard.name)}:{shard.size}" for shard in shards)
        return f"{len(shards)} shards {key_of(*parts):016x}"


def _file_name(url: str) -> str:
    """Of a file in an archive its own name, and not the archive's."""
    return (split_tail(url)[0] if is_chain(url) else url).rsplit("/", 1)[-1]
