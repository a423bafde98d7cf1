"""Checks of the arguments that Loader and DataModule share."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

SHUFFLE_WINDOW = 8192
WINDOW_BYTES = 64 << 20
TIMEOUT = 600.0
MAX_SKIPPED = 0.01

_CHOICES = {
    "executor": ("auto", "thread", "process"),
    "on_error": ("raise", "skip"),
    "on_data_change": ("raise", "new_epoch"),
}
_AT_LEAST = {"batch_size": 1, "eval_batch_size": 1, "num_workers": 0, "shuffle_window": 1, "window_bytes": 1}
_MAY_BE_NONE = ("eval_batch_size", "num_workers")


def check_options(**options: Any) -> None:
    for name, value in options.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}.")
        if name in _AT_LEAST and not (value is None and name in _MAY_BE_NONE):
            least = _AT_LEAST[name]
            if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
                raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
        if name == "timeout" and not value > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {value!r}.")
        if name == "max_skipped" and (value < 0 or (isinstance(value, float) and value > 1)):
            raise ValueError(f"max_skipped must be a count, or a share from 0.0 to 1.0, not {value!r}.")
        if name == "group_by" and not (value is None or value == "size" or callable(value)):
            raise ValueError(f'group_by must be "size" or a function of one sample, not {value!r}.')
        if name in ("transform", "augment") and value is not None and not callable(value):
            raise TypeError(f"{name} must be a function of one sample, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """The Loader's arguments of the same names."""

    train: bool
    shuffle: bool
    seed: int
    num_workers: int | None
    executor: Literal["auto", "thread", "process"]
    drop_last: bool
    on_error: Literal["raise", "skip"]
    augment: Callable[..., Any] | None
    cache: str | Path | None
    cache_key: str | None
    cache_bytes: int | None
    shuffle_window: int
    window_bytes: int
    max_skipped: int | float
    on_data_change: Literal["raise", "new_epoch"]
    timeout: float
    group_by: Literal["size"] | Callable[[Any], float] | None
