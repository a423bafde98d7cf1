"""Hands what a Task learned of the training data, such as statistics, to other stages and to checkpoints."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from flash_data.core.learning import LEARNED_KEY, Learned, Learner, learned_in
from flash_data.core.task import Task
from flash_data.loading.tasks import GivenTask, is_same_task, own_task, with_transform
from flash_data.sources.base import Source

# Gives training's source, its Task and the DataModule's `transform`, or None if there is no such source.
FindTraining = Callable[[], tuple[Source, GivenTask, Any] | None]


class _Memory(NamedTuple):
    """What was learned in a Trainer's run, and from what. A checkpoint's has no source and no task."""

    learned: Learned
    trainer: weakref.ref[Any]
    source: weakref.ref[Source] | None = None
    task: GivenTask = None


# By model, because it belongs with the weights, whichever Trainer or DataModule comes next.
_memories = weakref.WeakKeyDictionary[Any, _Memory]()


def fitted_task(task: GivenTask, stage: str, training: FindTraining, model: Any, fit: Trainer | None) -> Any:
    """A stage's Task, which goes by the training data if it learns from data at all."""
    if not isinstance(task, Learner) or (stage == "train" and fit is None):
        return task
    return task.load_state(partial(_from_training, training, model, fit))


def saved(tasks: Mapping[str, Task]) -> dict[str, dict[str, Learned]]:
    """For the DataModule's state."""
    found = {stage: task.learned() for stage, task in tasks.items() if isinstance(task, Learner)}
    return {LEARNED_KEY: found} if found else {}


def restore(model: Any, checkpoint: Mapping[str, Any]) -> None:
    _memories.pop(model, None)
    if found := learned_in(checkpoint):
        _memories[model] = _Memory(next(iter(found.values())), weakref.ref(model.trainer))


def _from_training(
    training: FindTraining, model: Any, fit: Trainer | None, is_needed: bool
) -> Learned | None:
    memory = None if model is None else _memories.get(model)
    if fit is None and (memory is not None or not is_needed):
        return memory and memory.learned
    if (found := training()) is None:
        return None
    source, given, transform = found
    task = own_task(given, "train")
    if not isinstance(task, Learner):
        return None
    if fit is not None and memory is not None and memory.trainer() is fit:
        earlier = memory.learned
        if memory.source is not None and memory.source() is source and is_same_task(memory.task, given):
            return earlier
        # The run goes on, with other data or from a checkpoint, and keeps what it began with.
        task = task.load_state(lambda _: earlier)
    task.fit(with_transform(source, transform, given).make_reader())
    if fit is not None:
        _memories[model] = _Memory(task.learned(), weakref.ref(fit), weakref.ref(source), copy.copy(given))
    return task.learned()
