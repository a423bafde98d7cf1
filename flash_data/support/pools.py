"""Bounded stores that threads share, and that a forked process starts afresh."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from flash_data.support import locks

T = TypeVar("T")


class Recent(Generic[T]):
    """The values used last, within a budget. Threads that miss the same key make its value once."""

    def __init__(self, budget: int, weigh: Callable[[T], int]) -> None:
        self.budget = budget
        self._weigh = weigh
        self._values: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._unlock()
        locks.after_fork(self, Recent._unlock)

    def _unlock(self) -> None:
        self._lock = threading.Lock()
        self._making: dict[Hashable, threading.Lock] = {}
        self._total = sum(weight for _, weight in self._values.values())

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self.find(key)
        if value is not None:
            return value
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            try:
                value = self.find(key)
                if value is None:
                    value = make()
                    self._add(key, value)
                return value
            finally:
                self._making.pop(key, None)

    def _add(self, key: Hashable, value: T) -> None:
        weight = self._weigh(value)
        with self._lock:
            self._total += weight - self._values.pop(key, (None, 0))[1]
            self._values[key] = value, weight
            while self._total > self.budget and len(self._values) > 1:
                self._total -= self._values.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._total = 0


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
