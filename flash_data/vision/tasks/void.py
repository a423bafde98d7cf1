"""Keeps the white of black-and-white masks from passing for void, whichever source they come from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from flash_data.core.reader import IndexedReader, Reader
from flash_data.errors import DataError, Unskippable
from flash_data.support.randomness import seeding_with
from flash_data.vision.sources.label_maps import MOST_LOOKED_AT, spread
from flash_data.vision.sources.pixels import NOISE, WHITE, Pixels

_ENOUGH_OF_A_STREAM = 2


class VoidCheck:
    """Costs nothing once a map has shown a class. Only if the first show none does it read further ones."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._has_classes = False
        self._suspects = 0

    def __call__(self, maps: Sequence[np.ndarray], maps_of: Callable[[Any], Sequence[np.ndarray]]) -> None:
        if self._has_classes or not self._weigh(maps):
            return
        traits = self._reader.traits()
        if traits.split == "shards" and not traits.one_reader:
            with seeding_with(None):  # these samples have no seeds
                self._weigh(self._further_maps(maps_of))
        elif self._suspects < _ENOUGH_OF_A_STREAM:  # which cannot be read ahead
            return
        if not self._has_classes:
            raise Unskippable(
                "the label maps are black and white, and white is 255, which the loss would ignore",
                fix="pass Segmentation(binary=True) to make white class 1, or binary=False if 255 is void",
            )

    def _weigh(self, maps: Iterable[np.ndarray]) -> bool:
        """Whether these add to the doubt."""
        before = self._suspects
        for pixels in map(Pixels, maps):
            if not pixels.is_black_and_white():
                self._has_classes = True
                return False
            self._suspects += pixels.used[0] <= NOISE and pixels.used[-1] >= WHITE - NOISE
        return self._suspects > before

    def _further_maps(self, maps_of: Callable[[Any], Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """A bad sample is left to the loader."""
        reader = self._reader
        if isinstance(reader, IndexedReader):
            for index in islice(chain.from_iterable(spread(len(reader))), MOST_LOOKED_AT):
                with contextlib.suppress(DataError):
                    yield from maps_of(reader.load(np.array([index])))
        else:
            with contextlib.suppress(DataError):
                for sample in islice(reader, MOST_LOOKED_AT):
                    with contextlib.suppress(DataError):
                        yield from maps_of([sample])
