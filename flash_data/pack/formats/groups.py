"""The episodes or recordings of written samples, which `split` keeps whole."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from flash_data.errors import DataError


class Groups(NamedTuple):
    """The first sample of each run. With `names`, runs of one name belong together."""

    starts: list[int]
    names: list[str] | None

    @staticmethod
    def from_json(found: Any, count: int) -> Groups | None:
        """Raises ValueError or TypeError if it does not describe `count` samples."""
        if found is None:
            return None
        starts, names = found
        is_ascending = all(map(operator.le, starts, [*starts[1:], count]))
        if starts[:1] != [0] or set(map(type, starts)) != {int} or not is_ascending:
            raise ValueError("the episodes do not divide the samples")
        if names is not None and (len(names) != len(starts) or set(map(type, names)) != {str}):
            raise ValueError("the episodes' names do not fit them")
        return Groups(starts, names)


def too_many_groups() -> DataError:
    return DataError(
        "the list of which samples belong together is too long to be read back",
        fix="write tar shards, or write each source of a Mix on its own",
    )
