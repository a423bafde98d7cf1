"""Seeds the global generators and users' own for each sample, so that users' random code is reproducible."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from flash_data.support.generators import Generator, owned_generators, reseed, set_state, state_of
from flash_data.support.randomness import key_of

T = TypeVar("T")
_MOST_FOR_EACH_SAMPLE = 64
_SEARCHED_AFTER = (1, 32, 1024)  # batches, since some generators are made on first use


class _Generator(NamedTuple):
    seed: Callable[[int], None]
    snapshot: Callable[[], Any]


def _numpy_snapshot() -> Any:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


_PYTHON = _Generator(lambda seed: random.seed(seed), lambda: random.getstate())
_NUMPY = _Generator(lambda seed: np.random.seed(seed >> 32), _numpy_snapshot)


def seed_globals(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch on the CPU, with up to 64 bits."""
    torch.default_generator.manual_seed(seed)
    _PYTHON.seed(seed)
    _NUMPY.seed(seed)


class GlobalGenerators:
    """Python's and NumPy's generators are dear to seed, so only those that the code draws from are.

    The first batch shows which those are. If a later batch draws from another, it is made again with that
    one seeded too. Either way the result is as if all were always seeded.
    """

    def __init__(self) -> None:
        self._used: set[_Generator] = set()
        self._seeded: dict[_Generator, Any] | None = {}  # states after seeding, during the first batch

    def seed(self, seed: int) -> None:
        if self._seeded is None:
            torch.default_generator.manual_seed(seed)
            for generator in self._used:
                generator.seed(seed)
            return
        self._used |= _changed(self._seeded)
        seed_globals(seed)
        self._seeded = {generator: generator.snapshot() for generator in (_PYTHON, _NUMPY)}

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


class OwnedGenerators:
    """Those that users' objects own. Unless they are seeded, each forked worker repeats the same draws.

    Args:
        roots: The objects whose code makes batches.
        readers: Gives those whose code runs on reading threads of this process, and keeps its generators.
        restores: Put their states back after each batch, since the model may draw from them too.
    """

    def __init__(
        self, roots: tuple[object, ...], readers: Callable[[], tuple[object, ...]], restores: bool
    ) -> None:
        self._roots, self._readers, self._restores = roots, readers, restores
        self._found: dict[str, tuple[Generator, int]] = {}
        self._batches = 0

    def seeder(self, seed_others: Callable[[int], None]) -> Callable[[int], None]:
        """What seeds a sample. Mostly there are no generators here, and then they cost nothing."""
        if not 0 < len(self._found) <= _MOST_FOR_EACH_SAMPLE:
            return seed_others

        def seed_both(seed: int) -> None:
            seed_others(seed)
            self._seed_all(seed)

        return seed_both

    def run(self, work: Callable[[], T], seed: int) -> T:
        """Call `work`, which seeds each sample by `seeder`. Very many are seeded only once, here."""
        if not self._batches:
            self._search()
        self._batches += 1
        may_have_more = self._batches in _SEARCHED_AFTER
        result = self._run(work, seed)
        if may_have_more and self._search():
            return self._run(work, seed)
        return result

    def _run(self, work: Callable[[], T], seed: int) -> T:
        if not self._found:
            return work()
        states = [(generator, state_of(generator)) for generator, _ in self._found.values() if self._restores]
        try:
            if len(self._found) > _MOST_FOR_EACH_SAMPLE:
                self._seed_all(seed)
            return work()
        finally:
            for generator, state in states:
                set_state(generator, state)

    def _seed_all(self, seed: int) -> None:
        for generator, salt in self._found.values():
            reseed(generator, seed ^ salt)

    def _search(self) -> bool:
        """Whether there are new ones."""
        found = owned_generators(*self._roots)
        in_use = owned_generators(*self._readers()).values() if found else ()
        busy, known = set(map(id, in_use)), self._found.keys()
        self._found = {path: (each, key_of(path)) for path, each in found.items() if id(each) not in busy}
        return not self._found.keys() <= known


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
