"""The plan of a sharded epoch. Pure functions, which give the same on every rank.

Shards are dealt to readers (normally the ranks), and each reader's to its lanes. The epoch then goes in
rounds, which are planned from counts alone. A reader gives the front of its window to the round, shuffles it,
keeps what its own steps need, and hands the rest to readers that have run dry. `Progress` is what is left, in
a form that can be saved, replayed, or dealt to other ranks.
"""

from __future__ import annotations

import base64
import heapq
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.reader import Epoch, Mark
from flash_data.loading.plan.steps import Batching, unpacked
from flash_data.support.randomness import hashed, key_of, permutation

SHUFFLE_WINDOW = 8192
WINDOW_BYTES = 64 << 20
_SORTED_PER_RANK = 4
# The checkpoint's keys for the fields of a ShardAssignment. They are part of the format.
_STORED_AS = {"num_readers": "hands", "solo_rank": "only", "shard_per_rank": "pinned"} | {
    name: name
    for name in ("lanes", "step", "batch_size", "records", "bytes", "cut", "stratified", "first_shards")
}


def deal(
    sizes: Sequence[int | None], wanted: Sequence[int], ranks: int, lanes: int, key: int | None
) -> list[list[list[int]]]:
    """The `wanted` shards, as a queue for each lane of each rank. Without a key they keep stored order."""
    weights = weights_of(sizes)
    order = list(wanted) if key is None else [wanted[i] for i in permutation(key, len(wanted)).tolist()]

    # Dealing the last few largest first leaves the ranks nearly level, and so little to hand over.
    head = max(0, len(order) - _SORTED_PER_RANK * ranks)
    shares = _level(order[:head] + sorted(order[head:], key=lambda shard: -weights[shard]), weights, ranks)
    if key is not None:
        shares = [shares[i] for i in permutation(key_of(key, "ranks"), ranks).tolist()]
    place = {shard: i for i, shard in enumerate(order)}
    return [_level(sorted(share, key=place.__getitem__), weights, lanes) for share in shares]


def weights_of(sizes: Sequence[int | None]) -> list[int]:
    """Positive sizes, with the mean for those that are not known."""
    known = [size for size in sizes if size is not None]
    usual = sum(known) // len(known) if known else 1
    return [max(1, usual if size is None else size) for size in sizes]


def _level(shards: list[int], weights: list[int], count: int) -> list[list[int]]:
    """Each shard in turn goes to whoever has least."""
    queues: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, taker) for taker in range(count)]
    for shard in shards:
        load, taker = loads[0]
        queues[taker].append(shard)
        heapq.heapreplace(loads, (load + weights[shard], taker))
    return queues


class Transfer(NamedTuple):
    """Places `start` to `stop` of the donor's shuffled records go to the receiver."""

    donor: int
    receiver: int
    start: int
    stop: int


@dataclass(frozen=True)
class Round:
    """
    Attributes:
        sizes: The samples in each step, on all readers together.
        given: How many records each reader takes from the front of its window.
        kept: How many of those it keeps.
    """

    sizes: list[int]
    given: list[int]
    kept: list[int]
    transfers: list[Transfer]
    final: bool


def shortfall(counts: Sequence[int], exhausted: Sequence[bool], batching: Batching) -> int:
    """The records that each reader with more must hold before a round can be planned; 0 if it can now.

    A step may only go out when a full one is known to follow, or the last steps could not be spread.
    """
    if all(exhausted) or sum(counts) >= 2 * batching.global_batch:
        return 0
    dry = sum(count for count, done in zip(counts, exhausted, strict=True) if done)
    return -(-(2 * batching.global_batch - dry) // (len(counts) - sum(exhausted)))


def plan_round(counts: Sequence[int], exhausted: Sequence[bool], batching: Batching) -> Round:
    held, dry = np.array(counts, np.int64), np.array(exhausted, bool)
    readers, total, final = len(held), int(held.sum()), bool(dry.all())
    if final:
        sizes = batching.step_sizes(total)
    else:
        own_steps = int(held[~dry].min()) * readers // batching.global_batch
        sizes = [batching.global_batch] * max(1, min(own_steps, total // batching.global_batch - 1))
    needed = quotas(sizes, readers)
    kept = np.minimum(held, needed)
    spare, missing = held - kept, needed - kept

    # A dry reader will soon need its own spare records, so it gives last.
    donated = apportion(min(int(missing.sum()), int(spare[~dry].sum())), spare * ~dry)
    donated += apportion(int(missing.sum() - donated.sum()), spare * dry)
    return Round(sizes, (kept + donated).tolist(), kept.tolist(), _pair(kept, donated, missing), final)


def quotas(sizes: Sequence[int], readers: int) -> np.ndarray:
    """Each reader's number of samples in these steps."""
    each, extra = np.divmod(np.array(sizes, np.int64), readers)
    one_more = len(sizes) - np.cumsum(np.bincount(extra, minlength=readers))
    return each.sum() + one_more


def apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole shares of `total` in proportion to `weights`, and none above its weight."""
    if total == 0:
        return np.zeros(len(weights), np.int64)
    return np.diff(np.cumsum(weights) * total // weights.sum(), prepend=0)


def giving_order(key: int | None, plan: Round, reader: int, stratified: bool) -> np.ndarray:
    """How a reader shuffles the records it gives to the round.

    Neighbours in storage are often alike. If `stratified`, the records are cut into as many runs as a batch
    has samples, and each batch gets one record of each run, picked at random.
    """
    size = plan.given[reader]
    if key is None:
        return np.arange(size)
    key = key_of(key, "give", reader)
    if not stratified or not size:
        return permutation(key, size)
    batches = -(-size * len(plan.given) // plan.sizes[0])
    runs = -(-size // batches)
    picks = hashed(key, np.arange(runs * batches)).reshape(runs, batches).argsort(1)
    places = (picks + np.arange(runs)[:, None] * batches).T
    places = np.take_along_axis(places, hashed(key ^ 1, places).argsort(1), 1).ravel()
    return places[places < size]


def serving_order(key: int | None, size: int, reader: int) -> np.ndarray:
    """How a receiver mixes its own records with those handed to it."""
    return np.arange(size) if key is None else permutation(key_of(key, "serve", reader), size)


def served(
    key: int | None, plan: Round, steps: int, stratified: bool, orders: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """For each reader, which of the records it gave have been served after the round's first `steps`.

    Under `group_by`, `orders` has the order in which each reader serves what it holds.
    """
    readers = len(plan.given)
    starts = np.cumsum([0, *plan.given])
    given = [starts[reader] + giving_order(key, plan, reader, stratified) for reader in range(readers)]
    parts = [[given[reader][: plan.kept[reader]]] for reader in range(readers)]
    for donor, receiver, start, stop in plan.transfers:
        parts[receiver].append(given[donor][start:stop])
    done = np.zeros(starts[-1], bool)
    for reader, count in enumerate(quotas(plan.sizes[:steps], readers).tolist()):
        held = np.concatenate(parts[reader])
        if len(parts[reader]) > 1:
            held = held[serving_order(key, len(held), reader)]
        done[held[orders[reader][:count]] if orders else held[:count]] = True
    return np.split(done, starts[1:-1])


def _pair(kept: np.ndarray, donated: np.ndarray, missing: np.ndarray) -> list[Transfer]:
    transfers = []
    donors = iter(np.flatnonzero(donated).tolist())
    donor = start = end = 0
    for receiver in np.flatnonzero(missing).tolist():
        wanted = int(missing[receiver])
        while wanted:
            if start == end:
                donor = next(donors)
                start, end = int(kept[donor]), int(kept[donor] + donated[donor])
            stop = min(end, start + wanted)
            transfers.append(Transfer(donor, receiver, start, stop))
            wanted, start = wanted - (stop - start), stop
    return transfers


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
        """Whether the saved assignment can be kept: it differs at most in what the storage decided."""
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
    def batching(self) -> Batching:
        return Batching(*self.step)


@dataclass
class Progress:
    """The shards left when they were last dealt, and the windows of the current round, by reader.

    Attributes:
        checks: Those of the windows that were broken off by a deal.
        faults: What the source must meet again to give the same records; see `Epoch.faults`.
        orders: Under `group_by`, each reader's packed order of its records in the current round.
        later_checks: Under `batch_by`, those of the rounds that had been read after the current one.
    """

    assignment: ShardAssignment
    finished: set[int] = field(default_factory=set)
    pieces: dict[int, Piece] = field(default_factory=dict)
    deals: int = 0
    round: int = 0
    windows: list[list[Window]] | None = None
    checks: list[Check] = field(default_factory=list)
    faults: list[Any] = field(default_factory=list)
    orders: list[str] = field(default_factory=list)
    later_checks: list[Check] = field(default_factory=list)

    def queues(self, sizes: Sequence[int | None], epoch: Epoch) -> list[list[list[int]]]:
        assignment = self.assignment
        if assignment.shard_per_rank:
            queues_by_rank = [
                [[] if rank in self.finished else [rank]] for rank in range(assignment.num_readers)
            ]
        else:
            wanted = [shard for shard in range(len(sizes)) if shard not in self.finished]
            queues_by_rank = deal(
                sizes, wanted, assignment.num_readers, assignment.lanes, self._key(epoch, "deal")
            )
        return queues_by_rank if assignment.solo_rank is None else [queues_by_rank[assignment.solo_rank]]

    def round_key(self, epoch: Epoch) -> int | None:
        return self._key(epoch, f"round {self.round} of hand {self.assignment.solo_rank}")

    def _key(self, epoch: Epoch, purpose: str) -> int | None:
        return epoch.key(purpose, self.deals) if epoch.shuffle else None

    def dealt_again(
        self, assignment: ShardAssignment, steps: int, sizes: Sequence[int | None], epoch: Epoch
    ) -> Progress:
        """What is left after `steps` of the current round, for another assignment."""
        assert self.windows is not None
        plan = plan_round(*tally(self.windows), self.assignment.batching)
        orders = list(map(unpacked, self.orders))
        flags = served(self.round_key(epoch), plan, steps, self.stratifies(plan), orders)
        left = Progress(assignment, set(self.finished), dict(self.pieces), self.deals + 1, faults=self.faults)
        for queues, windows, done in zip(self.queues(sizes, epoch), self.windows, flags, strict=True):
            by_lane = np.split(done, np.cumsum(lane_shares(len(done), windows))[:-1])
            for queue, window, lane_done in zip(queues, windows, by_lane, strict=True):
                left._strike(queue, window, lane_done)
        left.pieces = {shard: piece for shard, piece in left.pieces.items() if shard not in left.finished}
        left.checks = [check for check in self.open_checks() if check.shard not in left.finished]
        return left

    def stratifies(self, plan: Round) -> bool:
        """An epoch that fits in one round gets a plain shuffle."""
        return self.assignment.stratified and not (plan.final and self.round == 0)

    def open_checks(self) -> list[Check]:
        """The checks of the current windows, and the earlier ones of shards that are not in them."""
        latest = [check for lanes in self.windows or [] for window in lanes for check in window.checks]
        begun = {check.shard for check in latest}
        return [check for check in self.checks if check.shard not in begun] + latest + self.later_checks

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
            "layout": self.assignment.state(),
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
            [Check(*check) for check in state.get("later_checks", ())],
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
