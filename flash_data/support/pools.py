"""Bounded stores that threads share, and that a forked process starts afresh."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache, cached

from flash_data.support import locks

T = TypeVar("T")


class Recent(Generic[T]):
    """The values used last, within a budget. Threads that miss the same key make its value once."""

    def __init__(self, budget: int, weigh: Callable[[T], int]) -> None:
        self.budget = budget
        # One value is kept even if it is larger than the budget.
        self._values = LRUCache[Hashable, T](budget, lambda value: min(weigh(value), budget))
        self._restart()
        locks.after_fork(self, Recent._restart)

    def _restart(self) -> None:
        """Through a copy, since a thread that was not forked may have been changing the old one."""
        old, self._values = self._values, LRUCache(self.budget, self._values.getsizeof)
        self._values.update(old)
        self._lock = threading.Condition()
        once = cached(self._values, key=lambda key, make: key, condition=self._lock)
        self.get: Callable[[Hashable, Callable[[], T]], T] = once(lambda key, make: make())

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


class Idle:
    """Objects that one thread uses at a time. At most `limit` wait to be used again."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._restart()
        locks.after_fork(self, Idle._restart)

    def _restart(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[Hashable, Any]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self, key: Hashable) -> Any | None:
        with self._lock:
            for place in reversed(range(len(self._waiting))):
                if self._waiting[place][0] == key:
                    return self._waiting.pop(place)[1]
        return None

    def give_back(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._waiting.append((key, value))
            del self._waiting[: -self._limit]

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()
