"""How to start one pass over an iterable. Each library's objects have a subclass of Feed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from flash_data.core.reader import Epoch
from flash_data.support.optional import is_instance

logger = logging.getLogger("flash_data")

_END = object()


class StreamPass(NamedTuple):
    """An iteration. `state`, called between two records, gives what starts another one at the second."""

    records: Iterator[Any]
    state: Callable[[], Any] | None = None


class Feed:
    """Any iterable, with `set_epoch`, `state_dict` and `load_state_dict` where it has them.

    Attributes:
        splits: A pass holds one rank's share only.
        batched: Its records are batches.
        exclusive: Passes share state, so that starting one spoils the one before.
        one_shot: There can be no second pass.
        may_overwrite: It may write a record over one that it has given before.
        checks_its_order: `open` refuses a state whose order has changed, so records need not be compared.
    """

    batched = False
    may_overwrite = True
    checks_its_order = False

    def __init__(self, obj: Any, sharded: bool | None) -> None:
        self.obj = obj
        self.splits = bool(sharded)
        self.classes: Sequence[str] | None = getattr(obj, "classes", None)
        self.exclusive = isinstance(obj, Iterator) or _is_stateful(obj)
        self.one_shot = _is_one_shot(obj)

    def for_pass(self, epoch: Epoch) -> Any:
        """The iterable for this epoch and rank."""
        tell_epoch(self.obj, epoch)
        return self.obj

    def open(self, epoch: Epoch, state: Any) -> StreamPass:
        """Start a pass from its beginning, or from what an earlier pass's `state` gave."""
        self.for_pass(epoch)
        if _is_stateful(self.obj):
            if state is not None:
                self.obj.load_state_dict(state)
            return StreamPass(iter(self.obj), self.obj.state_dict)
        records: Any = iter(self.obj)
        if not _is_stateful(records):
            return StreamPass(records)
        if state is not None:
            records.load_state_dict(state)
        return StreamPass(records, records.state_dict)

    def count(self, epoch: Epoch) -> int | None:
        """The number of records on all ranks together, where the object says so beyond doubt."""
        return None if self.splits else length_of(self.obj)

    def load(self, records: Sequence[Any]) -> Sequence[Any]:
        return records


def _is_stateful(obj: Any) -> bool:
    return all(callable(getattr(type(obj), name, None)) for name in ("state_dict", "load_state_dict"))


def _is_one_shot(obj: Any) -> bool:
    if not isinstance(obj, Iterator) or isinstance(obj, IterableDataset):
        return False
    # A class of the user's own may well start again in `__iter__`.
    is_from_a_loader = is_instance(obj, "torch.utils.data.dataloader", "_BaseDataLoaderIter")
    return is_from_a_loader or not hasattr(type(obj).__iter__, "__code__")


def tell_epoch(obj: Any, epoch: Epoch) -> None:
    if callable(getattr(type(obj), "set_epoch", None)):
        obj.set_epoch(epoch.number)


def drawn(iterator: Iterator[Any]) -> Iterator[Any]:
    """Calls only `next`: many iterators start again in `__iter__`, which `islice` would call."""
    while (record := next(iterator, _END)) is not _END:
        yield record


def length_of(obj: Any) -> int | None:
    try:
        return len(obj)
    except (TypeError, NotImplementedError):
        return None


def inputs_of(stage: Any, kind: type) -> list[Any]:
    """The objects of `kind` that a stage of a pipeline holds, directly or in a list or dict."""
    found = []
    for value in vars(stage).values():
        if isinstance(value, Mapping):
            items: Any = value.values()
        else:
            items = value if type(value) in (list, tuple) else [value]
        if isinstance(next(iter(items), None), kind):  # a long list of data is not searched
            found += [item for item in items if isinstance(item, kind)]
    return found


def stages_of(last: Any, kind: type) -> list[Any]:
    """Every stage of a pipeline, from its last one back, in an order that is the same in every process."""
    stages, seen = [last], {id(last)}
    for stage in stages:
        for earlier in inputs_of(stage, kind):
            if id(earlier) not in seen:
                seen.add(id(earlier))
                stages.append(earlier)
    return stages


def check_own_split(sharded: bool | None, how: str) -> None:
    if sharded is False:
        raise ValueError(
            f"sharded=False would split this stream twice, because {how} already splits it by rank. "
            "Leave out one of the two."
        )


def check_world_size(theirs: int, epoch: Epoch, how: str) -> None:
    if epoch.world_size > 1 and theirs != epoch.world_size:
        raise ValueError(
            f"{how} splits the data {theirs} ways, but there are {epoch.world_size} ranks, so samples would "
            "be repeated or missed. Leave it out, and the loader splits the data itself."
        )
