"""What a user passes as `batch_by=`, and the number that each makes of a sample."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Literal

from flash_data.loading.plan.batches import Packing
from flash_data.support.randomness import key_of

_BITS_BEYOND_A_FLOAT = 11
_MOST_SAMPLES = 1 << 16  # or samples of size 0 would pile up without end


class Budget:
    """As `batch_by=`, fills each batch up to a limit of tokens, seconds, events or pixels.

    `batch_size` and `drop_last` are then not used.

    Args:
        size: A function from a sample to a number. It sees the sample after `map` and `transform`.
        limit: The most that a batch's sizes add up to. A larger sample is a DataError.
        padded: Hold the number of samples times the largest size to the limit, and batch like with like.
        max_samples: The most samples in a batch. By default 65,536.
    """

    def __init__(
        self, size: Callable, limit: float, *, padded: bool = False, max_samples: int | None = None
    ) -> None:
        if not callable(size):
            raise TypeError(
                f"size must be a function of one sample, such as lambda sample: len(sample['tokens']), "
                f"not {size!r}."
            )
        if not isinstance(limit, numbers.Real) or not 0 < limit < math.inf:
            raise ValueError(f"limit must be a positive number, not {limit!r}.")
        if max_samples is not None and not (isinstance(max_samples, numbers.Integral) and max_samples > 0):
            raise ValueError(f"max_samples must be a whole number, at least 1, not {max_samples!r}.")
        self.size: Callable[[Any], Any] = size
        self.limit: float = float(limit)
        self.padded: bool = bool(padded)
        self.max_samples: int | None = None if max_samples is None else int(max_samples)


class Buckets:
    """As `batch_by=`, gives batches whose samples all have one key. A batch has at most `batch_size`.

    Args:
        key: A function from a sample to a number, a string or a tuple of those. Or "size", for the height
            and width that the Task gives the sample's image.
    """

    def __init__(self, key: Literal["size"] | Callable) -> None:
        if not callable(key) and key != "size":
            raise TypeError(f'key must be "size" or a function of one sample, not {key!r}.')
        self.key = key


def packing_of(batch_by: Budget | Buckets, batch_size: int, drop_last: bool) -> Packing:
    if isinstance(batch_by, Buckets):
        return Packing(limit=None, max_samples=batch_size, drop_last=drop_last)
    return Packing(
        limit=batch_by.limit, max_samples=batch_by.max_samples or _MOST_SAMPLES, padded=batch_by.padded
    )


def is_by_size(batch_by: Budget | Buckets | None) -> bool:
    return isinstance(batch_by, Buckets) and not callable(batch_by.key)


def number_for(batch_by: Budget | Buckets, sample: Any) -> float:
    """The sample's size, or a number that stands for its bucket in every process."""
    if isinstance(batch_by, Buckets):
        assert callable(batch_by.key)
        return key_of(repr(_plain_key(batch_by.key(sample)))) >> _BITS_BEYOND_A_FLOAT
    size = batch_by.size(sample)
    number = size.tolist() if hasattr(size, "tolist") else size
    if not isinstance(number, int | float | numbers.Real) or not float(number) >= 0:
        raise TypeError(f"A Budget's size must give one number, 0 or more, for a sample, not {size!r:.80}.")
    return float(number)


def _plain_key(key: Any) -> Any:
    """Keys that are equal come to have one repr."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return list(map(_plain_key, key))
    if isinstance(key, int | float):
        return int(key) if key % 1 == 0 else key
    if key is None or isinstance(key, str | bytes | enum.Enum | numbers.Number | PurePath):
        return key
    raise TypeError(f"A bucket's key must be a number, a string or a tuple of those, not {key!r:.80}.")
