"""How an epoch's samples become steps, and the position after each. Pure functions, for every source."""

from __future__ import annotations

import base64
import logging
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.support.randomness import permutation

FORMAT_VERSION = 3
SPARES = 16
_OPTIONAL = ("grouped", "served")
log = logging.getLogger("flash_data")


@dataclass(frozen=True)
class Position:
    """The same on every rank, so that any one of them can save it.

    Attributes:
        step: Steps done in this epoch.
        samples: Samples done in this epoch, on all ranks together.
        ended: The epoch has no step left.
        shards: For sharded sources, the current round; see `shards.Progress`.
        round_step: Steps done in that round, or under `batch_by` in the current window.
        grouped: For an indexed source under `group_by`, the current window's first position and its order.
        served: Under `batch_by`, the fields of a `Served`. It stands in place of `shards`.
    """

    epoch: int = 0
    step: int = 0
    samples: int = 0
    ended: bool = False
    shards: dict[str, Any] | None = None
    round_step: int = 0
    grouped: list[Any] | None = None
    served: dict[str, Any] | None = None

    @property
    def mid_epoch(self) -> bool:
        return self.samples > 0 and not self.ended

    def finished(self) -> Position:
        return replace(self, ended=True, shards=None, round_step=0, grouped=None, served=None)

    def restarted(self) -> Position:
        """The start of the first epoch that is not finished."""
        return Position(self.epoch + self.ended)


@dataclass(frozen=True)
class Identity:
    """What must stay the same for a position to mean the same samples."""

    data: str
    seed: int
    shuffle: bool

    def differences(self, saved: Identity) -> list[str]:
        old, new = asdict(saved), asdict(self)
        return [
            f"{name} was {old[name]!r} and is now {new[name]!r}" for name in old if old[name] != new[name]
        ]


def to_state(position: Position, identity: Identity) -> dict[str, Any]:
    """Plain values only, so that it loads with `weights_only=True`."""
    fields = {name: value for name, value in vars(position).items() if value or name not in _OPTIONAL}
    return {"version": FORMAT_VERSION, "identity": asdict(identity), "position": fields}


def from_state(state: dict[str, Any]) -> tuple[Position, Identity]:
    version = state.get("version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"The loader state has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade flash-data."
        )
    try:
        return Position(**state["position"]), Identity(**state["identity"])
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError("This is not a state that flash_data's Loader.state_dict() returned.") from error


def settle(position: Position, changes: list[str], on_data_change: str) -> Position:
    """Where to go on from a saved position, given what has changed since."""
    if not changes:
        return position
    summary = "; ".join(changes)
    if on_data_change == "raise":
        raise ValueError(
            f"Cannot resume where the checkpoint stopped: {summary}. Undo the change, or set "
            'on_data_change="new_epoch" to start a fresh epoch on the new data.'
        )
    log.warning("Starting a fresh epoch, because since the checkpoint: %s.", summary)
    return position if position.ended else Position(position.epoch)


class Job(NamedTuple):
    """What a worker needs for one batch: indices or records, and a seed for each."""

    refs: Any
    seeds: np.ndarray

    def part(self, start: int, stop: int) -> Job:
        return type(self)(self.refs[start:stop], self.seeds[start:stop])

    def pick(self, places: Sequence[int] | np.ndarray) -> Job:
        places = np.asarray(places, np.int64)
        if isinstance(self.refs, np.ndarray):
            return type(self)(self.refs[places], self.seeds[places])
        refs = np.fromiter(self.refs, object, len(self.refs))
        return type(self)(refs[places].tolist(), self.seeds[places])

    def unsealed(self) -> Job:
        """With lanes in another process, a record that is bytes is the pickle of the real one."""
        return type(self)([pickle.loads(ref) if type(ref) is bytes else ref for ref in self.refs], self.seeds)

    def without(self, places: Collection[int]) -> Job:
        if not places:
            return self
        return self.pick([place for place in range(len(self.seeds)) if place not in places])

    def singly(self, key: int) -> Iterator[Job]:
        """Each sample as a job of its own, in a random order."""
        for place in permutation(key, len(self.seeds)).tolist():
            yield self.part(place, place + 1)

    def spread(self, most: int) -> Job:
        """A few samples from all over this job."""
        size = len(self.seeds)
        step = max(1, size // most)
        return Job(self.refs[::step][:most], self.seeds[::step][:most])


class KeyJob(Job):
    """Its result is each sample's key for `group_by`, and not a batch."""


class MeasureJob(Job):
    """Its result is what `batch_by` needs to know of each sample, and not a batch."""


class EarlyJob(Job):
    """Its epoch has not begun, so its result says what it rests on."""


def joined(jobs: Sequence[Job]) -> Job:
    seeds = np.concatenate([job.seeds for job in jobs])
    if isinstance(jobs[0].refs, np.ndarray):
        return Job(np.concatenate([job.refs for job in jobs]), seeds)
    return Job([ref for job in jobs for ref in job.refs], seeds)


class PlannedStep(NamedTuple):
    """One rank's part of a step.

    Attributes:
        spares: Given the step's number, single samples that can stand in for skipped ones.
        neighbours: [n, 2], the seeds of the round's samples that are stored one after the other. None where
            the source is read at enough places to mix it in any case.
        is_all_read: The epoch's lanes have nothing left to read.
        before: For `batch_by`, a position from which this step comes next, and which names its round.
    """

    job: Job
    position: Position
    spares: Callable[[int], Iterator[Job]]
    ends_round: bool = False
    neighbours: np.ndarray | None = None
    is_all_read: bool = False
    before: Position | None = None


@dataclass(frozen=True)
class Batching:
    batch_size: int
    world_size: int
    drop_last: bool

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def step_size(self, remaining: int) -> int:
        """The next step's number of samples on all ranks together; 0 ends the epoch.

        The last two steps share what is left, so that no rank's batch is empty. The rule needs no memory
        and, above batch size 1, only the global batch: so it holds across a resume on other ranks.
        """
        full = self.global_batch
        if remaining < full:
            return 0 if self.drop_last else remaining
        if remaining >= 2 * full or remaining == full or self.drop_last or self.batch_size == 1:
            return full
        return (remaining + 1) // 2

    def step_sizes(self, remaining: int) -> list[int]:
        sizes = []
        while size := self.step_size(remaining):
            sizes.append(size)
            remaining -= size
        return sizes

    def count_steps(self, samples: int) -> int:
        return samples // self.global_batch if self.drop_last else -(-samples // self.global_batch)

    def idles_last(self, samples: int, rank: int) -> bool:
        """Whether nothing is left for this rank in the last step."""
        return self.batch_size == 1 and not self.drop_last and 0 < samples % self.world_size <= rank


def share(size: int, rank: int, world_size: int) -> tuple[int, int]:
    """Where a rank's part of a step of `size` samples starts and stops."""
    each, extra = divmod(size, world_size)
    start = rank * each + min(rank, extra)
    return start, start + each + (rank < extra)


def check_enough(samples: int, batching: Batching, train: bool, equal_steps: bool) -> None:
    """Refuse an epoch that would be empty on some rank, or uneven where that would hang."""
    ranks = batching.world_size
    if samples == 0:
        raise DataError("the source has no samples", fix="check its path, and any filter, split or join.")
    if batching.drop_last and samples < batching.global_batch:
        raise DataError(
            f"drop_last=True leaves no batch: there are {samples} samples, "
            f"and a step takes {batching.global_batch}",
            fix="lower batch_size, or set drop_last=False.",
        )
    if not train and samples < ranks:
        raise DataError(
            f"evaluation has fewer samples ({samples}) than ranks ({ranks}), so a rank would get no batch",
            fix="evaluate on fewer devices or on more samples.",
        )
    if not train and equal_steps and batching.idles_last(samples, ranks - 1):
        raise ValueError(
            f"At batch size 1, {samples} samples cannot give {ranks} ranks the same number of steps, and "
            "this strategy would hang on uneven ones. Set eval_batch_size to 2 or more."
        )


def grouped_order(keys: np.ndarray, sizes: Sequence[int], shuffle: int | None) -> np.ndarray:
    """Cut at these sizes, it gives batches that are each a run of the sorted keys.

    Args:
        keys: NaN where a sample is damaged.
        shuffle: Decides which step gets which run. With None they ascend.
    """
    known = ~np.isnan(keys)
    keys = keys.copy()
    keys[~known] = np.resize(keys[known], (~known).sum())  # or they would make up a batch of their own
    steps = np.arange(len(sizes)) if shuffle is None else permutation(shuffle, len(sizes))
    step_of_each = steps.repeat(np.array(sizes, np.int64)[steps])
    return keys.argsort(kind="stable")[step_of_each.argsort(kind="stable")]


def packed(order: np.ndarray, width: int = 4) -> str:
    """An order is saved with the position, so a resume needs neither the keys nor their function."""
    planes = order.astype(f"<u{width}").view(np.uint8).reshape(-1, width).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def unpacked(text: str, width: int = 4) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(width, -1)
    return planes.T.copy().view(f"<u{width}")[:, 0].astype(np.int64)
