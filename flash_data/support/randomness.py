"""Randomness as pure functions of a key, so that it depends on no worker, clock or library version."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_U = np.uint64
_GOLDEN = _U(0x9E3779B97F4A7C15)
_SORTED_UP_TO = 1 << 16
_FEISTEL_ROUNDS = 4
_local = threading.local()


def key_of(*parts: int | str) -> int:
    """A 64-bit key that is the same in every process."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def hashed(key: int | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Element `values` of the SplitMix64 sequence that starts at `key`."""
    mixed = (values.astype(_U) + _U(1)) * _GOLDEN + np.asarray(key, _U)
    mixed = (mixed ^ (mixed >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> _U(27))) * _U(0x94D049BB133111EB)
    return mixed ^ (mixed >> _U(31))


def unhashed(key: int, hashes: np.ndarray) -> np.ndarray:
    """The values that `hashed` made these of."""
    mixed = (hashes ^ (hashes >> _U(31)) ^ (hashes >> _U(62))) * _U(0x319642B2D24D8EC3)
    mixed = (mixed ^ (mixed >> _U(27)) ^ (mixed >> _U(54))) * _U(0x96DE1B173F119089)
    mixed ^= (mixed >> _U(30)) ^ (mixed >> _U(60))
    return ((mixed - np.asarray(key, _U)) * _U(0xF1DE83E19937733D) - _U(1)).astype(np.int64)


def forked(seeds: np.ndarray, branch: int) -> np.ndarray:
    """Seeds for one of several steps, whose draws are unrelated to the others'. Branch 0 differs too."""
    return seeds * _U(0xD1342543DE82EF95) + _U((2 * branch + 1) * 0xA0761D6478BD642F % (1 << 64))


def for_repeats(seeds: np.ndarray, times: int) -> np.ndarray:
    """The seeds, and then others for each further time that the samples are used."""
    return seeds if times == 1 else np.concatenate([seeds, *(hashed(n, seeds) for n in range(1, times))])


def uniforms(seeds: np.ndarray, draws: int) -> np.ndarray:
    """Floats in [0, 1) of shape [len(seeds), draws]; each row depends on its seed alone."""
    return (hashed(seeds[:, None], np.arange(draws)[None, :]) >> _U(11)) * 2.0**-53


def permutation(key: int, size: int) -> np.ndarray:
    """A shuffled `arange(size)`."""
    return np.argsort(hashed(key, np.arange(size)))  # the hash is one-to-one, so there are no ties


def permuted(key: int, size: int, positions: np.ndarray) -> np.ndarray:
    """Some positions of one permutation of `range(size)`, in memory that does not grow with `size`."""
    if size <= _SORTED_UP_TO:
        return permutation(key, size)[positions]
    half = _U(((size - 1).bit_length() + 1) // 2)
    mask = (_U(1) << half) - _U(1)
    round_keys = hashed(key, np.arange(_FEISTEL_ROUNDS))
    rounds: list[Callable[[np.ndarray], np.ndarray]] = [partial(hashed, key) for key in round_keys]
    if mask < len(positions):  # each half then comes up often enough for a table to pay
        rounds = [partial(_looked_up, hashed(key, np.arange(mask + _U(1)))) for key in round_keys]
    result = positions.astype(_U)
    outside = np.arange(len(result))
    while len(outside):  # a Feistel network permutes a power of four; walk on until back in range
        left, right = result[outside] >> half, result[outside] & mask
        for scramble in rounds:
            left, right = right, left ^ (scramble(right) & mask)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def _looked_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    return table.take(places.view(np.int64))


def generators(seeds: np.ndarray) -> Iterator[np.random.Generator]:
    """A generator per seed, each valid until the next is taken. Its `seed_from` is that seed."""
    bits = np.random.SFC64(0)
    generator = np.random.Generator(bits)
    states = hashed(seeds[:, None], np.arange(-5, -1)[None, :])
    states[:, 0] = seeds - states[:, 1] - states[:, 3]  # SFC64's first output is the sum of these three
    for state in states:
        bits.state = {"bit_generator": "SFC64", "state": {"state": state}, "has_uint32": 0, "uinteger": 0}
        yield generator


def seed_from(rng: np.random.Generator) -> np.ndarray:
    """One seed, as an array. Lets a Task's `augment` draw what its fused path draws from `seeds`."""
    return np.array([rng.bit_generator.random_raw()], _U)


def each_seeded(samples: Iterable[T], seeds: np.ndarray | None = None) -> Iterable[T]:
    """Wrap a batch's samples in this wherever users' code is called on each.

    Where the loader owns the global generators, it then seeds them before every sample: from `seeds`, or
    else from the job's.
    """
    seeding = getattr(_local, "seeding", None)
    if seeding is None or (seeds is not None and not len(seeds)):
        return samples
    return seeding(samples, seeds)


def only_rows(rows: np.ndarray, count: int) -> AbstractContextManager[None]:
    """Around the loading of these of a batch's `count` samples, so that `each_seeded` gives each its seed."""
    only = getattr(getattr(_local, "seeding", None), "only", None)
    return nullcontext() if only is None else only(rows, count)


def is_loading() -> bool:
    """Whether a loader is making a batch on this thread."""
    return getattr(_local, "seeding", None) is not None


@contextmanager
def seeding_with(
    seeding: Callable[[Iterable[Any], np.ndarray | None], Iterable[Any]] | None,
) -> Iterator[None]:
    """Set what `each_seeded` does on this thread. The loader's also has a method `only`, for `only_rows`."""
    outer = getattr(_local, "seeding", None)
    _local.seeding = seeding
    try:
        yield
    finally:
        _local.seeding = outer
