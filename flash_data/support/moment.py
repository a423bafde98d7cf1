"""Where in the training a batch is, for code that is called without being told."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Moment:
    """
    Attributes:
        epoch: None outside a loader.
        seeds: In `on_device`, those of the batch's samples.
        kept: What `once` has made in this pass.
    """

    epoch: int | None = None
    seeds: np.ndarray | None = None
    kept: dict[Hashable, tuple[object, Any]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Moment, (self.epoch, self.seeds)

    def once(self, owner: object, name: str, make: Callable[[], T]) -> T:
        """`make()`, for each owner and name once a pass, so that a change between epochs is seen."""
        key = id(owner), name
        if key not in self.kept:
            self.kept[key] = owner, make()  # the owner stays alive, so that its id is not used again
        return self.kept[key][1]


_current: ContextVar[Moment | None] = ContextVar("moment", default=None)
_handed_out: dict[int, Moment] = {}  # by a Task's id, since the Task's attributes enter cache keys


def now() -> Moment:
    return _current.get() or Moment()


@contextmanager
def at(moment: Moment) -> Iterator[None]:
    token = _current.set(moment)
    try:
        yield
    finally:
        _current.reset(token)


def hand_out(task: object, moment: Moment) -> None:
    """Note the batch on which the user will call the Task's `on_device`."""
    if id(task) not in _handed_out:
        weakref.finalize(task, _handed_out.pop, id(task))
    _handed_out[id(task)] = moment


def of_last_batch(on_device: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Where the user calls it, `on_device` runs as it would have for the batch that was handed out last."""

    @functools.wraps(on_device)
    def timely(task: Any, batch: Any) -> T:
        with at(_current.get() or _handed_out.get(id(task)) or Moment()):
            return on_device(task, batch)

    return timely
