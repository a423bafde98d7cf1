"""What a user passes as `task=`: a Task, a bare collate function, or nothing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from flash_data.cache.key import Unkeyable, value_digest
from flash_data.core.plan import Setting
from flash_data.core.task import Task, in_stage
from flash_data.sources.base import Source

GivenTask = Task | Callable[[list[Any]], Any] | None


class CollateTask(Task):
    """The default Task, with a bare function for its `collate`."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.needs_main_process = _holds_model(function)

    def collate(self, samples: list[Any]) -> Any:
        return self._function(samples)

    def __copy__(self) -> CollateTask:
        return CollateTask(self._function)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_function": None} if self.needs_main_process else {})


def own_task(task: GivenTask, stage: str) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        raise TypeError(f"Pass an instance of the Task: {task.__name__}(), not the class.")
    if task is None or isinstance(task, Task):
        return in_stage(Task() if task is None else task, stage)
    if callable(task):
        return in_stage(CollateTask(task), stage)
    raise TypeError(f"A task must be an fd.Task or a collate function, not {type(task).__name__}.")


def with_transform(source: Source, transform: Callable[[Any], Any] | None, task: GivenTask) -> Source:
    """The source after a DataModule's `transform=`, which is told what the Task reads."""
    if transform is None:
        return source
    adapt = own_task(task, "train").make_plan(Setting(info=source.make_info())).adapt
    return source.map(transform if adapt is None else adapt(transform, False))


def is_same_task(old: GivenTask, new: GivenTask) -> bool:
    if isinstance(old, Task) and isinstance(new, Task):
        before, after = Task.__getstate__(old), Task.__getstate__(new)
        alike = type(old) is type(new) and before.keys() == after.keys()
        return alike and all(has_same_value(value, after[name]) for name, value in before.items())
    return old == new or has_same_value(old, new)


def has_same_value(old: object, new: object) -> bool:
    try:
        return old is new or value_digest(old) == value_digest(new)
    except Unkeyable:
        return False


def _holds_model(function: Any) -> bool:
    """Whether it is a method, closure or partial of a model, whose copy in a worker would go stale."""
    if isinstance(function, functools.partial):
        held = [*function.args, *function.keywords.values()]
        return _holds_model(function.func) or any(map(_is_model, held))
    if inspect.isfunction(function):
        return any(map(_is_model, inspect.getclosurevars(function).nonlocals.values()))
    return _is_model(function)


def _is_model(value: Any) -> bool:
    return isinstance(getattr(value, "__self__", value), torch.nn.Module)
