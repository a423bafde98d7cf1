"""How well batches mix their classes, judged from the labels that pass by."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.fields import HOLDERS, USUAL_NAMES, column, lookup
from flash_data.core.reader import Traits
from flash_data.errors import DataError
from flash_data.loading.plan.steps import PlannedStep
from flash_data.loading.run.ranks import Peers

log = logging.getLogger("flash_data")
_WHERE_LABELS_ARE = frozenset({*USUAL_NAMES["label"], *HOLDERS})
_POOR = 0.8
_SAMPLES_COMPARED = 64  # a larger batch need not hold more classes than so many samples would
_LOG_ODDS = 25  # a true shuffle looks poor less than once in e ** 25 times
_JUDGED_TOGETHER = 8
_MOST_LABELS_A_STEP = 1024
_MOST_CLASSES = 100_000
_EVERY_BATCH_UP_TO = 64
_THEN_EVERY = 16


class Mixture(NamedTuple):
    """The classes in a mean batch, in one of a true shuffle of the same samples, and in all of them."""

    found: float
    shuffled: float
    classes: int


class ShuffleQuality:
    """Refuses sorted shards that cannot be cut, if batches hold far fewer classes than a true shuffle's.

    A stream's order is the user's own choice, so that only gets a warning.
    """

    def __init__(self, traits: Traits) -> None:
        self._is_stream = traits.split != "shards"
        self._has_warned = False
        self.start_pass(should_mix=False)

    def start_pass(self, should_mix: bool) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._sizes: Counter[int] = Counter()
        self._waiting: list[Sequence[Hashable]] = []
        self._passed = self._distinct = 0
        self._first_batches: list[tuple[np.ndarray, Sequence[Hashable]]] = []
        self._neighbours: dict[int, np.ndarray] = {}
        self._may_be_sorted = should_mix and not self._has_warned

    def add(
        self, step: PlannedStep, labels: Sequence[Hashable] | None, peers: Peers | None, world_size: int
    ) -> None:
        """Note a step. All ranks take equal training steps, so they judge together and stop together."""
        self._passed += 1
        if self._passed == 1 and step.neighbours is None:
            self._may_be_sorted = False
        if self._passed <= _EVERY_BATCH_UP_TO and labels and step.neighbours is not None:
            self._first_batches.append((step.job.seeds, labels))
            self._neighbours[id(step.neighbours)] = step.neighbours
        if self._passed <= _EVERY_BATCH_UP_TO or self._passed % _THEN_EVERY == 0:
            self._waiting.append((labels or [])[: max(1, _MOST_LABELS_A_STEP // world_size)])
        if len(self._waiting) < _JUDGED_TOGETHER and not step.position.ended:
            return
        peers = peers if self._may_be_sorted and not self._is_stream else None
        ranks = [self._waiting] if peers is None else peers.gather(("mixing", self._passed), self._waiting)
        self._count(ranks)
        if self._may_be_sorted and self._is_poor(1 if self._is_stream else world_size // len(ranks)):
            self._may_be_sorted = False
            if self._is_stored_sorted(peers):
                self._object()

    def _object(self) -> None:
        if not self._is_stream:
            raise DataError(
                f"the data is sorted by class, and cannot be mixed as it is stored: {self._described()}",
                fix="store the shards uncompressed, on a disk or on a server that serves ranges, and name "
                "them by path or URL; or write the samples in a random order; or, if the data fits in "
                "memory, raise shuffle_window and window_bytes to ten times its size. To train in the "
                "stored order, pass shuffle=False.",
            )
        self._has_warned = True
        log.warning(
            "A stream is served in its own order, and this one seems to be sorted by class: %s. If you "
            "do not want that, shuffle it yourself, or give its files as a source.",
            self._described(),
        )

    def _is_stored_sorted(self, peers: Peers | None) -> bool:
        """Shards whose classes take turns are not, though lanes that start in step see few at first."""
        label_of: dict[int, Hashable] = {}
        for seeds, labels in self._first_batches:
            label_of.update(zip(seeds.tolist(), labels, strict=False))
        pairs = chain.from_iterable(pairs.tolist() for pairs in self._neighbours.values())
        alike = [label_of[one] == label_of[other] for one, other in pairs if {one, other} <= label_of.keys()]
        own = sum(alike), len(alike)
        same, compared = np.sum([own] if peers is None else peers.gather("sortedness", own), axis=0)
        return bool(2 * same > compared)

    def mixture(self) -> Mixture | None:
        self._count([self._waiting])
        if not (batches := self._sizes.total()):
            return None
        return Mixture(self._distinct / batches, self._expected()[0] / batches, len(self._counts))

    def _count(self, ranks: list[list[Sequence[Hashable]]]) -> None:
        for step in zip(*ranks, strict=True):
            if (labels := list(chain(*step))) and len(self._counts) < _MOST_CLASSES:
                self._counts.update(labels)
                self._sizes[len(labels)] += 1
                self._distinct += len(set(labels))
        self._waiting = []

    def _expected(self, most_samples: int = _MOST_LABELS_A_STEP) -> tuple[float, float]:
        """The sum of the classes in all batches under a true shuffle, and a bound on its variance."""
        shares = np.fromiter(self._counts.values(), float) / self._counts.total()
        mean = variance = 0.0
        for size, batches in self._sizes.items():
            present = 1 - (1 - shares) ** min(size, most_samples)
            mean += batches * float(present.sum())
            variance += batches * float((present * (1 - present)).sum())
        return mean, variance

    def _is_poor(self, unseen_ranks: int) -> bool:
        """Ranks that cannot be asked are taken to hold other classes than this one."""
        mean, variance = self._expected(_SAMPLES_COMPARED)
        found = self._distinct * unseen_ranks
        lack = mean - found
        return found < _POOR * mean and lack**2 > 2 * _LOG_ODDS * (variance + lack / 3)  # Bernstein's bound

    def _described(self) -> str:
        mixture = self.mixture()
        assert mixture is not None
        return f"a batch holds {mixture.found:.1f} classes, where a true shuffle gives {mixture.shuffled:.1f}"


def labels_of(samples: Sequence[Any]) -> list[Hashable] | None:
    """Each sample's class, if it is a number or a name in one of the usual places."""
    labels: Any = []
    if isinstance(samples, Batch):
        may_have_labels = not _WHERE_LABELS_ARE.isdisjoint(samples.columns)
        labels = column(samples, *USUAL_NAMES["label"]) if may_have_labels else []
    elif isinstance(samples, list) and samples and _label_of(samples[0]) is not None:
        labels = list(map(_label_of, samples))
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return labels if labels and set(map(type, labels)) <= {int, str, np.int64} else None


def _label_of(sample: Any) -> Any:
    if type(sample) is tuple and len(sample) == 2:
        return sample[1] if type(sample[1]) is int else None
    return lookup(sample, *USUAL_NAMES["label"]) if type(sample) is dict else None
