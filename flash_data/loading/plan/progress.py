"""What is left of a sharded epoch, in a form that can be saved, replayed, or dealt to other ranks."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.reader import Epoch
from flash_data.core.walk import Mark
from flash_data.loading.plan.deal import deal
from flash_data.loading.plan.groups import unpacked
from flash_data.loading.plan.rounds import Round, apportion, plan_round, served
from flash_data.loading.plan.steps import Geometry

# The checkpoint's keys for the fields of a ShardAssignment. They are part of the format.
_STORED_AS = {"num_readers": "hands", "solo_rank": "only", "shard_per_rank": "pinned"} | {
    name: name
    for name in ("lanes", "step", "batch_size", "records", "bytes", "cut", "stratified", "first_shards")
}


class Piece(NamedTuple):
    """The rest of a shard: all from `mark` on, less the records numbered in `done`."""

    mark: Mark = Mark()
    done: np.ndarray = np.empty(0, np.int64)

    def ordinals(self, count: int) -> np.ndarray:
        """The numbers of its first `count` records."""
        span = self.mark.ordinal + np.arange(count + len(self.done))
        return span[~np.isin(span, self.done)][:count]


class Check(NamedTuple):
    """The sum of the tags of a shard's records from `start` to `stop`. It shows that a filter has changed."""

    shard: int
    start: int
    stop: int
    total: int


class Window(NamedTuple):
    """What a lane holds for a round.

    Attributes:
        place: The current shard's place in the lane's queue.
        mark: Where in that shard the window starts; None at the start of its piece.
        runs: The number of records from that shard and from each one after it.
        exhausted: Nothing follows the window.
        checks: Of its records, where the source is filtered.
    """

    place: int = 0
    mark: Mark | None = None
    runs: Sequence[int] = ()
    exhausted: bool = False
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class ShardAssignment:
    """All that decides how the remaining records fall into rounds.

    Attributes:
        num_readers: The ranks that shards are dealt to.
        solo_rank: The one reader that is followed, where ranks cannot talk; else None.
        shard_per_rank: Shard i is rank i's own stream.
        step: Batch size, world size and drop_last of the steps that are planned.
        batch_size: The loader's, which for a batched source shapes the records themselves.
        cut: How the source cuts its shards into parts, which are then dealt as shards; see `Spread`.
        stratified: Lanes end together, and each batch draws on all of them. False in version 1.
        first_shards: How many shards a lane may read for the first window. It doubles with each round.
    """

    num_readers: int
    solo_rank: int | None
    shard_per_rank: bool
    lanes: int
    step: tuple[int, int, bool]
    batch_size: int
    records: int
    bytes: int
    cut: Any = None
    stratified: bool = False
    first_shards: int = 1

    def continues(self, saved: ShardAssignment) -> bool:
        """Whether the saved layout can be kept: it differs at most in what the storage decided."""
        spread = {name: getattr(saved, name) for name in ("lanes", "cut", "stratified", "first_shards")}
        return replace(self, **spread) == saved

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_AS.items()} | {"step": list(self.step)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> ShardAssignment:
        stored = {name: state[key] for name, key in _STORED_AS.items() if key in state}
        stored["step"] = tuple(stored["step"])
        return cls(**stored)

    @property
    def geometry(self) -> Geometry:
        return Geometry(*self.step)


@dataclass
class Progress:
    """The shards left when they were last dealt, and the windows of the current round, by reader.

    Attributes:
        checks: Those of the windows that were broken off by a deal.
        faults: What the source must meet again to give the same records; see `Epoch.faults`.
        orders: Under `group_by`, each reader's packed order of its hand in the current round.
    """

    layout: ShardAssignment
    finished: set[int] = field(default_factory=set)
    pieces: dict[int, Piece] = field(default_factory=dict)
    deals: int = 0
    round: int = 0
    windows: list[list[Window]] | None = None
    checks: list[Check] = field(default_factory=list)
    faults: list[Any] = field(default_factory=list)
    orders: list[str] = field(default_factory=list)

    def queues(self, sizes: Sequence[int | None], epoch: Epoch) -> list[list[list[int]]]:
        layout = self.layout
        if layout.shard_per_rank:
            hands = [[[] if rank in self.finished else [rank]] for rank in range(layout.num_readers)]
        else:
            wanted = [shard for shard in range(len(sizes)) if shard not in self.finished]
            hands = deal(sizes, wanted, layout.num_readers, layout.lanes, self._key(epoch, "deal"))
        return hands if layout.solo_rank is None else [hands[layout.solo_rank]]

    def round_key(self, epoch: Epoch) -> int | None:
        return self._key(epoch, f"round {self.round} of hand {self.layout.solo_rank}")

    def _key(self, epoch: Epoch, purpose: str) -> int | None:
        return epoch.key(purpose, self.deals) if epoch.shuffle else None

    def dealt_again(
        self, layout: ShardAssignment, steps: int, sizes: Sequence[int | None], epoch: Epoch
    ) -> Progress:
        """What is left after `steps` of the current round, for another layout."""
        assert self.windows is not None
        plan = plan_round(*tally(self.windows), self.layout.geometry)
        orders = list(map(unpacked, self.orders))
        flags = served(self.round_key(epoch), plan, steps, self.stratifies(plan), orders)
        left = Progress(layout, set(self.finished), dict(self.pieces), self.deals + 1, faults=self.faults)
        for queues, windows, done in zip(self.queues(sizes, epoch), self.windows, flags, strict=True):
            by_lane = np.split(done, np.cumsum(lane_shares(len(done), windows))[:-1])
            for queue, window, lane_done in zip(queues, windows, by_lane, strict=True):
                left._strike(queue, window, lane_done)
        left.pieces = {shard: piece for shard, piece in left.pieces.items() if shard not in left.finished}
        left.checks = [check for check in self.open_checks() if check.shard not in left.finished]
        return left

    def stratifies(self, plan: Round) -> bool:
        """An epoch that fits in one round gets a plain shuffle."""
        return self.layout.stratified and not (plan.final and self.round == 0)

    def open_checks(self) -> list[Check]:
        """The checks of the current windows, and the earlier ones of shards that are not in them."""
        latest = [check for lanes in self.windows or [] for window in lanes for check in window.checks]
        begun = {check.shard for check in latest}
        return [check for check in self.checks if check.shard not in begun] + latest

    def _strike(self, queue: list[int], window: Window, done: np.ndarray) -> None:
        """Note what one lane has served: all before its window, and the flagged records in it."""
        self.finished.update(queue[: window.place])
        for offset, count in enumerate(window.runs):
            shard = queue[window.place + offset]
            piece = self.pieces.get(shard, Piece())
            if offset == 0 and window.mark is not None:
                piece = Piece(window.mark, piece.done[piece.done >= window.mark.ordinal])
            flags, done = done[:count], done[count:]
            self.pieces[shard] = Piece(piece.mark, np.union1d(piece.done, piece.ordinals(len(flags))[flags]))

    def dealt_state(self) -> dict[str, Any]:
        """The part of the saved form that stays the same from round to round."""
        return {
            "layout": self.layout.state(),
            "finished": packed_set(self.finished),
            "pieces": [
                [shard, list(mark), packed_set((done - mark.ordinal).tolist())]
                for shard, (mark, done) in self.pieces.items()
            ],
            "deals": self.deals,
            "checks": list(map(list, self.checks)),
        }

    def round_state(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "faults": self.faults,
            "windows": [
                [
                    [place, mark and list(mark), runs, exhausted, list(map(list, checks))]
                    for place, mark, runs, exhausted, checks in lanes
                ]
                for lanes in self.windows or []
            ],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Progress:
        return cls(
            ShardAssignment.from_state(state["layout"]),
            set(unpacked_set(state["finished"]).tolist()),
            {
                shard: Piece(Mark(*mark), unpacked_set(done) + mark[0])
                for shard, mark, done in state["pieces"]
            },
            state["deals"],
            state["round"],
            [[_window(*window) for window in lanes] for lanes in state["windows"]],
            [Check(*check) for check in state.get("checks", ())],
            state.get("faults", []),
            state.get("orders", []),
        )


def _window(place: int, mark: Any, runs: list[int], exhausted: bool, checks: Sequence[Any] = ()) -> Window:
    return Window(place, Mark(*mark) if mark else None, runs, exhausted, [Check(*check) for check in checks])


def tally(windows: Sequence[Sequence[Window]]) -> tuple[list[int], list[bool]]:
    """Each reader's number of records, and whether it is exhausted."""
    counts = [sum(sum(window.runs) for window in lanes) for lanes in windows]
    return counts, [all(window.exhausted for window in lanes) for lanes in windows]


def lane_shares(given: int, windows: Sequence[Window]) -> list[int]:
    """How many of a reader's `given` records come from each of its lanes."""
    return apportion(given, np.array([sum(window.runs) for window in windows], np.int64)).tolist()


def packed_set(numbers: Iterable[int]) -> str:
    members = np.fromiter(numbers, np.int64)
    if not len(members):
        return ""
    flags = np.zeros(members.max() + 1, bool)
    flags[members] = True
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def unpacked_set(text: str) -> np.ndarray:
    packed = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))
