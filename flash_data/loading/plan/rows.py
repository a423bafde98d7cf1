"""Which row of which rank reads what, for sources whose batches continue each other. Pure functions.

Rows take shards from one queue. Once that is empty, a row that has run dry takes over the end of what
another still has to read. A clip is what one row gives in one step.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.reader import Mark
from flash_data.loading.plan.shards import packed_set, unpacked_set

FORMAT_VERSION = 1
_CLIPS_AHEAD_PER_STEP = 16
_MOST_CLIPS_AHEAD = 512


class RowSettings(NamedTuple):
    """For a source whose batches continue each other row by row. Its keys have the form "recording#number".

    Attributes:
        length: The records that a row gives in a step.
        random_share: The share of a training batch's rows that are random clips.
        list_clips: Gives those to draw from, as rows of a shard, the three numbers of a Mark, and a stop.
        shard_is_recording: No shard holds more than one recording.
    """

    length: int
    random_share: float
    list_clips: Callable[[], np.ndarray]
    shard_is_recording: bool


class Seat(NamedTuple):
    """A record's place in a batch of `rows` by `length`. With row -1 it has none, and only lends its shape.

    Attributes:
        is_first: Its row does not continue the batch before.
        salt: A seed of its own, beside the one that it shares with its run.
    """

    rows: int
    length: int
    row: int
    column: int
    is_first: bool
    recording: str
    salt: int


class Stretch(NamedTuple):
    """A shard's records from `mark` up to the one numbered `stop`, or else to its end.

    Attributes:
        tag: A hash of the key of the record at `mark`, which shows that the data is as it was.
        run: The number of the record with which the current run began; None if the next begins one.
    """

    shard: int
    mark: Mark = Mark()
    stop: int | None = None
    tag: int | None = None
    run: int | None = None


class RowAssignment(NamedTuple):
    """All that decides how the remaining records fall into rows.

    Attributes:
        streamed: How many of a rank's `rows` read on. The others are random clips.
        solo_rank: Without a process group: the rank that is followed, and the world size.
    """

    ranks: int
    rows: int
    streamed: int
    length: int
    solo_rank: Sequence[int] | None


class Outlook(NamedTuple):
    """A row has so many clips left, or more unless `ended`. Those in `starts` begin a recording."""

    clips: int
    ended: bool
    starts: list[int]


class RowProgress:
    """What is left of an epoch. Every rank keeps the same one.

    Args:
        order: The epoch's shards, in the order in which rows take them.
        state: From `to_state`. Under another assignment, what its rows had left is given out first.

    Attributes:
        rows: What each row has left, or None. Row `i` belongs to rank `i % ranks`.
    """

    def __init__(
        self, assignment: RowAssignment, order: Iterable[int], state: Mapping[str, Any] | None
    ) -> None:
        self._assignment = assignment
        self.rows: list[Stretch | None] = [None] * (assignment.ranks * assignment.streamed)
        self._loose = deque[Stretch]()
        self._begun = set[int]()
        if state is not None:
            self._begun.update(unpacked_set(state["begun"]).tolist())
            rows = [row and _stretch_from(row) for row in state["rows"]]
            if saved_assignment(state) == assignment:
                self.rows = rows
            else:
                self._loose += (row._replace(run=None) for row in rows if row)
            self._loose += map(_stretch_from, state["loose"])
        self._queue = deque(shard for shard in order if shard not in self._begun)
        self._packed = -1, ""

    def idle(self) -> list[int]:
        return [number for number, row in enumerate(self.rows) if row is None]

    def fill(self) -> None:
        """Give idle rows what nobody has begun, as far as that goes."""
        for number in self.idle():
            if self._loose:
                self.rows[number] = self._loose.popleft()
            elif self._queue:
                self._begun.add(shard := self._queue.popleft())
                self.rows[number] = Stretch(shard)

    def cut(self, number: int, at: Stretch) -> None:
        """End a row's stretch where `at` begins, and leave the rest for `fill`."""
        row = self.rows[number]
        assert row is not None
        self.rows[number] = row._replace(stop=at.mark.ordinal)
        self._loose.append(at._replace(stop=row.stop, run=None))

    def advance(self, number: int, to: Stretch | None) -> None:
        row = self.rows[number]
        assert row is not None
        ended = to is None or (row.stop is not None and to.mark.ordinal >= row.stop)
        self.rows[number] = None if ended or to is None else to._replace(stop=row.stop)

    def to_state(self) -> dict[str, Any]:
        if self._packed[0] != len(self._begun):
            self._packed = len(self._begun), packed_set(self._begun)
        return {
            "version": FORMAT_VERSION,
            "layout": self._assignment._asdict(),
            "begun": self._packed[1],
            "rows": [row and _plain(row) for row in self.rows],
            "loose": list(map(_plain, self._loose)),
        }


def saved_assignment(state: Mapping[str, Any]) -> RowAssignment:
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The state of the sequences has format version {state['version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade flash-data."
        )
    return RowAssignment(**state["layout"])


def _plain(stretch: Stretch) -> list[Any]:
    return [stretch.shard, list(stretch.mark), *stretch[2:]]


def _stretch_from(plain: Sequence[Any]) -> Stretch:
    return Stretch(plain[0], Mark(*plain[1]), *plain[2:])


def horizon(step: int) -> int:
    """How many clips to look ahead for a cut. It begins small, so that the first batch needs no pass."""
    return min(_MOST_CLIPS_AHEAD, _CLIPS_AHEAD_PER_STEP * (step + 1))


def plan_cuts(outlooks: Mapping[int, Outlook], idle: int, whole: bool) -> list[tuple[int, int]]:
    """Up to `idle` pairs of a row and the clip from which on it gives its stretch away.

    A row whose end is not in sight keeps what it has seen. Once all ends are known, the rows that have more
    than the mean give the excess away, so that all finish together. With `whole`, recordings are not cut.
    """
    endless = [
        (number, outlook.starts[-1] if outlook.starts else outlook.clips - 1)
        for number, outlook in outlooks.items()
        if not outlook.ended
    ]
    if endless:
        return endless[:idle]
    left = {number: outlook.clips for number, outlook in outlooks.items()}
    mean = -(-sum(left.values()) // (len(left) + idle))
    cuts: list[tuple[int, int]] = []
    while left and len(cuts) < idle:
        number = max(left, key=left.__getitem__)
        if (clips := left.pop(number)) <= mean:
            break
        wanted = max(mean, clips - mean)
        allowed = [start for start in outlooks[number].starts if start < clips] if whole else [wanted]
        if allowed:
            left[number] = min(allowed, key=lambda start: abs(start - wanted))
            cuts.append((number, left[number]))
    return cuts
