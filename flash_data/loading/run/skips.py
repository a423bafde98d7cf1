"""What `on_error="skip"` has left out, and the budget for it."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

from flash_data.errors import DataError, LostShard, Unskippable

log = logging.getLogger("flash_data")
_ALWAYS_ALLOWED = 100
_ASSUMED_SAMPLES = 1_000_000  # of an epoch whose size is not known until it ends
_LOGGED_AT_ONCE = 10
_REMEMBERED = 1000


@dataclass
class Losses:
    """One rank's faults in an epoch. Shards are those that are dealt, which may be parts of files.

    Attributes:
        shards: By file and shard, how many records were read before the fault.
        shares: By file, the share of the epoch that the source itself says was lost.
        whole: How many shards were read to their end, and their records.
    """

    samples: int = 0
    seen: int = 0
    shards: dict[tuple[str, int], int] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    whole: tuple[int, int] = (0, 0)


class LaneNotes(list[tuple[DataError | None, int, str, int]]):
    """For each shard that lanes have left: its fault if any, its number and name, and the records read."""

    def taken(self) -> list[tuple[DataError | None, int, str, int]]:
        return [self.pop(0) for _ in range(len(self))]


class Skips:
    """One rank's skipped samples and shards. The budget starts again with each epoch.

    Attributes:
        own: This rank's losses.
        others: Those of the other ranks, as they last told them.
    """

    def __init__(self, budget: int | float) -> None:
        self._budget = budget
        self._reported = True
        self.total = 0
        self.errors: dict[str, DataError] = {}
        self.start_epoch(None)

    def start_epoch(self, samples: int | None, shards: int = 1) -> None:
        """`samples` are those of all ranks that tell each other their losses, if that is known."""
        self.own, self.others = Losses(), list[Losses]()
        self._samples, self._shards = samples, max(1, shards)
        self._found: int | None = None
        self._faults = 0
        self._latest: DataError | None = None

    def add_batch(self, size: int, errors: list[DataError]) -> None:
        self.own.seen += size
        for error in errors:
            if isinstance(error, LostShard):
                self.own.shares[str(error.file)] = max(error.share, self.own.shares.get(str(error.file), 0))
                self._note(error, "the rest of a shard")
            else:
                self.own.samples += 1
                self._note(error, "a sample")
            self.judge()

    def add_shards(self, notes: LaneNotes) -> None:
        for error, shard, name, read in notes.taken():
            if error is None:
                self.own.whole = self.own.whole[0] + 1, self.own.whole[1] + read
            else:
                self.own.shards[name, shard] = read
                self._note(error, "the rest of a shard")

    def following(self, earlier: Skips) -> None:
        """Take over what was skipped before this epoch, which was begun ahead."""
        self.total += earlier.total
        self.errors = dict(islice((earlier.errors | self.errors).items(), _REMEMBERED))
        self._reported &= earlier._reported

    def has_lost_shards(self) -> bool:
        return any(losses.shards or losses.shares for losses in (self.own, *self.others))

    def end_of_reading(self, found: int) -> None:
        """The epoch has turned out to hold `found` samples."""
        self._found = found
        self.judge()

    def allowed(self, lost: float = 0) -> int:
        """The budget in samples. A share is one of the whole epoch, wherever in it the faults lie."""
        if not isinstance(self._budget, float):
            return self._budget
        if self._samples is not None or self._found is not None:
            total = self._samples or (self._found or 0) + lost
        else:
            seen = sum(losses.seen for losses in (self.own, *self.others))
            total = max(_ASSUMED_SAMPLES, seen, 2 * self._usual_shard() * self._shards)
        return max(_ALWAYS_ALLOWED, int(self._budget * total))

    def judge(self) -> None:
        """Raise if too much is lost. A count is for this rank, and a share for all ranks together."""
        if (error := self._latest) is None:
            return
        own, lost = self._lost([self.own]), self._lost([self.own, *self.others])
        allowed, faults = self.allowed(lost), own + self.own.samples
        if isinstance(self._budget, float) and faults > _ALWAYS_ALLOWED:
            faults = lost + sum(losses.samples for losses in (self.own, *self.others))
        if faults > allowed:
            what = f"about {faults:.0f} lost samples" if own > 1 else f"{faults:.0f} faults"
            raise DataError(
                f"{error.cause}. That makes {what} in this epoch, past the budget of {allowed}",
                file=error.file,
                sample=error.sample,
                fix="list the bad samples and shards with `flash-data check`, or raise max_skipped.",
            ) from error

    def report(self) -> None:
        if not self._reported:
            self._reported = True
            more = f" The first {_REMEMBERED} are listed." if len(self.errors) == _REMEMBERED else ""
            log.warning(
                "Skipped bad data %d time(s) in all.%s\n  %s", self.total, more, "\n  ".join(self.errors)
            )

    def _usual_shard(self) -> float:
        """The records in a shard, or 0 while there is no telling."""
        if self._samples is not None:
            return self._samples / self._shards
        shards, records = map(sum, zip(*(losses.whole for losses in (self.own, *self.others)), strict=True))
        return records / max(1, shards)

    def _lost(self, ranks: list[Losses]) -> float:
        """The samples in lost files. The greatest loss counts as one, and no other as less."""
        usual, by_file = self._usual_shard(), defaultdict[str, float](float)
        for losses in ranks:
            for (name, _), read in losses.shards.items():
                by_file[name] += max(0, usual - read)
            for name, share in losses.shares.items():
                by_file[name] = max(by_file[name], share * (self._found or usual * self._shards))
        sizes = sorted(max(1, size) for size in by_file.values())
        return sum(sizes[:-1]) + bool(sizes)

    def _note(self, error: DataError, what: str) -> None:
        if isinstance(error, Unskippable):
            raise error
        self.total += 1
        self._faults += 1
        self._reported = False
        # A copy, because the error's traceback holds on to whatever was being read.
        self._latest = DataError(error.cause, file=error.file, sample=error.sample, fix=error.fix)
        if len(self.errors) < _REMEMBERED:
            self.errors[str(error)] = self._latest
        if self._faults <= _LOGGED_AT_ONCE:
            log.warning("Skipping %s: %s", what, str(error))
