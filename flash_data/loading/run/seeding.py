"""Seeds the global generators for each sample, so that users' random code is reproducible."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class _Generator(NamedTuple):
    seed: Callable[[int], None]
    snapshot: Callable[[], Any]


def _numpy_snapshot() -> Any:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


_PYTHON = _Generator(lambda seed: random.seed(seed), lambda: random.getstate())
_NUMPY = _Generator(lambda seed: np.random.seed(seed >> 32), _numpy_snapshot)


class GlobalGenerators:
    """Python's and NumPy's generators are dear to seed, so only those that the code draws from are.

    The first batch shows which those are. If a later batch draws from another, it is made again with that
    one seeded too. Either way the result is as if all were always seeded.
    """

    def __init__(self) -> None:
        self._used: set[_Generator] = set()
        self._seeded: dict[_Generator, Any] | None = {}  # states after seeding, during the first batch

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._seeded is None:
            for generator in self._used:
                generator.seed(seed)
            return
        self._used |= _changed(self._seeded)
        for generator in (_PYTHON, _NUMPY):
            generator.seed(seed)
            self._seeded[generator] = generator.snapshot()

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which calls `seed` before anything that may draw."""
        if self._seeded is not None:
            self._seeded = {}
            result = work()
            self._used |= _changed(self._seeded)
            self._seeded = None
            return result
        while True:
            idle = {other: other.snapshot() for other in (_PYTHON, _NUMPY) if other not in self._used}
            result = work()
            drawn = _changed(idle)
            if not drawn:
                return result
            self._used |= drawn


def _changed(snapshots: dict[_Generator, Any]) -> set[_Generator]:
    return {generator for generator, before in snapshots.items() if generator.snapshot() != before}


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Keeps the model's own random numbers the same whether or not batches are made in its process."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
