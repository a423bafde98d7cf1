"""`Stream`: anything that can only be iterated."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from flash_data.core.reader import Chunk, Epoch, Location, Shard, ShardedReader, Traits
from flash_data.core.records import approximate_size, digest
from flash_data.io.remote import redact
from flash_data.sources.base import ShardedSource, ShardedSourceReader, Source, checked_length
from flash_data.sources.streams.dataloader import is_plain, loader_feed
from flash_data.sources.streams.feed import (
    DataPipeFeed,
    Feed,
    HuggingFaceFeed,
    NodeFeed,
    StreamPass,
    drawn,
    logger,
)
from flash_data.sources.streams.state import Copies, StreamChanged, field_digests, from_plain, to_plain
from flash_data.support.optional import built_in, is_instance

_FACTORY_ARGUMENTS = ("rank", "world_size", "epoch", "seed")
_CHUNK_RECORDS = 64
_CHUNK_BYTES = 1 << 20
_Turn = Callable[[], AbstractContextManager[None]]


@built_in
class Stream(ShardedSource):
    """An IterableDataset, generator function, datapipe, node, webdataset pipeline or DataLoader.

    It is read in its own order on one thread of each rank, never in workers, so put costly work in `.map`.

    Args:
        obj: The iterable, or a function that returns a fresh one for each epoch. The function is given
            those of `rank`, `world_size`, `epoch` and `seed` that it names.
        sharded: True if the stream splits itself by rank. False if it is the same on every rank, each of
            which then keeps its share. None: it is split by its own means where it has them, and otherwise
            as with False, after a check that the ranks do see the same samples.
        length: The number of samples on all ranks together, which gives loaders a `len()`.
        batched: Whether it yields finished batches, which skip the Task. None tells by its last stage.
    """

    def __init__(
        self,
        obj: IterableDataset | Callable[..., Any] | Any,
        *,
        sharded: bool | None = None,
        length: int | None = None,
        batched: bool | None = None,
    ) -> None:
        if isinstance(obj, str | bytes | Mapping | Source) or not (_is_iterable(obj) or callable(obj)):
            raise TypeError(
                f"Stream needs an iterable of samples or a function that returns one, not {obj!r:.80}. "
                "Paths, map-style datasets and sources are used as they are."
            )
        is_factory = callable(obj) and not _is_iterable(obj)
        self._feed = _Factory(obj, sharded, batched) if is_factory else _feed_for(obj, sharded)
        self._batched = self._feed.batched if batched is None else batched
        self._checked = sharded is not False
        self._history = _History()
        self.length = checked_length(length)
        self.classes = self._feed.classes

    def make_reader(self) -> ShardedReader:
        return _StreamReader(self, Epoch())


class _StreamReader(ShardedSourceReader[Stream]):
    def __init__(self, source: Stream, epoch: Epoch) -> None:
        super().__init__(source)
        self._epoch, self._feed, self._history = epoch, source._feed, source._history
        self._batched, self._checked = source._batched, source._checked

    @property
    def dataset(self) -> object:
        """The user's object, whose attributes may say something of its samples."""
        return self._feed.obj

    def traits(self) -> Traits:
        feed = self._feed
        return Traits(
            split="own" if feed.splits else "replicated",
            batched=self._batched,
            one_reader=feed.exclusive or feed.one_shot,
        )

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        return _StreamReader(self.source, epoch)

    def shards(self) -> Sequence[Shard]:
        return [Shard(f"the stream {self._name()}")]

    def _name(self) -> str:
        obj = self._feed.obj
        return getattr(obj, "__qualname__", type(obj).__name__)

    def count(self) -> int | None:
        return self._feed.count(self._epoch) if self.source.length is None else self.source.length

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        feed, history = self._feed, self._history
        if feed.one_shot and history.passes:
            raise RuntimeError(self._used_up())
        cursor = cursor or {"records": 0}
        turn = history.begin(feed.exclusive)
        kept_through_forks = _thread_locals()
        with turn():
            current = feed.open(self._epoch, from_plain(cursor.get("state")))
        trail = _Trail()
        records = trail.follow(drawn(current.records))
        try:
            left = 0 if "state" in cursor else cursor["records"]
            while left:
                with turn():
                    skipped = sum(1 for _ in islice(records, min(left, _CHUNK_RECORDS)))
                left = left - skipped if skipped else 0
                yield Chunk([], [])
            if cursor.get("trail", trail.digest) != trail.digest:
                raise self._changed()
            yield from self._read(StreamPass(records, current.state), cursor, turn, trail)
        finally:
            if inspect.isgenerator(current.records) and current.records is not feed.obj:
                current.records.close()
            del kept_through_forks

    def _read(
        self, current: StreamPass, start: dict[str, Any], turn: _Turn, trail: _Trail
    ) -> Iterator[Chunk]:
        copies = Copies(self._name()) if self._feed.may_overwrite else None
        done = start["records"]
        most = 1 if self._batched else _CHUNK_RECORDS
        state = start.get("state")  # before its first record, an object's state may be the last epoch's
        if self._feed.checks_its_order:
            state = self._state_of(current)
        while True:
            records: list[Any] = []
            sizes: list[int] = []
            cursor: dict[str, Any] = {"records": done}
            if state is not None:
                cursor["state"] = state
            elif "state" not in start:
                cursor["trail"] = trail.digest
            try:
                with turn():
                    ended = _fill(records, sizes, current.records, most, copies)
                    state = None if ended else self._state_of(current)
            except Exception:
                yield Chunk(records, sizes)
                raise
            if copies is not None:
                copies.check_chunk()
            if records:
                cursor["digest"] = digest(records[0])
            if records and state is not None and not self._feed.checks_its_order:
                cursor["fields"] = field_digests(records[0])
            if done == start["records"]:
                self._check_start(start, cursor)
            done += len(records)
            yield Chunk(records, sizes, cursor if records else None)
            if ended:
                return

    def _check_start(self, start: dict[str, Any], now: dict[str, Any]) -> None:
        if not self._is_as_before(start, now):
            raise self._changed()
        first = now.get("digest")
        whole = not self._feed.splits or self._epoch.world_size == 1  # one rank's share may well be empty
        if first is None and whole and self._history.has_yielded and "digest" not in start:
            raise RuntimeError(self._used_up())
        self._history.has_yielded |= first is not None

    def _is_as_before(self, start: dict[str, Any], now: dict[str, Any]) -> bool:
        if "digest" not in start or start["digest"] == now.get("digest"):
            return True
        if start.keys().isdisjoint({"state", "fields"}) or "digest" not in now:
            return False
        # Its own state says where it is, so it may augment at random. Version 2 of the state has no fields.
        pairs = zip(start.get("fields", ()), now.get("fields", ()), strict=False)
        return "fields" not in start or any(old == new for old, new in pairs)

    def _changed(self) -> StreamChanged:
        return StreamChanged(f"the stream {self._name()} gives other samples than before the checkpoint")

    def _used_up(self) -> str:
        return (
            f"The stream {self._name()} is used up: a generator or iterator can be read only once, and a "
            "sanity check counts as a reading. Pass the function that makes it, as in fd.Stream(samples) "
            "for fd.Stream(samples())."
        )

    def _state_of(self, current: StreamPass) -> Any:
        if current.state is None or self._history.has_no_state:
            return None
        try:
            return to_plain(current.state())
        except (TypeError, NotImplementedError) as error:
            self._history.has_no_state = True
            logger.info(
                "The stream %s resumes by skipping: its state is not saved (%s).", self._name(), error
            )
            return None

    def load(self, refs: Any) -> Sequence[Any]:
        return self._feed.load(refs)

    def digest(self, record: Any) -> str | None:
        return digest(record) if self._checked else None

    def group_key(self, record: Any) -> str | None:
        key = self.locate(record)[1]
        return digest(record) if key is None else str(key)

    def locate(self, ref: Any) -> Location:
        if not isinstance(ref, Mapping):
            return None, None
        url, key = ref.get("__url__"), ref.get("__key__")
        file = redact(url) if isinstance(url, str) else None
        return file, key if isinstance(key, str) else None

    def fingerprint(self) -> str:
        return "a stream"  # each cursor carries a digest, which tells more than could be said here

    def cache_key(self) -> Any:
        return self._feed.obj


def is_known_stream(obj: object) -> bool:
    is_torchs = isinstance(obj, IterableDataset | DataLoader | Iterator)
    return is_torchs or _is_node(obj) or _is_hugging_face(obj) or _is_webdataset(obj)


def _is_node(obj: object) -> bool:
    return any(is_instance(obj, "torchdata.nodes", name) for name in ("BaseNode", "Loader"))


def _is_hugging_face(obj: object) -> bool:
    return is_instance(obj, "datasets", "IterableDataset")


def _is_webdataset(obj: object) -> bool:
    return any(is_instance(obj, "webdataset", name) for name in ("DataPipeline", "RandomMix", "RoundRobin"))


def _feed_for(obj: Any, sharded: bool | None) -> Feed:
    is_loader = isinstance(obj, DataLoader)
    if _is_webdataset(obj.dataset if is_loader and is_plain(obj) else obj):
        from flash_data.sources.streams.webdataset import WebDatasetFeed  # it imports that library

        return WebDatasetFeed(obj, sharded)
    if is_loader:
        return loader_feed(obj, sharded, _feed_for)
    if isinstance(obj, IterDataPipe):
        return DataPipeFeed(obj, sharded)
    if _is_node(obj):
        return NodeFeed(obj, sharded)
    if _is_hugging_face(obj):
        return HuggingFaceFeed(obj, sharded)
    return Feed(obj, sharded)


def _thread_locals() -> list[Any]:
    """What PyAV keeps for each thread. A stream forks from a reading thread, and would free the others'.

    That includes a converter, whose end waits for threads that a forked process does not have.
    """
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("av.")]
    values = (value for module in modules for value in vars(module).values())
    holders = gc.get_referents(*(value for value in values if type(value) is threading.local))
    return [list(holder.values()) for holder in holders if type(holder) is dict]


class _Trail:
    """A digest of every 64th record so far, which shows whether skipping has passed the same ones."""

    def __init__(self) -> None:
        self.digest = ""

    def follow(self, records: Iterator[Any]) -> Iterator[Any]:
        for position, record in enumerate(records):
            if position % _CHUNK_RECORDS == 0:
                self.digest = digest((self.digest, digest(record)))
            yield record


def _fill(
    records: list[Any], sizes: list[int], stream: Iterator[Any], most: int, copies: Copies | None
) -> bool:
    """Read one chunk's worth into the lists, and say whether the stream has ended."""
    total = 0
    for record in islice(stream, most):
        records.append(record if copies is None else copies.of(record))
        sizes.append(approximate_size(record))
        total += sizes[-1]
        if total >= _CHUNK_BYTES:
            return False
    return len(records) < most


def _is_iterable(obj: Any) -> bool:
    return isinstance(obj, Iterable) and not isinstance(obj, type)


def arguments_of(function: Callable[..., Any]) -> list[str]:
    """Which of the loader's values a function asks for."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return []
    bound = getattr(function, "keywords", None) or {}  # what a partial has fixed stays fixed
    wanted = [name for name in _FACTORY_ARGUMENTS if name in parameters and name not in bound]
    missing = [
        name
        for name, parameter in parameters.items()
        if name not in wanted
        and parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if missing:
        raise TypeError(
            f"{getattr(function, '__qualname__', function)} needs {', '.join(missing)}, but is given only "
            f"{', '.join(_FACTORY_ARGUMENTS)}. Fix the others with functools.partial."
        )
    return wanted


class _Factory(Feed):
    """A function that makes the iterable anew for each pass."""

    def __init__(self, function: Any, sharded: bool | None, batched: bool | None) -> None:
        super().__init__(function, sharded)
        self.exclusive, self._told_batched = False, batched is not None
        self._arguments = arguments_of(function)
        knows_its_rank = {"rank", "world_size"} <= set(self._arguments)
        if sharded is None:
            self.splits = knows_its_rank

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        rank, world_size = (epoch.rank, epoch.world_size) if self.splits else (0, 1)
        values = {
            "rank": rank,
            "world_size": world_size,
            "epoch": epoch.number,
            "seed": epoch.key("stream") >> 33,
        }
        made = self.obj(**{name: values[name] for name in self._arguments})
        if hasattr(made, "__getitem__") and not isinstance(made, Iterable) and hasattr(made, "__len__"):
            made = map(made.__getitem__, range(len(made)))
        if not _is_iterable(made) or isinstance(made, str | bytes | Mapping):
            raise TypeError(f"{self.obj!r} must return an iterable of samples, not {made!r:.80}.")
        feed = _feed_for(made, self.splits)
        if feed.batched and not self._told_batched:
            raise ValueError(f"{self.obj!r} makes a stream of batches. Say so: fd.Stream(..., batched=True).")
        if type(feed).load is Feed.load:
            return feed.open(epoch, state)
        raw = feed.open(epoch, state)  # workers never see this feed, so its records are loaded here
        return StreamPass((feed.load([record])[0] for record in raw.records), raw.state)

    def count(self, epoch: Epoch) -> int | None:
        return None


class _History:
    """What all passes over one stream share."""

    def __init__(self) -> None:
        self.passes = 0
        self.has_yielded = False
        self.has_no_state = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _History, ()

    def begin(self, exclusive: bool) -> _Turn:
        """Count a pass. It touches the stream only inside the context that the result makes."""
        with self._lock:
            self.passes += 1
            mine = self.passes

        @contextmanager
        def turn() -> Iterator[None]:
            if not exclusive:
                yield
                return
            with self._lock:
                if self.passes != mine:
                    raise RuntimeError(
                        "A stream that keeps its own position was started again while it was being read. "
                        "Give each stage its own, or pass a function that makes one."
                    )
                yield

        return turn
