"""Turns what a user passes as `task=` and `augment=` into what the workers call."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from flash_data.cache.key import Unkeyable, value_digest
from flash_data.core.chain import Chain
from flash_data.core.task import Task
from flash_data.loading.run.work import Augment

GivenTask = Task | Callable[[list[Any]], Any] | None


class CollateTask(Task):
    """The default Task, with a bare function for its `collate`."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.needs_main_process = _holds_model(function)

    def collate(self, samples: list[Any]) -> Any:
        return self._function(samples)

    def make_chain(self) -> Chain[Any]:
        return _CollateChain(self)

    def __copy__(self) -> CollateTask:
        return CollateTask(self._function)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_function": None} if self.needs_main_process else vars(self)


class _CollateChain(Chain[CollateTask]):
    def replaced_steps(self) -> list[str]:
        return ["collate"]

    def runs_user_code(self) -> bool:
        return not self.task.needs_main_process

    def cache_key(self) -> object:
        return Task()


def own_task(task: GivenTask, stage: str) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        raise TypeError(f"Pass an instance of the Task: {task.__name__}(), not the class.")
    if task is None:
        task = Task()
    elif isinstance(task, Task):
        task = copy.copy(task)
    elif callable(task):
        task = CollateTask(task)
    else:
        raise TypeError(f"A task must be an fd.Task or a collate function, not {type(task).__name__}.")
    task.training, task.stage = stage == "train", stage
    return task


def is_same_task(old: GivenTask, new: GivenTask) -> bool:
    if isinstance(old, Task) and isinstance(new, Task):
        before, after = vars(old), vars(new)
        alike = type(old) is type(new) and before.keys() == after.keys()
        return alike and all(has_same_value(value, after[name]) for name, value in before.items())
    return old == new or has_same_value(old, new)


def has_same_value(old: object, new: object) -> bool:
    try:
        return old is new or value_digest(old) == value_digest(new)
    except Unkeyable:
        return False


def with_rng(augment: Callable[..., Any]) -> Augment:
    """A function of (sample, rng), from one that may take the sample alone."""
    try:
        parameters = list(inspect.signature(augment).parameters.values())
    except ValueError:  # some built-ins have no signature
        parameters = []
    if any(parameter.name == "rng" for parameter in parameters[1:]):
        by_name = all(p.kind != p.POSITIONAL_ONLY for p in parameters if p.name == "rng")
        return functools.partial(_rng_by_name, augment) if by_name else augment
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return augment if len(required) == 2 else functools.partial(_without_rng, augment)


def _rng_by_name(augment: Callable[..., Any], sample: Any, rng: np.random.Generator) -> Any:
    return augment(sample, rng=rng)


def _without_rng(augment: Callable[[Any], Any], sample: Any, rng: np.random.Generator) -> Any:
    return augment(sample)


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
