"""Notices random steps before a cache, which would freeze their first draws.

A draw alone proves nothing: Albumentations draws for a plain resize, and another thread may have drawn.
So a draw is the reason to load samples again, and only two different values are the reason to refuse.
"""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from flash_data.support.generators import owned_generators, state_of

PROBED_SAMPLES = 8
_TRIALS, _TRIAL_SECONDS, _FEWEST_ROUNDS = 4096, 1.0, 4


class RepeatCheck:
    """One for each cached source and process.

    Args:
        roots: The users' objects that take part in loading.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self._owned: list[Any] | None = None
        self._tried = self._traced = self._makes_generators = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatCheck, (self._roots,)

    def states(self) -> list[Any]:
        """Those of all generators that loading may draw from."""
        if not self._roots:
            return []
        if self._owned is None:
            self._owned = list(owned_generators(*self._roots).values())
        shared = [random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()]
        return list(map(_comparable, [*shared, *map(state_of, self._owned)]))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Sees the first load make a generator, as `default_rng()` does, which leaves no state behind."""
        if self._traced or not self._roots or sys.getprofile() is not None:
            yield
            return

        def trace(frame: Any, *_: Any) -> None:
            if frame.f_globals is vars(random):
                self._makes_generators = True
                sys.setprofile(None)

        self._traced = True
        sys.setprofile(trace)
        try:
            yield
        finally:
            sys.setprofile(None)

    def has_drawn(self, before: list[Any]) -> bool:
        return self._makes_generators or self.states() != before

    def repeats(
        self, load: Callable[[int], list[bytes]], digests: Iterable[bytes], before: list[Any], probed: int
    ) -> bool:
        """Whether the samples come out the same again. `load` gives the digests of so many first ones."""
        drew = self.has_drawn(before)
        first = list(islice(digests, None if drew else probed))
        if not first:
            return True
        rounds = max(_FEWEST_ROUNDS, _TRIALS // len(first)) if drew and not self._tried else 1
        deadline = time.monotonic() + _TRIAL_SECONDS
        for done in range(rounds):
            if first != load(len(first)):
                return False
            if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
        self._tried |= drew
        return True


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return np.asarray(state).tobytes() if isinstance(state, np.ndarray | torch.Tensor) else state
