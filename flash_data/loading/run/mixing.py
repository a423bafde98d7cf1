"""How well batches mix their classes, judged from the labels that pass by."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.batch import Batch

log = logging.getLogger("flash_data")
_FIELDS = ("label", "cls")
_POOR = 0.6
_FEWEST_BATCHES = 8
_MOST_CLASSES = 100_000
_EVERY_BATCH_UP_TO = 64
_THEN_EVERY = 16


class Mixture(NamedTuple):
    """The classes in a mean batch, in one of a true shuffle of the same samples, and in all of them."""

    found: float
    shuffled: float
    classes: int


class Mixing:
    """Warns once if batches hold far fewer classes than a true shuffle would give.

    Args:
        fix: What to advise; None only measures.
    """

    def __init__(self, fix: str | None) -> None:
        self._fix = fix
        self._counts: Counter[Hashable] = Counter()
        self._passed = self._batches = self._distinct = 0

    def add(self, labels: Sequence[Hashable] | None) -> None:
        self._passed += 1
        due = self._passed <= _EVERY_BATCH_UP_TO or self._passed % _THEN_EVERY == 0
        if labels and due and len(self._counts) < _MOST_CLASSES:
            self._counts.update(labels)
            self._batches += 1
            self._distinct += len(set(labels))
            if self._batches % _FEWEST_BATCHES == 0:
                self.end_pass()

    def mixture(self) -> Mixture | None:
        if not self._batches:
            return None
        counts = np.fromiter(self._counts.values(), float)
        expected = (1 - (1 - counts / counts.sum()) ** (counts.sum() / self._batches)).sum()
        return Mixture(self._distinct / self._batches, float(expected), len(counts))

    def end_pass(self) -> None:
        mixture = self.mixture() if self._fix and self._batches >= _FEWEST_BATCHES else None
        if mixture is not None and mixture.found < _POOR * mixture.shuffled:
            log.warning(
                "Batches are poorly mixed: they hold %.1f classes, where a true shuffle gives %.1f. The data "
                "seems to be sorted by class, which harms training. Fix: %s",
                *(mixture.found, mixture.shuffled, self._fix),
            )
            self._fix = None


def labels_of(samples: Sequence[Any]) -> list[Hashable] | None:
    """Each sample's class, if it is a number or a name in one of the usual places."""
    labels: Any = None
    if isinstance(samples, Batch) and (name := next(filter(samples.columns.__contains__, _FIELDS), None)):
        labels = samples.columns[name]
    elif isinstance(samples, Batch | list) and len(samples) and _label_of(samples[0]) is not None:
        labels = list(map(_label_of, samples))
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return labels if labels and set(map(type, labels)) <= {int, str, np.int64} else None


def _label_of(sample: Any) -> Any:
    if type(sample) is tuple and len(sample) == 2:
        return sample[1] if type(sample[1]) is int else None
    if type(sample) is not dict:
        return None
    holders = (sample, inner) if type(inner := sample.get("json")) is dict else (sample,)
    return next((holder[name] for holder in holders for name in _FIELDS if name in holder), None)
